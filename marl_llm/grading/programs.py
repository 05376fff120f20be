"""Grades a program from outside its process."""

import json
import math
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from marl_llm.errors import InputError, ScoringError
from marl_llm.grading.cases import Exchange, Script, Test, read_test
from marl_llm.grading.process import SLOTS, Limits, Process
from marl_llm.grading.sandbox import DEFAULT_LIMITS, require_sandbox, run_python


class Outcome(NamedTuple):
    verdict: str  # passed, wrong, or crashed, which includes reaching a limit
    detail: str = ""  # the start of the output, the assertion's message, or the error


@dataclass(frozen=True)
class Grade:
    outcomes: tuple[Outcome, ...]  # in the order of the tests

    @property
    def passed(self) -> int:
        return sum(outcome.verdict == "passed" for outcome in self.outcomes)

    @property
    def total(self) -> int:
        return len(self.outcomes)

    def __bool__(self) -> bool:
        return self.passed == self.total


def grade_code(
    source: str, tests: Test | Iterable[Test | Exchange | Script], *, limits: Limits = DEFAULT_LIMITS
) -> Grade:
    """A test is `{"input": …, "output": …}` or Python text. Each has `limits` to itself."""
    if not isinstance(source, str):
        raise InputError(f"The program to grade must be text, not {source!r:.80}.")
    alone = isinstance(tests, str | Mapping | Exchange | Script) or not isinstance(tests, Iterable)
    cases = list(map(read_test, [tests] if alone else tests))
    if not cases:
        raise InputError("There are no tests, so every program would pass. Give at least one.")
    require_sandbox()
    distinct = list(dict.fromkeys(cases))
    scripts = [case for case in distinct if isinstance(case, Script)]
    judged: list[Outcome] = []
    while len(judged) < len(scripts):
        judged += _judge(source, scripts[len(judged) :], limits)
    outcomes: dict[Exchange | Script, Outcome] = dict(zip(scripts, judged, strict=True))
    outcomes |= {case: _exchange(source, case, limits) for case in distinct if isinstance(case, Exchange)}
    return Grade(tuple(outcomes[case] for case in cases))


def _exchange(source: str, case: Exchange, limits: Limits) -> Outcome:
    run = run_python(source, case.input, limits=limits)
    if not run.ok:
        return Outcome("crashed", run.failure)
    return Outcome("passed" if _same_output(run.stdout, case.output) else "wrong", run.stdout.strip()[:200])


def _same_output(got: str, expected: str) -> bool:
    ours, theirs = ([line.split() for line in text.strip().splitlines()] for text in (got, expected))
    if list(map(len, ours)) != list(map(len, theirs)):
        return False
    return all(map(_same_word, got.split(), expected.split()))


def _same_word(got: str, expected: str) -> bool:
    try:
        return got == expected or (
            "." in expected and math.isclose(float(got), float(expected), rel_tol=1e-9, abs_tol=1e-6)
        )
    except ValueError:
        return False


def _judge(source: str, scripts: list[Script], limits: Limits) -> list[Outcome]:
    """The outcomes of the first tests, at least one: as many as a single start of the candidate survives."""
    program = source.encode(errors="replace")
    with SLOTS:
        near, far = socket.socketpair()
        judge_end, candidate_end = near.fileno(), far.fileno()
        with (
            near,
            far,
            Process("judge", limits, judge_end) as judge,
            Process("serve", limits, candidate_end) as candidate,
        ):
            near.close()  # or neither would see the other hang up
            far.close()
            judge.start(judge_end, [tuple(script) for script in scripts], may_idle=True)
            candidate.start(candidate_end, program, extra_disk=len(program))
            report = judge.finish()
            lines = [Outcome(*json.loads(line)) for line in report.stdout.split("\n")[:-1]]
            if not lines:
                raise ScoringError(f"The tests did not start ({report.failure}).")
            loading, outcomes = lines[1:2], lines[2:]
            if broken := [outcome.detail for outcome in outcomes if outcome.verdict == "broken"]:
                raise ScoringError(f"A test cannot run ({broken[0]}).")
            # A test that came later and was cut short shared its limits, so it gets another start.
            if outcomes:
                return outcomes
            if loading and loading[0].verdict == "crashed":
                return loading * len(scripts)
            candidate.hang_up()
            run = candidate.finish()
            reason = run.failure if run.ending in ("time", "memory") else "ended without an answer"
            return [Outcome("crashed", reason)] * (1 if loading else len(scripts))
