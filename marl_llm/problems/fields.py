"""A row's fields: finds one by its name, and tells what its cell holds.

A name may be in any letter case, nested as in `extra_info.id`, or renamed. A cell may hold a mark
for a missing value, text that JSON has damaged, or pictures. A picture is a path beside the problem
file, a `data:` URL, or bytes as data sets hold them.
"""

import ast
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from hashlib import blake2b
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from marl_llm.env.pictures import MAX_BYTES, bytes_of_data_url
from marl_llm.errors import InputError

# From our name of a field to the file's, or to several that are joined.
Fields = Mapping[str, str | list[str]]
Renames = tuple[tuple[str, tuple[str, ...]], ...]  # the same, hashable
T = TypeVar("T")

_MISSING = re.compile(
    # Errors such as #DIV/0! and #NAME?, in any language. Only "not available" ends in a letter.
    r"#[¡¿]?(?:[^\W\d_a-z]|[/_.0])+[!?]|#(?:N/A|N/A N/A|NA|NV|N/D|N/B|Н/Д|GETTING_DATA)|#{3,}|Err:5\d\d"  # noqa: RUF001
    # The usual marks for an empty cell. "None" and "Na" are too often real answers.
    r"|NaN|nan|NULL|N/A|n/a|<NA>|\\N|"
)
# In JSON, the backslash of \frac or \times must be doubled, or it makes a control character.
_DAMAGED = re.compile(
    r"\f(?:rac|orall)|\x08(?:oxed|egin|eta|inom|ar|mod)|\r(?:ight|ho\b)"
    r"|\t(?:imes\b|heta\b|riangle\b|frac\b|ext(?:bf)?\{|an(?=[\\(^{]))"
)


class Table:
    """The rows of one file, with what `Row.across_file` has found out about them."""

    def __init__(self, rows: Sequence["Row"] = ()) -> None:
        self.rows = rows
        self.findings: dict[Callable[..., Any], Any] = {}

    def copy_of(self, row: "Row") -> "Row":
        """Returns a copy of one of the rows for `parse`, which may change it."""
        copied = deepcopy(row)
        copied.table = self
        return copied

    def __deepcopy__(self, memo: object) -> "Table":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, ()  # a row that is sent elsewhere leaves its file behind


