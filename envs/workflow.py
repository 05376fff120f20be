"""The `workflow` environment: roles in a chain or a graph, over any problems and grader."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from pydantic import validate_call

from marl_llm import Prompt, Split, TextEnv, Transition, import_callable, is_cut_off, suggest
from marl_llm.grading import canonical_answer, require_algebra, require_sandbox, same_answer
from marl_llm.problems import Fields, Row, Source, image_key, load_problems
from marl_llm_envs.code.generator import generate_task
from marl_llm_envs.code.grading import grade_reply
from marl_llm_envs.code.rows import Task, parse_task, task_statement
from marl_llm_envs.common import after_echo
from marl_llm_envs.common.choice_rows import read_options, with_options
from marl_llm_envs.common.material_rows import Pictures, illustrated, read_pictures, with_passages
from marl_llm_envs.common.question_rows import (
    Question,
    parse_exact_question,
    parse_question,
    question_text,
    read_question,
)
from marl_llm_envs.common.word_problems import generate_question
from marl_llm_envs.tool_use.questions import plain_words, word_f1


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
    """The source of a workflow's problems: one function picks one, and one counts a split's."""

    pick: Callable[[int, Split], Problem]
    count: Callable[[Split], int | None]


def choose_grader(
    name: str, problems: Source | None, fields: Fields | None, images: str | None = None
) -> Grader:
    """Returns the built-in grader or the `file.py:function` of that name, with its problems."""
    generate_math = partial(generate_question, steps=1, largest=20, operations="+-")
    # How to read a row, what identifies a problem, how to grade one, and how to generate one.
    kinds: dict[str, tuple[Any, Any, Any, Any]] = {
        "math": (parse_question, question_text, _math, generate_math),
        "code": (_parse_code, _code_text, _code, _generate_code),
        "exact": (parse_exact_question, question_text, _exact, None),
        "f1": (parse_exact_question, question_text, _f1, None),
    }
    if ":" in name:
        function = import_callable(name, "env.args.grader")
        kinds[name] = (_parse_custom, _custom_text, partial(_custom, function), None)
    if name not in kinds:
        raise ValueError(
            f"unknown grader '{name}'. {suggest(name, kinds)} Name your own as file.py:function."
        )
    parse, content, with_grader, generate = kinds[name]
    if name == "code":
        require_sandbox()
    elif name == "math":
        require_algebra()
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
        if answer is None:
            return 0.0
        return float(any(same_answer(answer, gold) for gold in question.answers))

    def answer_in(reply: str) -> str | None:
        answer = given(reply)
        return answer and canonical_answer(answer)

    solution = f"\\boxed{{{question.answer}}}"
    return Problem(question.text, grade, solution, answer_in, question.pictures)


def _exact(question: Question) -> Problem:
    if question.options:
        return _math(question)

    def plain(text: str) -> str:
        return " ".join(text.casefold().split()).removesuffix(".")

    def grade(reply: str) -> float:
        return float(not is_cut_off(reply) and plain(reply) in map(plain, question.answers))

    def answer_in(reply: str) -> str | None:
        return plain(reply) or None

    return Problem(question.text, grade, question.answer, answer_in, question.pictures)


def _f1(question: Question) -> Problem:
    if question.options:
        return _math(question)

    def grade(reply: str) -> float:
        return max(word_f1(reply, answer) for answer in question.answers)

    def answer_in(reply: str) -> str | None:
        return plain_words(reply) or None

    return Problem(question.text, grade, question.answer, answer_in, question.pictures)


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
    """Reads a row for the user's grader. Options keep their order, which that may rely on."""
    text = with_passages(row, read_question(row))
    options = read_options(row)
    if options and options.right is None and not options.may_be_variables:
        text = with_options(text, options.texts)
    return Question(text, "", pictures=read_pictures(row)), row


def _custom_text(pair: tuple[Question, Row]) -> str:
    return question_text(pair[0])


def _custom(function: Callable[[str, Row], float], pair: tuple[Question, Row]) -> Problem:
    question, row = pair

    def grade(reply: str) -> float:
        return function(reply, copy(row))

    return Problem(question.text, grade, images=question.pictures)


@dataclass(frozen=True)
class WorkflowState:
    """The problem, the replies so far, and the graded reply's score."""

    problem: Problem
    replies: Mapping[str, str]
    score: float = 0.0


