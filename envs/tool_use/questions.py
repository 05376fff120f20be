"""Reads and grades the questions of the teams with tools: HotpotQA's, MuSiQue's and plain ones."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from marl_llm.problems import Row, decode_cell
from marl_llm.tools import Document, paragraphs
from marl_llm_envs.common.answer_rows import text_answers
from marl_llm_envs.common.passage_rows import passages
from marl_llm_envs.common.picture_rows import check_marks, read_pictures, refuse_pictures
from marl_llm_envs.common.question_rows import (
    parse_question,
    read_question,
    refuse_literal_answers,
    with_answers,
)

_LONGEST_ANSWER = 15  # words


@dataclass(frozen=True)
class Inquiry:
    """A question with its accepted answers, and the documents in which the answer can be found."""

    question: str
    answer: str
    documents: tuple[Document, ...] = ()
    support: tuple[str, ...] = ()  # the titles of those that the answer rests on
    # For scripted replies:
    expression: str = ""  # that Python works the answer out from
    clues: tuple[str, ...] = ()  # a query for each title of `support`, from the question alone
    aliases: tuple[str, ...] = ()  # other answers that are accepted
    options: tuple[str, ...] = ()  # of a multiple-choice question, whose answers are letters

    @property
    def answers(self) -> tuple[str, ...]:
        return self.answer, *self.aliases

    def for_judge(self) -> dict[str, Any]:
        """Returns the question and its answers as material for a rubric judge."""
        aliases = {"other_accepted_answers": list(self.aliases)} if self.aliases else {}
        return {"question": self.question, "reference_answer": self.answer, **aliases}


def parse_math(row: Row) -> Inquiry:
    """Reads a math question, for `load_problems(parse=...)`."""
    question = parse_question(row)
    refuse_pictures(question.pictures)
    return Inquiry(question.text, question.answer, aliases=question.aliases, options=question.options)


def parse_facts(row: Row) -> Inquiry:
    """Reads a question with its documents and supporting titles, for `load_problems(parse=...)`."""
    if row.get("answerable") is False:  # MuSiQue-Full keeps the answer, and takes a paragraph away
        raise ValueError("the question is marked as not answerable from its paragraphs.")
    refuse_pictures(read_pictures(row))
    asked = with_answers(row, read_question(row), partial(text_answers, literal=False))
    check_marks(asked.text, ())
    if not asked.options:
        row.across_file(_check_answers)
    if listed := _paragraph_objects(row):
        documents = [_document(each) for each in listed]
        titles = [one.title for one, each in zip(documents, listed, strict=True) if each.get("is_supporting")]
    else:
        documents = _context(row)
        titles = []
    titles += [_title(title) for title, _ in _pairs(row, "supporting_facts", "sent_id")]
    support = tuple(dict.fromkeys(titles))
    return Inquiry(
        asked.text, asked.answer, tuple(documents), support, aliases=asked.aliases, options=asked.options
    )


def _check_answers(rows: Sequence[Row]) -> None:
    """Answers are compared word by word, which no reply can hope to match in a long one."""
    advice = "Name a column with a short answer, as in fields: {answer: COLUMN}, or set task=math for sums."
    answers = partial(text_answers, literal=False)
    refuse_literal_answers(rows, answers, lambda answer: len(answer.split()) <= _LONGEST_ANSWER, advice)


def _paragraph_objects(row: Row) -> list[Mapping[str, Any]]:
    """MuSiQue's documents: objects with a `title`, a `paragraph_text` and `is_supporting`."""
    value = decode_cell(row.get("context") or row.get("paragraphs"))
    if isinstance(value, Mapping) and "paragraph_text" in value:  # as columns
        return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    return value if isinstance(value, list) and all(isinstance(each, Mapping) for each in value) else []


def _document(paragraph: Mapping[str, Any]) -> Document:
    text = paragraph.get("paragraph_text", paragraph.get("text"))
    if not isinstance(text, str):
        raise ValueError(
            f"a paragraph needs a 'paragraph_text' or a 'text'; this has {', '.join(paragraph)}."
        )
    return Document(_title(paragraph.get("title") or " ".join(text.split()[:6])), text.strip())


def _context(row: Row) -> list[Document]:
    context = row.get("context")
    if context is None or "passage" in row.mapped:
        return paragraphs("\n\n".join(passages(row)))
    if isinstance(context, str) and not re.match(r"\s*(\[\s*[][]|\{)", context):  # prose, not JSON in a cell
        return paragraphs(context)
    return [
        Document(_title(title), text if isinstance(text, str) else " ".join(map(str.strip, text)))
        for title, text in _pairs(row, "context", "sentences")
    ]


def as_row(inquiry: Inquiry) -> dict[str, Any]:
    """Returns a question as a row in HotpotQA's layout, with each document as one sentence."""
    return {
        "question": inquiry.question,
        "answer": inquiry.answer,
        "supporting_facts": [[title, 0] for title in inquiry.support],
        "context": [[title, [text]] for title, text in inquiry.documents],
    } | ({"answer_aliases": list(inquiry.aliases)} if inquiry.aliases else {})


def question_of(inquiry: Inquiry) -> str:
    """Returns the text that identifies a question, for `load_problems(content=...)`."""
    return inquiry.question


def same_words(reply: str, answer: str) -> bool:
    """Whether two answers are equal without case, punctuation and articles."""
    return plain_words(reply) == plain_words(answer)


def plain_words(answer: str) -> str:
    """Returns an answer without case, punctuation and articles, unless that would leave nothing."""
    return " ".join(_words(answer)) or answer.strip().casefold()


def word_f1(reply: str, answer: str) -> float:
    """Returns the F1 of the reply's words against the answer's."""
    ours, theirs = Counter(_words(reply)), Counter(_words(answer))
    overlap = 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)
    return 1.0 if same_words(reply, answer) else overlap


def _title(text: object) -> str:
    """Returns a title on one line, cut as `load_documents` cuts it, so that citations match either kind."""
    return " ".join(str(text).split())[:200]


def _words(text: str) -> list[str]:
    """As HotpotQA compares answers: without case, punctuation and articles."""
    bare = text.casefold().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _pairs(row: Row, name: str, second: str) -> list[Any]:
    """Returns a field's pairs of a title and a value, which the Hub's HotpotQA holds as two columns."""
    value = decode_cell(row.get(name)) or []
    if isinstance(value, Mapping):
        return list(zip(value["title"], value[second], strict=True))
    if not isinstance(value, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        raise ValueError(f"'{name}' must list pairs that begin with a title, as HotpotQA does.")
    return value
