"""Compares two tidied answers by structure: choices, lists, equations, tuples, units and numbers.

Formulas that remain go to a function that the caller gives, so this module needs no SymPy.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from marl_llm.grading.math.notation import LONGEST, UNIT_LETTERS, VARIABLES, closing, split
from marl_llm.grading.math.quantities import plain_number, same_number, split_unit

INEQUALITY = r"[<>]|\\(?:le|ge|ne)(?![a-z])"
LIST_SEPARATOR = r",? (?:and|or) |,"
_SET = re.compile(rf"{INEQUALITY}|\\(?:cup|cap|setminus|mathbb)")
_CHOICE = re.compile(
    r"(?:(?i:option|choice) )?(?:\(([A-Ja-e])\)(?![(A-Za-z])[.:]?|([A-J])(?:[.:)](?!\w)|$|(?= \()))(.*)"
)
# After a choice's letter, these show that there is a second choice, or that it is a formula.
_SECOND_CHOICE = re.compile(r"\([A-J]\)|\b[B-H]\b(?<!circ .)|\b(?:or|and) [A-J]\b|^ ?[,+*/^=]")
_SECOND_LABEL = re.compile(r"\b[A-J](?:\)|\. )|^ ?(?:[,+*/^=]|(?:or|and) [A-J]\b|[A-J]$)")
_SYMBOL = r"(?:[A-Za-z]+|\\[A-Za-z]+(?: [A-Z]+)?)(?:_\{?\w+\}?)?"
_NAME = re.compile(rf"{_SYMBOL}(?:(?:'|\^\{{-1\}})?\([\w, -]+\))?|\({_SYMBOL}(?:, ?{_SYMBOL})+\)")
_BASE = re.compile(r"\(?([\dA-F.]+)\)?(?:_ ?\{? ?(\d+|[a-z]+) ?\}?| \(?(?:in )?base (\d+)\)?)")
_RATIO = re.compile(r"[\d.]+(?: ?: ?[\d.]+)+")
_CLOCK = re.compile(r"[012]?\d(?::[0-5]\d)+")
# A date, a range or a score. As a gold answer it is no calculation.
_LABEL = re.compile(r"\d+(?:-\d+)+|\d+/\d+/\d+")
_SHORT_NAME = re.compile(r"(?=.{1,40}$)[^\W\d_]+(?:[ .'-]+[^\W\d_]+){0,3}")  # East, or "no real solution"
_MATRIX = re.compile(r"[(\[]? ?\\begin\{pmatrix\}((?:(?!\\begin).)*)\\end\{pmatrix\} ?[)\]]?")
# Letters that are no variable: text, a command, the `x` of a product, and a unit.
_NOT_VARIABLES = re.compile(
    r"\\text\{\w\}|\\[A-Za-z]+|(?<=\S) [xX] (?=[\d(\\.])"
    rf"|(?<=\d) [{UNIT_LETTERS}](?:/\w)?\b"
)
_VARIABLE = re.compile(rf"(?<![A-Za-z'])(?![ei]\b)(?:[A-Za-z]|{VARIABLES})(?![A-Za-z])")
# A temperature may leave out its scale, and "pounds" are also money.
_SAME_UNIT = [{"degree", "degreec"}, {"degree", "degreef"}, {"lb", "£"}]
_DEEPEST = 20  # brackets within brackets


class Choice(NamedTuple):
    letter: str
    text: str  # after the letter; may be empty


class Bracketed(NamedTuple):
    brackets: str  # the opening and the closing one, such as "(]"
    entries: list[str]


def without_spaces(text: str) -> str:
    """Removes the spaces that mean nothing. `1 2` and `3, 5` keep theirs."""
    between_digits = r"\d \d" if re.search(r"[(\[{]", text) else r"\d,? \d"
    between_letters = r"[^\W\d] [^\W\d]"
    matches = re.finditer(f"(?=({between_digits}|{between_letters}))", text)
    kept = {match.start() + match[1].index(" ") for match in matches}
    return "".join(sign for index, sign in enumerate(text) if sign != " " or index in kept)


def choice(text: str, is_gold: bool = False) -> Choice | None:
    """Reads a multiple-choice answer. Returns None for any other, and for two choices.

    A gold answer does not hedge, so a letter in its text is a second choice only as a label.
    """
    match = _CHOICE.fullmatch(text)
    if not match or (_SECOND_LABEL if is_gold else _SECOND_CHOICE).search(match[3]):
        return None
    rest = match[3].strip()
    if re.fullmatch(r"\([^(),]*\)", rest):
        rest = rest[1:-1]
    return Choice((match[1] or match[2]).upper(), rest)


def result_of(text: str) -> str:
    """Returns a calculation's result: `7` for `3 + 4 = 7`, and `x = 7` for `x = 3 + 4 = 7`."""
    if "=" not in text or _SET.search(text) or len(split(text, LIST_SEPARATOR)) > 1:
        return text
    *work, last = split(text, "=")
    if not work or not last:
        return text
    if _NAME.fullmatch(work[0]) and len(work) > 1 and not _NAME.fullmatch(work[-1]):
        return f"{work[0]} = {last}"
    if not _has_variable(work[-1]):
        return f"{last} = {work[-1]}" if re.fullmatch("[a-df-hj-z]", last) else last
    if len(work) == 1 or _NAME.fullmatch(work[-1]):
        return text
    return f"{work[-1]} = {last}" if _has_variable(last) else last


