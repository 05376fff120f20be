"""Reads a question and its answers from a row: GSM8K, MATH, SVAMP, verl's layout and the like.

The `refuse_` functions find a file that would be misread as a whole, so that right replies would
lose. Each looks at a sample of its rows, and raises FileError with the remedy.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from marl_llm.grading import chosen_option, given_answer, is_understood
from marl_llm.problems import FileError, Row, decode_cell, image_key, is_missing, spread, tolerated, undamaged
from marl_llm_envs.common.answer_rows import math_answers, text_answers, unclear_list
from marl_llm_envs.common.choice_rows import listed_choice, read_multiple_choice, read_options
from marl_llm_envs.common.material_rows import (
    MARK,
    PART_TYPES,
    Pictures,
    check_marks,
    read_pictures,
    unread_passages,
    with_passages,
)

if TYPE_CHECKING:
    from marl_llm.tools import Document

T = TypeVar("T")

_SAMPLE = 48
_FEWEST_LABELS = 10  # in fewer rows, small answers may be chance


def refuse_literal_answers(
    rows: Sequence[Row], answers: Callable[[Row], list[str]], is_readable: Callable[[str], bool], advice: str
) -> None:
    """Refuses a file in which over a third of the rows have no answer that the grader can read.

    Even good benchmarks have a few, such as a date among formulas.

    Args:
        rows: those of one file.
        answers: gives a row's accepted answers.
        is_readable: says whether the grader would match an answer in a reply's own words.
        advice: ends the message.
    """
    sampled = _sample(rows, answers)
    answered = filter(None, sampled)
    literal = [accepted[0] for accepted in answered if not any(map(is_readable, accepted))]
    if 3 * len(literal) > len(sampled) and not tolerated("answers match only as literal text"):
        examples = " and ".join(f"{answer!r:.80}" for answer in literal[:2])
        raise FileError(
            f"{len(literal)} of {len(sampled)} sampled answers of this file can be matched only "
            f"as literal text, such as {examples}. {advice}"
        )


def refuse_unclear_lists(rows: Sequence[Row]) -> None:
    """Refuses a file in which over a fifth of the math answers may be alternatives or parts."""
    sampled = _sample(rows, unclear_list)
    unclear = list(filter(None, sampled))
    if 5 * len(unclear) > len(sampled) and not tolerated("a list of answers is taken for parts"):
        raise FileError(
            f"an answer such as {unclear[0]!r:.80} may list alternatives, or parts that are all "
            "needed. For alternatives, give fields: {aliases: COLUMN}. Write parts as one text, "
            "with commas."
        )


def refuse_class_numbers(rows: Sequence[Row], question: Callable[[Row], str]) -> None:
    """Refuses a file whose answers number classes, unless its questions name those numbers."""
    labelled = _sample(rows, lambda row: (row, question(row), str(row["label"])))
    are_answers = all(_answers_with_label(row) for row, _, _ in labelled)
    labels = {label for _, _, label in labelled}
    if not are_answers or len(labelled) < _FEWEST_LABELS or not labels <= set("01234"):
        return
    are_explained = all(labels <= set(re.findall(r"\d+", text)) for _, text, _ in labelled)
    if not are_explained and not tolerated("no prompt explains the classes"):
        raise FileError(
            "the answers in 'label' number classes that the questions do not explain. Write each "
            "class as a word, such as yes or no, or add a column 'choices' that lists the classes "
            "in their order."
        )


def refuse_unread_passages(rows: Sequence[Row], read: Callable[[Row], tuple[str, str]]) -> None:
    """Refuses a file in which most rows seem to have a passage under a name that does not say so.

    Args:
        rows: those of one file.
        read: gives a row's question, as it is shown, and its answer.
    """
    sampled = _sample(rows, lambda row: unread_passages(row, *read(row)))
    by_column = defaultdict(list)
    for unread in sampled:
        for name, text in unread.items():
            by_column[name].append(text)
    for name, texts in by_column.items():
        is_fixed = len(texts) > 1 and len(set(texts)) == 1  # such as a licence
        is_common = 2 * len(texts) > len(sampled)
        if is_common and not is_fixed and not tolerated("no prompt shows a passage"):
            raise FileError(
                f"no prompt shows the text in '{name}'. If the questions are about it, give "
                f"fields: {{passage: {name}}}. If not, drop it: {{path: FILE, ignore: [{name}]}}."
            )


def _answers_with_label(row: Row) -> bool:
    return "label" in row.mapped and row.get("answer") == row["label"]


def _sample(rows: Sequence[Row], read: Callable[[Row], T]) -> list[T]:
    """Returns what `read` gives for a sample of the rows."""
    results = []
    for row in spread(rows, _SAMPLE):
        try:
            results.append(read(row))
        except (ValueError, LookupError, TypeError):  # the row is named when it is parsed
            continue
    return results


QUESTION_FIELDS = (
    *("question", "problem", "prompt", "messages", "question_stem", "problem_text", "query"),
    *("instruction", "input", "inputs", "goal", "ctx", "sentence"),
)
_STORED_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")


@dataclass(frozen=True)
class Question:
    """A question with its accepted answers. Those of a multiple-choice question are letters."""

    text: str  # with any options
    answer: str
    expression: str = ""  # of a generated one, as Python
    aliases: tuple[str, ...] = ()  # other answers that are accepted
    options: tuple[str, ...] = ()
    pictures: Pictures = ()
    documents: "tuple[Document, ...]" = ()  # in which a search can find the answer
    support: tuple[str, ...] = ()  # the titles of those that the answer rests on
    clues: tuple[str, ...] = ()  # of a generated one: a query for each title, from its text alone

    @property
    def answers(self) -> tuple[str, ...]:
        return self.answer, *self.aliases

    def answer_in(self, reply: str) -> str | None:
        """Returns the math answer or the letter that `reply` gives."""
        if self.options:
            return chosen_option(reply, self.options)
        return given_answer(reply, self.answer)


def parse_question(row: Row) -> Question:
    """Reads a math question. Of a worked solution only the answer is kept."""
    question = _question(row, math_answers)
    if not question.options:
        row.across_file(_check_math_answers)
    return question


def parse_exact_question(row: Row) -> Question:
    """Like `parse_question`, for answers that are compared letter by letter."""
    return _question(row, partial(text_answers, literal=True))


def question_text(question: Question) -> str:
    """Returns the text that identifies a question, whatever its answer."""
    return " ".join([question.text, *map(image_key, question.pictures)])


def _question(row: Row, read_answers: Callable[[Row], list[str]]) -> Question:
    question = with_answers(row, with_passages(row, read_question(row)), read_answers)
    pictures = read_pictures(row)
    check_marks(question.text, pictures)
    row.across_file(_check_passages)
    return replace(question, pictures=pictures)


def with_answers(row: Row, text: str, read_answers: Callable[[Row], list[str]]) -> Question:
    """Returns the question `text` with the row's options, if it has any, and its answers."""
    if choice := read_multiple_choice(row):
        text = choice.after(text)
    else:
        answer, *aliases = read_answers(row)
        row.across_file(_check_labels)
        choice = listed_choice(text, answer)
        if not choice:
            return Question(text, answer, aliases=tuple(aliases))
    return Question(text, choice.letters[0], aliases=choice.letters[1:], options=choice.options)


