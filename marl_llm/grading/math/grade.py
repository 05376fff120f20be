"""Grades a math answer. Numbers, lists and words are compared here, and formulas by SymPy in a worker."""

import atexit
import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from marl_llm.errors import InputError, ScoringError
from marl_llm.grading.math.answers import boxed, chosen_letter, conclusions, final_answer, numeric_value
from marl_llm.grading.math.compare import Comparison, choice, is_formula, without_spaces
from marl_llm.grading.math.notation import LONGEST, tidy
from marl_llm.grading.math.quantities import plain_number, split_unit
from marl_llm.sandbox.process import SLOTS
from marl_llm.utils.process import ChildProcess

_idle: list[ChildProcess] = []  # at most one for each slot


@functools.lru_cache(maxsize=4096)
def ask_worker(seconds: float, task: str, *arguments: str | bool) -> Any:
    """Returns the result of one of the tasks of `worker.py`, or None if that takes over `seconds`."""
    with SLOTS:
        worker = _worker()
        answer = ""
        assert worker.stdin and worker.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([seconds, task, *arguments]), file=worker.stdin, flush=True)
            answer = worker.stdout.readline()
        finally:
            if answer:
                _idle.append(worker)
            else:
                _stop_worker(worker)
    # These two mean that the expression was too large or too deep, which is the reply's fault.
    if not answer and -worker.returncode not in (signal.SIGPROF, signal.SIGSEGV):
        raise ScoringError(f"The math grader ended with status {worker.returncode}.")
    return json.loads(answer) if answer else None


