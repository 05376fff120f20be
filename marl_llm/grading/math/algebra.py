"""Compares formulas, equations and inequalities with SymPy. Only the worker imports this."""

import math
import re
import zlib
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy

from marl_llm.grading.math.compare import INEQUALITY, assignment, bracketed
from marl_llm.grading.math.notation import split
from marl_llm.grading.math.quantities import Number, plain_number, same_number

# The parser would drop or misread these: 1 2, 43_5, 5!!, f', 1 + ..., 25%, 1:2:3, 0x1F and 2^T.
_MISREAD = re.compile(r"\d \d|[\d)]_|!!|'|\.\.|%|:|\\(?:approx|pm|mp|in)(?![a-z])|^0[xb]|\^\{T\}")
_RELATIONS = {"<": sympy.Lt, ">": sympy.Gt, r"\le": sympy.Le, r"\ge": sympy.Ge, r"\ne": sympy.Ne}


class _Parser(_Latex2Sympy):
    """Math-Verify's LaTeX parser, with exact decimals, and with `2(3)` as a product, not 2 + 3."""

    def parse_number(self, text: str) -> sympy.Rational:
        return sympy.Rational(Fraction(text))

    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> Any:
        factors = [self.convert_postfix(factor) for factor in arr[i:]]
        return math.prod(factors[1:], start=factors[0])


def same_formula(given: str, gold: str) -> bool:
    """Whether SymPy can show two tidied formulas to be equal. False if it cannot read one."""
    # SymPy prints the natural logarithm as log(x).
    log = r"\\log" if re.search(r"\\log(?!_)", given + gold) else r"\\ln"
    given, gold = (re.sub(r"(?<![\\a-z])log(?=\()", log, text) for text in (given, gold))
    try:
        if re.search(rf"{INEQUALITY}|\\(?:cup|cap|setminus|mathbb)", given + gold):
            return _same_set(given, gold)
        if "=" in given or "=" in gold:
            return _ratio(_difference(given), _difference(gold)).is_nonzero is True
        return _same_value(given, gold)
    except Exception:  # the parser raises plain Exception, and SymPy many kinds
        return False


def value_key(formula: str) -> str | None:
    """A tidied formula's value: exact if it is rational, or else to 50 digits at four points."""
    try:
        expression = _expression(re.sub(r"(?<![\\a-z])log(?=\()", r"\\ln", formula))
        if expression.is_number and (exact := sympy.expand(expression)).is_Rational:
            return str(exact)
        points = [_point(expression, number) for number in range(4)]
        values = [expression.xreplace(point).evalf(70, chop=1e-60) for point in points]
        if not all(value.is_finite for value in values):
            return None
        return "value " + "; ".join(dict.fromkeys(str(value.evalf(50)) for value in values))
    except Exception:  # as in `same_formula`
        return None


def _point(expression: Any, number: int) -> dict[Any, Any]:
    """The point of this `number`: a value for each variable, which depends only on its name."""
    point = {}
    for symbol in expression.free_symbols:
        size = sympy.Rational(1000 + zlib.crc32(f"{number} {symbol.name}".encode()) % 9000, 1009)
        point[symbol] = -size if _is_negative(symbol.name, number) else size
    return point


def _is_negative(variable: str, point: int) -> bool:
    """Signs differ, so that |x| is not x: all positive, then all negative, and then mixed."""
    if point < 2:
        return point == 1
    return (ord(variable[-1]) >> (point - 2)) % 2 == 1


def _expression(text: str) -> Any:
    if _MISREAD.search(re.sub(r"\\log_\{?\w+\}? ", "", text)):
        raise ValueError(f"Not a formula: {text}")
    text = re.sub(r"(?<![\d.])(\d+) ?\\frac\{(\d+)\}\{(\d+)\}", _mixed_number, text)
    text = re.sub(r"(?<![\d.])(\d+\.?\d*)e([-+]?\d+)(?![\d.])", r"(\1\\times10^{\2})", text)
    text = re.sub(r"(?<![\\a-z])log_", r"\\log_", text).replace(r"\$", "")
    # Only f, g and h name functions: x(x + 1) is a product.
    text = re.sub(r"(\\pi|(?<![\\A-Za-z])[A-Za-z]*[a-ei-zA-Z]) ?\(", r"\1\\times(", text)
    parser = _Parser(is_real=True, convert_degrees=True, config=ConversionConfig(lowercase_symbols=False))
    parsed = parser.parse(text)
    # A negative number has a real cube root.
    parsed = parsed.replace(_is_odd_root, lambda root: sympy.real_root(root.base, root.exp.q)).doit()
    constants = {"i": sympy.I, "E": sympy.E}
    return parsed.xreplace({symbol: constants.get(symbol.name, symbol) for symbol in parsed.free_symbols})


def _mixed_number(match: re.Match[str]) -> str:
    return f"({match[1]}+{match[2]}/{match[3]})" if int(match[2]) < int(match[3]) else match[0]


