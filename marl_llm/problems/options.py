"""The options for reading one file, as in the source `{path: sums.csv, encoding: cp1252}`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from marl_llm.errors import InputError, suggest

DecimalMark = Literal["point", "comma"]  # words, because "." in a configuration is also a path


class ReadOptions(BaseModel):
    """The encoding and table dialect of one file. An option that is None has its default."""

    model_config = ConfigDict(frozen=True)

    encoding: str | None = None
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    quoting: Literal["double", "single", "none"] | None = None
    decimal: DecimalMark | None = None
    header_line: PositiveInt | None = None
    columns: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    accounting: bool | None = None  # whether `(5)` and `5-` are -5
    ignore: tuple[str, ...] | None = None  # columns to drop, in a file of any format

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("expected a text encoding, such as utf-8, cp1252 or gb18030") from None
        return encoding

    @field_validator("delimiter", mode="before")
    @classmethod
    def _named_tab(cls, delimiter: object) -> object:
        if delimiter in ('"', "\n", "\r"):
            raise ValueError("a quote or a line break cannot separate cells")
        return "\t" if delimiter in ("tab", "\\t") else delimiter

    def require_only(self, allowed: tuple[str, ...], name: object, kind: str) -> None:
        """Refuses an option that this kind of file has no use for."""
        for option in self.model_dump(exclude_none=True):
            if option not in allowed:
                raise InputError(f"{name}: the option '{option}' does not apply to {kind}. Remove it.")


def read_options(source: Mapping[str, Any]) -> ReadOptions:
    """Returns the checked options of a source that has a `path`."""
    values = {key: value for key, value in source.items() if key != "path"}
    for key in values:
        if key not in ReadOptions.model_fields:
            raise InputError(f"{source['path']}: no option '{key}'. {suggest(key, ReadOptions.model_fields)}")
    try:
        return ReadOptions(**values)
    except ValidationError as error:
        found = error.errors()[0]
        option = str(found["loc"][0])
        reason = found["msg"].removeprefix("Value error, ")
        raise InputError(f"{source['path']}: '{option}' cannot be {values[option]!r}: {reason}.") from None
