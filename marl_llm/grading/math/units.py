"""Separates a quantity's value from its unit. Units are compared by name and never converted."""

# ruff: noqa: RUF001

import re

from marl_llm.grading.math.notation import UNIT_LETTERS, VARIABLES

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
_KNOWN = "|".join(sorted([*_UNITS.values(), *(name for name in _UNITS if len(name) > 1)], key=len)[::-1])
_ONE = rf"(?i:{_KNOWN})(?![A-Za-zÀ-ÿа-я])"
_POWER = r"(?:\^\{?[23]\}?| squared| cubed)?"
# A unit of measure, as it follows a number in prose.
MEASURE = rf"(?:(?:square|cubic|sq\.?) |平方|立方)?{_ONE}{_POWER}(?:(?: per |/)(?:{_ONE}|[hs]\b){_POWER})?"

# Letters that are no word, so after a number they are a unit such as `kg` or a product such as `bh`.
CONSONANTS = r"(?!sq)[b-df-hj-np-tv-x]{1,2}[b-df-hj-np-rtv-xT](?![A-Za-zÀ-ÿ])"

_ONE_MEASURE = rf"{MEASURE}|[{UNIT_LETTERS}]"
_BRACKETED = re.compile(r"(.*[\d}]) *\(([^()]*)\)")  # as in ASDiv's `9 (apples)`; `9 ($)` is tidied to `9 ()`
_CURRENCY = re.compile(r"(-?) ?(\\\$|[€£¥₹]) ?(.+)")
_LETTER = rf"(?:(?<=[\d}}] )[{UNIT_LETTERS}]|\\text\{{[{UNIT_LETTERS}]\}})(?![A-Za-z])"
# A count's noun: a Latin word after a space, the ending of an ordinal, or a word of another script.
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
    """Returns the value and the unit's standard name, such as `("5", "cm^2")`. The name may be empty."""
    if remark := _BRACKETED.fullmatch(text):
        counted = re.sub(r"(?<=[a-z])([23])$", r"^{\1}", remark[2].strip())  # `cm2` has lost its raised 2
        value, unit = split_unit(f"{remark[1]} {counted}".strip())
        if value == remark[1] and (unit or not remark[2]):
            # Brackets only remark on what is counted, and a reply may call that otherwise.
            return value, unit if re.fullmatch(_ONE_MEASURE, counted) else ""
    if price := _CURRENCY.fullmatch(text):
        return price[1] + split_unit(price[3])[0], _name(price[2])
    text = re.sub(r"(\\text\{\w\})|(?<=[\d}]) ?(\^\\circ|%|\\\$|[€£¥₹¢])", r" \1\2", text)
    suffix = _SUFFIX.search(text)
    value = text[: suffix.start()].strip() if suffix else ""
    if not suffix or not re.search(r"(?:[\d)\]}!]|\\pi|\b[a-z])$", value) or _NOT_A_UNIT.search(suffix[0]):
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
    return "".join(next((name for name, known in _NAMES if known.fullmatch(w)), _singular(w)) for w in words)


def _singular(word: str) -> str:
    is_symbol = len(word) > 1 and word[1].isupper()  # mW is not MW
    return word if is_symbol else re.sub(r"(?<=\w\w)s$", "", word.lower())
