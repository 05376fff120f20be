"""Grades a math answer. Numbers, lists and words are compared here, and formulas by SymPy in a worker."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from marl_llm.errors import InputError
from marl_llm.grading.math.answers import boxed, chosen_letter, conclusions, final_answer, numeric_value
from marl_llm.grading.math.compare import Comparison, choice, is_formula, without_spaces
from marl_llm.grading.math.notation import LONGEST, tidy
from marl_llm.grading.math.quantities import plain_number, split_unit
from marl_llm.grading.math.worker import ask_worker, require_algebra

_SECONDS = 2.0  # of CPU time for a formula, where the caller cannot set it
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
    require_algebra()
    gold = gold_answer(answer)
    given = given_answer(reply, gold)
    return given is not None and same_answer(given, gold, seconds)


def given_answer(reply: str, gold: str) -> str | None:
    """Returns a reply's `final_answer`, or a letter, verdict or name if the gold answer is one.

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
    verdicts = {word.lower() in ("yes", "true") for word in _VERDICT.findall(conclusion)}
    return opening[1] if opening and len(verdicts) == 1 else given


def _name(reply: str, given: str | None, gold: str) -> str | None:
    """Reads a name such as "Apollo 11" or "St. Louis", which `final_answer` would cut up."""
    phrase = next(iter(conclusions(reply)), "").strip().removesuffix(".")
    if not phrase or "\n" in phrase or "?" in phrase or len(phrase) > _LONGEST_PHRASE:
        return given
    return phrase if given is None or same_answer(phrase, gold) else given


def chosen_option(reply: str, options: Sequence[str]) -> str | None:
    """Returns the letter of the one option that a reply picks by letter, text or value, or None.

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
    text = text.rpartition("####")[2].strip()  # if that was a Markdown heading, a box follows
    text = boxed(text) or text
    if not text or isinstance(answer, list | tuple | dict):
        raise InputError(f"The answer must be a number or text that is not empty, not {answer!r:.80}.")
    return text


def same_answer(given: str, gold: str, seconds: float = 2.0) -> bool:
    """Returns whether two answers are equal. Only formulas start the SymPy worker.

    Args:
        given: an answer, as `final_answer` returns it.
        gold: the answer to compare it with.
        seconds: the CPU time for comparing formulas. Answers that need more are unequal.
    """
    return _compare(tidy(given), tidy(gold), as_text=True, seconds=seconds)


def is_understood(gold: str) -> bool:
    """Returns whether the math grader understands an answer. If not, only its exact text matches.

    It reads numbers, quantities, formulas, choices, names of up to four words, and lists of those.

    Args:
        gold: an answer, as `gold_answer` returns it.
    """
    return _compare(tidy(gold), tidy(gold), as_text=False, seconds=_SECONDS)


def _compare(given: str, gold: str, as_text: bool, seconds: float) -> bool:
    require_algebra()  # at the first answer, and not at the first formula of a long run
    try:
        return Comparison(_needs_algebra, as_text).equal(given, gold)
    except _NeedsAlgebra:
        return bool(ask_worker(seconds, "equal", given, gold, as_text))


class _NeedsAlgebra(Exception):
    """Ends a comparison, which the worker then repeats whole, under one time limit."""


def _needs_algebra(given: str, gold: str) -> bool:
    raise _NeedsAlgebra


def canonical_answer(text: str) -> str:
    """Returns a key for counting votes, which only equal numbers and formulas share.

    A formula is keyed by its value, which the SymPy worker computes.

    Args:
        text: an answer, as `final_answer` returns it.
    """
    require_algebra()
    answer = tidy(text)
    if len(answer) > LONGEST:
        return answer
    value, unit = split_unit(answer)
    if number := plain_number(value):
        return str(number.value) if unit in ("", "dollar") else f"{number.value} {unit}"
    chosen = choice(answer)
    if chosen and not chosen.text:
        return chosen.letter
    if is_formula(value) and (key := ask_worker(_SECONDS, "value", value)):
        return f"{key} {unit}".strip()
    return answer.lower() if re.fullmatch("[A-Z][a-z]{2,}", answer) else without_spaces(answer)
