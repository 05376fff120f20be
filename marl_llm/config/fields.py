"""What configuration keys are made of: kinds of value, tags, and the walk over them.

A tag says what a key means to resumes, sweeps, exports and Ray. It stands in the key's annotation:

    mask: Annotated[Text | None, NAMES_DATA] = None

The tags of a section hold for every key in it. A key with no tag decides what is learned: a resume
may not change it, a sweep compares it, and an exported team keeps it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Use = Literal["evaluation", "team", "server"]  # of a stored team: `eval`, `load_team` and `serve`
Kind = Literal["model", "start", "data", "code", "text"]


class Flag(Enum):
    """The tags that have no value."""

    # A resume may change a key with one of these four.
    PLACEMENT = auto()  # where work is done or reported; another machine takes the default
    UPKEEP = auto()  # it changes no result, like the interval between checkpoints
    MEASURE = auto()  # how long a run is or how it is scored; a sweep brings its runs up to date
    MAY_CHANGE = auto()  # it changes results, so a sweep refuses to mix its values

    PRIVATE = auto()  # a free mapping, which may hold credentials under any name
    UNPUBLISHED = auto()  # an exported team has the default in its place
    ON_WORKERS = auto()  # Ray's workers need the data that it names, as well as the code


@dataclass(frozen=True)
class Names:
    """The key names files, which are made absolute, fingerprinted, and withheld from an export.

    Attributes:
        kind: `model` for a base model, `start` for the adapters to begin from, `data` for other
            inputs, `code` for `file.py:name` or `module:name`, and `text` for what may be anything.
        in_run: if the key may name a run, the glob of the files that it reads there. In a sweep
            such a key may name another variant.
        except_for: a value that is a keyword, and no file.
    """

    kind: Kind
    in_run: str | None = None
    except_for: str | None = None


@dataclass(frozen=True)
class Limit:
    """The largest value that a new run takes. Unlike a bound, it lets a stored run open."""

    most: int


@dataclass(frozen=True)
class Unused:
    """The key has no effect when a stored team plays, so an override of it is refused.

    Attributes:
        reason: the advice that ends the refusal. None undoes the tag of the key's section.
        uses: the uses of the team for which this holds.
    """

    reason: str | None
    uses: tuple[Use, ...] = get_args(Use)


Tag = Flag | Names | Limit | Unused
T = TypeVar("T", Names, Limit, Unused)

PLACEMENT = Flag.PLACEMENT
UPKEEP = Flag.UPKEEP
MEASURE = Flag.MEASURE
MAY_CHANGE = Flag.MAY_CHANGE
PRIVATE = Flag.PRIVATE
UNPUBLISHED = Flag.UNPUBLISHED
ON_WORKERS = Flag.ON_WORKERS
NAMES_MODEL = Names("model")
NAMES_START = Names("start")
NAMES_DATA = Names("data")
NAMES_CODE = Names("code")
MAY_NAME_FILES = Names("text")
TRAINING_ONLY = Unused("It is for training only.")
FIXED_BY_ADAPTER = Unused("A saved adapter keeps its own.")
USED_IN_PLAY = Unused(None)


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def on_or_off(value: Any) -> Any:
    """Reads an optional section: `true` turns it on with its defaults, and `false` off."""
    if isinstance(value, bool):
        return {} if value else None
    return value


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

Code = Annotated[Text, NAMES_CODE]  # `file.py:name` or `module:name`
Arguments = Annotated[dict[str, Any], PRIVATE, MAY_NAME_FILES]  # for the user's own code
BatchSize = Annotated[Count, Limit(100_000)]
Rank = Annotated[Count, Limit(4096), FIXED_BY_ADAPTER]
Weight = Annotated[NonNegative, Limit(1_000_000)]  # of a term in a loss or a reward
LR_LIMIT = Limit(10)
Temperature = Annotated[
    NonNegative,
    Unused("Set eval.temperature.", ("evaluation", "server")),
    Unused("Give `temperature` to reply or play.", ("team",)),
]


class Section(BaseModel):
    """A group of configuration keys. It is immutable, and refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    section_tags: ClassVar[tuple[Tag, ...]] = ()  # hold wherever a section of this class stands


@dataclass(frozen=True)
class Setting:
    """A declared key of one configuration. It may be a whole section.

    Attributes:
        path: the parts of its dotted key.
        value: its value.
        default: its default, which is None for a role's or a recipe's section.
        tags: those of the sections around it, from the outermost on, and then its own.
    """

    path: tuple[str, ...]
    value: Any
    default: Any
    tags: tuple[Tag, ...]

    @property
    def key(self) -> str:
        return ".".join(self.path)

    def has(self, *flags: Flag) -> bool:
        """Whether it has any of `flags`."""
        return any(flag in self.tags for flag in flags)

    def tags_of(self, kind: type[T]) -> list[T]:
        """Returns its tags of one class, the nearest first."""
        return [tag for tag in reversed(self.tags) if isinstance(tag, kind)]


def walk(section: BaseModel) -> Iterator[Setting]:
    """Yields every declared key in `section`, each section before the keys in it.

    It follows the values' own classes, so it finds the keys that a method or a recipe declares.
    """
    return _settings_in(Setting((), section, None, ()))


def setting_at(section: BaseModel, key: str) -> Setting:
    """Returns the nearest declared key that is the dotted `key`, or holds it."""
    nearest = Setting((), section, None, ())
    for setting in walk(section):
        if is_within(key, setting.key):
            nearest = setting
    return nearest


def is_within(key: str, section: str) -> bool:
    """Whether the dotted `key` is `section` or lies in it."""
    return f"{key}.".startswith(f"{section}.")


def _settings_in(parent: Setting) -> Iterator[Setting]:
    for name, value, default, tags in _children(parent.value):
        if isinstance(value, Section):
            tags = [*tags, *value.section_tags]
        setting = Setting((*parent.path, name), value, default, (*parent.tags, *tags))
        yield setting
        yield from _settings_in(setting)


def _children(holder: Any) -> Iterator[tuple[str, Any, Any, list[Tag]]]:
    """Yields the name, value, default and tags of each declared key directly in `holder`."""
    if isinstance(holder, BaseModel):
        for name, field in type(holder).model_fields.items():
            default = field.get_default(call_default_factory=True)
            yield name, getattr(holder, name), default, _tags_in(field.annotation, *field.metadata)
        holder = holder.model_extra
    if isinstance(holder, Mapping):  # sections by a name that the user chose, as in `roles`
        for name, value in holder.items():
            if isinstance(value, BaseModel):
                yield name, value, None, []


def _tags_in(*annotations: Any) -> list[Tag]:
    """Finds tags also within a union or a list, as in `Code | None` and `list[Code]`."""
    tags = []
    for annotation in annotations:
        if isinstance(annotation, Tag):
            tags.append(annotation)
        elif get_origin(annotation) in (Annotated, Union, UnionType, list):
            tags += _tags_in(*get_args(annotation))
    return tags
