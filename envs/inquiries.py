"""A question for a team with tools, as a row gives it: HotpotQA's, or a plain question and answer."""

import re
import string
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from marl_llm.tools import Document
from marl_llm.tools.builtin import paragraphs, title_of
from marl_llm_envs.question_rows import ANSWER_FIELDS, QUESTION_FIELDS, field_name, parse_question, text_field


@dataclass(frozen=True)
class Inquiry:
    question: str
    answer: str
    documents: tuple[Document, ...] = ()
    support: tuple[str, ...] = ()  # the titles of those that the answer rests on
    # For scripted replies:
    expression: str = ""  # that Python works the answer out from
    clues: tuple[str, ...] = ()  # a query for each title of `support`, from the question alone


def parse_math(row: Mapping[str, Any]) -> Inquiry:
    question = parse_question(row)
    return Inquiry(question.text, question.answer)


def parse_facts(row: Mapping[str, Any]) -> Inquiry:
    answer = row[field_name(row, ANSWER_FIELDS)]
    if not isinstance(answer, str | int | float) or not str(answer).strip():
        raise ValueError(f"the answer must be text that is not empty, not {answer!r:.60}.")
    documents = tuple(_context(row))
    support = dict.fromkeys(title_of(title) for title, _ in _pairs(row, "supporting_facts", "sent_id"))
    return Inquiry(text_field(row, QUESTION_FIELDS), str(answer).strip(), documents, tuple(support))


def _context(row: Mapping[str, Any]) -> list[Document]:
    context = row.get("context")
    if isinstance(context, str) and not re.match(r"\s*(\[\s*[][]|\{)", context):  # prose, not JSON in a cell
        return paragraphs(context)
    return [
        Document(title_of(title), text if isinstance(text, str) else " ".join(map(str.strip, text)))
        for title, text in _pairs(row, "context", "sentences")
    ]


def as_row(inquiry: Inquiry) -> dict[str, Any]:
    """In HotpotQA's form, with each document as one sentence."""
    return {
        "question": inquiry.question,
        "answer": inquiry.answer,
        "supporting_facts": [[title, 0] for title in inquiry.support],
        "context": [[title, [text]] for title, text in inquiry.documents],
    }


def question_of(inquiry: Inquiry) -> str:
    return inquiry.question


def same_words(reply: str, answer: str) -> bool:
    return (
        _words(reply) == _words(answer) if _words(answer) else reply.strip().casefold() == answer.casefold()
    )


def word_f1(reply: str, answer: str) -> float:
    ours, theirs = Counter(_words(reply)), Counter(_words(answer))
    return (
        1.0
        if same_words(reply, answer)
        else 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)
    )


def _words(text: str) -> list[str]:
    """As HotpotQA compares answers: without case, punctuation and articles."""
    bare = text.casefold().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _pairs(row: Mapping[str, Any], name: str, second: str) -> list[Any]:
    """The original files list pairs; the Hub's copy holds two columns."""
    value = row.get(name) or []
    if isinstance(value, Mapping):
        return list(zip(value["title"], value[second], strict=True))
    if not isinstance(value, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        raise ValueError(f"'{name}' must list pairs that begin with a title, as HotpotQA does.")
    return value
