"""The `math` environment: a reasoner and a tool user answer independently, until they agree."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from marl_llm import Prompt, Split, TextEnv, Transition
from marl_llm.grading import (
    Limits,
    boxed,
    canonical_answer,
    compiles,
    numeric_value,
    python_block,
    require_algebra,
    require_sandbox,
    run_python,
    same_answer,
)
from marl_llm.problems import Problems, Source, load_problems
from marl_llm_envs.common import after_echo, memoized, shortened, with_arguments
from marl_llm_envs.common.material_rows import illustrated
from marl_llm_envs.common.paired_team import PairedTeam
from marl_llm_envs.common.question_rows import Question, parse_question, question_text
from marl_llm_envs.common.word_problems import generate_question

INSTRUCTIONS = {
    "reasoner": "Solve briefly. Put the result in \\boxed{}.",
    "tool_user": "Write Python that prints the result.",
}
# Asked in words, a very small model answers in prose. It does follow an example.
_EXAMPLE = [
    {"role": "user", "content": "In Python: Al has 6 figs. He eats 1. How many now?"},
    {"role": "assistant", "content": "print(6 - 1)"},
]
_LABELS = {"reasoner": "Reasoner", "tool_user": "Program"}


@dataclass(frozen=True)
class Attempt:
    """One role's reasoning or program, and the answer that it gave."""

    agent: str
    work: str
    answer: str | None
    form: float  # the part of the local reward that needs no gold answer
    failure: str = ""


@dataclass(frozen=True)
class MathState:
    """The question, and the attempts of earlier turns and of this one."""

    question: Question
    earlier: tuple[Attempt, ...] = ()
    current: tuple[Attempt, ...] = ()  # of this turn, so in no prompt yet


@with_arguments
class Math(PairedTeam[MathState]):
    """A reasoner answers in prose and a tool user with a program. The reasoner answers for both.

    Args:
        problems: files or data sets of problems. Without them, word problems are generated.
        fields: maps our field names to those of the files.
        max_turns: the turns after which an episode is truncated.
        solo: the role that plays alone, if one does.
        outcome_only: give the team reward only.
        time_limit: CPU seconds for a program; by default 2, or 20 with `problems`.
        steps: the operations in a generated problem.
        largest: the largest number in a generated problem.
        operations: those of `+-*/` that a generated problem may use.
        shown_characters: how much of each earlier reply a prompt shows.
    """

    metadata = {**TextEnv.metadata, "name": "math_v0", "rewards_each_reply": True}  # noqa: RUF012
    roles = ("reasoner", "tool_user")
    seconds_for_files = 20

    steps: Annotated[int, Field(ge=1, le=8)] = 1
    largest: Annotated[int, Field(ge=9)] = 20
    operations: Annotated[str, Field(pattern=r"^[-+*/]+$")] = "+-"
    solo: Literal["reasoner", "tool_user"] | None = None
    shown_characters: PositiveInt = 600

    def __post_init__(self) -> None:
        require_algebra()
        super().__post_init__()
        if "tool_user" in self.possible_agents:
            require_sandbox()

    def load(self, source: Source) -> Problems[Question]:
        return load_problems(source, fields=self.fields, parse=parse_question, content=question_text)

    def start(self, seed: int, split: Split) -> MathState:
        if self.loaded:
            return MathState(self.loaded.pick(seed, split))
        return MathState(generate_question(seed, split, self.steps, self.largest, self.operations))

    def prompt(self, state: MathState, agent: str) -> Prompt:
        history = ["Earlier tries:", *map(self._shown, state.earlier)] if state.earlier else []
        if agent == "tool_user" and not self.loaded:
            request = "\n".join([*history, f"In Python: {state.question.text}"])
            return [*map(dict, _EXAMPLE), {"role": "user", "content": request}]
        opening = "\n".join([INSTRUCTIONS[agent], *history, ""])
        content = illustrated(opening, state.question.text, "", state.question.pictures)
        return content if isinstance(content, str) else [{"role": "user", "content": content}]

    def advance(self, state: MathState, agent: str, reply: str) -> Transition[MathState]:
        reply = after_echo(reply, state.question.text)
        if agent == "reasoner":
            attempt = _reasoning(reply, state.question)
        else:
            attempt = _program(reply, state.question, self.limits)
        if attempt.answer and not self.loaded and numeric_value(attempt.answer) is None:
            attempt = replace(attempt, answer=None)  # "3 + 4" equals 7, but leaves the work undone
        attempts = (*state.current, attempt)
        correct = _is_right(attempt, state.question)
        solved = _is_right(attempts[0], state.question)
        local = 0.0 if self.outcome_only else attempt.form + (0.8 if correct else 0.0)
        info = {f"{agent}_correct": float(correct)}
        if agent != self.possible_agents[-1]:
            return Transition(replace(state, current=attempts), float(solved), local, info=info)
        agreed = _agree(attempt.answer, attempts[0].answer)  # alone, any answer ends the episode
        state = MathState(state.question, state.earlier + attempts)
        info["agreed"] = float(agreed)
        answer = attempts[0].answer and canonical_answer(attempts[0].answer)
        team = float(solved)
        return Transition(state, team, local, done=agreed, success=solved, info=info, answer=answer)

    def draw(self, state: MathState) -> str:
        return "\n".join([state.question.text, *map(self._shown, state.earlier + state.current)])

    def scripted_reply(self, state: MathState, agent: str) -> str:
        box = f"\\boxed{{{state.question.answer}}}"
        return box if agent == "reasoner" else f"```python\nprint({box!r})\n```"

    def reference_answer(self, state: MathState) -> str:
        return state.question.answer

    def _shown(self, attempt: Attempt) -> str:
        result = shortened(attempt.answer or attempt.failure or "none", 200)
        work = shortened(attempt.work, self.shown_characters)
        return f"{_LABELS[attempt.agent]}: {work}\nResult: {result}"


def _is_right(attempt: Attempt, question: Question) -> bool:
    return any(_agree(attempt.answer, gold) for gold in question.answers)


def _agree(given: str | None, other: str | None) -> bool:
    return given is not None and other is not None and same_answer(given, other)


def _reasoning(reply: str, question: Question) -> Attempt:
    form = 0.0 if boxed(reply) is None else 0.2
    return Attempt("reasoner", reply, question.answer_in(reply), form)


def _program(reply: str, question: Question, limits: Limits) -> Attempt:
    source = python_block(reply)
    if not source:
        return Attempt("tool_user", "none", None, 0.0)
    if not compiles(source):
        return Attempt("tool_user", source, None, 0.0, "does not compile")
    return _executed(source, question, limits)


@memoized
def _executed(source: str, question: Question, limits: Limits) -> Attempt:
    run = run_python(source, limits=limits)
    if not run.ok:
        return Attempt("tool_user", source, None, 0.1, run.failure)
    return Attempt("tool_user", source, question.answer_in(run.stdout), 0.2)
