"""Runs tests against the candidate, a program in another sandbox, and prints a verdict a line."""

import builtins
import json
import math
import os
import sys
from collections import deque

from .wire import Channel

TYPE_CHECKING = False  # `typing` takes milliseconds to import
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any


class Candidate:
    """The judge's connection to the program under test."""

    def __init__(self, socket: int) -> None:
        self.channel = Channel(socket, _handle_of, lambda reference: Remote(self, *reference))
        self.raised: Exception | None = None
        self.changes = "none"  # of the test that is running; see `grading/code/cases.py`

    def ask(self, *request: object) -> "Any":
        """Sends a request to `serve.main`. Returns its result, or raises the program's error."""
        packed = self.channel.pack(request)
        try:
            self.channel.send(packed)
            error, value = self.channel.receive()
        except Exception:
            os._exit(0)  # it has ended or talks nonsense; an exception could be caught by the test
        if error is None:
            return value
        self.raised = _rebuilt(str(error), str(value))
        raise self.raised

    def call(self, function: "Remote", arguments: tuple[object, ...], keywords: dict[str, object]) -> "Any":
        """Calls the function, and copies to the arguments the changes that the test may see."""
        if self.changes == "none":
            return self.ask("call", function, arguments, keywords)
        result, changed, returned = self.ask("call and show", function, arguments, keywords)
        given = [*arguments, *keywords.values()]
        for ours, theirs, is_result in zip(given, changed, returned, strict=True):
            if self.changes == "all":
                if _overwrite(ours, theirs) and is_result:
                    result = ours
            elif result is None and _is_reordered(ours, theirs):
                _overwrite(ours, theirs)
        return result


class Remote:
    """A proxy for a function or object in the candidate. A test can use it, but not compare it."""

    def __init__(self, candidate: Candidate, handle: int, is_match: bool) -> None:
        vars(self).update(_ask=candidate.ask, _call=candidate.call, _handle=handle, _is_match=is_match)

    def __call__(self, /, *arguments: object, **keywords: object) -> "Any":
        return self._call(self, arguments, keywords)

    def __getattr__(self, name: str) -> "Any":
        if name.startswith("__"):
            raise AttributeError(name)
        return self._ask("get", self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._ask("set", self, name, value)

    def __getitem__(self, key: object) -> "Any":
        return self._ask("item", self, key)

    def __len__(self) -> int:
        return self._ask("len", self)

    def __iter__(self) -> "Iterator[Any]":
        iterator = self._ask("iter", self)
        while items := self._ask("next", iterator):
            yield items[0]

    def __eq__(self, other: object) -> bool:
        raise TypeError("the result is not plain data")

    def __bool__(self) -> bool:
        if not self._is_match:  # `return re.search(...)` is a usual way to say yes
            raise TypeError("the result is not plain data")
        return True

    def __repr__(self) -> str:
        return "<object>"


def main(socket: int, tests: "list[dict[str, Any]]") -> None:
    """Prints a verdict for each test, given as the fields of a `ScriptTest` or a `CallTest`."""
    verdicts = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    def report(verdict: str, detail: str = "") -> None:
        os.write(verdicts, json.dumps([verdict, detail[:200]]).encode() + b"\n")

    candidate = Candidate(socket)
    report("begun")
    try:
        candidate.ask("load")
    except Exception as error:
        return report("crashed", _describe(error))
    report("loaded")
    for test in tests:
        report(*_verdict(candidate, test))
    os._exit(0)


def _verdict(candidate: Candidate, test: "dict[str, Any]") -> tuple[str, str]:
    candidate.changes = test.get("changes", "none")
    try:
        if "text" in test:
            _run_script(candidate, test["text"], test["wanted"], test["modules"])
        else:
            function = _function(candidate, test["function"])
            _check_call(function, test["arguments"], test["result"], test["rules"])
    except SystemExit as ending:  # the test's own: a candidate's exception never arrives as this
        return ("wrong", "the test exited with an error") if ending.code else ("passed", "")
    except Exception as error:
        if error is not candidate.raised and isinstance(error, AssertionError):
            return "wrong", str(error)
        if error is not candidate.raised and isinstance(error, ModuleNotFoundError):
            return "broken", _describe(error)
        return "crashed", _describe(error)
    return "passed", ""


def _run_script(candidate: Candidate, text: str, wanted: list[str], modules: list[str]) -> None:
    if "random" in text:
        __import__("random").seed(0)  # the same program must earn the same grade
    names = _defined(candidate, wanted)
    # A real module, since that is where `unittest.main()` looks for its cases.
    sys.modules["__main__"] = module = type(sys)("__main__")
    vars(module).update(names | {name: __import__(name) for name in modules})
    exec(compile(text, "test", "exec"), vars(module))


def _function(candidate: Candidate, name: str) -> "Any":
    names = _defined(candidate, [name, "Solution"])
    return getattr(names["Solution"](), name) if "Solution" in names else names[name]


def _defined(candidate: Candidate, wanted: list[str]) -> "dict[str, Any]":
    offered = candidate.ask("globals", wanted)
    names = {name: offered[name] for name in wanted if name in offered}
    if wanted and not names:  # or a built-in of that name would pass in the candidate's place
        raise NameError(f"name '{wanted[0]}' is not defined")
    return names


def _overwrite(ours: "Any", theirs: "Any") -> bool:
    """Gives a mutable container the content of its copy. False for any other value."""
    if isinstance(ours, list | bytearray) or (type(ours).__name__ == "ndarray" and ours.ndim):
        ours[:] = theirs
    elif isinstance(ours, deque):
        ours.clear()
        ours.extend(theirs)
    elif isinstance(ours, dict | set):
        ours.clear()
        ours.update(theirs)
    else:
        return False
    return True


def _is_reordered(ours: object, theirs: object) -> bool:
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return False
    return sorted(map(repr, ours)) == sorted(map(repr, theirs))


def _handle_of(value: object) -> int:
    if not isinstance(value, Remote):
        raise TypeError(f"a test can pass only plain data, not a {type(value).__name__}")
    return value._handle


def _rebuilt(name: str, message: str) -> Exception:
    """The built-in exception of that name, so that a test can expect it."""
    kind = getattr(builtins, name, None)
    # StopIteration would quietly end a test's loop, and the Unicode errors take other arguments.
    if isinstance(kind, type) and issubclass(kind, Exception) and kind is not StopIteration:
        try:
            return kind(message)
        except TypeError:
            return ValueError(message)
    return RuntimeError(message)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _check_call(function: "Callable[..., Any]", arguments: str, result: str, rules: str) -> None:
    """Raises AssertionError if a call gives another result than the stored one.

    The arguments and the result are JSON, as APPS and LiveCodeBench store them.
    """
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
