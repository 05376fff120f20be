"""The graders of the `workflow` environment, each with the problems that it grades."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from marl_llm import Split, import_callable, is_cut_off, suggest
from marl_llm.grading import canonical_answer, require_sandbox, same_answer
from marl_llm.problems import Fields, Row, Source, image_key, load_problems
from marl_llm_envs.code.generator import generate_task
from marl_llm_envs.code.grading import grade_reply
from marl_llm_envs.code.rows import Task, parse_task, task_statement
from marl_llm_envs.common.option_rows import read_options, with_options
from marl_llm_envs.common.passage_rows import with_passages
from marl_llm_envs.common.picture_rows import Pictures, read_pictures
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
        "code": (_parse_code, _code_text, _code, _generate_code),
        "exact": (parse_exact_question, question_text, _exact, None),
    }
    if ":" in name:
        function = import_callable(name, "env.args.grader")
        kinds[name] = (_parse_custom, lambda pair: question_text(pair[0]), partial(_custom, function), None)
    if name not in kinds:
        raise ValueError(
            f"unknown grader '{name}'. {suggest(name, kinds)} Name your own as file.py:function."
        )
    parse, content, with_grader, generate = kinds[name]
    if name == "code":
        require_sandbox()
    if problems is not None:
        fields = {**(fields or {}), "images": images} if images else fields
        loaded = load_problems(problems, fields=fields, parse=parse, content=content)
        return Grader(lambda seed, split: with_grader(loaded.pick(seed, split)), loaded.count)
    if generate is None or fields or images:
        raise ValueError("this grader, 'fields' and 'images' need a file: give 'problems'")
    return Grader(lambda seed, split: with_grader(generate(seed, split)), lambda split: None)


def _math(question: Question) -> Problem:
    def given(reply: str) -> str | None:
        return question.answer_in(after_echo(reply, question.text))

    def grade(reply: str) -> float:
        answer = given(reply)
        return float(answer is not None and any(same_answer(answer, gold) for gold in question.answers))

    def answer_in(reply: str) -> str | None:
        answer = given(reply)
        return answer and canonical_answer(answer)

    return Problem(question.text, grade, f"\\boxed{{{question.answer}}}", answer_in, question.pictures)


def _exact(question: Question) -> Problem:
    if question.options:
        return _math(question)

    def plain(text: str) -> str:
        return " ".join(text.casefold().split()).removesuffix(".")

    def grade(reply: str) -> float:
        return float(not is_cut_off(reply) and plain(reply) in map(plain, question.answers))

    return Problem(
        question.text, grade, question.answer, lambda reply: plain(reply) or None, question.pictures
    )


def _parse_code(row: Row) -> tuple[Task, Pictures]:
    return parse_task(row), read_pictures(row)


def _generate_code(seed: int, split: Split) -> tuple[Task, Pictures]:
    return generate_task(seed, split, level=1, style="function"), ()


def _code_text(pair: tuple[Task, Pictures]) -> str:
    task, pictures = pair
    return " ".join([task_statement(task), *map(image_key, pictures)])


def _code(pair: tuple[Task, Pictures]) -> Problem:
    task, pictures = pair
    solution = task.reference and f"```python\n{task.reference}\n```"
    return Problem(task.statement, partial(grade_reply, task), solution, images=pictures)


def _parse_custom(row: Row) -> tuple[Question, Row]:
    """The row's own grader knows the answer, and what the options' order means. So that order is kept."""
    text = with_passages(row, read_question(row))
    options = read_options(row)
    if options and options.right is None and not options.may_be_variables:
        text = with_options(text, options.texts)
    return Question(text, "", pictures=read_pictures(row)), row


def _custom(function: Callable[[str, Row], float], pair: tuple[Question, Row]) -> Problem:
    question, row = pair
    return Problem(question.text, lambda reply: function(reply, copy(row)), images=question.pictures)
