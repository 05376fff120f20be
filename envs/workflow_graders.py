"""A workflow's problems, each with the way to grade an answer to it."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from marl_llm.errors import suggest
from marl_llm.grading import grade_code, grade_math, require_sandbox
from marl_llm.grading.extract import python_block
from marl_llm.importing import import_callable
from marl_llm.problems import Source, load_problems
from marl_llm.types import Split
from marl_llm_envs.code_rows import Task, parse_task, task_statement
from marl_llm_envs.code_tasks import generate_task
from marl_llm_envs.question_rows import (
    ANSWER_FIELDS,
    QUESTION_FIELDS,
    Question,
    field_name,
    parse_question,
    question_text,
    text_field,
)
from marl_llm_envs.replies import after_echo
from marl_llm_envs.word_problems import generate_question


@dataclass(frozen=True)
class Assignment:
    question: str
    grade: Callable[[str], float]  # 1 or more is a success
    solution: str | None = None


@dataclass(frozen=True)
class Grader:
    pick: Callable[[int, Split], Assignment]
    count: Callable[[Split], int | None]


def choose_grader(name: str, problems: Source | None, fields: Mapping[str, str] | None) -> Grader:
    # How to read a row, what makes two problems the same, how to grade one, and how to make one up.
    kinds: dict[str, tuple[Any, Any, Any, Any]] = {
        "math": (
            parse_question,
            question_text,
            _math,
            partial(generate_question, steps=1, largest=20, operations="+-"),
        ),
        "code": (parse_task, task_statement, _code, partial(generate_task, level=1, style="function")),
        "exact": (_question_and_text, question_text, _exact, None),
    }
    if ":" in name:
        kinds[name] = (copy, _question, partial(_custom, import_callable(name, "env.args.grader")), None)
    if name not in kinds:
        raise ValueError(
            f"unknown grader '{name}'. {suggest(name, kinds)} Name your own as file.py:function."
        )
    parse, content, assignment, generate = kinds[name]
    if name == "code":
        require_sandbox()
    if problems is not None:
        loaded = load_problems(problems, fields=fields, parse=parse, content=content)
        return Grader(lambda seed, split: assignment(loaded.pick(seed, split)), loaded.count)
    if generate is None or fields:
        raise ValueError("this grader, and 'fields', need a file: give 'problems'")
    return Grader(lambda seed, split: assignment(generate(seed, split)), lambda split: None)


def _math(problem: Question) -> Assignment:
    def grade(reply: str) -> float:
        return float(grade_math(after_echo(reply, problem.text), problem.answer))

    return Assignment(problem.text, grade, f"\\boxed{{{problem.answer}}}")


def _code(task: Task) -> Assignment:
    def grade(reply: str) -> float:
        program = python_block(reply)
        return grade_code(task.source(program), task.tests).passed / len(task.tests) if program else 0.0

    return Assignment(task.statement, grade, task.reference and f"```python\n{task.reference}\n```")


def _exact(problem: Question) -> Assignment:
    def plain(text: str) -> str:
        return " ".join(text.casefold().split()).removesuffix(".")

    return Assignment(
        problem.text, lambda reply: float(plain(reply) == plain(problem.answer)), problem.answer
    )


def _custom(function: Callable[[str, dict[str, Any]], float], row: dict[str, Any]) -> Assignment:
    return Assignment(_question(row), lambda reply: function(reply, copy(row)))


def _question(row: Mapping[str, Any]) -> str:
    return text_field(row, QUESTION_FIELDS)


def _question_and_text(row: Mapping[str, Any]) -> Question:
    answer = row[field_name(row, ANSWER_FIELDS)]
    if answer is None or not str(answer).strip():
        raise ValueError("the answer is empty.")
    return Question(_question(row), str(answer))
