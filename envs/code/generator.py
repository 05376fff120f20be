"""Generates small programming tasks."""

import random

from marl_llm import Split, generate_problem
from marl_llm.grading import read_test
from marl_llm_envs.code.rows import Task

# By level: what to compute, in words and in Python. Level 3 takes a list xs, the others an x.
_KINDS = {
    1: (
        ("x times {a} plus {b}", "x * {a} + {b}"),
        ("x times {a} minus {b}", "x * {a} - {b}"),
        ("x plus {a} minus {b}", "x + {a} - {b}"),
        ("{a} minus {b} times x", "{a} - {b} * x"),
        ("the larger of x plus {a} and {b}", "max(x + {a}, {b})"),
    ),
    2: (
        ("x plus {a} if x is even, else x minus {b}", "x + {a} if x % 2 == 0 else x - {b}"),
        ("{a} if x is greater than {b}, else x", "{a} if x > {b} else x"),
        ("the remainder of x plus {a} when divided by {b}", "(x + {a}) % {b}"),
        ("the distance between x times {a} and {b}", "abs(x * {a} - {b})"),
        ("{a} plus the sum of the digits of x times {b}", "{a} + sum(map(int, str(x * {b})))"),
    ),
    3: (
        ("{a} plus the sum of the items above {b}", "{a} + sum(x for x in xs if x > {b})"),
        ("{a} times the number of items below {b}", "{a} * sum(x < {b} for x in xs)"),
        ("the largest item times {a} minus the smallest times {b}", "max(xs) * {a} - min(xs) * {b}"),
        ("the sum of the items, each capped at {a}, minus {b}", "sum(min(x, {a}) for x in xs) - {b}"),
        ("{a} plus the largest remainder of an item divided by {b}", "{a} + max(x % {b} for x in xs)"),
    ),
}
_EDGES = ([1], [0], [100], [1, 110], [119, 1])


def generate_task(seed: int, split: Split, level: int, style: str) -> Task:
    """Returns the task of this seed and split, with five hidden tests and a reference solution."""

    def draw(rng: random.Random) -> tuple[str, str]:
        a, b = rng.sample(range(2, 100), 2)
        words, formula = rng.choice(_KINDS[level])
        return words.format(a=a, b=b), formula.format(a=a, b=b)

    words, formula = generate_problem(draw, seed, split, advice="Try another level.")
    name, argument = ("xs", "a list of integers xs") if level == 3 else ("x", "an integer x")
    # The formula comes from the table above, never from a model.
    inputs = _inputs(random.Random(formula), level)
    pairs = [(value, eval(formula, {name: value})) for value in inputs]
    if style == "function":
        tests = [read_test(f"assert f({value}) == {result}") for value, result in pairs]
        remark = " xs is a list of integers." if level == 3 else ""
        statement = f"f({name}) returns {words}.{remark}"
        return Task(statement, tuple(tests), f"def f({name}):\n    return {formula}", "f")
    read = "list(map(int, input().split()))" if level == 3 else "int(input())"
    tests = [read_test({"input": _line(value), "output": result}) for value, result in pairs]
    statement = f"Read {argument} from one line. Print {words}."
    return Task(statement, tuple(tests), f"{name} = {read}\nprint({formula})")


def _inputs(rng: random.Random, level: int) -> list[int] | list[list[int]]:
    """Returns inputs that take each branch: odd and even, below and above every constant."""
    if level == 3:
        starts = [[rng.randint(0, 120) for _ in range(size)] for size in range(len(_EDGES))]
        return [start + edge for start, edge in zip(starts, _EDGES, strict=True)]
    return [0, 1, rng.randint(2, 99), 2 * rng.randint(50, 99), 2 * rng.randint(50, 99) + 1]


def _line(value: int | list[int]) -> str:
    return " ".join(map(str, value if isinstance(value, list) else [value])) + "\n"