def _check_passages(rows: Sequence[Row]) -> None:
    def read(row: Row) -> tuple[str, str]:
        text = with_passages(row, read_question(row))
        question = with_answers(row, text, partial(text_answers, literal=True))
        return question.text, question.answer

    refuse_unread_passages(rows, read)


def _check_labels(rows: Sequence[Row]) -> None:
    refuse_class_numbers(rows, read_question)


def _check_math_answers(rows: Sequence[Row]) -> None:
    def answers(row: Row) -> list[str]:
        return [] if read_options(row) else math_answers(row)

    advice = (
        "The math grader reads numbers, quantities, formulas, letters and short names. Name a "
        "column with the bare answer, as in fields: {answer: COLUMN}, or take the environment "
        "workflow with grader=exact."
    )
    refuse_unclear_lists(rows)
    refuse_literal_answers(rows, answers, is_understood, advice)


def read_question(row: Row) -> str:
    """Returns the question, with the parts of it that some layouts keep in other columns."""
    question = _after_body(row, text_field(row, QUESTION_FIELDS))
    additions = _additions(row, question)
    if additions and tolerated("no prompt shows a row's input or unit"):
        return question
    return "\n".join([question, *additions])


def _additions(row: Row, question: str) -> list[str]:
    """The lines that follow the question."""
    parts = []
    given = row.get("input")  # Alpaca's, which goes with its `instruction`
    if "instruction" in row and isinstance(given, str) and given.strip() not in question:
        parts.append(given.strip())
    if "answer_type" in row or "ans_type" in row:  # MathVista, OlympiadBench and TabMWP
        if not is_missing(unit := row.get("unit")):
            parts.append(f"Give the answer in this unit: {unit}")
        if isinstance(places := row.get("precision"), int | float) and places > 0:
            parts.append(f"Round the answer to this many decimal places: {places:g}")
    return parts


def _after_body(row: Row, question: str) -> str:
    """The question, after the `Body` that SVAMP and ASDiv keep apart from it."""
    body = row.get("body")
    # In other layouts a body may be the reply, which must stay out of the prompt.
    is_renamed = {"body", "question"} & set(getattr(row, "mapped", ()))
    is_svamp = "question" in row and "answer" in row and not is_renamed
    if not is_svamp or not isinstance(body, str):
        return question
    if body.strip() in question or body == row["answer"]:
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
    if _is_chat(value):
        value = _chat_text(name, value)
    if isinstance(value, dict) and "stem" in value:  # ARC's, with the options beside it
        value = value["stem"]
    if not isinstance(value, str) or is_missing(value):
        raise ValueError(f"'{name}' must be text that is not empty, not {value!r:.60}.")
    return undamaged(value).strip()


def _is_chat(value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(turn, dict) and "role" in turn for turn in value)


def _chat_text(name: str, chat: list[dict[str, Any]]) -> str:
    """Returns the messages as paragraphs, up to the user's last. The rest may be the answer."""
    messages = []
    for turn in chat:
        role = str(turn["role"]).strip().lower()
        messages.append((role, _content_text(name, turn.get("content"))))
    while messages and messages[-1][0] not in ("user", "human"):
        messages.pop()
    if not messages or not messages[-1][1]:
        raise ValueError(f"'{name}' is a chat without a question from the user.")
    is_dialogue = any(role not in ("system", "developer", "user", "human") for role, _ in messages)
    if is_dialogue:
        return "\n\n".join(f"{role.title()}: {text}" for role, text in messages if text)
    return "\n\n".join(text for _, text in messages if text)


def _content_text(name: str, content: Any) -> str:
    if not isinstance(content, list):
        return "" if content is None else str(content).strip()
    texts = list(map(_part_text, content))
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"'{name}' has a part that is neither text nor a picture.")
    return "\n".join(map(str, texts)).strip()


def _part_text(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    return MARK if part.get("type") in PART_TYPES else part.get("text")
