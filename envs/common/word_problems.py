"""Generates arithmetic word problems."""

import operator
import random
from functools import partial

from marl_llm import Split, generate_problem
from marl_llm_envs.common.question_rows import Question

_PEOPLE = {
    "She": ("Ann", "Mia", "Sara", "Lucy", "Emma", "Rosa", "Nina", "Kate", "Maya", "Lily"),
    "He": ("Tom", "Ben", "Sam", "Max", "Leo", "Omar", "Jack", "Ali", "Ivan", "Raj"),
}
_THINGS = (
    *("apples", "pens", "books", "coins", "cards", "eggs"),
    *("shells", "stamps", "cups", "toys", "hats"),
)
_EVENTS = {
    "+": ("gets {} more", "buys {} more", "finds {} more"),
    "-": ("loses {}", "sells {}", "gives away {}"),
    "*": ("trades each one for {} new ones",),
    "/": ("splits them into {} equal piles and keeps one pile",),
}
_APPLY = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}


def generate_question(seed: int, split: Split, steps: int, largest: int, operations: str) -> Question:
    """Returns a problem of `steps` of the `operations`, on numbers up to `largest`.

    The calculation decides the split, so no test problem is a training problem with other names.
    """
    draw = partial(_draw, steps, largest, operations)
    advice = "Raise 'largest', lower 'steps' or allow more 'operations'."
    calculation = operator.itemgetter(1)
    question, _ = generate_problem(draw, seed, split, advice=advice, content=calculation)
    return question


def _draw(steps: int, largest: int, operations: str, rng: random.Random) -> tuple[Question, str] | None:
    """Returns a random question and its calculation as text, or None for a failed attempt."""
    pronoun = rng.choice(list(_PEOPLE))
    name = rng.choice(_PEOPLE[pronoun])
    things = rng.choice(_THINGS)
    total = rng.randint(2, largest)
    numbers = [total]
    signs = ""
    sentences = [f"{name} has {total} {things}."]
    expression = str(total)
    for _ in range(steps):
        sign = rng.choice(operations)
        amount = rng.randint(2, largest)
        if (sign == "-" and amount >= total) or (sign == "/" and total % amount):
            return None
        total = _APPLY[sign](total, amount)
        signs += sign
        numbers.append(amount)
        expression = f"({expression})" if sign in "*/" and len(signs) > 1 else expression
        expression += f" {sign.replace('/', '//')} {amount}"
        sentences.append(f"{pronoun} {rng.choice(_EVENTS[sign]).format(amount)}.")
    if total in numbers:  # copying a number must never be right
        return None
    if signs[0] in "+*":
        numbers[:2] = sorted(numbers[:2])  # 3 + 4 and 4 + 3 are one calculation
    sentences.append(f"How many {things} does {name} have now?")
    return Question(" ".join(sentences), str(total), expression), f"{signs} {numbers}"
