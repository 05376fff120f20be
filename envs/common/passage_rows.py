"""Finds the text that a question is about, which SQuAD, BoolQ and others keep in a column."""

import re
from collections.abc import Mapping
from typing import Any

from marl_llm.problems import Row, decode_cell, is_missing, tolerated

_PASSAGE_NAME = re.compile(
    r"(?:\w+_)?(?:passage|story)|passages|contexts?|article|paragraphs?|narrative|premise"
    r"|scenario|dialogue|document|table|pre_text|post_text"
)
# Long texts under these names are worked answers, other wordings or remarks.
_NO_PASSAGE_NAME = re.compile(
    r"answer|solution|rationale|expl|^exp$|reason|think|thought|cot|step|analy|deriv|proof|hint"
    r"|lecture|fact|support|evidence|respon|output|completion|generat|predict|reference|rubric"
    r"|feedback|comment|note|question|problem|prompt|query|instruction|system|messages|ctx|code"
    r"|program|option|choice|ending|alias|target|distractor|source|meta"
)
# Even a short text under these names may be a passage, but it may also be a worked answer.
_UNCLEAR_NAMES = ("text", "content", "background", "setup", "documents", "sentences")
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
    """Returns, by column, the texts that `question` lacks and that may be passages.

    Under an unknown name, that is prose which comes before the answer's column, or holds it.
    """
    unread = {}
    is_past_answer = False
    for name, cell in row.items():
        is_past_answer |= name in ("answer", "answers", "label", "target")
        if not _is_text(cell) or _NO_PASSAGE_NAME.search(name) or name in row.mapped:
            continue
        text = _as_text(decode_cell(cell))
        if all(line in question for line in text.splitlines()) or question in text:
            continue
        is_working = _holds(text[-len(answer) - 20 :], answer)  # which ends in the answer
        may_be_needed = not is_working and (not is_past_answer or _holds(text, answer))
        has_unclear_name = name in _UNCLEAR_NAMES and len(text.split()) > 2
        if has_unclear_name or (_is_prose(text) and may_be_needed):
            unread[name] = text
    return unread


def _is_text(cell: Any) -> bool:
    return all(isinstance(part, str) for part in (cell if isinstance(cell, list) else [cell]))


def _is_prose(text: str) -> bool:
    if len(text.encode(errors="replace")) < _SHORTEST_PASSAGE:
        return False
    return text.count(" ") >= 10 or not text.isascii()  # and no address or base64


def _holds(text: str, answer: str) -> bool:
    return bool(re.search(rf"(?<![a-z\d]){re.escape(answer)}(?![a-z\d])", text, re.IGNORECASE))


def _as_text(value: Any) -> str:
    """Returns a cell as lines. An object's flags are left out, since they may mark the answer."""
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
