"""What configuration keys are made of: kinds of value, tags, and the walk over them.

A tag says what a key means to resumes, sweeps, exports and Ray. It stands in the key's annotation:

    mask: Annotated[Text | None, NAMES_DATA] = None

The tags of a section hold for every key in it. A key with no tag decides what is learned: a resume
may not change it, a sweep compares it, and an exported team keeps it.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from types import ModuleType, UnionType
from typing import Annotated, Any, ClassVar, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Use = Literal["evaluation", "team", "server", "export"]  # what a stored team is opened for
Kind = Literal["model", "start", "teacher", "data", "code", "command", "text"]
# In a free mapping, `module:name` is code only under these names. `file.py:name` always is.
CODE_ARGUMENTS = ("id", "run", "team", "grader", "tools", "advantage", "loss")


class Flag(Enum):
    """The tags that have no value."""

    # A resume may change a key with one of these four.
    PLACEMENT = auto()  # where work is done or reported; another machine takes the default
    UPKEEP = auto()  # it changes no result, like the interval between checkpoints
    MEASURE = auto()  # how long a run is or how it is scored; a sweep brings its runs up to date
    MAY_CHANGE = auto()  # it changes results, so a sweep refuses to mix its values

    PRIVATE = auto()  # a free mapping, which may hold credentials under any name
    UNPUBLISHED = auto()  # a team that is exported or loaded has the default in its place
    ON_WORKERS = auto()  # Ray's workers need the files that it names


@dataclass(frozen=True)
class Names:
    """The key names files, which are made absolute, fingerprinted, and withheld from an export.

    Attributes:
        kind: `model` for a base model, `start` for the adapters to begin from, `teacher` for either
            of those, `data` for other inputs, `code` for `file.py:name` or `module:name`, and `text`
            for what may be anything.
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
    """The key has no effect when a stored team plays, so an override of it is refused."""

    reason: str | None  # ends the refusal; None undoes the tag of the key's section
    uses: tuple[Use, ...] = get_args(Use)  # for which this holds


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
NAMES_TEACHER = Names("teacher", in_run="adapters/*/*")
NAMES_DATA = Names("data")
NAMES_CODE = Names("code")
MAY_NAME_FILES = Names("text")
TRAINING_ONLY = Unused("It is for training only.")
FIXED_BY_ADAPTER = Unused("A saved adapter keeps its own.")
USED_IN_PLAY = Unused(None)
NEEDS_AN_EVALUATION = Unused("It is for `marl-llm eval`.", ("team", "server"))


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def on_or_off(value: Any) -> Any:
    """Reads an optional section: `true` turns it on with its defaults, and `false` off."""
    if isinstance(value, bool):
        return {} if value else None
    return value


def importable_name(value: Any) -> Any:
    """Returns the name under which a run stores a function or a class. Other values stay.

    What a script or a notebook defines is `__main__:name`, which only its own process can import.
    """
    if not callable(value):
        return value
    module = inspect.getmodule(value)
    members = vars(module) if module else {}
    names = [name for name, member in members.items() if member is value]
    if module is None or not names:
        raise ValueError(
            "should be a function or a class that is defined at the top level of a file, "
            "so that the run can store its name"
        )
    name = value.__name__ if getattr(value, "__name__", None) in names else names[0]
    return f"{_importable_source(module)}:{name}"


def _importable_source(module: ModuleType) -> str:
    """Returns the module's name, or its file if `import_callable` made that name up."""
    file = getattr(module, "__file__", None)
    if file is None or module.__name__ == "__main__":
        return module.__name__
    is_named_after_file = Path(file).stem in (module.__name__.rpartition(".")[2], "__init__")
    return module.__name__ if is_named_after_file else file


def _with_named_code(arguments: Any) -> Any:
    """Names the functions and classes among the `arguments` that take code, such as `grader`."""
    if not isinstance(arguments, dict):
        return arguments
    named = dict(arguments)
    for key in arguments.keys() & CODE_ARGUMENTS:
        value = arguments[key]
        is_list = isinstance(value, list)
        named[key] = list(map(importable_name, value)) if is_list else importable_name(value)
    return named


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

