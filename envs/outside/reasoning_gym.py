"""Reasoning Gym's tasks, each with its own generator and scorer."""

import ast
import contextlib
import inspect
import re
from collections.abc import Mapping
from typing import Any

from marl_llm import InputError, Prompt, Split, TextEnv, Transition, generate_problem, require, suggest

Entry = Mapping[str, Any]
_INSTRUCTION = "Give your final answer between <answer> and </answer>."
_ANSWER = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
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
        if task not in (tasks := factory.DATASETS.keys() - {"composite"}):
            raise InputError(f"env.args.task: Reasoning Gym has no '{task}'. {suggest(task, sorted(tasks))}")
        try:
            self._dataset = factory.create_dataset(task, seed=0, **options or {})
        except AssertionError as error:
            raise InputError(f"env.args.options: {error}") from None
        self._evaluates = bool(_EVALUATES.search(inspect.getsource(inspect.getmodule(self._dataset))))  # type: ignore[arg-type]

    def start(self, seed: int, split: Split) -> Entry:
        return generate_problem(
            lambda rng: self._dataset[rng.randrange(2**31)],
            seed,
            split,
            advice="Give env.args.options that allow more problems.",
            content=lambda entry: entry["question"],
            attempts=300,
        )

    def prompt(self, state: Entry, agent: str) -> Prompt:
        return f"{state['question'].rstrip()}\n{_INSTRUCTION}"

    def advance(self, state: Entry, agent: str, reply: str) -> Transition[Entry]:
        answer, score = (_ANSWER.findall(reply) or [reply])[-1].strip(), 0.0
        if answer and (not self._evaluates or is_data(answer, str(state["answer"]))):
            with contextlib.suppress(Exception):  # some scorers raise for an answer in the wrong form
                score = float(self._dataset.score_answer(answer, state))
        return Transition(state, team=score, done=True, success=score >= 1, answer=answer)

    def scripted_reply(self, state: Entry, agent: str) -> str:
        if state["answer"] is None:
            raise NotImplementedError
        return f"<answer>{state['answer']}</answer>"

    def reference_answer(self, state: Entry) -> str | None:
        return None if state["answer"] is None else str(state["answer"])


def is_data(answer: str, reference: str) -> bool:
    """Whether `answer` is harmless to a scorer that evaluates it as Python: a formula, or else a literal.

    A formula has no strings or attributes, and no names but letters, functions of mathematics, and the
    words of the `reference` answer. SymPy evaluates strings, so those need a reference that has some.
    """
    if answer == reference:
        return True
    if re.search("['\"]", answer):
        try:
            ast.literal_eval(answer)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return False
        return bool(re.search("['\"]", reference))
    plain = re.sub(r"\b0[xX][0-9a-fA-F]+\b", "0", answer)
    known = _MATH_WORDS | set(re.findall(r"[^\W\d]\w*", reference))
    names = set(re.findall(r"[^\W\d]\w*", plain)) - known
    return all(len(name) == 1 and name != "_" for name in names) and not re.search(r"\.\s*[^\W\d]", plain)
