"""Loads problem files and data sets as `Problems`. Tables are read again only when they change."""

import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from marl_llm.env.splits import is_earlier_run
from marl_llm.errors import InputError, suggest
from marl_llm.problems import sources
from marl_llm.problems.fields import Fields, Renames, Row, Table, checked_renames, fold, renamed
from marl_llm.problems.material import material_finder
from marl_llm.problems.rows import file_rows
from marl_llm.problems.sources import (
    Input,
    Inputs,
    Listing,
    Place,
    Source,
    describe,
    inputs_of,
    origins_of,
    own_ids,
)
from marl_llm.problems.splitting import (
    Keyed,
    Problems,
    by_question,
    row_questions,
    split_problems,
    with_questions,
)
from marl_llm.problems.text import (
    MAX_BYTES,
    MAX_ROWS,
    FileError,
    LineError,
    decode,
    read_bytes,
    tolerated,
    too_many_rows,
    warn_once,
)
from marl_llm.types import Origin, Split
from marl_llm.utils.seeding import derive_seed

T = TypeVar("T")

MAX_TEXT_BYTES = 16 * 2**20
MAX_DEPTH = 100  # of lists and objects within each other
_ONE_IN = 10  # at most one row in this many is left out as unusable
_NAMED_PLACES = 50  # in a message about unusable rows
_NAMED_REASONS = 5
_ID_COLUMN = re.compile(
    r"(task_|unique_|problem_|question_|_)?(id|idx|index|uid|uuid)"
    r"|__index_level_\d+__|unnamed: \d+|nr\.?|no\.|#"
)
_ROW_ERRORS = (
    ValueError,
    TypeError,
    AttributeError,
    LookupError,
    ArithmeticError,
    AssertionError,
    RecursionError,
)


def load_problems(
    source: Source,
    *,
    fields: Fields | None = None,
    parse: Callable[[Row], Any] | None = None,
    content: Callable[[Any], str] | None = None,
    max_bytes: int = MAX_BYTES,
) -> Problems[Any]:
    """Reads rows of problems, and divides them into training, validation and test.

    Args:
        source: a JSON Lines, JSON, CSV, TSV or Parquet file, a data set such as `hf:NAME`, a
            mapping with a `path` and options for reading it, a list of those, or a mapping from
            split to any of them.
        fields: maps our name of a field to the file's, or to several that are joined.
        parse: turns a `Row` into a problem, and raises ValueError for a bad one. A few bad rows
            are left out with a warning. Without it, a problem is its row.
        content: gives the text by which two problems count as the same; by default, the row's
            question. Letter case and spacing make no difference.
        max_bytes: the size limit of each file, once it is decompressed.

    Raises:
        InputError: the source cannot be read, or over a tenth of a file's rows are bad.
    """
    inputs = inputs_of(source, sources.data_set_splits)
    parser = _Parser(checked_renames(fields), parse, content)
    return _load(describe(source), inputs, parser, max_bytes, is_earlier_run())


def load_text_problems(
    source: Source,
    read: Callable[[str], Iterable[T]],
    *,
    suffixes: Sequence[str],
    content: Callable[[T], str] = str,
) -> Problems[T]:
    """Reads problems in a text format of your own, and divides them as `load_problems` does.

    Args:
        source: a file or a folder, a list of them, or a mapping from split to any of those.
        read: gives the problems in a file's text, and raises `LineError` for a bad one.
        suffixes: the endings of the files to read in a folder.
        content: gives the text by which two problems count as the same.
    """
    inputs = []
    for split, named in inputs_of(source, lambda _: {}):
        files = [file for location in named for file in _text_files(location, suffixes)]
        inputs.append((split, tuple(files)))
    problems = {file: _read_text(file, read) for _, files in inputs for file in files}

    listings = []
    for file, listed in problems.items():
        places = [Place("problem", number + 1) for number in range(len(listed))]
        listings.append(Listing(file.name, places))
    keyed: dict[Input, list[Keyed[T]]] = {file: [] for file in problems}
    for file, origins in zip(problems, origins_of(listings), strict=True):
        for problem, origin in zip(problems[file], origins, strict=True):
            # Not `_key`: on a board, the number of spaces matters.
            key = derive_seed("content", content(problem))
            keyed[file].append(Keyed(key, problem, origin._replace(question=str(key))))
    return split_problems(describe(source), _by_split(tuple(inputs), keyed))