def assignment(text: str) -> tuple[str, str]:
    """Returns the two sides of `x = 5` or `x \\in [0, 1]`. Other text has an empty left side."""
    sides = split(text, r"=|\\in(?![a-z])")
    return (sides[0], sides[1]) if len(sides) == 2 else ("", text)


def is_formula(text: str) -> bool:
    """Whether it is one calculation, and no word, letter, list, equation, set, ratio or date."""
    if len(text) < 2 or not _is_readable(text) or _is_text(text) or _LABEL.fullmatch(text):
        return False
    return not (re.search(r"[,;=:&]| (?:and|or) ", text) or _SET.search(text) or _BASE.fullmatch(text))


def bracketed(text: str) -> Bracketed | None:
    """Reads a tuple, an interval or a matrix. A matrix of one column is a tuple."""
    if matrix := _MATRIX.fullmatch(text):
        rows = [split(row, "&") for row in split(matrix[1], r"\\\\")]
        if all(len(row) == 1 for row in rows):
            return Bracketed("()", [row[0] for row in rows])
        return Bracketed("[]", [f"[{', '.join(row)}]" for row in rows])
    if text[:1] in ("(", "[") and closing(text, 0) == len(text) - 1:
        inner = text[1:-1].strip()
        return Bracketed(text[0] + text[-1], split(inner, ";" if ";" in inner else ","))
    return None