def _worker() -> ChildProcess:
    with contextlib.suppress(IndexError):
        while (worker := _idle.pop()).poll() is not None:
            _stop_worker(worker)
        return worker
    try:
        worker = ChildProcess(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
    except OSError as error:
        raise ScoringError(f"The math grader did not start ({error}).") from error
    assert worker.stdout
    if (line := worker.stdout.readline().strip()) != "ready":
        _stop_worker(worker)
        raise ScoringError(f"The math grader did not start ({line or 'its process was killed'}).")
    return worker


def _stop_worker(worker: ChildProcess) -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.end()


@atexit.register
def _stop_idle_workers() -> None:
    while _idle:
        _stop_worker(_idle.pop())


if hasattr(os, "register_at_fork"):  # two processes that shared a worker would read each other's verdicts
    os.register_at_fork(after_in_child=_idle.clear)


_WORD = re.compile(r"[^\W\d_]{3}")
_VERDICT = re.compile(r"\b(yes|no|true|false)(?:[,.!;:](?!\w)|\s*$|\s*\n| -)", re.IGNORECASE)
_LONGEST_PHRASE = 100  # characters


def grade_math(reply: str, answer: str | int | float, *, seconds: float = 2.0) -> bool:
    """Returns whether a reply's final answer equals the gold answer.

    Args:
        reply: a model's text.
        answer: the gold answer, in any form that `gold_answer` takes.
        seconds: the CPU time for comparing formulas. A reply that needs more is wrong.

    Raises:
        InputError: the reply is not text, the answer is empty, or `seconds` is not positive.
        ScoringError: the grader itself failed.
    """
    if not isinstance(reply, str):
        raise InputError(f"The reply to grade must be text, not {reply!r:.80}.")
    if not 0 < seconds < 2**31:
        raise InputError(f"The limit 'seconds' must be a positive number, not {seconds!r}.")
    gold = gold_answer(answer)
    given = given_answer(reply, gold)
    return given is not None and same_answer(given, gold, seconds)


def given_answer(reply: str, gold: str) -> str | None:
    """Returns a reply's `final_answer`, or its letter, verdict or name if the gold answer is one too.

    Args:
        reply: a model's text.
        gold: the gold answer, as `gold_answer` returns it.
    """
    given = final_answer(reply)
    if choice(tidy(gold), is_gold=True) and not (given and choice(tidy(given))):
        return chosen_letter(reply) or given
    if boxed(reply) or "\\" in gold:
        return given
    if _VERDICT.fullmatch(gold):
        return _verdict(reply, given)
    if _WORD.search(gold) and numeric_value(gold) is None:
        return _name(reply, given, gold)
    return given


def _verdict(reply: str, given: str | None) -> str | None:
    """The "Yes" of "Yes, it froze in 1921.", unless the reply goes on to another verdict."""
    if given and _VERDICT.fullmatch(given):
        return given
    conclusion = next(iter(conclusions(reply)), "")
    opening = _VERDICT.match(conclusion)
    agree = {word.lower() in ("yes", "true") for word in _VERDICT.findall(conclusion)}
    return opening[1] if opening and len(agree) == 1 else given


def _name(reply: str, given: str | None, gold: str) -> str | None:
    """A conclusion such as "Apollo 11" or "St. Louis", of which `final_answer` gives a part or nothing."""
    phrase = next(iter(conclusions(reply)), "").strip().removesuffix(".")
    if not phrase or "\n" in phrase or "?" in phrase or len(phrase) > _LONGEST_PHRASE:
        return given
    return phrase if given is None or same_answer(phrase, gold) else given


def chosen_option(reply: str, options: Sequence[str]) -> str | None:
    """Returns the letter of the one option that a reply picks by its letter, text or value; or else None.

    Args:
        reply: a model's text.
        options: the texts of the options A, B, C and so on.
    """
    if letter := chosen_letter(reply, options):
        return letter
    given = final_answer(reply)
    if given is None or choice(tidy(given)):  # a letter that its own text contradicts
        return None
    equal = {option for option in options if same_answer(given, option)}
    return ascii_uppercase[options.index(equal.pop())] if len(equal) == 1 else None


def gold_answer(answer: object) -> str:
    """Returns the answer itself as text, without any working.

    Args:
        answer: a number, a formula, or a worked solution that ends in `####` or a box.

    Raises:
        InputError: the answer is empty, or is a list or a mapping.
    """
    text = "" if answer is None or answer != answer else str(answer)  # a table's empty cell is NaN
    text = text.rpartition("####")[2].strip()  # a Markdown heading looks the same, and then a box follows
    text = boxed(text) or text
    if not text or isinstance(answer, list | tuple | dict):
        raise InputError(f"The answer must be a number or text that is not empty, not {answer!r:.80}.")
    return text


def same_answer(given: str, gold: str, seconds: float = 2.0) -> bool:
    """Returns whether two answers are equal. The SymPy worker starts only if that depends on algebra.

    Args:
        given: an answer, as `final_answer` returns it.
        gold: the answer to compare it with.
        seconds: the CPU time for comparing formulas. Answers that need more are unequal.
    """
    return _compare(tidy(given), tidy(gold), True, seconds)


def is_understood(gold: str) -> bool:
    """Returns whether the math grader reads an answer's meaning. Any other matches only as literal text.

    It reads numbers, quantities, formulas, choices, names of up to four words, and lists of those.

    Args:
        gold: an answer, as `gold_answer` returns it.
    """
    return _compare(tidy(gold), tidy(gold), False, seconds=2.0)


def _compare(given: str, gold: str, as_text: bool, seconds: float) -> bool:
    try:
        return Comparison(_needs_algebra, as_text).equal(given, gold)
    except _NeedsAlgebra:
        return bool(ask_worker(seconds, "equal", given, gold, as_text))


class _NeedsAlgebra(Exception):
    """Ends a comparison, which the worker then repeats whole, under one time limit."""


def _needs_algebra(given: str, gold: str) -> bool:
    raise _NeedsAlgebra


_SECONDS = 2.0


def canonical_answer(text: str) -> str:
    """Returns a key for counting votes. Equal numbers and formulas share one, and different answers do not.

    A formula is keyed by its value, which the SymPy worker computes.

    Args:
        text: an answer, as `final_answer` returns it.
    """
    answer = tidy(text)
    if len(answer) > LONGEST:
        return answer
    value, unit = split_unit(answer)
    if found := plain_number(value):
        return str(found.value) if unit in ("", "dollar") else f"{found.value} {unit}"
    if (chosen := choice(answer)) and not chosen[1]:
        return chosen[0]
    if is_formula(value) and (key := ask_worker(_SECONDS, "value", value)):
        return f"{key} {unit}".strip()
    return answer.lower() if re.fullmatch("[A-Z][a-z]{2,}", answer) else without_spaces(answer)
