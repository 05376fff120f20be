"""Reads CSV and TSV as spreadsheets save them. Every value is text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from marl_llm.problems.fields import is_missing
from marl_llm.problems.sources import DecimalMark, Place, ReadOptions
from marl_llm.problems.text import MAX_ROWS, FileError, LineError, log, too_many_rows

_NUMBER = r"[-+\u2212]?[$€£]? ?(?:[1-9]\d{{0,2}}(?:[{thousands}' \xa0\u202f]\d{{3}})+|\d+)(?:[{mark}]\d+)?"
_SUFFIX = r"(?:[eE][-+]?\d+)?(?:\s?[%$€£])?"
_NUMBERS: dict[DecimalMark, re.Pattern[str]] = {
    "point": re.compile(_NUMBER.format(thousands=",", mark=".") + _SUFFIX),
    "comma": re.compile(_NUMBER.format(thousands=".", mark=",") + _SUFFIX),
}
_ADVICE = "Name the decimal mark: {path: FILE, decimal: comma} or {path: FILE, decimal: point}."
_DIGITS = r"[$€£]? ?\d[\d.,' \xa0\u202f]*(?:\s?[%$€£])?"
_ACCOUNTING = re.compile(rf"[$€£]? ?\(({_DIGITS})\)|({_DIGITS})-")


class AmbiguousCell(str):
    """A cell such as `1.200`, as written. It is a fault only if it is read as a number."""

    error = ""


class DecimalComma(str):
    """A cell such as `1,5`, as written, in a column that is known to have decimal commas."""


def with_point(cell: str, mark: DecimalMark) -> str:
    """Returns a number as Python writes it. Any other cell is unchanged."""
    if not _NUMBERS[mark].fullmatch(cell):
        return cell
    digits = re.sub(r"(?<=\d)['\s](?=\d)", "", cell)
    return digits.replace(".", "").replace(",", ".") if mark == "comma" else digits.replace(",", "")


def number_text(cell: str) -> str:
    """Returns a table's cell with a decimal point, if its column was found to have decimal commas.

    Args:
        cell: a value of a `Row` that is to be read as a number.

    Raises:
        ValueError: the cell, such as `1.200`, is ambiguous in its file.
    """
    if isinstance(cell, AmbiguousCell):
        raise FileError(cell.error)
    return with_point(cell, "comma") if isinstance(cell, DecimalComma) else cell


def read_column(cells: list[str], options: ReadOptions, semicolons: bool) -> list[str]:
    """Applies the options to a column, and marks what they leave open for `number_text`."""
    if options.accounting:
        cells = list(map(_with_minus, cells))
    if options.decimal:
        cells = [with_point(cell, options.decimal) for cell in cells]
    else:
        cells = _with_marks(cells, semicolons)
    return _with_doubtful_signs(cells) if options.accounting is None else cells


def _with_minus(cell: str) -> str:
    """Returns `-5` for `(5)` and `5-`. Any other cell is unchanged."""
    negative = _ACCOUNTING.fullmatch(cell)
    return f"-{negative[1] or negative[2]}" if negative else cell


def _with_doubtful_signs(cells: list[str]) -> list[str]:
    """Marks `(5)` and `5-`, which may be -5. Among formulas or pairs they are what they seem."""
    if not any(cell.endswith((")", "-")) for cell in cells):
        return cells
    signed = list(map(_with_minus, cells))
    if not all(_marks_of(cell) for cell in signed if not is_missing(cell)):
        return cells
    advice = "Say which: {path: FILE, accounting: true} or {path: FILE, accounting: false}."
    marked: list[str] = []
    for cell, number in zip(cells, signed, strict=True):
        if number != cell and "point" in _marks_of(number):  # `(1,2)` is a pair
            marked.append(_ambiguous(cell, f"{number} or stand as written", advice))
        else:
            marked.append(cell)
    return marked


def _with_marks(cells: list[str], semicolons: bool) -> list[str]:
    """Returns a column in which each cell's type tells `number_text` its decimal mark.

    Spreadsheets write semicolons where the decimal mark is a comma. In other tables a number is
    in doubt only if its column looks like one of decimal commas.
    """
    fitting = list(map(_marks_of, cells))
    shown = {mark for marks in fitting if len(marks) == 1 for mark in marks}  # beyond doubt
    no_numbers = (cell for cell, marks in zip(cells, fitting, strict=True) if not marks)
    only_numbers = all(map(is_missing, no_numbers))
    has_commas = shown == {"comma"} and only_numbers
    if shown == {"point"} or not (semicolons or has_commas):
        return cells
    marked: list[str] = []
    for cell, marks in zip(cells, fitting, strict=True):
        if "comma" not in marks or not re.search("[.,]", cell):
            marked.append(cell)
        elif semicolons and has_commas and ("," in cell or len(marks) == 1):
            marked.append(DecimalComma(cell))
        else:
            other = with_point(cell, "point") if "point" in marks else "a list"
            marked.append(_ambiguous(cell, f"{with_point(cell, 'comma')} or {other}", _ADVICE))
    return marked


def _marks_of(cell: str) -> set[DecimalMark]:
    """The decimal marks with which `cell` is a number."""
    return {mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(cell)}


def _ambiguous(cell: str, readings: str, advice: str) -> AmbiguousCell:
    marked = AmbiguousCell(cell)
    marked.error = f"'{cell}' is ambiguous: it may be {readings}. {advice}"
    return marked


class Record(NamedTuple):
    line: int  # on which it begins
    cells: list[str]


# A cell may hold a program's tests. The file's size is bounded already.
csv.field_size_limit(2**31 - 1)
_DELIMITERS = "\t;,|"  # in order of preference, since a column's name often holds a comma
_MAX_TITLES = 5
_TOTAL = re.compile(r"(?i)(?:grand )?totals?:?")
_QUOTES = {"double": '"', "single": "'", "none": None}
# A whole cell in quotes, or else (captured) a cell that only begins with a quoted word.
_TSV_CELL = re.compile(r'(?<![^\t\n]) *(?:"(?:[^"]++|"")*+"(?![^\t\n])|("[^"\t\n]+" *[^"\t\n ][^\t\n]*))')


def table_rows(text: str, path: Path, options: ReadOptions) -> Iterator[tuple[Place, dict[str, str]]]:
    """Yields a table's rows with their places. Whatever `options` leaves open is detected."""
    skipped = (options.header_line or 1) - 1
    text = "".join(text.split("\n", skipped)[skipped:])
    if hint := re.match(r"(?i)sep=(.)\n", text):  # Excel's declaration
        text = text[hint.end() :]
        skipped += 1
    delimiter = options.delimiter or (hint[1] if hint else _sniff_delimiter(text))
    records = _records(text, skipped, delimiter, options.quoting)
    if not (options.header_line or options.columns):
        records = _without_titles(records, path)
    if options.columns and not options.header_line:
        first: Record | None = Record(1, list(options.columns))
    else:
        first = next(records, None)
    if first is None:
        return
    header = _checked_header(first.line, list(options.columns or first.cells))
    body = list(islice(_body(records, header, delimiter, path), MAX_ROWS + 1))
    if len(body) > MAX_ROWS:
        raise too_many_rows(path)
    if len(body) > 1 and _TOTAL.fullmatch(body[-1].cells[0].strip()):
        totals = body.pop()
        log.warning("%s, line %d: skipped a row of totals.", path, totals.line)

    columns = {}
    for index, name in enumerate(header):
        if name:
            cells = [record.cells[index].rstrip(" ") for record in body]
            columns[name] = read_column(cells, options, semicolons=delimiter == ";")
    for number, record in enumerate(body):
        yield Place("line", record.line), {name: column[number] for name, column in columns.items()}


