"""Where problems come from: each split's files and data sets, and each row's id among them.

A file may come with options for reading it, as in `{path: sums.csv, encoding: cp1252}`. A data
set is `hf:NAME[:CONFIG][@SPLIT]` or a folder, and is read by the `datasets` library.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeGuard

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from marl_llm.env.splits import SPLITS, check_split
from marl_llm.errors import InputError, suggest
from marl_llm.problems.text import MAX_ROWS, too_large, too_many_rows
from marl_llm.types import Origin, Split
from marl_llm.utils.importing import require

PREFIX = "hf:"
_REFERENCE = re.compile(r"(?P<name>.*?)(?::(?P<config>[\w.-]+))?(?:@(?P<split>[\w.-]+))?", re.DOTALL)
_OTHER_NAMES = {"validation": ("valid", "val", "dev")}

_ID_FIELDS = ("id", "_id", "task_id", "unique_id", "problem_id", "question_id", "uid", "uuid", "idx", "index")


class Place(NamedTuple):
    """The position of a row in its file."""

    unit: str  # "line", "row", "item" or "problem"
    number: int
    line: int | None = None  # of an item of a JSON array

    def __str__(self) -> str:
        return f"{self.unit} {self.number}" if self.line is None else f"line {self.line}, item {self.number}"


def is_data_set(reference: str) -> bool:
    return reference.startswith(PREFIX) or Path(reference).is_dir()


def own_splits(reference: str, stamp: object) -> dict[str, str]:
    """Returns a reference to each of a data set's splits, by our names; none if it has one."""
    tables = _tables(reference, stamp)
    if len(tables) == 1:
        return {}
    references: dict[str, str] = {}
    for split in SPLITS:
        for name in (*_OTHER_NAMES.get(split, ()), split):  # of several, the last one counts
            if name in tables:
                references[split] = f"{PREFIX}{reference.removeprefix(PREFIX)}@{name}"
    if not references:
        raise _choose_split(reference, tables)
    return references


def data_set_rows(reference: str, stamp: object, max_bytes: int) -> Iterator[tuple[Place, Any]]:
    """Returns the rows of a data set's one split, each with its place."""
    tables = _tables(reference, stamp)
    if len(tables) > 1:
        raise _choose_split(reference, tables)
    (table,) = tables.values()
    if table.data.nbytes > max_bytes:
        raise too_large(reference, max_bytes)
    if len(table) > MAX_ROWS:
        raise too_many_rows(reference)
    if "Image(" in repr(table.features):  # keep them as files: all pixels would not fit in memory
        batches = table.with_format("arrow").iter(batch_size=64)
        table = (row for batch in batches for row in batch.to_pylist())
    return ((Place("row", number), row) for number, row in enumerate(table, 1))


def local_path(reference: str) -> Path:
    """Returns the path that a reference has if it is on this machine."""
    return Path(_parts(reference)[0])


def _choose_split(reference: str, tables: dict[str, Any]) -> InputError:
    example = f"{PREFIX}{reference.removeprefix(PREFIX)}@SPLIT"
    return InputError(f"{reference} has the splits {', '.join(tables)}. Name one, as in {example}.")


def _parts(reference: str) -> tuple[str, str | None, str | None]:
    match = _REFERENCE.fullmatch(reference.removeprefix(PREFIX))
    if not match or not reference.startswith(PREFIX):
        return reference, None, None
    return match["name"], match["config"], match["split"]


def _tables(reference: str, stamp: object) -> dict[str, Any]:
    name, config, split = _parts(reference)
    tables = _load_data_set(name, config, stamp)
    if split and split not in tables:
        raise InputError(f"{reference}: no split '{split}'. {suggest(split, tables)}")
    return {split: tables[split]} if split else tables


@lru_cache(maxsize=4)
def _load_data_set(name: str, config: str | None, stamp: object) -> dict[str, Any]:
    datasets = require("datasets", "datasets")
    saved = any((Path(name) / mark).is_file() for mark in ("dataset_dict.json", "state.json"))
    try:
        loaded = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, config)
    except Exception as error:  # it raises many kinds, of its own and of its network libraries
        raise InputError(f"Cannot load the data set {name}: {error.__cause__ or error}") from error
    return {str(split): loaded[split] for split in loaded} if isinstance(loaded, dict) else {"train": loaded}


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
    values = dict(source)
    path = values.pop("path")
    for key in values:
        if key not in ReadOptions.model_fields:
            raise InputError(f"{path}: no option '{key}'. {suggest(key, ReadOptions.model_fields)}")
    try:
        return ReadOptions(**values)
    except ValidationError as error:
        fault = error.errors()[0]
        option = str(fault["loc"][0])
        reason = fault["msg"].removeprefix("Value error, ")
        raise InputError(f"{path}: '{option}' cannot be {values[option]!r}: {reason}.") from None


Location = str | Path
# A mapping is one file with its options, `{path: ..., encoding: ...}`, or a source for each split.
Source = Location | list[Any] | Mapping[str, Any]


class Input(NamedTuple):
    """One file or data set. Equal inputs have equal content, which makes this a cache key."""

    name: str
    stamp: tuple[object, ...]
    options: ReadOptions


Inputs = tuple[tuple[Split, tuple[Input, ...]], ...]


def _names_splits(source: object) -> TypeGuard[Mapping[str, Any]]:
    """Whether a source is a mapping from split to files, and not a file with options."""
    return isinstance(source, Mapping) and "path" not in source