class Row(dict[str, Any]):
    """One row of a problem file: a dict with lower-case keys, which it finds in any case."""

    mapped: frozenset[str] = frozenset()  # the names on either side of `fields`
    folder: Path = Path()  # where its relative paths start: its file's, or the working folder
    table: Table | None = None  # of a row that `parse` gets
    _names: tuple[str, ...] = ()  # as the file spells them

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Row":
        """Returns a row with lower-case keys, unless two keys differ only in case.

        Args:
            values: the fields, by name.
        """
        folded = cls({fold(key): value for key, value in values.items()})
        row = folded if len(folded) == len(values) else cls(values)  # 'a' and 'A' are two fields
        row._names = tuple(values)
        return row

    def as_written(self) -> dict[str, Any]:
        """Returns the row as a plain dict, with the keys as its file spells them."""
        return {name: self[name] for name in self._names or self}

    def __missing__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return self[fold(key)]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or super().__contains__(fold(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def lookup(self, name: str) -> Any:
        """Returns a field that may be nested in others, or raises KeyError.

        Args:
            name: a field's name, or a path such as `reward_model.ground_truth` or `answers.0`.
        """
        if name in self:
            return self[name]
        value: Any = self
        for part in name.split("."):
            value = decode_cell(value)
            if isinstance(value, list):
                value = {str(number): item for number, item in enumerate(value)}
            inner = Row.of(value) if isinstance(value, Mapping) else Row()
            if part not in inner:
                raise KeyError(name)
            value = inner[part]
        return value

    def across_file(self, survey: Callable[[Sequence["Row"]], T]) -> T:
        """Returns what a function finds in all the file's rows, such as how they count options.

        Args:
            survey: gets the rows, and must not change them. It is called once for each file.
        """
        if not (self.table and self.table.rows):
            return survey([self])
        if survey not in self.table.findings:
            self.table.findings[survey] = survey(self.table.rows)
        return self.table.findings[survey]

    def images(self, name: str) -> list[Path | bytes]:
        """Returns a field's pictures as paths or bytes, for image parts or `load_image`.

        Args:
            name: a field with one picture or a list of them: paths, `data:` URLs or bytes.

        Raises:
            ValueError: a file is missing.
        """
        return image_sources(decode_cell(self.lookup(name)), self.folder)


def spread(rows: Sequence[T], most: int) -> list[T]:
    """Returns an evenly spaced sample of rows. Files are often sorted by subject or difficulty.

    Args:
        rows: all of them.
        most: the size of the sample.
    """
    count = min(most, len(rows))
    return [rows[number * len(rows) // count] for number in range(count)]


def fold(key: object) -> str:
    """Returns a field's name in the form in which names are compared."""
    return str(key).strip().lower()


def decode_cell(value: Any) -> Any:
    """Returns the list or object that a cell holds as text. Any other value is unchanged.

    Args:
        value: a cell, perhaps in JSON or as pandas writes lists.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for read in json.loads, ast.literal_eval:
            try:
                with warnings.catch_warnings(action="ignore"):  # about LaTeX's backslashes
                    return read(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def checked_renames(fields: Fields | None) -> Renames:
    """Returns `fields` in hashable form. Raises InputError for an entry that names no field."""
    renames = []
    for ours, theirs in (fields or {}).items():
        names = tuple(theirs) if isinstance(theirs, list | tuple) else (theirs,)
        if not names or not all(isinstance(name, str) for name in names):
            raise InputError(f"fields.{ours}: expected a field's name or a list of them, not {theirs!r:.60}.")
        renames.append((ours, names))
    return tuple(renames)


def renamed(row: Row, renames: Renames) -> Row:
    """Returns the row with our names added to its own."""
    if not renames:
        return row
    result = Row(row)
    result.folder = row.folder
    result.update(Row.of({ours: _joined(row, theirs) for ours, theirs in renames}))
    result.mapped = frozenset(fold(name) for ours, theirs in renames for name in (ours, *theirs))
    return result


def _joined(row: Row, names: Sequence[str]) -> Any:
    values = [row.lookup(name) for name in names]
    if len(values) == 1:
        return values[0]
    for name, value in zip(names, values, strict=True):
        if not isinstance(value, str | int | float | None):
            raise ValueError(f"'{name}' must be text to be joined with other fields, not {value!r:.60}.")
    filled = [value for value in values if value is not None and value == value]  # not NaN
    texts = [str(value).strip() for value in filled]
    return " ".join(text for text in texts if text)


def is_missing(cell: object) -> bool:
    """Returns whether a cell is empty, or holds a mark such as `#N/A`, `#DIV/0!` or `NULL`.

    Args:
        cell: a value of a `Row`.
    """
    if isinstance(cell, str):
        return bool(_MISSING.fullmatch(cell.strip()))
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def undamaged(text: str) -> str:
    """Returns `text`, unless JSON took the backslash of a LaTeX command in it for an escape.

    Args:
        text: a question or an answer.

    Raises:
        ValueError: it is damaged.
    """
    if damage := _DAMAGED.search(text):
        raise ValueError(
            f"{damage[0]!r} has become a control character. In JSON, write each backslash twice."
        )
    return text


_SOURCE_KEYS = ("bytes", "image", "image_url", "path", "url", "src")  # of data sets, verl and chats
_BASE64_STARTS = ("/9j/4", "/9j/2", "/9j/7", "iVBORw0KGgo")  # of JPEG and PNG files
_PICTURE_BYTES = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|BM|II\*\0|MM\0\*", re.DOTALL)
# A path of a few words at most, and not a sentence that ends in a file's name.
_PICTURE_NAME = re.compile(
    r"(?i)(?=.{5,1000}$)(?:\S+ ){0,4}\S+\.(?:png|jpe?g|webp|gif|bmp|tiff?|heic|avif|svg)(?:\?\S*)?"
)


def image_sources(cell: Any, folder: Path) -> list[Path | bytes]:
    """Returns each picture in `cell` as a path or bytes. Raises ValueError if one is missing."""
    cells = cell if isinstance(cell, list | tuple) else [cell]
    return [_source(picture, folder) for picture in cells if not is_missing(picture)]


def image_key(source: Path | bytes) -> str:
    """Returns a digest of a picture's file, which tells problems with equal text apart.

    Args:
        source: from `Row.images`.
    """
    if isinstance(source, Path):
        with source.open("rb") as file:
            source = file.read(MAX_BYTES)
    return blake2b(source, digest_size=16).hexdigest()


def holds_picture(cell: Any) -> bool:
    """Returns whether a cell holds a picture's file name, `data:` URL or bytes, however nested.

    Args:
        cell: a value of a `Row`.
    """
    if isinstance(cell, bytes):
        return bool(_PICTURE_BYTES.match(cell))
    if isinstance(cell, str):
        is_encoded = cell.startswith(("data:image/", *_BASE64_STARTS))
        return is_encoded or bool(_PICTURE_NAME.fullmatch(cell))
    if isinstance(cell, Mapping):
        cell = list(cell.values())
    return isinstance(cell, list | tuple) and any(map(holds_picture, cell))


def _source(cell: Any, folder: Path) -> Path | bytes:
    if isinstance(cell, Mapping):
        for key in _SOURCE_KEYS:
            if cell.get(key):
                return _source(cell[key], folder)
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str) or cell.startswith(("http://", "https://")):
        raise ValueError(f"a picture must be a path, a data: URL or bytes, not {cell!r:.80}.")
    if cell.startswith(("data:", *_BASE64_STARTS)):
        try:
            return bytes_of_data_url(cell)
        except ValueError as error:
            raise ValueError(f"a picture's base64 is damaged: {error}.") from None
    if cell.startswith("file://"):
        cell = unquote(cell.removeprefix("file://"))
    name = cell.strip().replace("\\", "/")  # it may have been written on Windows
    path = folder / os.path.expanduser(name)
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise ValueError(
            f"the picture {str(path)!r:.200} is missing. Give paths from the problem file's folder."
        )
    return path