def _text_files(location: Input, suffixes: Sequence[str]) -> list[Input]:
    """A file itself, or a folder's files that have one of the `suffixes`."""
    location.options.require_only(("encoding",), location.name, "this format")
    folder = Path(location.name)
    if not folder.is_dir():
        return [location]
    endings = tuple(suffix + zipped for suffix in suffixes for zipped in ("", ".gz"))
    paths = [path for path in _visible_files(folder) if path.name.lower().endswith(endings)]
    if not paths:
        raise InputError(f"The folder {location.name} holds no {' or '.join(suffixes)} files.")
    return [Input(str(path), (), location.options) for path in paths]


def _read_text(file: Input, read: Callable[[str], Iterable[T]]) -> list[T]:
    path = Path(file.name)
    with _naming(file.name):
        text = decode(read_bytes(path, MAX_TEXT_BYTES), path, file.options.encoding)
        return _not_empty(file.name, list(read(text)))


def _by_split(inputs: Inputs, by_file: Mapping[Input, list[T]]) -> dict[Split, list[T]]:
    return {split: [item for file in files for item in by_file[file]] for split, files in inputs}


class _Parser(NamedTuple):
    """Turns rows into problems, with the arguments of `load_problems`. It is also a cache key."""

    renames: Renames
    parse: Callable[[Row], Any] | None
    content: Callable[[Any], str] | None

    def problems(self, file: Input, rows: list[Row], origins: list[Origin]) -> list[Keyed[Any]]:
        """Returns the problems of a file's usable rows, and reports the other rows."""
        reasons: dict[int, str] = {}  # why a row cannot be used, by its index
        prepared: dict[int, Row] = {}
        for index, row in enumerate(rows):
            try:
                _check_depth(row)
                prepared[index] = renamed(row, self.renames)
            except _ROW_ERRORS as error:
                reasons[index] = _reason(error, row)

        table = Table(list(prepared.values()))
        material_of = material_finder(table.rows)
        usable = []
        for index, row in prepared.items():
            try:
                problem = self.parse(table.copy_of(row)) if self.parse else row
                text = self.content(problem) if self.content else _content(row)
                origin = origins[index]._replace(question=text, material=material_of(row))
                usable.append(Keyed(_key(text), problem, origin))
            except FileError as error:
                raise InputError(f"{origins[index].place}: {error}") from error
            except _ROW_ERRORS as error:
                reasons[index] = _reason(error, row)

        faults = [(origins[index].place, reasons[index]) for index in sorted(reasons)]
        report_unusable(file.name, len(rows), faults, file.stamp)
        if self.content:
            return usable
        usable_rows = [row for index, row in prepared.items() if index not in reasons]
        return with_questions(usable, row_questions(usable_rows))


@lru_cache(maxsize=8)
def _load(
    description: str, inputs: Inputs, parser: _Parser, max_bytes: int, is_earlier: bool
) -> Problems[Any]:
    listings = {}
    rows = {}
    for _, files in inputs:
        for file in files:
            listings[file], rows[file] = _rows(file, max_bytes, is_earlier)
    problems = {}
    for file, origins in zip(listings, origins_of(list(listings.values())), strict=True):
        problems[file] = parser.problems(file, rows[file], origins)
    left_out = sum(len(rows[file]) - len(problems[file]) for file in problems)
    given = _by_split(inputs, problems)
    return split_problems(description, given if is_earlier else by_question(given), left_out)


# This has a cache of its own, since that of `_load` misses for each new lambda or bound method.
@lru_cache(maxsize=8)
def _rows(file: Input, max_bytes: int, is_earlier: bool) -> tuple[Listing, list[Row]]:
    """Reads one file or data set. `is_earlier` is only part of the cache's key."""
    with _naming(file.name):
        if sources.is_data_set(file.name):
            file.options.require_only(("ignore",), file.name, "a data set")
            reader = sources.data_set_rows(file.name, file.stamp, max_bytes)
            folder = Path()
        else:
            reader = file_rows(Path(file.name), max_bytes, file.options)
            folder = Path(file.name).absolute().parent
        placed = _not_empty(file.name, list(islice(reader, MAX_ROWS + 1)))
    if len(placed) > MAX_ROWS:
        raise too_many_rows(file.name)
    for place, value in placed:
        if not isinstance(value, dict) or not value:
            raise InputError(
                f"{file.name}, {place}: expected an object with fields, not {reprlib.repr(value)}."
            )
    values = _without_ignored([value for _, value in placed], file)
    rows = [Row.of(value) for value in values]
    for row in rows:
        row.folder = folder
    return Listing(file.name, [place for place, _ in placed], own_ids(rows)), rows


