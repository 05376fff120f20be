"""Checks one call whose arguments and result are stored as JSON, as APPS and LiveCodeBench store them."""

import json
import math

TYPE_CHECKING = False  # `typing` takes milliseconds to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def check(function: "Callable[..., Any]", arguments: str, result: str, rules: str) -> None:
    """Raises AssertionError if the function gives another result."""
    given = json.loads(arguments)
    expected = json.loads(result)
    if rules == "apps":
        got = _as_stored(function(*map(_with_integer_keys, given[:1]), *given[1:]))
        # APPS wraps some results in a list. Its judge also takes the first item of a longer one.
        right = _same(got, expected, 1e-6) or _same([got], expected, 1e-6)
    else:
        got = function(*given)
        got = list(got) if isinstance(got, tuple) else got
        right = _same(got, expected, 1e-5)  # LeetCode stores five decimals
    if not right:
        raise AssertionError


def _same(got: object, expected: object, tolerance: float) -> bool:
    """Whether two results are equal, but for `tolerance` wherever a float is expected."""
    if got == expected:
        return True
    if isinstance(expected, float) and type(got) in (int, float):
        return math.isclose(got, expected, abs_tol=tolerance)  # type: ignore[arg-type]
    if isinstance(expected, list) and isinstance(got, list) and len(got) == len(expected):
        return all(_same(ours, theirs, tolerance) for ours, theirs in zip(got, expected, strict=True))
    if isinstance(expected, dict) and isinstance(got, dict) and got.keys() == expected.keys():
        return all(_same(got[key], expected[key], tolerance) for key in expected)
    return False


def _with_integer_keys(argument: object) -> object:
    if not isinstance(argument, dict):
        return argument
    try:
        return {int(key): value for key, value in argument.items()}
    except ValueError:
        return argument


def _as_stored(value: object) -> object:
    """Turns tuples into lists and integer keys into text, as JSON did to the expected result."""
    if isinstance(value, list | tuple):
        return [_as_stored(item) for item in value]
    if not isinstance(value, dict):
        return value
    stored = {str(key) if type(key) is int else key: _as_stored(item) for key, item in value.items()}
    return stored if len(stored) == len(value) else value
