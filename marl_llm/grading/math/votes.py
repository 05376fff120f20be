"""Gives each math answer a key, by which a majority vote counts equal answers together."""

import re

from marl_llm.grading.math.compare import choice, is_formula, without_spaces
from marl_llm.grading.math.notation import LONGEST, tidy
from marl_llm.grading.math.numbers import plain_number
from marl_llm.grading.math.units import split_unit
from marl_llm.grading.math.worker_pool import ask_worker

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
