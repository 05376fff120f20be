"""Reads a table's numbers, whose decimal mark may be a comma, and whose sign may be an accountant's."""

import re

from marl_llm.problems.cells import is_missing
from marl_llm.problems.options import DecimalMark, ReadOptions
from marl_llm.problems.text import FileError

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
    """A cell such as `1,5`, as written, in a column of numbers that shows the comma to be the mark."""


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
    """Returns a column with the options applied. What they leave open is marked for `number_text`."""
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
    return [
        _ambiguous(cell, f"{number} or stand as written", advice)
        if number != cell and "point" in _marks_of(number)  # `(1,2)` is a pair
        else cell
        for cell, number in zip(cells, signed, strict=True)
    ]


def _with_marks(cells: list[str], semicolons: bool) -> list[str]:
    """Returns a column in which each cell's type tells `number_text` its decimal mark.

    Spreadsheets write semicolons where the decimal mark is a comma. In other tables a number is in doubt
    only if its column looks like one of decimal commas.
    """
    fitting = list(map(_marks_of, cells))
    shown = {mark for marks in fitting if len(marks) == 1 for mark in marks}
    only_numbers = all(marks or is_missing(cell) for cell, marks in zip(cells, fitting, strict=True))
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
