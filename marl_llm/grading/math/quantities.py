"""Reads and compares plain numbers exactly, without SymPy, and separates them from their units."""

# ruff: noqa: RUF001

import re
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction

from marl_llm.grading.math.notation import LONGEST, UNIT_LETTERS, VARIABLES

_DECIMAL = r"(?:\d+\.?\d*|\.\d+)"
_SCIENTIFIC = re.compile(
    rf"({_DECIMAL})(?:[eE]([-+]?\d{{1,3}})| ?\\times ?10\^\{{([-+]?\d{{1,3}})\}})?|10\^\{{(-?\d{{1,3}})\}}"
)
_FRACTION = re.compile(rf"(?:(\d+) ?)??(?:\\frac\{{(-?{_DECIMAL})\}}\{{(-?{_DECIMAL})\}})")
_SLASH = re.compile(rf"(?:(\d+) )?({_DECIMAL}) ?/ ?(-?{_DECIMAL})")
_REPEATING = re.compile(r"(\d*)\.(\d{0,20}?)(?:\\(?:overline|bar|dot)\{?(\d+)\}?|(\d{1,20}?)\4{2,}\.\.\.)")


@dataclass(frozen=True)
class Number:
    """A value, and how precisely it was written."""

    value: Fraction
    last_place: Fraction | None = None  # 1/100 for 3.14; None unless it was written with decimals
    is_float: bool = False  # written as Python prints a float that needs 15 digits or more

    def percent(self) -> "Number":
        last_place = self.last_place / 100 if self.last_place else None
        return replace(self, value=self.value / 100, last_place=last_place)


def plain_number(text: str) -> Number | None:
    """Reads a tidied integer, decimal, fraction, mixed number or multiple of a power of ten."""
    if len(text) > LONGEST:
        return None
    if text.startswith("-"):
        positive = _unsigned(text[1:].lstrip())
        return positive and replace(positive, value=-positive.value)
    return _unsigned(text.removeprefix("+"))


def same_number(a: Number, b: Number) -> bool:
    """Whether they are equal, up to a float's noise or to rounding at six decimals or more."""
    return a.value == b.value or _is_noise(a, b) or _is_rounding(a, b) or _is_rounding(b, a)


def _unsigned(text: str) -> Number | None:
    if match := _SCIENTIFIC.fullmatch(text):
        digits = match[1] or "1"
        scale = Fraction(10) ** int(match[2] or match[3] or match[4] or 0)
        decimals = len(digits.partition(".")[2].rstrip("0"))
        if not decimals:
            return Number(Fraction(digits) * scale)
        is_float = len(digits.replace(".", "").strip("0")) >= 15 and _is_float_repr(text)
        return Number(Fraction(digits) * scale, scale / 10**decimals, is_float)
    if match := _FRACTION.fullmatch(text) or _SLASH.fullmatch(text):
        top, bottom = Fraction(match[2]), Fraction(match[3])
        if not bottom or (match[1] and not 0 < top < bottom):
            return None
        return Number(int(match[1] or 0) + top / bottom)
    if match := _REPEATING.fullmatch(text):
        period = match[3] or match[4]
        tail = Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(match[2]))
        return Number(Fraction(f"0{match[1]}.{match[2]}0") + tail)
    return None


def _is_float_repr(text: str) -> bool:
    return "^" not in text and Decimal(repr(float(text))) == Decimal(text)


def _is_noise(a: Number, b: Number) -> bool:
    if not a.is_float and not b.is_float:
        return False
    # Subtraction loses digits: 100.1 - 100 is 0.09999999999999432.
    tolerance = Fraction(1, 10**14 if a.is_float and b.is_float else 10**11)
    return abs(a.value - b.value) <= min(abs(a.value) * tolerance, Fraction(1, 10**6))


