"""Word problems: a solver writes a formula, a calculator works it out, and a reviser mends it."""

import ast
import operator
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Annotated, Any, NamedTuple

from pydantic import Field, validate_call

from marl_llm import Message, Prompt, Split, TextEnv, Transition
from marl_llm.grading import numeric_value
from marl_llm.problems import Fields, Row, Source, load_problems
from marl_llm_envs.common.choice_rows import ASK_FOR_LETTER
from marl_llm_envs.common.material_rows import refuse_pictures
from marl_llm_envs.common.question_rows import Question, parse_question, question_text
from marl_llm_envs.common.word_problems import generate_question

MAX_CHARACTERS = 200
_NUMBER = re.compile(r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d*\.\d+|\d+", re.ASCII)
_SIGNS = str.maketrans({"x": "*", "\u00d7": "*", "\u00f7": "/", "\u2212": "-", "$": ""})
_OPERATIONS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


class Calculation(NamedTuple):
    """A formula, the numbers in it and its exact value."""

    formula: str
    numbers: list[Fraction]
    value: Fraction


def numbers_in(text: str) -> list[Fraction]:
    """Returns the numbers that `text` writes in digits, without their signs."""
    return [Fraction(number.replace(",", "")) for number in _NUMBER.findall(text)]


def calculate(reply: str) -> Calculation | None:
    """Evaluates the reply's first line, up to any `=`. Returns None if that is not a formula."""
    first_line = reply.strip().partition("\n")[0]
    formula = first_line.partition("=")[0].translate(_SIGNS).strip().removesuffix(".")
    if len(formula) > MAX_CHARACTERS or not re.fullmatch(r"[-+*/() \d.,]+", formula, re.ASCII):
        return None
    numbers = numbers_in(formula)
    # Each number becomes its index, since Python would read 0.1 inexactly and refuse 007.
    indices = iter(range(len(numbers)))
    indexed = _NUMBER.sub(lambda _: f" {next(indices)} ", formula)
    try:
        tree = ast.parse(indexed.strip(), mode="eval")
        return Calculation(formula, numbers, _value(tree.body, numbers))
    except (SyntaxError, ValueError, ZeroDivisionError):
        return None


def _value(node: ast.expr, numbers: list[Fraction]) -> Fraction:
    match node:
        case ast.Constant(int(index)):
            return numbers[index]
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, numbers)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATIONS:
            return _OPERATIONS[type(sign)](_value(left, numbers), _value(right, numbers))
    raise ValueError("not arithmetic")


INSTRUCTION = "Write the calculation."
EXAMPLES = {
    "Ann has 8 pens and 3 hats. She buys 4 pens. How many pens now?": "8+4",
    "6 boys share 18 nuts. How many does each get?": "18/6",
    "Tom is 7 and Ben is 12. How much older is Ben?\nNot 7-12=-5": "12-7",
    "A box holds 5 eggs. How many eggs in 9 boxes?": "5*9",
}
_ROUNDED_PLACES = 3  # an answer with so many decimals or more may have been rounded


@dataclass(frozen=True)
class SolverState:
    """The question, and the formulas that were tried."""

    question: Question
    attempts: tuple[str, ...] = ()  # each formula with its value