@dataclass(frozen=True)
class Comparison:
    """Decides whether a given answer equals the gold one. `algebra` does so for two formulas.

    Without `as_text`, equal spelling is not enough: only an understood answer equals itself.
    """

    algebra: Callable[[str, str], bool]
    as_text: bool = True

    def equal(self, given: str, gold: str) -> bool:
        if self.as_text and given == gold:
            return bool(gold)
        return _is_readable(given) and _is_readable(gold) and self._answers(given, gold)

    def _answers(self, given: str, gold: str) -> bool:
        if self.as_text and without_spaces(given) == without_spaces(gold):
            return True
        ours, theirs = choice(given, is_gold=not self.as_text), choice(gold, is_gold=True)
        if ours and theirs:
            if ours.letter != theirs.letter:
                return False
            has_texts = self.as_text and ours.text and theirs.text
            return not has_texts or self.equal(ours.text, theirs.text)
        if (ours and ours.text) or (theirs and theirs.text):
            return self.equal(ours.text if ours else given, theirs.text if theirs else gold)
        given, gold = result_of(_read_like(given, gold)), result_of(gold)
        if _is_set(given) or _is_set(gold):
            return not plain_number(given) and not plain_number(gold) and self.algebra(given, gold)
        members, wanted = _members(given), _members(gold)
        if members != [given] or wanted != [gold]:
            return self._lists(members, wanted, given, gold)
        return self._equations(given, gold)

    def _lists(self, members: list[str], wanted: list[str], given: str, gold: str) -> bool:
        """Compares two lists in any order, unless the entries belong to different variables."""
        ours, theirs = bracketed(assignment(given)[1]), bracketed(assignment(gold)[1])
        if theirs and theirs.brackets == "()" and len(wanted) == 1:
            is_bare_tuple = len(members) > 2 and not given.endswith("\\}")
            if is_bare_tuple or _are_assignments(members):
                return self._in_order(members, theirs.entries)
        if ours and len(members) == 1:
            is_python_list = ours.brackets == "[]" and len(ours.entries) != 2  # two would be an interval
            if is_python_list or (ours.brackets == "()" and _are_assignments(wanted)):
                members = ours.entries
        if len(wanted) == 1:  # "1/2 or 0.5" is one answer
            return all(self.equal(member, wanted[0]) for member in members)
        if _are_assignments(wanted) and not _are_assignments(members):
            return self._in_order(members, wanted)
        if len(members) != len(wanted):
            return False
        for entry in wanted:
            match = next((member for member in members if self.equal(member, entry)), None)
            if match is None:
                return False
            members.remove(match)
        return True

    def _in_order(self, members: list[str], wanted: list[str]) -> bool:
        return len(members) == len(wanted) and all(map(self.equal, members, wanted))

    def _equations(self, given: str, gold: str) -> bool:
        left, right = assignment(given)
        gold_left, gold_right = assignment(gold)
        if left and gold_left:
            if without_spaces(left) == without_spaces(gold_left):
                return self.equal(right, gold_right)
            return self.algebra(given, gold)
        if left:
            # `a + b = 7` answers 7 and `x + x = 2x` answers 2x, but `2x = 10` is not yet solved.
            if _is_asked_for(left, right):
                return self.equal(right, gold)
            return _has_variable(right) and self.equal(left, gold) and self.equal(right, gold)
        if gold_left:
            return bool(_NAME.fullmatch(gold_left)) and self.equal(given, gold_right)
        return self._tuples(given, gold)

    def _tuples(self, given: str, gold: str) -> bool:
        ours, theirs = bracketed(given), bracketed(gold)
        same_brackets = bool(ours and theirs and ours.brackets == theirs.brackets)
        if ours and len(ours.entries) == 1 and not same_brackets:
            return self.equal(ours.entries[0], gold)
        if theirs and len(theirs.entries) == 1 and not ours:
            return self.equal(given, theirs.entries[0])
        if ours and theirs:
            is_vector = len(ours.entries) > 2 and {ours.brackets, theirs.brackets} == {"()", "[]"}
            return (same_brackets or is_vector) and self._in_order(ours.entries, theirs.entries)
        if (ours or theirs) and not ("matrix" in given and "matrix" in gold):
            return False
        return self._quantities(given, gold)

    def _quantities(self, given: str, gold: str) -> bool:
        if _BASE.fullmatch(given) or _BASE.fullmatch(gold):
            return _in_base(given) == _in_base(gold)
        value, unit = split_unit(given)
        gold_value, gold_unit = split_unit(gold)
        if unit and gold_unit and unit != gold_unit and {unit, gold_unit} not in _SAME_UNIT:
            return False
        if (value, gold_value) == (given, gold):
            return self._values(given, gold)
        if unit != gold_unit and "%" in (unit, gold_unit):
            share, other = map(plain_number, (value, gold_value) if unit else (gold_value, value))
            if share and other and same_number(share.percent(), other):
                return True
        return self.equal(value, gold_value)

    def _values(self, given: str, gold: str) -> bool:
        ours, theirs = plain_number(given), plain_number(gold)
        if ours and theirs:
            return same_number(ours, theirs)
        if _RATIO.fullmatch(given) or _RATIO.fullmatch(gold):
            return _same_ratio(given, gold)
        if _LABEL.fullmatch(gold):
            return given == gold
        if _is_text(given) or _is_text(gold):
            is_comparable = self.as_text or bool(_SHORT_NAME.fullmatch(gold))
            return is_comparable and _words(given) == _words(gold)
        return self.algebra(given, gold)


def _is_readable(text: str) -> bool:
    depth = 0
    for bracket in re.findall(r"[][(){}]", text):
        depth += 1 if bracket in "([{" else -1
        if depth > _DEEPEST:
            return False
    return 0 < len(text) <= LONGEST


def _is_set(text: str) -> bool:
    """Whether it is an inequality or an operation on sets."""
    return len(split(text, _SET.pattern)) > 1 or bool(_SET.search(text[:40]))


