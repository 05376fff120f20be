"""When two rows ask the same question."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

_QUESTION_FIELDS = ("question", "problem", "prompt", "query", "instruction", "messages", "input")
# One question about another passage, picture or list of options is another problem.
_PART_OF_QUESTION = re.compile(
    r"body|context|passage|article|story|table|input|choices|options|(image|picture|photo|img)s?(_\w+)?"
)
# These say where a row is from, and nothing of what it asks.
_LABEL = re.compile(
    r"(\w*_)?(id|idx|index|uid|uuid|source|split|dataset|category|topic|subject|difficulty)"
    r"|__index_level_\d+__|unnamed: \d+|nr\.?|no\.|#"
)
_FEWEST_QUESTIONS = 3  # that fill all splits

_LOOKALIKES = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2212", "''\"\"--", "\u00ad\u200b\u2060\ufeff")
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[^\W\u3040-\u9fff]+|\S")


def normalized(text: str) -> str:
    """Returns the words and signs of `text`, joined by single spaces.

    Letter case, spacing, Unicode form, the shape of quotes and a final `?` or `.` make no difference.
    """
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)
    return " ".join(_WORD.findall(text.casefold())).rstrip("?.\u3002 ")


def row_questions(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the text that identifies each of a file's `rows`, for an environment that does not say.

    That is the question with its passage, options and pictures. A file that has no such column, or only a
    fixed instruction in it, is told apart by all columns but its labels.
    """
    questions = [_question(row) for row in rows]
    is_instruction = len(set(questions)) < _FEWEST_QUESTIONS <= len(rows)
    return [
        question if question and not is_instruction else _without_labels(row)
        for row, question in zip(rows, questions, strict=True)
    ]


def _question(row: Mapping[str, Any]) -> str:
    """Empty if the row has no question column."""
    main = next((name for name in _QUESTION_FIELDS if row.get(name)), None)
    if main is None:
        return ""
    parts = [name for name in sorted(row) if name != main and _PART_OF_QUESTION.fullmatch(name)]
    return " ".join(_text(row[name]) for name in (*parts, main) if row[name] is not None)


def _without_labels(row: Mapping[str, Any]) -> str:
    names = sorted(name for name in row if not _LABEL.fullmatch(name)) or sorted(row)
    return " | ".join(_text(row[name]) for name in names)


def _text(value: Any) -> str:
    """A cell as text. Of a chat, only what the user says."""
    if isinstance(value, list):
        said = [
            turn.get("content") for turn in value if isinstance(turn, dict) and turn.get("role") == "user"
        ]
        return " ".join(map(_text, said or value))
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True, ensure_ascii=False, default=_text)
    if isinstance(value, bytes):
        return blake2b(value, digest_size=16).hexdigest()
    return str(value)
