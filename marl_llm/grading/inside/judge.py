"""Runs tests against a candidate in another sandbox, and prints one verdict a line."""

import builtins
import json
import os
import sys

from .wire import Channel

TYPE_CHECKING = False  # `typing` takes milliseconds to import
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any


class Candidate:
    def __init__(self, socket: int) -> None:
        self.channel = Channel(socket, _handle_of, lambda reference: Remote(self, *reference))
        self.raised: Exception | None = None

    def ask(self, *request: object) -> "Any":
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


class Remote:
    """A function or object that stays with the candidate. A test can use it, but never take its word."""

    def __init__(self, candidate: Candidate, handle: int, is_match: bool) -> None:
        vars(self).update(_ask=candidate.ask, _handle=handle, _is_match=is_match)

    def __call__(self, /, *arguments: object, **keywords: object) -> "Any":
        return self._ask("call", self, arguments, keywords)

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


def main(socket: int, tests: list[tuple[str, list[str], list[str]]]) -> None:
    """A test is its text, the names that it takes from the candidate, and the modules that it assumes."""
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
    for text, wanted, modules in tests:
        report(*_verdict(candidate, text, wanted, modules))
    os._exit(0)


def _verdict(candidate: Candidate, text: str, wanted: list[str], modules: list[str]) -> tuple[str, str]:
    if "random" in text:
        __import__("random").seed(0)  # the same program must earn the same grade
    try:
        found = candidate.ask("globals", wanted)
        names = {name: found[name] for name in wanted if name in found}
        if wanted and not names:  # or a built-in of that name would pass in the candidate's place
            return "crashed", f"NameError: name '{wanted[0]}' is not defined"
        # A real module, since that is where `unittest.main()` looks for its cases.
        sys.modules["__main__"] = module = type(sys)("__main__")
        vars(module).update(names | {name: __import__(name) for name in modules})
        exec(compile(text, "test", "exec"), vars(module))
    except SystemExit as ending:  # the test's own: a candidate's exception never arrives as this
        return ("wrong", "the test exited with an error") if ending.code else ("passed", "")
    except Exception as error:
        if error is not candidate.raised and isinstance(error, AssertionError):
            return "wrong", str(error)
        if error is not candidate.raised and isinstance(error, ModuleNotFoundError):
            return "broken", _describe(error)
        return "crashed", _describe(error)
    return "passed", ""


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