def _is_rounding(short: Number, exact: Number) -> bool:
    step = short.last_place
    if step is None or step > Fraction(1, 10**6) or abs(short.value) < 1000 * step:
        return False
    if exact.last_place and not exact.is_float:  # two decimals that differ
        return False
    return short.value / step in (round(exact.value / step), int(exact.value / step))


_UNITS = {
    "mm": "millimet(?:er|re)s?|мм|毫米",
    "cm": "centimet(?:er|re)s?|zentimeter|см|厘米",
    "km": "kilomet(?:er|re)s?|км|千米|公里",
    "m": "met(?:er|re)s?|mètres?|м|метр(?:а|ов)?|米|メートル|미터",
    "dm": "decimet(?:er|re)s?|分米",
    "nm": "nanomet(?:er|re)s?",
    "inch": "inches",
    "ft": "foot|feet",
    "yd": "yards?",
    "mi": "miles?",
    "acre": "acres",
    "mg": "milligrams?",
    "kg": "kilogram(?:me?)?s?|kilos?|kgs|кг|千克|公斤",
    "g": "gram(?:me?)?s?|克",
    "lb": "lbs|pounds?",
    "oz": "ounces?",
    "ton": "tons|tonnes?|吨",
    "ml": "millilit(?:er|re)s?|毫升",
    "l": "lit(?:er|re)s?|升",
    "gal": "gallons?",
    "qt": "quarts?",
    "pt": "pints?",
    "cc": "cc",
    "rpm": "rpm",
    "ms": "milliseconds?",
    "s": "secs?|seconds?|secondes?|sekunden?|секунд[аы]?|秒|초",
    "min": "mins|minutes?|minuten|минут[аы]?|мин|分钟|분",
    "h": "hrs?|hours?|stunden?|heures?|час(?:а|ов)?|小时|時間|시간",
    "day": "days|tagen?|jours?|дня|дней|天",
    "week": "weeks|wochen?|semaines?",
    "month": "months|monaten?|mois|个月",
    "year": "years|yrs?|jahren?|ans|лет|года?|年",
    "am": "am",
    "pm": "pm",
    "mi/h": "mph",
    "km/h": "kmh|kph",
    "dollar": r"\\\$|dollars?|usd|美元",
    "cent": "cents|¢",
    "euro": "€|euros|eur",
    "£": "gbp",
    "¥": "yuan|yen|元|円",
    "₹": "rupees?",
    "degree": r"\^\\circ|degrees|deg|grad|degrés?|градус(?:а|ов)?|度|도",
    "c": "celsius",
    "f": "fahrenheit",
    "rad": "radians?",
    "%": "%",
}
_NAMES = [(name, re.compile(spellings, re.IGNORECASE)) for name, spellings in _UNITS.items()]
_SPELLINGS = [*_UNITS.values(), *(name for name in _UNITS if len(name) > 1)]
_KNOWN = "|".join(reversed(sorted(_SPELLINGS, key=len)))
_ONE = rf"(?i:{_KNOWN})(?![A-Za-zÀ-ÿа-я])"
_POWER = r"(?:\^\{?[23]\}?| squared| cubed)?"
# A unit of measure, as it follows a number in prose.
MEASURE = rf"(?:(?:square|cubic|sq\.?) |平方|立方)?{_ONE}{_POWER}(?:(?: per |/)(?:{_ONE}|[hs]\b){_POWER})?"

# Letters that are no word. After a number they are a unit (`kg`) or a product (`bh`).
CONSONANTS = r"(?!sq)[b-df-hj-np-tv-x]{1,2}[b-df-hj-np-rtv-xT](?![A-Za-zÀ-ÿ])"

