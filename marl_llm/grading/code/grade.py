"""Grades a program on tests, from outside the program's process."""

import json
import math
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from marl_llm.errors import InputError, ScoringError
from marl_llm.grading.code.cases import CallTest, Case, ScriptTest, StdinTest, Test, read_test
from marl_llm.sandbox.job import DEFAULT_LIMITS, Limits, ProgramResult
from marl_llm.sandbox.process import SLOTS, Process, run_script
from marl_llm.sandbox.run import require_sandbox

_MOST_OVERRUNS = 3  # tests on which a program may reach a limit
_SHORTEST_SECONDS = 1  # with less, a test might end before it began


class Outcome(NamedTuple):
    """A program's result on one test."""

    verdict: str  # passed, wrong, or crashed, which includes reaching a limit
    detail: str = ""  # the start of the output, the assertion's message, or the error


@dataclass(frozen=True)
class Grade:
    """The result of `grade_code`. It is true if every test passed.

    Attributes:
        outcomes: for each test, a `verdict` (`passed`, `wrong` or `crashed`) and a `detail`.
    """

    outcomes: tuple[Outcome, ...]  # in the order of the tests

    @property
    def passed(self) -> int:
        """The number of tests that passed."""
        return sum(outcome.verdict == "passed" for outcome in self.outcomes)

    @property
    def total(self) -> int:
        """The number of tests."""
        return len(self.outcomes)

    def __bool__(self) -> bool:
        return self.passed == self.total


class _Budget:
    """The time and the overruns of a limit that a program has left for the rest of its tests."""

    def __init__(self, limits: Limits, seconds: float) -> None:
        self._limits = limits
        self._seconds = seconds
        self._overruns = 0

    @property
    def spent(self) -> bool:
        return self._seconds <= 0 or self._overruns >= _MOST_OVERRUNS

    def next_limits(self) -> Limits:
        seconds = min(self._limits.seconds, max(self._seconds, _SHORTEST_SECONDS))
        return replace(self._limits, seconds=seconds)

    def charge(self, seconds: float, overrun: bool = False) -> None:
        self._seconds -= seconds
        if overrun:
            self._overruns += 1

    def skipped(self) -> Outcome:
        if self._overruns >= _MOST_OVERRUNS:
            return Outcome("crashed", f"not run: {_MOST_OVERRUNS} earlier tests reached a limit")
        return Outcome("crashed", "not run: total time limit reached")


def grade_code(
    source: str,
    tests: Test | Iterable[Test | Case],
    *,
    limits: Limits = DEFAULT_LIMITS,
    total_seconds: float | None = None,
) -> Grade:
    """Runs a program on tests in the sandbox, and returns the outcome of each.

    The remaining tests fail once three have reached a limit, or `total_seconds` are used up.

    Args:
        source: the program, without a code fence.
        tests: one test or several. Each is Python text, `{"input": …, "output": …}`, or a
            `StdinTest`, `ScriptTest` or `CallTest`.
        limits: what the program may use on each test.
        total_seconds: the time for all tests; by default 5 times `limits.seconds`, at least 60.

    Raises:
        InputError: a test or a limit is invalid, or this machine has no sandbox.
        ScoringError: the grader itself failed.
    """
    if not isinstance(source, str):
        raise InputError(f"The program to grade must be text, not {source!r:.80}.")
    if total_seconds is None:
        total_seconds = max(60, 5 * limits.seconds)
    if not (isinstance(total_seconds, int | float) and total_seconds > 0):
        raise InputError(f"The limit 'total_seconds' must be a positive number, not {total_seconds!r}.")
    is_one_test = isinstance(tests, str | Mapping | Case) or not isinstance(tests, Iterable)
    cases = list(map(read_test, [tests] if is_one_test else tests))
    if not cases:
        raise InputError("There are no tests, so every program would pass. Give at least one.")
    tier = require_sandbox().name
    distinct = list(dict.fromkeys(cases))
    judged = [case for case in distinct if not isinstance(case, StdinTest)]
    budget = _Budget(limits, total_seconds)
    outcomes: dict[Case, Outcome] = {}
    with SLOTS:
        while len(outcomes) < len(judged) and not budget.spent:
            left = judged[len(outcomes) :]
            outcomes.update(zip(left, _run_judged_tests(source, left, budget, tier), strict=False))
        for case in distinct:
            if isinstance(case, StdinTest) and not budget.spent:
                outcomes[case] = _run_stdin_test(source, case, budget, tier)
    return Grade(tuple(outcomes.get(case) or budget.skipped() for case in cases))


