"""The kinds of value that configuration keys take."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def on_or_off(value: Any) -> Any:
    """Reads an optional section: `true` turns it on with its defaults, and `false` off."""
    return {} if value is True else None if value is False else value


Number = BeforeValidator(_not_a_boolean)
RoleName = Annotated[str, Field(coerce_numbers_to_str=True)]  # PettingZoo's agents may be numbers
Count = Annotated[int, Field(ge=1), Number]
Whole = Annotated[int, Field(ge=0), Number]
Positive = Annotated[float, Field(gt=0), Number]
NonNegative = Annotated[float, Field(ge=0), Number]
Share = Annotated[float, Field(ge=0, le=1), Number]
Text = Annotated[str, Field(min_length=1)]
Url = Annotated[str, Field(pattern=r"^https?://\S+$")]
Devices = Annotated[list[Whole], Field(min_length=1)]  # GPU numbers, as torch counts them


class Section(BaseModel):
    """A group of configuration keys. It is immutable, and refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
