"""Finds the text that a question is about, which SQuAD, BoolQ, RACE and their kin keep in a column apart."""

import re
from collections.abc import Mapping
from typing import Any

from marl_llm.problems import Row, decode_cell, is_missing, tolerated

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
    return [] if texts and tolerated("no prompt shows a passage") else texts


def with_passages(row: Row, question: str) -> str:
    """Returns the question after those of the row's passages that it does not hold already."""
    missing = [text for text in passages(row) if text not in question]
    return "\n\n".join([*dict.fromkeys(missing), question])


def unread_passages(row: Row, question: str, answer: str) -> dict[str, str]:
    """Returns by column the prose that `question` lacks, and that comes before the answer or holds it."""
    unread = {}
    is_past_answer = False
    for name, text in row.items():
        is_past_answer |= name in ("answer", "answers", "label", "target")
        if not _is_prose(text) or _NO_PASSAGE_NAME.search(name) or name in row.mapped:
            continue
        is_shown = text.strip() in question or question in text
        is_working = _holds(text[-len(answer) - 20 :], answer)  # which ends in the answer
        if not is_shown and not is_working and (not is_past_answer or _holds(text, answer)):
            unread[name] = text
    return unread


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