def inputs_of(source: Source, splits_of: Callable[[Input], Mapping[str, str]]) -> Inputs:
    """Returns each given split's files. `splits_of` gives a reference to each split of a data set.

    A lone file counts as training, and is divided later.
    """

    def part(whole: Input, split: str) -> Input:
        name = splits_of(whole).get(split, whole.name)
        return Input(name, _stamp(name), whole.options)

    return tuple(
        (check_split(split), tuple(part(whole, split) for whole in _located(locations)))
        for split, locations in _locations_by_split(source, splits_of).items()
    )


def _locations_by_split(
    source: Source, splits_of: Callable[[Input], Mapping[str, str]]
) -> Mapping[str, object]:
    if not _names_splits(source):
        located = _located(source)
        splits = splits_of(located[0]) if len(located) == 1 else {}
        return dict.fromkeys(splits or ["train"], source)
    if not source:
        raise InputError("problems: name a file for at least one of train, validation and test.")
    for key in source:
        if key in ReadOptions.model_fields:
            raise InputError(f"problems: give '{key}' beside a file, as in {{path: FILE, {key}: ...}}.")
    return source


def data_set_splits(location: Input) -> Mapping[str, str]:
    """Returns a reference to each split of a data set. Empty for a file."""
    return own_splits(location.name, location.stamp) if is_data_set(location.name) else {}


def describe(source: object) -> str:
    """Returns a source as text for messages, without its options."""
    if _names_splits(source):
        parts = [f"{split}: {describe(files)}" for split, files in source.items()]
        return "{" + ", ".join(parts) + "}"
    if isinstance(source, Mapping):
        return describe(source["path"])
    return ", ".join(map(describe, source)) if isinstance(source, list | tuple) else str(source)


def _located(locations: object) -> list[Input]:
    inputs = []
    if not isinstance(locations, list | tuple) or not locations:  # an empty list is refused below
        locations = [locations]
    for location in locations:
        options = ReadOptions()
        if isinstance(location, Mapping) and "path" in location:
            options = read_options(location)
            location = location["path"]
        if not isinstance(location, str | os.PathLike) or not str(location).strip():
            raise InputError(f"problems: expected the path of a file, not {location!r:.60}.")
        name = os.path.expanduser(location)
        inputs.append(Input(name, _stamp(name), options))
    return inputs


def _stamp(name: str) -> tuple[object, ...]:
    """A value that changes when the file or folder does. Empty for a data set on the hub."""
    path = local_path(name)
    try:
        if name.startswith(PREFIX) and not path.exists():
            return ()
        files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
        versions = [(status.st_mtime_ns, status.st_size) for status in map(Path.stat, files)]
        return path.resolve(), *versions
    except FileNotFoundError as error:
        hint = suggest(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""
        if not hint.startswith("Did"):  # no name is close
            hint = "" if path.suffix else f"A hub data set is hf:{name}."
        raise InputError(f"problems: there is no file {name}. {hint}".strip()) from error
    except (OSError, ValueError) as error:
        raise InputError(f"problems: cannot read {name}: {error}") from error


class Listing(NamedTuple):
    """A file's name, the places of its rows, and their own ids if it has any."""

    name: str
    places: Sequence[Place]
    ids: Sequence[str] = ()


def own_ids(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the first id column that is filled and unique; empty if there is none."""
    extras = [row.get("extra_info") for row in rows]  # verl's layout
    nested = [extra if isinstance(extra, Mapping) else {} for extra in extras]
    for holders in rows, nested:
        for name in _ID_FIELDS:
            if all(isinstance(holder.get(name), str | int) for holder in holders):
                ids = [str(holder[name]).strip() for holder in holders]
                if all(ids) and len(set(ids)) == len(ids):
                    return ids
    return []


def origins_of(files: Sequence[Listing]) -> list[list[Origin]]:
    """Returns the origin of each file's rows. A file keeps its own ids unless another uses one of them."""
    short_names = _short_names([file.name for file in files])
    place_ids = [_place_ids(short_names[file.name], file.places) for file in files]
    files_using: Counter[str] = Counter()
    for file, ids in zip(files, place_ids, strict=True):
        files_using.update({*file.ids, *ids})

    origins = []
    for file, by_place in zip(files, place_ids, strict=True):
        keeps_ids = file.ids and all(files_using[id] == 1 for id in file.ids)
        rows = zip(file.ids if keeps_ids else by_place, file.places, strict=True)
        origins.append([Origin(id, f"{file.name}, {place}") for id, place in rows])
    return origins


def _place_ids(name: str, places: Sequence[Place]) -> list[str]:
    numbers: Sequence[int] = [place.number for place in places]
    if len(set(numbers)) < len(numbers):  # several JSON objects on one line
        numbers = range(1, len(numbers) + 1)
    return [f"{name}:{number}" for number in numbers]


def _short_names(names: Sequence[str]) -> dict[str, str]:
    """Each file's name, after as many of its folders as tell it from the others."""
    paths = {name: Path(os.path.abspath(name)).parts for name in names}

    def short(path: tuple[str, ...]) -> str:
        others = set(paths.values()) - {path}
        length = 1
        while any(other[-length:] == path[-length:] for other in others):
            length += 1
        return Path(*path[-length:]).as_posix()

    return {name: short(path) for name, path in paths.items()}