def _without_ignored(values: list[dict[str, Any]], file: Input) -> list[dict[str, Any]]:
    """The rows without the columns of the option `ignore`, which the file must have."""
    if not file.options.ignore:
        return values
    ignored = set(map(fold, file.options.ignore))
    names = {fold(name) for value in values for name in value}
    if unknown := ignored - names:
        name = min(unknown)
        raise InputError(f"{file.name}: there is no column '{name}' to ignore. {suggest(name, names)}")
    return [{key: value[key] for key in value if fold(key) not in ignored} for value in values]


def _check_depth(row: Row) -> None:
    """Refuses a row that could not be copied, printed or sent without running out of stack."""
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        cells: list[Any] = []
        for container in level:
            cells += container.values() if isinstance(container, dict) else container
        level = [cell for cell in cells if isinstance(cell, dict | list)]
        if not level:
            return
    raise ValueError(f"its lists and objects are nested more than {MAX_DEPTH} deep, the limit.")


def _visible_files(folder: Path) -> list[Path]:
    """Returns a folder's files, without hidden ones such as `._a.txt` and `.ipynb_checkpoints`."""
    files = filter(Path.is_file, sorted(folder.rglob("*")))
    return [path for path in files if not any(part[0] == "." for part in path.relative_to(folder).parts)]


def _content(row: Row) -> str:
    """The row without its ids."""
    names = [name for name in row if not _ID_COLUMN.fullmatch(name)] or list(row)
    return json.dumps({name: _plain(row[name]) for name in sorted(names)}, default=str)


def _plain(value: Any) -> Any:
    """Normalizes a value, so that 12 in JSON and '12 ' in CSV are the same content."""
    return " ".join(str(value).split()) if isinstance(value, str | int | float) else value


def _key(content: str) -> int:
    return derive_seed("content", " ".join(content.split()))


def _reason(error: Exception, row: Row) -> str:
    if isinstance(error, KeyError):
        name = error.args[0] if error.args else ""
        advice = f"Map another name to it with 'fields', as in {{{name}: COLUMN}}"
        return f"no field '{name}'; the row has {', '.join(row)}. {advice}."
    return str(error) if isinstance(error, ValueError | TypeError) else f"{type(error).__name__}: {error}"


def _not_empty(name: str, problems: list[T]) -> list[T]:
    if not problems:
        raise InputError(f"{name} holds no problems.")
    return problems


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Turns a `LineError` into an InputError that names the file."""
    try:
        yield
    except LineError as error:
        raise InputError(f"{name}, {error}") from error


def report_unusable(source: str, total: int, faults: Sequence[tuple[str, str]], version: object = ()) -> None:
    """Warns that some of `total` rows are left out, or raises InputError if over a tenth are.

    A fault is a place, such as "line 12" or an `Origin.place`, and a reason. The same warning is
    given once in a process, and again only for another `version` of the source.
    """
    if not faults:
        return
    named = [(place.removeprefix(f"{source}, "), why.rstrip(".")) for place, why in faults[:_NAMED_PLACES]]
    places = "; ".join(place for place, _ in named)
    if len(faults) > len(named):
        places += f"; and {len(faults) - len(named):,} more"
    are_many = len(faults) * _ONE_IN > total
    if are_many and not (len(faults) < total and tolerated("a file may have many unusable rows")):
        place, why = named[0]
        advice = f"Mend or remove them: {places}."
        if len(faults) == total > 1:  # then the layout is at fault, and not the rows
            advice = "If a field was read from the wrong column, name the right one in 'fields'."
        raise InputError(
            f"{source}, {place}: {why}. {len(faults):,} of {total:,} rows cannot be used, "
            f"and at most 1 in {_ONE_IN} is left out. {advice}"
        )
    first_places: dict[str, str] = {}
    for place, why in named:
        first_places.setdefault(why, place)
    reasons = [f"At {place}: {why}." for why, place in first_places.items()]
    summary = f"{source}: left out {len(faults):,} of {total:,} rows as unusable ({places})."
    warn_once(" ".join([summary, *reasons[:_NAMED_REASONS]]), version)
