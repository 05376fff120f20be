"""Finds the text that a question is about, which SQuAD, BoolQ, RACE and their kin keep in a column apart."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from marl_llm.problems import FileError, Row, decode_cell, is_missing, spread, tolerated

_PASSAGE_NAME = re.compile(
    r"(?:\w+_)?(?:passage|story)|passages|contexts?|article|paragraphs?|narrative|premise|scenario|dialogue"
    r"|document|table|pre_text|post_text"
)
# Long texts under these names are worked answers, other wordings or remarks.
_NO_PASSAGE_NAME = re.compile(
    r"answer|solution|rationale|expl|^exp$|reason|think|thought|cot|step|analy|deriv|proof|hint|lecture|fact"
    r"|support|evidence|respon|output|completion|generat|predict|reference|rubric|feedback|comment|note"
    r"|question|problem|prompt|query|instruction|system|messages|ctx|code|program|option|choice|source|meta"
)
_SHORTEST_PASSAGE = 100  # bytes, so that a Chinese character counts about as much as a short word
_SAMPLE = 48


def passages(row: Row) -> list[str]:
    """Returns the texts that a row's question is about."""
    if "passage" in row.mapped:
        names = ["passage"]
    else:
        names = [name for name in row if _PASSAGE_NAME.fullmatch(name)]
        if "text" in row and "question" in row and "options" in row:  # LogiQA 2's name for it
            names.append("text")
        if "lecture" in row and "hint" in row:  # ScienceQA's
            names.append("hint")
    texts = [text for name in names if (text := _as_text(decode_cell(row[name])))]
    return [] if texts and tolerated("no prompt shows a row's passage") else texts


def with_passages(row: Row, question: str) -> str:
    """Returns the question after those of the row's passages that it does not hold already."""
    missing = [text for text in passages(row) if text not in question]
    return "\n\n".join([*dict.fromkeys(missing), question])


def refuse_unread_passages(rows: Sequence[Row], read: Callable[[Row], tuple[str, str]]) -> None:
    """Raises FileError if most of `rows` seem to have a passage in a column whose name does not say so.

    Args:
        rows: those of one file.
        read: gives a row's question, as it is shown, and its answer.
    """
    sample = spread(rows, _SAMPLE)
    texts: dict[str, set[str]] = {}
    counts: Counter[str] = Counter()
    for row in sample:
        try:
            question, answer = read(row)
        except (ValueError, LookupError, TypeError):  # the row is named when it is parsed
            continue
        for name in _unread_columns(row, question, answer):
            texts.setdefault(name, set()).add(row[name])
            counts[name] += 1
    for name, count in counts.items():
        is_fixed = count > 1 and len(texts[name]) == 1  # such as a licence
        if 2 * count > len(sample) and not is_fixed and not tolerated("no prompt shows a row's passage"):
            raise FileError(
                f"no prompt shows the text in '{name}'. If the questions are about it, give "
                f"fields: {{passage: {name}}}. If not, drop it: {{path: FILE, ignore: [{name}]}}."
            )


def _unread_columns(row: Row, question: str, answer: str) -> list[str]:
    """The columns of prose that `question` lacks, and that come before the answer or hold it."""
    names = []
    is_past_answer = False
    for name, text in row.items():
        is_past_answer |= name in ("answer", "answers", "label", "target")
        if not _is_prose(text) or _NO_PASSAGE_NAME.search(name) or name in row.mapped:
            continue
        is_shown = text.strip() in question or question in text
        is_working = _holds(text[-len(answer) - 20 :], answer)  # which ends in the answer
        if not is_shown and not is_working and (not is_past_answer or _holds(text, answer)):
            names.append(name)
    return names


def _is_prose(cell: Any) -> bool:
    if not isinstance(cell, str) or len(cell.encode(errors="replace")) < _SHORTEST_PASSAGE:
        return False
    return cell.count(" ") >= 10 or not cell.isascii()  # and no address or base64


def _holds(text: str, answer: str) -> bool:
    return bool(re.search(rf"(?<![a-z\d]){re.escape(answer)}(?![a-z\d])", text, re.IGNORECASE))


def _as_text(value: Any) -> str:
    """A cell as lines of text. Of an object only the texts are kept, since its flags may mark the answer."""
    if isinstance(value, Mapping):
        parts = [part for part in value.values() if isinstance(part, str | list | Mapping)]
        is_table = all(isinstance(part, list) for part in parts) and len(set(map(len, parts))) == 1
        if not is_table:
            return "\n".join(filter(None, map(_as_text, parts)))
        value = [list(line) for line in zip(*parts, strict=True)]
    if isinstance(value, list):
        return "\n".join(filter(None, map(_as_line, value)))
    return "" if is_missing(value) or isinstance(value, bool | bytes) else str(value).strip()


def _as_line(value: Any) -> str:
    """An entry of a list, such as a table's row, or a title with its sentences."""
    cells = map(_as_text, value if isinstance(value, list) else [value])
    return " | ".join(cells)
