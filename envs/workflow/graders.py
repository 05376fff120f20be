"""The graders of the `workflow` environment, each with the problems that it grades."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from marl_llm import Split, import_callable, suggest
from marl_llm.grading import canonical_answer, final_answer, grade_math, require_sandbox
from marl_llm.problems import Fields, Row, Source, image_key, load_problems
from marl_llm_envs.code.generator import generate_task
from marl_llm_envs.code.grading import grade_reply
from marl_llm_envs.code.rows import Task, parse_task, task_statement
from marl_llm_envs.common.question_rows import (
    Question,
    parse_exact_question,
    parse_question,
    question_text,
    read_question,
)
from marl_llm_envs.common.replies import after_echo
from marl_llm_envs.common.word_problems import generate_question


@dataclass(frozen=True)
class Problem:
    """A question, with the function that grades a reply to it."""

    question: str
    grade: Callable[[str], float]  # 1 or more is a success
    solution: str | None = None
    answer_in: Callable[[str], str | None] = lambda reply: None  # for majority votes
    images: Sequence[Path | bytes] = ()


@dataclass(frozen=True)
class Grader:
    """The source of a workflow's problems: one function picks a problem, and one counts a split's."""

    pick: Callable[[int, Split], Problem]
    count: Callable[[Split], int | None]


def choose_grader(
    name: str, problems: Source | None, fields: Fields | None, images: str | None = None
) -> Grader:
    """Returns the built-in grader or the `file.py:function` of that name, with its problems."""
    generate_math = partial(generate_question, steps=1, largest=20, operations="+-")
    # How to read a row, what makes two problems the same, how to grade one, and how to generate one.
    kinds: dict[str, tuple[Any, Any, Any, Any]] = {
        "math": (parse_question, question_text, _math, generate_math),
        "code": (parse_task, task_statement, _code, partial(generate_task, level=1, style="function")),
        "exact": (parse_exact_question, question_text, _exact, None),
    }
    if ":" in name:
        kinds[name] = (copy, read_question, partial(_custom, import_callable(name, "env.args.grader")), None)
    if name not in kinds:
        raise ValueError(
            f"unknown grader '{name}'. {suggest(name, kinds)} Name your own as file.py:function."
        )
    parse, content, with_grader, generate = kinds[name]
    if name == "code":
        require_sandbox()
    if problems is not None and images:
        pairs = load_problems(
            problems,
            fields=fields,
            parse=lambda row: (parse(row), row.images(images)),
            content=lambda pair: " ".join([content(pair[0]), *map(image_key, pair[1])]),
        )

        def pick(seed: int, split: Split) -> Problem:
            parsed, own = pairs.pick(seed, split)
            return replace(with_grader(parsed), images=own)

        return Grader(pick, pairs.count)
    if problems is not None:
        loaded = load_problems(problems, fields=fields, parse=parse, content=content)
        return Grader(lambda seed, split: with_grader(loaded.pick(seed, split)), loaded.count)
    if generate is None or fields or images:
        raise ValueError("this grader, 'fields' and 'images' need a file: give 'problems'")
    return Grader(lambda seed, split: with_grader(generate(seed, split)), lambda split: None)


def _math(question: Question) -> Problem:
    def grade(reply: str) -> float:
        return float(any(grade_math(after_echo(reply, question.text), gold) for gold in question.answers))

    def answer_in(reply: str) -> str | None:
        answer = final_answer(after_echo(reply, question.text))
        return answer and canonical_answer(answer)

    return Problem(question.text, grade, f"\\boxed{{{question.answer}}}", answer_in)


def _code(task: Task) -> Problem:
    grade = partial(grade_reply, task)
    return Problem(task.statement, grade, task.reference and f"```python\n{task.reference}\n```")


def _exact(question: Question) -> Problem:
    def plain(text: str) -> str:
        return " ".join(text.casefold().split()).removesuffix(".")

    def grade(reply: str) -> float:
        return float(plain(reply) in map(plain, question.answers))

    return Problem(question.text, grade, question.answer, lambda reply: plain(reply) or None)


def _custom(function: Callable[[str, Row], float], row: Row) -> Problem:
    return Problem(read_question(row), lambda reply: function(reply, copy(row)))