def _sniff_delimiter(text: str) -> str:
    """Detects the delimiter in the first line that has one. Prose or code below would mislead."""
    filled = (line[0][:1000] for line in re.finditer(r"(?m)^ *\S.*|^\t.*", text))
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    for line in islice(filled, _MAX_TITLES + 1):
        if set(line) & set(_DELIMITERS):
            return sniffer.sniff(line, _DELIMITERS).delimiter
    return ","


def _records(text: str, skipped: int, delimiter: str, quoting: str | None) -> Iterator[Record]:
    """The records that are not blank."""
    if delimiter == "\t" and quoting is None:
        text = _TSV_CELL.sub(_keep_quotes, text)
    quote = _QUOTES[quoting or "double"]
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True
    )
    line = skipped + 1
    try:
        for cells in reader:
            if _trimmed(cells):
                yield Record(line, cells)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        advice = 'Close every quote and write one in text as "", or give {path: FILE, quoting: none}.'
        raise LineError(line, f"not valid CSV ({error}). {advice}") from error


def _keep_quotes(cell: re.Match[str]) -> str:
    """Escapes a cell such as `"Hamlet" has 5 acts`, since most programs write TSV unquoted."""
    return '"' + cell[1].replace('"', '""') + '"' if cell[1] else cell[0]


def _without_titles(records: Iterator[Record], path: Path) -> Iterator[Record]:
    """Skips titles: records of one cell above a header and a row of several."""
    start = list(islice(records, _MAX_TITLES + 2))
    is_wide = [len(_trimmed(record.cells)) > 1 for record in start[:-1]]
    titles = is_wide.index(True) if any(is_wide) else 0
    if any(len(cells) == 1 for _, cells in start[titles:]):
        titles = 0
    for line, cells in start[:titles]:
        log.warning("%s, line %d: taken as a title above the header: %.60r", path, line, cells[0])
    return chain(start[titles:], records)


def _body(records: Iterator[Record], header: list[str], delimiter: str, path: Path) -> Iterator[Record]:
    for line, cells in records:
        if len(cells) < len(_trimmed(header)) or len(_trimmed(cells)) > len(header):
            advice = (
                f"Put a value that holds {delimiter!r} in double quotes."
                if len(cells) > len(header)
                else f"Write a {delimiter!r} for each empty cell, and quote a value with a line break."
            )
            raise LineError(
                line,
                f"the header has {len(header)} columns and this row {len(cells)}. {advice} "
                "If the delimiter or the header is another, give {path: FILE, delimiter: D, header_line: N}.",
            )
        if [cell.strip() for cell in cells] == header:
            log.warning("%s, line %d: skipped a repeat of the header.", path, line)
            continue
        # A nameless first column is the index that pandas writes.
        named_cells = zip(header[1:], cells[1:], strict=False)
        if any(cell.strip() and not name for name, cell in named_cells):
            raise LineError(line, "a value stands in a column that the header does not name.")
        yield Record(line, cells)


def _checked_header(line: int, cells: list[str]) -> list[str]:
    header = [cell.strip() for cell in cells]
    for name, count in Counter(header).items():
        if name and count > 1:
            raise LineError(line, f"the header names '{name}' {count} times. Rename one column.")
    return header


def _trimmed(cells: list[str]) -> list[str]:
    """The cells without the empty ones at the end."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]