def _run_stdin_test(source: str, case: StdinTest, budget: _Budget, tier: str) -> Outcome:
    limits = budget.next_limits()
    # A right answer always fits, also with other spacing or more digits.
    room = min(limits.output_bytes + 4 * len(case.output), 2**31 - 1)
    run = run_script(source, case.input, replace(limits, output_bytes=room), tier, whole_stderr=False)
    budget.charge(run.seconds, run.reached_limit)
    if not run.ok:
        return Outcome("crashed", run.failure)
    verdict = "passed" if _same_output(run.stdout, case.output) else "wrong"
    return Outcome(verdict, run.stdout.strip()[:200])


def _same_output(got: str, expected: str) -> bool:
    if _words_per_line(got) != _words_per_line(expected):
        return False
    return all(map(_same_word, got.split(), expected.split()))


def _words_per_line(text: str) -> list[int]:
    return [len(line.split()) for line in text.strip().splitlines()]


def _same_word(got: str, expected: str) -> bool:
    if got == expected or "." not in expected:
        return got == expected
    try:
        return math.isclose(float(got), float(expected), rel_tol=1e-9, abs_tol=1e-6)
    except ValueError:
        return False


def _run_judged_tests(
    source: str, tests: list[ScriptTest | CallTest], budget: _Budget, tier: str
) -> list[Outcome]:
    """Starts the program once. Returns the outcomes of the tests that it got to, at least one."""
    judge, candidate = _run_pair(source, tests, budget.next_limits(), tier)
    lines = [Outcome(*json.loads(line)) for line in judge.stdout.split("\n")[:-1]]
    if not lines:
        raise ScoringError(f"The tests did not start ({judge.failure}).")
    # The judge reports that it has begun, then whether the program loaded, and then each test.
    loading = lines[1] if len(lines) > 1 else None
    outcomes = lines[2:]
    if broken := [outcome.detail for outcome in outcomes if outcome.verdict == "broken"]:
        raise ScoringError(f"A test cannot run ({broken[0]}).")
    # The judge too can reach a limit, as when it lists a generator that has no end.
    overrun = next((run.failure for run in (candidate, judge) if run.reached_limit), None)
    budget.charge(max(candidate.seconds, judge.seconds), bool(overrun and not outcomes))
    # A test that came later and was cut short shared its limits, so it gets another start.
    if outcomes:
        return outcomes
    crash = Outcome("crashed", overrun or "ended without an answer")
    if loading is None:  # it would not load for any other test either
        return [crash] * len(tests)
    return [loading] * len(tests) if loading.verdict == "crashed" else [crash]


def _run_pair(
    source: str, tests: list[ScriptTest | CallTest], limits: Limits, tier: str
) -> tuple[ProgramResult, ProgramResult]:
    """Runs the tests in one sandbox and the candidate in another."""
    program = source.encode(errors="replace")
    near, far = socket.socketpair()
    judge_end, candidate_end = near.fileno(), far.fileno()
    with (
        near,
        far,
        Process("judge", limits, tier, judge_end) as judge,
        Process("serve", limits, tier, candidate_end) as candidate,
    ):
        near.close()  # or neither would see the other hang up
        far.close()
        judge.start(judge_end, [test._asdict() for test in tests], may_idle=True)
        candidate.start(candidate_end, program, extra_disk=len(program))
        report = judge.finish()
        candidate.hang_up()
        return report, candidate.finish()