def _is_odd_root(part: Any) -> bool:
    if not isinstance(part, sympy.Pow) or not part.exp.is_Rational:
        return False
    return bool(part.exp.p == 1 and part.exp.q % 2 and part.base.is_negative)


def _same_value(given: str, gold: str) -> bool:
    ours, theirs = _expression(given), _expression(gold)
    if isinstance(ours, sympy.MatrixBase) and isinstance(theirs, sympy.MatrixBase):
        return ours.shape == theirs.shape and all(map(_equal, ours, theirs))
    for decimal, other in ((plain_number(given), theirs), (plain_number(gold), ours)):
        if decimal and decimal.last_place and other.is_number and other.is_real:
            digits = other if other.is_Rational else other.evalf(60)
            return same_number(decimal, Number(Fraction(str(digits))))
    return _equal(ours, theirs)


def _equal(a: Any, b: Any) -> bool:
    for value in a, b:
        if not isinstance(value, sympy.Expr) or value.has(sympy.nan, sympy.zoo):
            return False
    return a == b or (not _is_nonzero_somewhere(a - b) and (a - b).equals(0) is True)


def _is_nonzero_somewhere(difference: Any) -> bool:
    """Tries one point, which refutes most wrong answers faster than simplifying does."""
    symbols = sympy.ordered(difference.free_symbols)
    point = {symbol: sympy.Rational(7 + 4 * index, 11) for index, symbol in enumerate(symbols)}
    try:
        value = difference.xreplace(point).evalf(15, strict=True)
    except ArithmeticError:  # too near zero to tell
        return False
    return bool(value.is_Float and abs(value) > 1e-50)


def _difference(equation: str) -> Any:
    left, right = split(equation, "=")
    return _expression(left) - _expression(right)


def _ratio(a: Any, b: Any) -> Any:
    """The constant that `b` is multiplied by to give `a`, else NaN."""
    ratio = sympy.simplify(a / b)
    return ratio if a.free_symbols and ratio.is_number else sympy.nan


def _same_set(given: str, gold: str) -> bool:
    ours, theirs = _inequalities(given), _inequalities(gold)
    variables = set().union(*(relation.free_symbols for relation in ours + theirs))
    if len(variables) <= 1:
        a, b = _real_set(given), _real_set(gold)
        return a == b or (a - b == sympy.EmptySet and b - a == sympy.EmptySet)
    if len(ours) != 1 or len(theirs) != 1 or re.search(r",| or ", given + gold):
        return False
    a, b = (relation.reversed if ">" in relation.rel_op else relation for relation in ours + theirs)
    return a.rel_op == b.rel_op and _ratio(a.lhs - a.rhs, b.lhs - b.rhs).is_positive is True


def _inequalities(text: str) -> list[Any]:
    """Each inequality in the text. `1 < x < 3` holds two."""
    relations = []
    for part in split(text, r", | or | and |,"):
        inner = bracketed(part)
        chain = inner.entries[0] if inner and len(inner.entries) == 1 else part
        signs = re.findall(INEQUALITY, chain)
        if signs and chain != part:
            relations += _inequalities(chain)
        elif signs:
            sides = [_expression(side.strip()) for side in re.split(INEQUALITY, chain)]
            for left, sign, right in zip(sides, signs, sides[1:], strict=False):
                relations.append(_RELATIONS[sign](left, right, evaluate=False))
    return relations


def _real_set(text: str) -> Any:
    """The real numbers that intervals, sets or inequalities in one variable describe."""
    for separator, combine in (
        (r",? or |\\cup", sympy.Union),
        (r",? and |,", _both),
        (r"\\cap", sympy.Intersection),
        (r"\\setminus", sympy.Complement),
    ):
        parts = split(text, separator)
        if len(parts) > 1:
            return combine(*map(_real_set, parts))
    name, text = assignment(text)
    inner = bracketed(text)
    if inner and len(inner.entries) == 1:
        return _real_set(inner.entries[0])
    if inner:
        low, high = map(_expression, inner.entries)
        return _not_empty(sympy.Interval(low, high, inner.brackets[0] == "(", inner.brackets[1] == ")"))
    if relations := _inequalities(text):
        (variable,) = set().union(*(relation.free_symbols for relation in relations))
        solutions = (sympy.solveset(relation, variable, sympy.Reals) for relation in relations)
        return _not_empty(sympy.Intersection(*solutions))
    if members := re.fullmatch(r"\\\{(.*)\\\}", text):
        return sympy.FiniteSet(*map(_expression, split(members[1], ",")))
    if name and "mathbb" not in text:
        return sympy.FiniteSet(_expression(text))
    return {r"\mathbb{R}": sympy.Interval(-sympy.oo, sympy.oo)}[text]


def _both(*sets: Any) -> Any:
    """Combines listed conditions: `x > 1, x < 3` means both, and `x < 1, x > 3` either."""
    common = sympy.Intersection(*sets)
    return sympy.Union(*sets) if common == sympy.EmptySet else common


def _not_empty(numbers: Any) -> Any:
    if numbers == sympy.EmptySet:  # or all reversed intervals would be equal
        raise ValueError("An empty interval")
    return numbers