_ONE_MEASURE = rf"{MEASURE}|[{UNIT_LETTERS}]"
# As in ASDiv's `9 (apples)`. `9 ($)` has been tidied to `9 ()`.
_BRACKETED = re.compile(r"(.*[\d}]) *\(([^()]*)\)")
_CURRENCY = re.compile(r"(-?) ?(\\\$|[€£¥₹]) ?(.+)")
_LETTER = rf"(?:(?<=[\d}}] )[{UNIT_LETTERS}]|\\text\{{[{UNIT_LETTERS}]\}})(?![A-Za-z])"
# What is counted: a Latin word after a space, an ordinal's ending, or a word of another script.
_NOUN = (
    rf"(?:(?<= )(?!{VARIABLES}|{CONSONANTS}|log\b)[A-Za-zÀ-ÿ]{{2}}"
    r"|(?<=[\d ])(?:st|nd|rd|th)$|[^\W\d_A-Za-zÀ-ÿͰ-Ͽ])"
)
_SUFFIX = re.compile(
    rf"(?<![\\A-Za-z])(?:{_ONE}|{_LETTER}|{_NOUN})(?:[^\W\d_]|[ ./'$\u0900-\u097f-]|\^\{{-?[123]\}})*$"
)
_VARIABLE = re.compile(rf"(?<![A-Za-z])(?![e{UNIT_LETTERS}])[a-z](?![A-Za-z])|(?<!e)\+")
_NOT_A_UNIT = re.compile(
    r"\b(?:or|and|not|wrong|incorrect|plus|minus|nicht|не)\b|不|或|ない|ません|아[니닙]|半|分之|[的の]"
)


def split_unit(text: str) -> tuple[str, str]:
    """Returns the value and any unit's standard name, such as `("5", "cm^2")` or `("5", "")`."""
    if remark := _BRACKETED.fullmatch(text):
        counted = re.sub(r"(?<=[a-z])([23])$", r"^{\1}", remark[2].strip())  # `cm2` is `cm^2`
        value, unit = split_unit(f"{remark[1]} {counted}".strip())
        if value == remark[1] and (unit or not remark[2]):
            # Brackets only remark on what is counted, and a reply may call that otherwise.
            return value, unit if re.fullmatch(_ONE_MEASURE, counted) else ""
    if price := _CURRENCY.fullmatch(text):
        return price[1] + split_unit(price[3])[0], _name(price[2])
    text = re.sub(r"(\\text\{\w\})|(?<=[\d}]) ?(\^\\circ|%|\\\$|[€£¥₹¢])", r" \1\2", text)
    suffix = _SUFFIX.search(text)
    value = text[: suffix.start()].strip() if suffix else ""
    follows_a_value = re.search(r"(?:[\d)\]}!]|\\pi|\b[a-z])$", value)
    if not suffix or not follows_a_value or _NOT_A_UNIT.search(suffix[0]):
        return text, ""
    if not re.search(r"[\d\\]", value) or re.search(r"\\(?:sin|cos|tan|cot|sec|csc|circ)|%", value):
        return text, ""  # in `\sin 30^\circ` the unit belongs to the argument
    if re.match(r"[A-Za-z]\b", suffix[0]) and _VARIABLE.search(text):
        return text, ""  # in `x + 2 m` and `2 m v` the letter is a variable
    return value, _name(suffix[0])


def _name(unit: str) -> str:
    unit = re.sub(r"\\text\{(\w)\}", r"\1", unit).replace(" per ", "/").replace(".", "")
    unit = re.sub(r"(?:(?:square|sq) |平方)(\w+)|(\w+) squared", r"\1\2^{2}", unit)
    unit = re.sub(r"(?:cubic |立方)(\w+)|(\w+) cubed", r"\1\2^{3}", unit)
    words = re.findall(r"\^\\circ|\\\$|[^\W\d_]+|[^\s{}]", re.sub(r"^in\b(?! \w)", "inch", unit))
    return "".join(map(_standard_word, words))


def _standard_word(word: str) -> str:
    """A known unit's name, or else the word in the singular."""
    for name, spellings in _NAMES:
        if spellings.fullmatch(word):
            return name
    is_symbol = len(word) > 1 and word[1].isupper()  # mW is not MW
    return word if is_symbol else re.sub(r"(?<=\w\w)s$", "", word.lower())
