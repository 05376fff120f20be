"""Reasoning Gym's tasks, each with its own generator and scorer."""

import ast
import contextlib
import inspect
import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from marl_llm import (
    InputError,
    Prompt,
    Split,
    TextEnv,
    Transition,
    generate_problem,
    is_cut_off,
    require,
    suggest,
)
from marl_llm.tools import tagged

Entry = Mapping[str, Any]
_INSTRUCTION = "Give your final answer between <answer> and </answer>."
_JUNK = "banana"
_EVALUATES = re.compile(r"(?<![\w.])(eval|exec)\(|sympify|parse_expr")
_MATH_WORDS = {"sin", "cos", "tan", "asin", "acos", "atan", "exp", "log", "ln", "sqrt", "pi"}


class ReasoningGym(TextEnv[Entry]):
    """A solver answers one question, and earns the task's score. Success is a score of 1.

    Args:
        task: its name there, such as `countdown`.
        options: the task's configuration.
    """

    possible_agents = ["solver"]  # noqa: RUF012
    metadata = {**TextEnv.metadata, "rewards_each_reply": True}  # noqa: RUF012

    def __init__(self, task: str = "basic_arithmetic", options: dict[str, Any] | None = None) -> None:
        factory = require("reasoning_gym.factory", "reasoning_gym")
        tasks = factory.DATASETS.keys() - {"composite"}
        if task not in tasks:
            raise InputError(f"env.args.task: Reasoning Gym has no '{task}'. {suggest(task, tasks)}")
        self._create = partial(factory.create_dataset, task, **options or {})
        try:
            self._dataset = self._create(seed=0)
        except AssertionError as error:
            raise InputError(f"env.args.options: {error}") from None
        module: Any = inspect.getmodule(self._dataset)
        self._evaluates = bool(_EVALUATES.search(inspect.getsource(module)))

    def start(self, seed: int, split: Split) -> Entry:
        return generate_problem(
            lambda rng: self._entry(rng.randrange(2**31)),
            seed,
            split,
            advice="Give env.args.options that allow more problems.",
            content=lambda entry: entry["question"],
            attempts=300,
        )

    def prompt(self, state: Entry, agent: str) -> Prompt:
        return f"{state['question'].rstrip()}\n{_INSTRUCTION}"

    def advance(self, state: Entry, agent: str, reply: str) -> Transition[Entry]:
        untagged = "" if is_cut_off(reply) else reply
        answer = [untagged, *(body for _, body in tagged(reply, "answer"))][-1].strip()
        score = self._score(answer, state)
        # Some scorers pay for any text, as that of game_of_life_halting does.
        if score >= 1 and self._score(_JUNK, state) >= 1:
            score = float(answer.casefold() == str(state["answer"]).casefold())
        return Transition(state, team=score, done=True, success=score >= 1, answer=answer)

    def scripted_reply(self, state: Entry, agent: str) -> str:
        if state["answer"] is None:
            raise NotImplementedError
        return f"<answer>{state['answer']}</answer>"

    def reference_answer(self, state: Entry) -> str | None:
        return None if state["answer"] is None else str(state["answer"])

    def _entry(self, number: int) -> Entry:
        try:
            return self._dataset[number]
        except IndexError:  # some tasks keep a list of `size` problems, drawn from their seed
            return self._create(seed=number, size=1)[0]

    def _score(self, answer: str, entry: Entry) -> float:
        if answer and (not self._evaluates or is_data(answer, str(entry["answer"]))):
            with contextlib.suppress(Exception):  # some scorers raise for a malformed answer
                return float(self._dataset.score_answer(answer, entry))
        return 0.0


def is_data(answer: str, reference: str) -> bool:
    """Whether `answer` is harmless to a scorer that evaluates it: a formula, or else a literal.

    A formula has no strings or attributes, and no names but letters, functions of mathematics, and
    the words of the `reference` answer. SymPy evaluates strings, so those need a reference with one.
    """
    if answer == reference:
        return True
    if re.search("['\"]", answer):
        return _is_literal(answer) and bool(re.search("['\"]", reference))
    plain = re.sub(r"\b0[xX][0-9a-fA-F]+\b", "0", answer)
    known = _MATH_WORDS | set(re.findall(r"[^\W\d]\w*", reference))
    names = set(re.findall(r"[^\W\d]\w*", plain)) - known
    are_letters = all(len(name) == 1 and name != "_" for name in names)
    has_attribute = re.search(r"\.\s*[^\W\d]", plain)
    return are_letters and not has_attribute


def _is_literal(text: str) -> bool:
    """Whether `text` is a value in Python, or in JSON with its `true` and `null`."""
    for read in ast.literal_eval, json.loads:
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            read(text)
            return True
    return False
