"""Reads a question and its answers from a row: GSM8K, MATH, SVAMP, verl's layout and the like."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from marl_llm.problems import Row, decode_cell, is_missing, undamaged
from marl_llm_envs.common.answer_rows import math_answers, text_answers

QUESTION_FIELDS = ("question", "problem", "prompt", "messages")
_STORED_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")


@dataclass(frozen=True)
class Question:
    """A question with its accepted answers."""

    text: str
    answer: str
    expression: str = ""  # of a generated one, as Python
    aliases: tuple[str, ...] = ()  # other answers that are accepted

    @property
    def answers(self) -> tuple[str, ...]:
        return self.answer, *self.aliases


def parse_question(row: Row) -> Question:
    """Reads a math question, for `load_problems(parse=...)`. Of a worked solution only the answer is kept."""
    answer, *aliases = math_answers(row)
    return Question(read_question(row), answer, aliases=tuple(aliases))


def parse_exact_question(row: Row) -> Question:
    """Like `parse_question`, for answers that are compared letter by letter."""
    answer, *aliases = text_answers(row, literal=True)
    return Question(read_question(row), answer, aliases=tuple(aliases))


def question_text(question: Question) -> str:
    """Returns the text that identifies a question, whatever its answer, for `load_problems(content=...)`."""
    return question.text


def read_question(row: Row) -> str:
    """The question, after the `Body` that SVAMP and ASDiv keep apart from it."""
    question = text_field(row, QUESTION_FIELDS)
    body = row.get("body")
    # In other layouts a body may be the reply, which must stay out of the prompt.
    is_renamed = {"body", "question"} & set(getattr(row, "mapped", ()))
    is_svamp = "question" in row and "answer" in row and not is_renamed
    if not is_svamp or not isinstance(body, str) or body.strip() in question or body == row["answer"]:
        return question
    return f"{body.strip()} {question}"


def field_name(row: Row, names: Sequence[str]) -> str:
    """The first of `names` that the row has. The loader explains a KeyError."""
    for name in names:
        if name in row:
            return name
    raise KeyError(names[0])


def text_field(row: Row, names: Sequence[str]) -> str:
    """The text of the first of `names` that the row has, which may hold a chat."""
    name = field_name(row, names)
    value = row[name]
    if isinstance(value, str) and _STORED_CHAT.match(value):
        value = decode_cell(value)
    if isinstance(value, list) and value and all(isinstance(each, dict) and "role" in each for each in value):
        value = _chat_text(name, value)
    if not isinstance(value, str) or is_missing(value):
        raise ValueError(f"'{name}' must be text that is not empty, not {value!r:.60}.")
    return undamaged(value).strip()


def _chat_text(name: str, chat: list[dict[str, Any]]) -> str:
    """The messages as paragraphs, up to the user's last. What follows that one may be the answer."""
    messages = [
        (str(turn["role"]).strip().lower(), _content_text(name, turn.get("content"))) for turn in chat
    ]
    while messages and messages[-1][0] not in ("user", "human"):
        messages.pop()
    if not messages or not messages[-1][1]:
        raise ValueError(f"'{name}' is a chat without a question from the user.")
    is_dialogue = any(role not in ("system", "developer", "user", "human") for role, _ in messages)
    return "\n\n".join(f"{role.title()}: {text}" if is_dialogue else text for role, text in messages if text)


def _content_text(name: str, content: Any) -> str:
    if not isinstance(content, list):
        return "" if content is None else str(content).strip()
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"'{name}' has a part that is not text, such as an image.")
    return "\n".join(map(str, texts)).strip()