def _read_like(given: str, gold: str) -> str:
    """Settles what is ambiguous in `given` by the kind of answer that `gold` is."""
    if len(split(gold, LIST_SEPARATOR)) == 1 and not re.search(r"\\pm|\\\{|^[(\[]", gold):
        if given.count(",") == 1 and len(split(given, ",")) == 2:
            given = re.sub(r"(?<=\d),(?=\d)", ".", given)
        given = re.sub(r"^(-?\d+) and (?=\d+/\d|\\frac)", r"\1 ", given)
    *exact, rounded = split(given, r"\\approx")
    if not exact or r"\approx" in gold:
        return given
    is_decimal = re.fullmatch(r"-?[\d.]+", split_unit(assignment(gold)[1])[0])
    has_exact_value = exact[0] and not re.fullmatch("[a-zA-Z]", exact[0])  # `x \approx 3` has none
    return exact[0] if has_exact_value and not is_decimal else rounded


def _members(text: str) -> list[str]:
    """The entries of a list or set, with two for each that holds `\\pm`."""
    name, value = assignment(text)
    if name and len(split(text, LIST_SEPARATOR)) == 1 and value.startswith(r"\{"):
        text = value
    opening = re.match(r"\\?\{", text)
    if opening and closing(text, opening.end() - 1) == len(text) - 1:
        text = text[opening.end() : -1].removesuffix("\\").strip()
        text = re.sub(r"(?<!\w)([a-z]): ", r"\1 = ", text)  # SymPy's solutions, as in {x: 1, y: 2}
    members = []
    for entry in split(text, ";" if ";" in text else LIST_SEPARATOR):
        if entry.count(r"\pm") == 1:
            plus = re.sub(r"(^|= ?)\\pm ?", r"\1", entry).replace(r"\pm", "+")
            members += [plus, entry.replace(r"\pm", "-")]
        else:
            members.append(entry)
    return members


def _are_assignments(members: list[str]) -> bool:
    """Whether each entry gives the value of another variable, as in `x = 1, y = 2`."""
    names = {assignment(member)[0].partition("_")[0] for member in members}
    return "" not in names and len(names) == len(members) > 1


def _has_variable(text: str) -> bool:
    return bool(_VARIABLE.search(_NOT_VARIABLES.sub(" ", text)))


def _is_asked_for(left: str, right: str) -> bool:
    """Whether the left side of an equation may be the quantity that a problem asks for."""
    if _NAME.fullmatch(left):
        return True
    without_indices = re.sub(r"_\{?\d+", "", left)
    return right != "0" and not _has_variable(right) and not re.search(r"\d", without_indices)


def _in_base(text: str) -> tuple[str, str]:
    match = _BASE.fullmatch(text)
    return (match[1], match[2] or match[3]) if match else (text, "10")


def _same_ratio(given: str, gold: str) -> bool:
    """`3:4` equals `6:8` and `3/4`. A time of day equals only itself."""
    ours, theirs = _ratio_terms(given), _ratio_terms(gold)
    if ours is None or theirs is None or len(ours) != len(theirs):
        return False
    if _CLOCK.fullmatch(given) or _CLOCK.fullmatch(gold) or not all(ours + theirs):
        return ours == theirs
    return len({a / b for a, b in zip(ours, theirs, strict=True)}) == 1


def _ratio_terms(text: str) -> list[Fraction] | None:
    """The numbers between its colons or slashes. None if a term is no plain number."""
    slashed = re.sub(r"\\frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    numbers = [plain_number(term) for term in re.split(r" ?[:/] ?", slashed)]
    return [number.value for number in numbers if number] if all(numbers) else None


def _is_text(text: str) -> bool:
    """Whether it holds a word, which SymPy would read as a product of letters in any order."""
    bare = re.sub(r"\\(?:begin|end|mathbb)\{\w+\}|\\[A-Za-z]+|\blog(?=[(_])", " ", text)
    if re.search(r"[A-Za-z]{4}|[^\x00-\x7f]", bare):
        return True
    is_product = re.fullmatch("[abx-z]{2}|[x-z]+", text)
    return bool(re.fullmatch(r"[A-Za-z]{2,3}(?: [A-Za-z]+)*", text)) and not is_product


def _words(text: str) -> str:
    return without_spaces(re.sub(r"^(?:an?|the) (?=\w{3})", "", text.casefold()).strip("\"'"))
