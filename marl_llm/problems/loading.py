"""Loads problem files and data sets as `Problems`. Tables are read again only when they change."""

import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from marl_llm.env.splits import is_earlier_run
from marl_llm.errors import InputError, suggest
from marl_llm.problems import sources
from marl_llm.problems.fields import Fields, Renames, Row, Table, checked_renames, fold, renamed
from marl_llm.problems.material import material_finder
from marl_llm.problems.origins import Listing, Place, origins_of, own_ids
from marl_llm.problems.rows import file_rows
from marl_llm.problems.sources import Input, Inputs, Source, data_set_splits, describe, inputs_of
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
    earlier_encoding,
    read_bytes,
    tolerated,
    too_many_rows,
    warn_once,
)
from marl_llm.types import Origin
from marl_llm.utils.seeding import derive_seed

_ONE_IN = 10  # a few is at most one row in this many
_NAMED_PLACES = 50
_NAMED_REASONS = 5


def report_unusable(source: str, total: int, faults: Sequence[tuple[str, str]], version: object = ()) -> None:
    """Warns that these of `total` rows are left out, or raises InputError if they are more than a tenth.

    A fault is a place, such as "line 12" or an `Origin.place`, and a reason. The same warning is given
    once in a process, and again only for another `version` of the source.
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
    reasons = " ".join(f"At {place}: {why}." for why, place in list(first_places.items())[:_NAMED_REASONS])
    warn_once(
        f"{source}: left out {len(faults):,} of {total:,} rows as unusable ({places}). {reasons}", version
    )


T = TypeVar("T")

MAX_TEXT_BYTES = 16 * 2**20
MAX_DEPTH = 100  # of lists and objects within each other
_LABEL = re.compile(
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
        source: a JSON Lines, JSON, CSV, TSV or Parquet file, a data set such as `hf:NAME`, a mapping with a
            `path` and options for reading it, a list of those, or a mapping from split to any of them.
        fields: maps our name of a field to the file's, or to several that are joined.
        parse: turns a `Row` into a problem, and raises ValueError for a bad one. A few bad rows are left out
            with a warning. Without it, a problem is its row.
        content: gives the text by which two problems count as the same; by default, the row's question.
            Letter case and spacing make no difference.
        max_bytes: the size limit of each file, once it is decompressed.

    Raises:
        InputError: the source cannot be read, or over a tenth of a file's rows are bad.
    """
    inputs = inputs_of(source, data_set_splits)
    renames = checked_renames(fields)
    return _load(describe(source), inputs, renames, parse, content, max_bytes, is_earlier_run())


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

    def files(one: Input) -> list[Input]:
        one.options.require_only(("encoding",), one.name, "this format")
        if not Path(one.name).is_dir():
            return [one]
        endings = tuple(suffix + zipped for suffix in suffixes for zipped in ("", ".gz"))
        paths = [path for path in _visible_files(Path(one.name)) if path.name.lower().endswith(endings)]
        if not paths:
            raise InputError(f"The folder {one.name} holds no {' or '.join(suffixes)} files.")
        return [Input(str(path), (), one.options) for path in paths]

    def problems(one: Input) -> list[T]:
        path = Path(one.name)
        with _naming(one.name):
            data = read_bytes(path, MAX_TEXT_BYTES)
            text = decode(data, path, one.options.encoding or earlier_encoding(data))
            return _not_empty(one.name, list(read(text)))

    named = inputs_of(source, lambda one: {})
    inputs = {split: [file for one in ones for file in files(one)] for split, ones in named}
    found = {one: problems(one) for ones in inputs.values() for one in ones}
    listings = [Listing(one.name, [Place("problem", n + 1) for n in range(len(found[one]))]) for one in found]
    origins = dict(zip(found, origins_of(listings), strict=True))
    given = {
        # Not `_key`: on a board, the number of spaces matters.
        split: [
            Keyed(
                key := derive_seed("content", content(problem)), problem, origin._replace(question=str(key))
            )
            for one in ones
            for problem, origin in zip(found[one], origins[one], strict=True)
        ]
        for split, ones in inputs.items()
    }
    return split_problems(describe(source), given)


