"""Finds the options and pictures in a file's rows, so that a check can see if prompts show them.

It knows no data set's layout. It goes by the shape of the cells, and so finds what a reader has missed.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from marl_llm.problems.fields import Row, decode_cell, fold, holds_picture, spread

Material = tuple[tuple[str, tuple[str, ...] | None], ...]  # as in `Origin.material`

_SAMPLE = 64
_LONGEST_OPTION = 500  # characters
_OPTIONS_NAME = re.compile(
    r"(?<![a-z])(?:choices?|options?|alternatives?|distractors?|(?:incorrect|wrong|possible)[ _]answers?)"
    r"(?:(?![a-z])|[a-j]$)"
)
_ANSWER_NAME = re.compile(r"answer\w*|label|gold|key|target|correct\w*|solution|(?:\w+\.)?ground_truth")
# These may well hold the answer among other things, and must stay hidden.
_HIDDEN_NAME = re.compile(
    r"answers|alias|accept|valid|correct(?<!incorrect)|right|gold|target|label|solution|output|test|step"
    r"|support|evidence|entit|title|context|keyword|predict|generat|response|score|table|^n(?:um)?_|^is_"
)
_LABEL_KEYS = ("label", "key", "id", "role")  # of an option that is an object
_NUMBERED = re.compile(r"(.*?)(?:[ _]?\d|(?:^|[ _])[a-j])")


def material_finder(rows: Sequence[Row]) -> Callable[[Row], Material]:
    """Looks at a sample of a file's `rows`. Returns a function that gives any row's material."""
    sample = [_columns(row) for row in spread(rows, _SAMPLE)]
    names = list(dict.fromkeys(name for columns in sample for name in columns))
    pictures = [name for name in names if any(holds_picture(columns.get(name)) for columns in sample)]
    others = [name for name in names if name not in pictures and not _HIDDEN_NAME.search(name)]
    groups = _groups(others)
    options = [group for group in groups if _are_options(group, sample)]
    lettered = None if options else _column_of_letters(sample, groups)

    def material(row: Row) -> Material:
        if not (pictures or options or lettered):
            return ()
        columns = _columns(row)
        parts: list[tuple[str, tuple[str, ...] | None]] = []
        for name in pictures:
            if holds_picture(columns.get(name)):
                parts.append((f"the picture in '{name}'", None))
        for group in options:
            if texts := _texts(group, columns):
                parts.append((f"the options in {', '.join(map(repr, group))}", texts))
        if lettered:
            parts.append((f"options for the letter in '{lettered}'", ("A", "B")))
        return tuple(parts)

    return material


def _columns(row: Row) -> dict[str, Any]:
    """The row's cells, and those of objects in it, as `extra_info.options`."""
    columns = {}
    for name, cell in row.items():
        # Python would join the items of NumPy's `['a' 'b']` into one.
        value = decode_cell(cell) if _is_short(cell) and "' '" not in cell else cell
        columns[name] = value
        if isinstance(value, Mapping) and not _is_labelled(value):
            columns |= {f"{name}.{fold(key)}": inner for key, inner in value.items()}
            del columns[name]
    return columns


def _is_short(cell: Any) -> bool:
    return isinstance(cell, str) and len(cell) <= 26 * _LONGEST_OPTION


def _is_labelled(value: Mapping[Any, Any]) -> bool:
    """Whether an object lists options, as `{A: ..., B: ...}` or `{label: [...], text: [...]}`."""
    return isinstance(value.get("text"), list) or all(len(str(key)) == 1 for key in value)


def _groups(names: Sequence[str]) -> list[tuple[str, ...]]:
    """The names, with those together that differ only in a last number or letter."""
    by_stem: dict[tuple[str, bool], list[str]] = {}
    for name in names:
        numbered = _NUMBERED.fullmatch(name)
        stem = numbered[1] if numbered else name
        by_stem.setdefault((stem, bool(numbered)), []).append(name)
    return [tuple(group) for group in by_stem.values()]


def _are_options(group: Sequence[str], sample: Sequence[Mapping[str, Any]]) -> bool:
    """Whether these columns are named like options, or nearly every answer picks one of them."""
    listed = [_texts(group, columns) for columns in sample]
    if _OPTIONS_NAME.search(group[0]):
        return any(len(texts) > 1 or re.search(r"[|;,\n]|' '", "".join(texts)) for texts in listed)
    # In a few rows, a small answer beside a list of numbers may be chance.
    is_long = len(sample) >= 10
    fewest = 2 if len(group) == 2 and is_long else 3
    picking = 0
    for columns, texts in zip(sample, listed, strict=True):
        if len(set(texts)) >= fewest and _picks_one(_answers(columns, group), texts, is_long):
            picking += 1
    return picking >= 0.9 * len(sample) and not _ANSWER_NAME.fullmatch(group[0])


def _picks_one(answers: Mapping[str, str], texts: Sequence[str], among_numbers: bool) -> bool:
    """Whether an answer is the place of one of the `texts`, or is one of them and a word."""
    places = set(map(str, range(len(texts) + 1)))
    if any(re.search(r"[^\W\d]", text) for text in texts):
        return not places.union(texts).isdisjoint(answers.values())
    return among_numbers and not places.isdisjoint(answers.values())


def _column_of_letters(sample: Sequence[Mapping[str, Any]], groups: Sequence[Sequence[str]]) -> str | None:
    """The column of answers, if they are the letters of options."""
    has_lists = any(len(_texts(group, sample[0])) > 2 for group in groups)
    if len(sample) < 5 and not has_lists:  # a few letters may be chance
        return None
    for name in _answers(sample[0]):
        cells = [str(columns.get(name)) for columns in sample]
        letters = [cell for cell in cells if re.fullmatch(r"\(?[A-J]\)?", cell)]
        if len(letters) >= 0.9 * len(sample):
            return name
    return None


def _answers(columns: Mapping[str, Any], besides: Sequence[str] = ()) -> dict[str, str]:
    """The cells that may be a row's answer, as text."""
    return {
        name: str(cell)
        for name, cell in columns.items()
        if _ANSWER_NAME.fullmatch(name) and isinstance(cell, str | int) and name not in besides
    }


def _texts(group: Sequence[str], columns: Mapping[str, Any]) -> tuple[str, ...]:
    """The texts in these columns. Empty if they are too many or too long to be options."""
    texts = tuple(text for name in group for text in _leaves(columns.get(name)))
    fit = len(texts) <= 26 and all(len(text) <= _LONGEST_OPTION for text in texts)
    return texts if fit else ()


def _leaves(cell: Any) -> list[str]:
    if isinstance(cell, Mapping):
        cell = [value for key, value in cell.items() if fold(key) not in _LABEL_KEYS]
    if isinstance(cell, list):
        return [text for item in cell for text in _leaves(item)]
    is_text = isinstance(cell, str | int | float) and not isinstance(cell, bool) and cell == cell
    return [str(cell).strip()] if is_text and str(cell).strip() else []
