"""The `code` environment: a coder and a tester reply, until the program passes the tests."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from marl_llm import Split, TextEnv, Transition
from marl_llm.grading import CallTest, ScriptTest, StdinTest, compiles, require_sandbox
from marl_llm.problems import Problems, Source, load_problems
from marl_llm_envs.code.generator import generate_task
from marl_llm_envs.code.grading import (
    Outcome,
    ProposedTest,
    find_program,
    read_tests,
    run_tests,
    share_passed,
)
from marl_llm_envs.code.rows import CodeTest, Task, parse_task, parse_task_with_reference, task_statement
from marl_llm_envs.code.solution import parse
from marl_llm_envs.common import after_echo, shortened, with_arguments
from marl_llm_envs.common.paired_team import PairedTeam

FUNCTION_INSTRUCTIONS = {
    "coder": "Write this Python function. Code only.",
    "tester": "Write Python tests of this function, one a line: assert call == result",
}
PROGRAM_INSTRUCTIONS = {  # for a program that reads standard input
    "coder": "Write this Python program. Code only.",
    "tester": (
        "Write tests of this program, each as a line 'Input:', the input, a line 'Output:', the output."
    ),
}
_NO_TEST = "No test was found."


@dataclass(frozen=True)
class CodeState:
    """The task, the earlier turns' programs, and this turn's program."""

    task: Task
    history: tuple[str, ...] = ()  # each earlier program with its mismatches
    program: str = ""  # of this turn, so in no prompt yet
    share: float = 0.0  # of the hidden tests that it passes


@with_arguments
class Code(PairedTeam[CodeState]):
    """A coder writes a program and a tester tests. Both earn the share of hidden tests passed.

    Args:
        problems: files or data sets of tasks. Without them, tasks are generated.
        fields: maps our field names to those of the files.
        max_turns: the turns after which an episode is truncated.
        solo: the role that plays alone, if one does.
        outcome_only: give the team reward only.
        time_limit: CPU seconds for one test; by default 2, or 30 with `problems`.
        level: of generated tasks: 1 is arithmetic, 2 conditions and digits, 3 lists.
        style: whether a generated task asks for a function, or for a program that reads stdin.
        shown_characters: how much of each earlier program a prompt shows.
        total_time_limit: seconds for all of a program's tests, as in `grade_code`.
    """

    metadata = {**TextEnv.metadata, "name": "code_v0", "rewards_each_reply": True}  # noqa: RUF012
    roles = ("coder", "tester")
    seconds_for_files = 30

    level: Annotated[int, Field(ge=1, le=3)] = 1
    style: Literal["function", "stdin"] = "function"
    solo: Literal["coder", "tester"] | None = None
    shown_characters: PositiveInt = 2000
    total_time_limit: PositiveFloat | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sandbox()

    def start(self, seed: int, split: Split) -> CodeState:
        if self.loaded:
            return CodeState(self.loaded.pick(seed, split))
        return CodeState(generate_task(seed, split, self.level, self.style))

    def prompt(self, state: CodeState, agent: str) -> str:
        instructions = PROGRAM_INSTRUCTIONS if state.task.function is None else FUNCTION_INSTRUCTIONS
        instruction = instructions[agent]
        if agent == "tester" and state.task.function and not self.loaded:
            argument = "[0]" if "xs" in state.task.statement else "0"
            instruction = f"Write one Python assert for f, like assert f({argument}) == 1"
        return "\n".join([instruction, *state.history, state.task.statement])

    def advance(self, state: CodeState, agent: str, reply: str) -> Transition[CodeState]:
        if agent == "coder":
            return self._code(state, find_program(state.task, reply))
        proposed = read_tests(after_echo(reply, state.task.statement), state.task.function)
        return self._test(state, proposed)

    def draw(self, state: CodeState) -> str:
        return "\n".join([state.task.statement, *state.history, state.program]).strip()

    def scripted_reply(self, state: CodeState, agent: str) -> str:
        task = state.task
        if agent == "coder":
            if not task.reference:
                raise NotImplementedError
            return f"```python\n{task.reference}\n```"
        return _scripted_assertions(task, task.function) if task.function else _scripted_pairs(task)

    def _code(self, state: CodeState, program: str) -> Transition[CodeState]:
        hidden = self._grade(state.task, program, state.task.tests)
        share = share_passed(hidden)
        builds = bool(program) and compiles(state.task.source(program))
        runs = all(outcome.verdict != "crashed" for outcome in hidden[:3])
        form = (0.1 if builds else 0.0) + (0.1 if runs else 0.0)
        local = 0.0 if self.outcome_only else form + 0.8 * share
        info = {"hidden_passed": share}
        if "tester" in self.possible_agents:
            state = replace(state, program=program, share=share)
            return Transition(state, share, local, info=info)
        state = self._with_history(state, program, [] if builds else ["It does not compile."])
        return Transition(state, share, local, done=builds, success=share == 1, info=info)

    def _test(self, state: CodeState, proposed: tuple[ProposedTest, ...]) -> Transition[CodeState]:
        task = state.task
        tests = tuple(proposal.test for proposal in proposed)
        right = share_passed(self._grade(task, task.reference or "", tests))
        form = 0.2 if tests else 0.0
        local = 0.0 if self.outcome_only else form + 0.8 * right
        info = {"tests_right": right} if task.reference else {}
        if "coder" not in self.possible_agents:
            if not tests:
                state = replace(state, history=(*state.history, _NO_TEST))
            return Transition(state, right, local, done=bool(tests), success=right == 1, info=info)
        outcomes = self._grade(task, state.program, tests)
        agreed = share_passed(outcomes) == 1
        notes = [
            _mismatch(proposal, outcome)
            for proposal, outcome in zip(proposed, outcomes, strict=True)
            if outcome.verdict != "passed"
        ]
        after = self._with_history(state, state.program, notes if tests else [_NO_TEST])
        info["agreed"] = float(agreed)
        success = state.share == 1
        return Transition(after, state.share, local, done=agreed, success=success, info=info)

    def _grade(self, task: Task, program: str, tests: tuple[CodeTest, ...]) -> tuple[Outcome, ...]:
        return run_tests(task, program, tests, self.limits, self.total_time_limit)

    def _with_history(self, state: CodeState, program: str, notes: list[str]) -> CodeState:
        shown = f"Earlier program:\n{shortened(program, self.shown_characters) or 'none'}"
        return CodeState(state.task, (*state.history, "\n".join([shown, *notes])))

    def load(self, source: Source) -> Problems[Task]:
        def load(part: Source, with_reference: bool) -> Problems[Task]:
            parser = parse_task_with_reference if with_reference else parse_task
            return load_problems(part, fields=self.fields, parse=parser, content=task_statement)

        alone = self.possible_agents == ["tester"]  # then the reference also decides success
        trains_tester = "tester" in self.possible_agents and not self.outcome_only
        is_by_split = isinstance(source, Mapping) and "path" not in source
        if alone or not is_by_split:
            return load(source, alone or trains_tester)
        assert isinstance(source, Mapping)
        if trains_tester and "train" in source:
            # This names the rows that have no reference, and refuses a file with many.
            load({"train": source["train"]}, True)
            return load(source, False).keeping("train", lambda task: task.reference)
        return load(source, False)


def _mismatch(proposal: ProposedTest, outcome: Outcome) -> str:
    given, expected = shortened(proposal.given, 200), shortened(proposal.expected, 200)
    return f"For {given} the tester expects {expected}, got {outcome.detail or 'nothing'}"


def _scripted_pairs(task: Task) -> str:
    """Returns the first hidden tests of a program, as a tester would write them."""
    pairs = [test for test in task.tests if isinstance(test, StdinTest)][:2]
    return "\n".join(f"Input:\n{pair.input.strip()}\nOutput:\n{pair.output}" for pair in pairs)


def _scripted_assertions(task: Task, function: str) -> str:
    """Returns the hidden tests of a function, as a tester would write them."""
    scripts = [parse(test.text) for test in task.tests if isinstance(test, ScriptTest)]
    nodes = [node for script in scripts for node in ast.walk(script)]
    lines = [ast.unparse(node) for node in nodes if isinstance(node, ast.Assert)]
    lines += [_assertion(function, test) for test in task.tests[:2] if isinstance(test, CallTest)]
    return re.sub(r"\bcandidate\(", f"{function}(", "\n".join(lines))


def _assertion(function: str, call: CallTest) -> str:
    result = json.loads(call.result)
    if call.rules == "apps" and isinstance(result, list) and len(result) == 1:
        (result,) = result
    return f"assert {function}({', '.join(map(repr, json.loads(call.arguments)))}) == {result!r}"