class Workflow(TextEnv[WorkflowState]):
    """A team in which each role replies once, to the question and the replies before its own.

    Args:
        roles: each role's profile, for its system prompt; by default a reasoner and an actor.
        edges: paths such as `a -> b -> c`, or pairs; by default a chain in the order of `roles`.
        graded: the role whose reply is the answer; by default the graph's only last role.
        grader: `math`, `code`, `exact`, `f1`, or `file.py:function`, which takes the reply and the row.
        problems: files or data sets of problems. Without them, `math` and `code` generate some.
        fields: maps our field names to those of the files.
        images: the field that holds a problem's pictures, if it has no usual name such as `image`.
    """

    metadata: dict[str, Any] = {**TextEnv.metadata, "name": "workflow_v0"}  # noqa: RUF012
    simultaneous = True

    @validate_call
    def __init__(
        self,
        *,
        roles: dict[str, str] | None = None,
        edges: list[str | tuple[str, str]] | None = None,
        graded: str | None = None,
        grader: str = "math",
        problems: Source | None = None,
        fields: Fields | None = None,
        images: str | None = None,
    ) -> None:
        default = {"reasoner": "Think briefly.", "actor": "Give the answer."}
        self.profiles = default if roles is None else roles
        self.possible_agents = list(self.profiles)
        if not self.profiles:
            raise ValueError("'roles' must name at least one role")
        chain = " -> ".join(self.possible_agents)
        parents = _parents(self.possible_agents, [chain] if edges is None else edges)
        self.layers = _layers(parents)
        self.ancestors: dict[str, set[str]] = {}
        for layer in self.layers:
            for role in layer:
                further = [self.ancestors[parent] for parent in parents[role]]
                self.ancestors[role] = parents[role].union(*further)
        self.graded = _graded(graded, parents)
        self.grader = choose_grader(grader, problems, fields, images)
        if grader == "f1":
            self.metadata = {**self.metadata, "measure": "info/f1"}
        elif ":" in grader:  # its scores may lie anywhere
            self.metadata = {**self.metadata, "measure": "reward"}
        self._score_names = ["f1"] if grader == "f1" else []

    def start(self, seed: int, split: Split) -> WorkflowState:
        return WorkflowState(self.grader.pick(seed, split), {})

    def problem_count(self, split: Split) -> int | None:
        return self.grader.count(split)

    def due(self, state: WorkflowState) -> list[str]:
        return next(layer for layer in self.layers if layer[0] not in state.replies)

    def prompt(self, state: WorkflowState, agent: str) -> Prompt:
        seen = [role for role in state.replies if role in self.ancestors[agent]]
        after = "".join(f"\n\n{role}: {state.replies[role]}" for role in seen)
        asked = illustrated("", state.problem.question, after, state.problem.images)
        return [
            {"role": "system", "content": f"You are the {agent}. {self.profiles[agent]}".strip()},
            {"role": "user", "content": asked},
        ]

    def advance(self, state: WorkflowState, agent: str, reply: str) -> Transition[WorkflowState]:
        score = state.problem.grade(reply) if agent == self.graded else state.score
        answer = state.problem.answer_in(reply) if agent == self.graded else None
        state = WorkflowState(state.problem, {**state.replies, agent: reply.strip()}, score)
        if len(state.replies) < len(self.profiles):
            return Transition(state, answer=answer)
        info = dict.fromkeys(self._score_names, score)
        return Transition(state, team=score, done=True, success=score >= 1, answer=answer, info=info)

    def reference_answer(self, state: WorkflowState) -> str | None:
        return state.problem.solution

    def draw(self, state: WorkflowState) -> str:
        replies = [f"{role}: {text}" for role, text in state.replies.items()]
        return "\n".join([state.problem.question, *replies])

    def scripted_reply(self, state: WorkflowState, agent: str) -> str:
        if state.problem.solution is None:
            raise NotImplementedError
        return state.problem.solution


def _parents(roles: list[str], edges: list[str | tuple[str, str]]) -> dict[str, set[str]]:
    parents: dict[str, set[str]] = {role: set() for role in roles}
    for edge in edges:
        path = [name.strip() for name in edge.split("->")] if isinstance(edge, str) else list(edge)
        for place, role in enumerate(path):
            if role not in parents:
                raise ValueError(f"the edge {edge!r} names the unknown role '{role}'. {suggest(role, roles)}")
            if place > 0:
                parents[role].add(path[place - 1])
    return parents


def _layers(parents: dict[str, set[str]]) -> list[list[str]]:
    """Returns the roles in layers. Those of one layer are independent, and sampled together."""
    sorter = TopologicalSorter({role: sorted(before) for role, before in parents.items()})
    layers = []
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise ValueError(f"'edges' has a cycle: {cycle}. Remove one of its edges.") from None
    while ready := sorter.get_ready():
        layers.append([role for role in parents if role in ready])
        sorter.done(*ready)
    return layers


def _graded(graded: str | None, parents: dict[str, set[str]]) -> str:
    if graded is not None:
        if graded not in parents:
            raise ValueError(f"'graded' names the unknown role '{graded}'. {suggest(graded, parents)}")
        return graded
    last = [role for role in parents if not any(role in before for before in parents.values())]
    if len(last) > 1:
        raise ValueError(f"the graph ends in {last}. Name the role whose reply is the answer in 'graded'.")
    return last[0]
