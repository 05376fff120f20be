"""Refuses a file of questions that would be misread as a whole, so that right replies would lose.

Each check looks at a sample of the file's rows, and raises FileError with the remedy.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from marl_llm.problems import FileError, Row, spread, tolerated
from marl_llm_envs.common.answer_rows import unclear_list
from marl_llm_envs.common.passage_rows import unread_passages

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
    literal = [accepted[0] for accepted in sampled if accepted and not any(map(is_readable, accepted))]
    if 3 * len(literal) > len(sampled) and not tolerated("answers match only as literal text"):
        examples = " and ".join(f"{answer!r:.80}" for answer in literal[:2])
        raise FileError(
            f"{len(literal)} of {len(sampled)} sampled answers of this file can be matched only as literal "
            f"text, such as {examples}. {advice}"
        )


def refuse_unclear_lists(rows: Sequence[Row]) -> None:
    """Refuses a file in which over a fifth of the math answers may list either alternatives or parts."""
    sampled = _sample(rows, unclear_list)
    unclear = list(filter(None, sampled))
    if 5 * len(unclear) > len(sampled) and not tolerated("a list of answers is taken for parts"):
        raise FileError(
            f"an answer such as {unclear[0]!r:.80} may list alternatives, or parts that are all needed. "
            "For alternatives, give fields: {aliases: COLUMN}. Write parts as one text, with commas."
        )


def refuse_class_numbers(rows: Sequence[Row], question: Callable[[Row], str]) -> None:
    """Refuses a file whose answers are the numbers of classes, unless its questions name those numbers."""
    labelled = _sample(rows, lambda row: (row, question(row), str(row["label"])))
    are_answers = all("label" in row.mapped and row.get("answer") == row["label"] for row, _, _ in labelled)
    labels = {label for _, _, label in labelled}
    if not are_answers or len(labelled) < _FEWEST_LABELS or not labels <= set("01234"):
        return
    are_explained = all(labels <= set(re.findall(r"\d+", text)) for _, text, _ in labelled)
    if not are_explained and not tolerated("no prompt explains the classes"):
        raise FileError(
            "the answers in 'label' number classes that the questions do not explain. Write each class as a "
            "word, such as yes or no, or add a column 'choices' that lists the classes in their order."
        )


def refuse_unread_passages(rows: Sequence[Row], read: Callable[[Row], tuple[str, str]]) -> None:
    """Refuses a file in which most rows seem to have a passage in a column whose name does not say so.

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
        if 2 * len(texts) > len(sampled) and not is_fixed and not tolerated("no prompt shows a passage"):
            raise FileError(
                f"no prompt shows the text in '{name}'. If the questions are about it, give "
                f"fields: {{passage: {name}}}. If not, drop it: {{path: FILE, ignore: [{name}]}}."
            )


def _sample(rows: Sequence[Row], read: Callable[[Row], T]) -> list[T]:
    """What `read` gives for a sample of the rows. A row that it refuses is named when it is parsed."""
    found = []
    for row in spread(rows, _SAMPLE):
        try:
            found.append(read(row))
        except (ValueError, LookupError, TypeError):
            continue
    return found