# `file.py:name` or `module:name`. From Python it may also be the function or class itself.
Code = Annotated[Text, NAMES_CODE, BeforeValidator(importable_name)]
# A free mapping for the user's own code.
Arguments = Annotated[dict[str, Any], PRIVATE, MAY_NAME_FILES, BeforeValidator(_with_named_code)]
BatchSize = Annotated[Count, Limit(100_000)]
Rank = Annotated[Count, Limit(4096), FIXED_BY_ADAPTER]
Weight = Annotated[NonNegative, Limit(1_000_000)]  # of a term in a loss or a reward
LR_LIMIT = Limit(10)
TRAINING_TEMPERATURE = (
    Unused("Set eval.temperature.", ("evaluation", "server")),
    Unused("Give `temperature` to reply or play.", ("team",)),
)


class Section(BaseModel):
    """A group of configuration keys. It is immutable, and refuses unknown keys and NaN."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    section_tags: ClassVar[tuple[Tag, ...]] = ()  # hold wherever a section of this class stands


@dataclass(frozen=True)
class Setting:
    """A declared key of one configuration. It may be a whole section."""

    path: tuple[str, ...]  # the parts of its dotted key
    value: Any
    tags: tuple[Tag, ...]  # those of the sections around it, from the outermost on, and then its own

    @property
    def key(self) -> str:
        return ".".join(self.path)

    def has(self, *flags: Flag) -> bool:
        """Whether it has any of `flags`."""
        return any(flag in self.tags for flag in flags)

    @property
    def may_change(self) -> bool:
        """Whether a resume may give it another value."""
        return self.has(PLACEMENT, UPKEEP, MEASURE, MAY_CHANGE)

    def tags_of(self, kind: type[T]) -> list[T]:
        """Returns its tags of one class, the nearest first."""
        return [tag for tag in reversed(self.tags) if isinstance(tag, kind)]


def walk(section: BaseModel) -> Iterator[Setting]:
    """Yields every declared key in `section`, each section before the keys in it.

    It follows the values' own classes, so it finds the keys that a method or a recipe declares.
    """
    return _descendants(Setting((), section, ()))


def setting_at(section: BaseModel, key: str) -> Setting:
    """Returns the nearest declared key that is the dotted `key`, or holds it."""
    nearest = Setting((), section, ())
    while True:
        holders = [child for child in _children(nearest) if is_within(key, child.key)]
        if not holders:
            return nearest
        nearest = holders[0]


def is_within(key: str, section: str) -> bool:
    """Whether the dotted `key` is `section` or lies in it."""
    return f"{key}.".startswith(f"{section}.")


def _descendants(parent: Setting) -> Iterator[Setting]:
    for child in _children(parent):
        yield child
        yield from _descendants(child)


def _children(parent: Setting) -> Iterator[Setting]:
    """Yields the declared keys that stand directly in `parent`."""

    def child(name: str, value: Any, field_tags: list[Tag]) -> Setting:
        class_tags = value.section_tags if isinstance(value, Section) else ()
        return Setting((*parent.path, name), value, (*parent.tags, *field_tags, *class_tags))

    by_name = parent.value
    if isinstance(parent.value, BaseModel):
        for name, tags in _field_tags(type(parent.value)).items():
            yield child(name, getattr(parent.value, name), tags)
        by_name = parent.value.model_extra
    if isinstance(by_name, Mapping):  # sections whose names the user chose, as in `roles`
        for name, value in by_name.items():
            if isinstance(value, Section):
                yield child(name, value, [])


@functools.cache
def _field_tags(section: type[BaseModel]) -> dict[str, list[Tag]]:
    fields = section.model_fields.items()
    return {name: _tags_in(field.annotation, *field.metadata) for name, field in fields}


def _tags_in(*annotations: Any) -> list[Tag]:
    """Finds tags also within a union or a list, as in `Code | None` and `list[Code]`."""
    tags = []
    for annotation in annotations:
        if isinstance(annotation, Tag):
            tags.append(annotation)
        elif get_origin(annotation) in (Annotated, Union, UnionType, list):
            tags += _tags_in(*get_args(annotation))
    return tags