@lru_cache(maxsize=8)
def _load(
    description: str,
    inputs: Inputs,
    renames: Renames,
    parse: Callable[[Row], Any] | None,
    content: Callable[[Any], str] | None,
    max_bytes: int,
    is_earlier: bool,
) -> Problems[Any]:
    def problems(one: Input, origins: Sequence[Origin]) -> list[Keyed[Any]]:
        usable = []
        usable_rows = []
        faults: dict[int, tuple[str, str]] = {}  # by the row's place in `origins`
        ready: dict[int, Row] = {}
        for number, row in enumerate(rows[one]):
            try:
                _check_depth(row)
                ready[number] = renamed(row, renames)
            except _ROW_ERRORS as error:
                faults[number] = origins[number].place, _reason(error, row)
        table = Table(list(ready.values()))
        material_of = material_finder(table.rows)
        for number, row in ready.items():
            origin = origins[number]
            try:
                problem = parse(table.copy_of(row)) if parse else row
                text = content(problem) if content else _content(row)
                origin = origin._replace(question=text, material=material_of(row))
                usable.append(Keyed(_key(text), problem, origin))
                usable_rows.append(row)
            except FileError as error:
                raise InputError(f"{origin.place}: {error}") from error
            except _ROW_ERRORS as error:
                faults[number] = origin.place, _reason(error, row)
        report_unusable(one.name, len(origins), [faults[number] for number in sorted(faults)], one.stamp)
        return usable if content else with_questions(usable, row_questions(usable_rows))

    listings = {}
    rows = {}
    for one in (one for _, ones in inputs for one in ones):
        listings[one], rows[one] = _rows(one, max_bytes, is_earlier)
    origins = origins_of(list(listings.values()))
    found = {one: problems(one, own) for one, own in zip(listings, origins, strict=True)}
    given = {split: [keyed for one in ones for keyed in found[one]] for split, ones in inputs}
    left_out = sum(len(rows[one]) - len(found[one]) for one in found)
    return split_problems(description, given if is_earlier else by_question(given), left_out)


@lru_cache(maxsize=8)  # apart from _load, which misses whenever `parse` is a new lambda or bound method
def _rows(one: Input, max_bytes: int, is_earlier: bool) -> tuple[Listing, list[Row]]:
    """Reads one file or data set. `is_earlier` only keeps an earlier run's reading apart in the cache."""
    with _naming(one.name):
        if sources.is_data_set(one.name):
            one.options.require_only(("ignore",), one.name, "a data set")
            found = sources.data_set_rows(one.name, one.stamp, max_bytes)
        else:
            found = file_rows(Path(one.name), max_bytes, one.options)
        placed = _not_empty(one.name, list(islice(found, MAX_ROWS + 1)))
    if len(placed) > MAX_ROWS:
        raise too_many_rows(one.name)
    for place, value in placed:
        if not isinstance(value, dict) or not value:
            raise InputError(
                f"{one.name}, {place}: expected an object with fields, not {reprlib.repr(value)}."
            )
    rows = [Row.of(value) for value in _without_ignored([value for _, value in placed], one)]
    folder = Path() if sources.is_data_set(one.name) else Path(one.name).absolute().parent
    for row in rows:
        row.folder = folder
    return Listing(one.name, [place for place, _ in placed], own_ids(rows)), rows


def _without_ignored(values: list[dict[str, Any]], one: Input) -> list[dict[str, Any]]:
    """The rows without the columns of the option `ignore`, which the file must have."""
    if not (ignored := set(map(fold, one.options.ignore or ()))):
        return values
    names = {fold(name) for value in values for name in value}
    for name in sorted(ignored - names):
        raise InputError(f"{one.name}: there is no column '{name}' to ignore. {suggest(name, names)}")
    return [{name: cell for name, cell in value.items() if fold(name) not in ignored} for value in values]


def _check_depth(row: Row) -> None:
    """Refuses a row that could not be copied, printed or sent without running out of stack."""
    level: list[Any] = [row]
    for _ in range(MAX_DEPTH):
        cells = (cell for value in level for cell in (value.values() if isinstance(value, dict) else value))
        if not (level := [cell for cell in cells if isinstance(cell, dict | list)]):
            return
    raise ValueError(f"its lists and objects are nested more than {MAX_DEPTH} deep, the limit.")


def _visible_files(folder: Path) -> list[Path]:
    """Returns a folder's files, without hidden ones such as `._a.txt` and `.ipynb_checkpoints`."""
    files = filter(Path.is_file, sorted(folder.rglob("*")))
    return [path for path in files if not any(part[0] == "." for part in path.relative_to(folder).parts)]


def _content(row: Row) -> str:
    """The row without its ids."""
    telling = {name: row[name] for name in row if not _LABEL.fullmatch(name)} or row
    return json.dumps({name: _plain(telling[name]) for name in sorted(telling)}, default=str)


def _plain(value: Any) -> Any:
    """Normalizes a value, so that 12 in a JSON file and '12 ' in a CSV file are the same content."""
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
    try:
        yield
    except LineError as error:
        raise InputError(f"{name}, {error}") from error
