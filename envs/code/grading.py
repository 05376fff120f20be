"""Finds and grades the program in a reply, and reads the tests that a tester wrote."""

import ast
import re
from typing import NamedTuple

from marl_llm import untimed
from marl_llm.grading import Limits, ScriptTest, StdinTest, compiles, grade_code, read_test
from marl_llm_envs.code.rows import CodeTest, Task
from marl_llm_envs.code.solution import UNTRUSTED, function_solution, parse, stdin_solution
from marl_llm_envs.common import memoized

MOST_TESTS = 5
_LONGEST_LINE = 1000
_ARROW = re.compile(r"\)\s*(?:==|->|=>|=|returns|should return)\s*")
_PAIR = re.compile(r"Input:(.*?)Output:\s*(.*?)(?=\n\s*\n|Input:|\Z)", re.DOTALL | re.IGNORECASE)


class Outcome(NamedTuple):
    """A program's result on one test, as in `Grade.outcomes`."""

    verdict: str  # passed, wrong or crashed
    detail: str


def share_passed(outcomes: tuple[Outcome, ...]) -> float:
    """Returns the share of `outcomes` that passed; 0 if there are none."""
    passed = [outcome for outcome in outcomes if outcome.verdict == "passed"]
    return len(passed) / len(outcomes) if outcomes else 0.0


def grade_reply(task: Task, reply: str) -> float:
    """Returns the share of the task's tests that the reply's program passes."""
    return share_passed(run_tests(task, find_program(task, reply), task.tests, Limits()))


def find_program(task: Task, reply: str) -> str:
    """Returns the reply's solution to `task`, or the empty text if it holds none."""
    if task.name is None:
        return stdin_solution(reply) or ""
    wanted = {name for test in task.tests if isinstance(test, ScriptTest) for name in test.wanted}
    return function_solution(reply, task.name, wanted) or ""


def run_tests(
    task: Task, program: str, tests: tuple[CodeTest, ...], limits: Limits, total_seconds: float | None = None
) -> tuple[Outcome, ...]:
    """Runs `program`, as an answer to `task`, on each test. The limits are as in `grade_code`."""
    source = task.source(program)
    if not (tests and program and compiles(source)):
        return (Outcome("crashed", "no valid program"),) * len(tests)
    # Its own limits end the program. If the step's came first, a slow one would go unscored.
    with untimed():
        return _run(source, tests, limits, total_seconds)


@memoized
def _run(
    source: str, tests: tuple[CodeTest, ...], limits: Limits, total: float | None
) -> tuple[Outcome, ...]:
    grade = grade_code(source, tests, limits=limits, total_seconds=total)
    return tuple(Outcome(outcome.verdict, outcome.detail) for outcome in grade.outcomes)


class ProposedTest(NamedTuple):
    """One of the tester's tests: an input or a call, the expected result, and what is run."""

    given: str
    expected: str
    test: CodeTest


def read_tests(reply: str, function: str | None) -> tuple[ProposedTest, ...]:
    """Returns the reply's first few distinct tests: calls of `function`, or inputs and outputs.

    Only literal values count, so that a test cannot be vacuous.
    """
    if function:
        tests = [_call(line[:_LONGEST_LINE], function) for line in reply.splitlines()]
    else:
        tests = [_pair(*pair) for pair in _PAIR.findall(re.sub(r"```\w*\n?|\*\*", "", reply))]
    return tuple(dict.fromkeys(filter(None, tests)))[:MOST_TESTS]


def _pair(given: str, expected: str) -> ProposedTest | None:
    given, expected = given.strip(), expected.strip()
    return ProposedTest(given, expected, StdinTest(given + "\n", expected)) if expected else None


def _call(line: str, function: str) -> ProposedTest | None:
    """Reads a test such as `assert f(1) == 2` or `f(1) -> 2`."""
    start = re.search(rf"\b{re.escape(function.rpartition('.')[2])}\(", line)
    if not start:
        return None
    for arrow in _ARROW.finditer(line, start.end()):  # the first may lie inside a string
        try:
            call = ast.parse(f"f({line[start.end() : arrow.start()]})", UNTRUSTED, "eval").body
            result = line[arrow.end() :].rstrip("`. ")
            statement = parse(f"assert {result}").body[0]  # which admits a message
            if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
                continue
            assert isinstance(statement, ast.Assert)
            keywords = [keyword.value for keyword in call.keywords]
            for value in (*call.args, *keywords, statement.test):
                ast.literal_eval(value)
            given = function + ast.unparse(call)[1:]
            expected = ast.unparse(statement.test)
            test = f"got = {given}\nassert got == {expected}, f'{{got!r}}'"
            if isinstance(ast.literal_eval(statement.test), float):
                test = f"got = {given}\nassert -1e-6 <= got - {expected} <= 1e-6, f'{{got!r}}'"
            return ProposedTest(given, expected, read_test(test))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            continue
    return None