class SolverReviser(TextEnv[SolverState]):
    """A solver writes a formula, and a reviser replaces it while its value looks wrong.

    Each reply earns 1 if its value is the answer. The episode ends at the first value that
    `doubt_about` accepts.

    Args:
        problems: files or data sets of questions whose answers are numbers. Without them, problems
            of one or two steps are generated.
        fields: maps our field names to those of the files.
        revisions: the most revisions in an episode.
        solo: the solver is the only role, and revises its own formulas.
    """

    metadata: dict[str, Any] = {**TextEnv.metadata, "name": "word_problems_v0", "rewards_each_reply": True}  # noqa: RUF012

    @validate_call
    def __init__(
        self,
        *,
        problems: Source | None = None,
        fields: Fields | None = None,
        revisions: Annotated[int, Field(ge=1, le=16)] = 2,
        solo: bool = False,
    ) -> None:
        if fields and problems is None:
            raise ValueError("'fields' renames the fields of a file, so it needs 'problems'")
        self.possible_agents = ["solver"] if solo else ["solver", "reviser"]
        self.revisions = revisions
        self.loaded = None
        if problems is not None:
            self.loaded = load_problems(problems, fields=fields, parse=_parse, content=question_text)

    def start(self, seed: int, split: Split) -> SolverState:
        if self.loaded:
            return SolverState(self.loaded.pick(seed, split))
        steps = 1 + seed % 2
        return SolverState(generate_question(seed, split, steps, largest=50, operations="+-*/"))

    def problem_count(self, split: Split) -> int | None:
        return self.loaded.count(split) if self.loaded else None

    def due(self, state: SolverState) -> list[str]:
        return self.possible_agents[-1:] if state.attempts else self.possible_agents[:1]

    def prompt(self, state: SolverState, agent: str) -> Prompt:
        messages: list[Message] = [{"role": "system", "content": INSTRUCTION}]
        for question, formula in EXAMPLES.items():
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": formula})
        request = "\nNot ".join([state.question.text, *state.attempts])
        return [*messages, {"role": "user", "content": request}]

    def advance(self, state: SolverState, agent: str, reply: str) -> Transition[SolverState]:
        result = calculate(reply)
        answers = state.question.answers
        correct = result is not None and any(is_right(result.value, gold) for gold in answers)
        doubt = doubt_about(result, state.question.text)
        info: dict[str, float | str] = {"correct": float(correct), "doubt": doubt}
        if not state.attempts:
            info |= {"draft_correct": float(correct), "revised": float(bool(doubt))}
        shown = _shown(result, reply)
        return Transition(
            SolverState(state.question, (*state.attempts, shown)),
            team=float(correct),
            done=not doubt or len(state.attempts) == self.revisions,
            success=correct,
            info=info,
            answer=str(result.value) if result else None,
        )

    def draw(self, state: SolverState) -> str:
        return "\n".join([state.question.text, *state.attempts])

    def scripted_reply(self, state: SolverState, agent: str) -> str:
        formula = state.question.expression.replace("//", "/").replace(" ", "")
        return formula or state.question.answer

    def reference_answer(self, state: SolverState) -> str:
        return state.question.answer


def _shown(calculation: Calculation | None, reply: str) -> str:
    """Returns an attempt as the reviser sees it: the formula and its value, or the reply's start."""
    if calculation is None:
        return " ".join(reply.split())[:30]
    return f"{calculation.formula}={float(calculation.value):.10g}"


def doubt_about(calculation: Calculation | None, question: str) -> str:
    """Returns why a calculation is probably wrong, or "". It never looks at the answer."""
    given = numbers_in(question)
    if calculation is None or len(calculation.numbers) < 2:
        return "no formula"
    if Counter(calculation.numbers) - Counter(given):
        return "other numbers"
    if calculation.value <= 0:
        return "not positive"
    if calculation.value.denominator > 1 and all(number.denominator == 1 for number in given):
        return "not whole"
    return ""


def is_right(value: Fraction, answer: str) -> bool:
    """Whether `value` is the answer, or a fraction that rounds to it, as 1/3 does to 0.333."""
    expected = _value_of(answer)
    decimals = re.search(r"(\d*)\.(\d*[1-9])", answer)
    if not decimals or len(decimals[2]) < _ROUNDED_PLACES:
        return value == expected
    error = abs(value - expected)
    if error <= abs(expected) / 10**9:  # a float's noise
        return True
    has_digits = len((decimals[1] + decimals[2]).lstrip("0")) > 1  # too much rounds to 0.001
    is_simpler = value.denominator < expected.denominator  # 0.125 is 1/8, not a rounded 0.1245
    return has_digits and is_simpler and error <= Fraction(1, 2 * 10 ** len(decimals[2]))


def _value_of(answer: str) -> Fraction:
    if (value := numeric_value(answer)) is None:
        raise ValueError(f"the answer must be a number, not {answer!r:.60}.")
    return Fraction(value)


def _parse(row: Row) -> Question:
    question = parse_question(row)
    refuse_pictures(question.pictures)
    if question.options:  # a formula gives an option's value, and never its letter
        right = question.options[ord(question.answer) - ord("A")]
        text = question.text.removesuffix(f"\n{ASK_FOR_LETTER}")
        question = replace(question, text=text, answer=right, aliases=())
    for answer in question.answers:
        _value_of(answer)
    return question
