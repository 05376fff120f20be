"""Rewrites Unicode, Python and SymPy notation, and LaTeX's spellings, as one form of LaTeX."""

# ruff: noqa: RUF001

import functools
import re
import unicodedata
from collections.abc import Callable

from marl_llm.grading.math.words import AND, OR, spelled_numbers, words_to_signs

LONGEST = 1000  # characters of an answer that are interpreted; longer ones match only as text
UNIT_LETTERS = "mgshlLNJWVAK"
FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|exp|sqrt|gcd|lcm|floor|ceil"
# Short runs of letters that are products. Other runs are words.
VARIABLES = r"(?=[a-z]{2})(?!by|ad)(?:a?b?c?d?|[a-ckm]?x?y?z?|mn|pq)(?![A-Za-z])"

_SIGNS = str.maketrans(
    {
        **dict.fromkeys("\u200b\u200c\u200d\u200e\u200f\u061c\u2060\ufeff", ""),
        **dict.fromkeys("−‐‑‒–", "-"),
        **dict.fromkeys("×✕·⋅∙∗", r" \times "),
        **dict.fromkeys("÷⁄∕", "/"),
        **dict.fromkeys("≤⩽≦", r" \le "),
        **dict.fromkeys("≥⩾≧", r" \ge "),
        **dict.fromkeys("°º˚", r"^\circ "),
        **dict.fromkeys("，、،", ", "),
        **dict.fromkeys("。।", ". "),
        **dict.fromkeys("’′", "'"),
        **{"≠": r" \ne ", "≈": r" \approx ", "±": r" \pm ", "∓": r" \mp ", "∞": r"\infty "},
        **{"∈": r" \in ", "∪": r" \cup ", "∩": r" \cap ", "∅": r"\emptyset ", "ℝ": r"\mathbb{R}"},
        **{"√": r"\sqrt ", "∛": r"\sqrt[3] ", "∜": r"\sqrt[4] "},
        **{"℃": r"^\circ C", "℉": r"^\circ F", "∠": r"\angle ", "″": "''"},
        **{"⟨": "(", "⟩": ")", "∶": ":", "…": "...", "٫": ".", "٬": ",", "٪": "%", "؟": "?"},
    }
)
_CJK = "[\u3040-\u9fff\uac00-\ud7af]"
_RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_LOWERED = "₀₁₂₃₄₅₆₇₈₉"

_SPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in {
        r"\\(?:left|right|[bB]igg?[lr]?)(?![A-Za-z])\.?|\\(?:displaystyle|textstyle|bf|rm)\b": "",
        r"\\[dtc]frac": r"\\frac",
        r"\\[dt]binom": r"\\binom",
        r"(?<=\d)\{,\}(?!\d{3}(?!\d))(?=\d)": ".",
        r"\{,\}|,\\!\s*": ",",
        r"(?<!\\)\\!": "",
        r"(?<=\d)~(?=\d{1,2}\b)": " to ",
        r"(?<!\\)\\(?:[,;:\s]|q?quad\b|thinspace\b)|~": " ",
        r"\\%": "%",
        r"(?<=\d)\^\{? *(st|nd|rd|th)\b *\}?": r"\1",
        r"\^\s*\{\s*\\circ\s*\}|\\degree\b": r"^\\circ ",
        r"\\l(?:eq|eqslant)(?![a-z])|<=": r"\\le ",
        r"\\g(?:eq|eqslant)(?![a-z])|>=": r"\\ge ",
        r"\\neq(?![a-z])|(?<!\d)!=": r"\\ne ",
        r"\\lt(?![a-z])": "<",
        r"\\gt(?![a-z])": ">",
        r"==": "=",
        r"\\langle\b": "(",
        r"\\rangle\b": ")",
        r"\\[lr]?vert\b": "|",
        r"\\varnothing\b|\bEmptySet\b|\\\{\s*\\\}|\bset\(\)": r"\\emptyset ",
        r"\\[lc]?dots\b": "...",
        r"\s*\*\*\s*": "^",
        r"\\cdot(?![a-z])|\*|(?<=\d) [xX] (?=\d)|(?<=\d)\s?x\s?(?=10\^)": r"\\times ",
        r"\\div(?![a-z])": "/",
        r"\\begin\{[pb]?matrix\}|\\begin\{array\}\{[lcr]+\}": r"\\begin{pmatrix}",
        r"(?:\\\\\s*)?\\end\{(?:[pb]?matrix|array)\}": r"\\end{pmatrix}",
        r"(?<=\d)j\b(?=\))": "i",
        r"\b([apAP])\.[mM]\b\.?": r"\1m",
        r"\b(?:math|sympy|sp|np|numpy)\.(?=[A-Za-z])": "",
        r"\ba(sin|cos|tan)(?=\()": r"arc\1",
        r"\) & \(": ") and (",
        r"\) \| \(": ") or (",
    }.items()
]
_STYLE = re.compile(
    r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|operatorname|boxed|underline)"
    r"\s*(?=\{)"
)
# What Python and SymPy print, as functions of the arguments.
_CALLS: dict[str, Callable[..., str]] = {
    **dict.fromkeys(["Rational", "Fraction"], lambda top, bottom: rf"\frac{{{top}}}{{{bottom}}}"),
    **dict.fromkeys(["Decimal", "float64", "float32", "int64", "int32"], lambda value: value.strip("'")),
    **dict.fromkeys(["Abs", "abs"], lambda value: f"|{value}|"),
    "factorial": lambda value: f"({value})!",
    "binomial": lambda n, k: rf"\binom{{{n}}}{{{k}}}",
    "Eq": lambda left, right: f"{left} = {right}",
    "Interval": lambda low, high: _interval("[", low, high, "]"),
    "Interval.open": lambda low, high: _interval("(", low, high, ")"),
    "Interval.Lopen": lambda low, high: _interval("(", low, high, "]"),
    "Interval.Ropen": lambda low, high: _interval("[", low, high, ")"),
    "Union": lambda *sets: r" \cup ".join(sets),
    "FiniteSet": lambda *members: rf"\{{{', '.join(members)}\}}",
    "Matrix": lambda rows: _matrix(rows),
}
CALL = rf"\b(?:{'|'.join(map(re.escape, _CALLS))})(?=\()"
_ARGUMENT = re.compile(r"\s*(\d|[A-Za-z]|\\[A-Za-z]+)")
_OPERAND = re.compile(r"\s*(-?(?:\d+(?:\.\d+)?|[A-Za-z]|\\(?!frac|sqrt|circ)[A-Za-z]+))")
_GROUPED = re.compile(
    r"(?<![\d.])(?<!\d,)(?<![\^_])(?:"
    r"[1-9]\d{0,2}(?:(?:,\d{3})+|(?:,\d\d)+,\d{3})(?!,?\d)"  # 1,200 and India's 1,00,000
    r"|[1-9]\d{0,2}(?:[ ']\d{3})+(?![\d/])(?P<spaced>,\d+)?"
    r"|[1-9]\d{0,2}(?P<dotted>(?:\.\d{3}){2,}(?:,\d+)?|\.\d{3},\d+)(?!\.?\d))"
)


def plain_characters(text: str) -> str:
    """Replaces the digits of all scripts with ASCII digits, and math signs with LaTeX."""
    if text.isascii():
        return text
    text = re.sub(r"(?<=[０-９])，(?=[０-９]{3}(?![０-９]))", ",", text)
    text = re.sub(r"(?<=\d)[–—〜～](?=\d)", " to ", text)
    text = re.sub(r"(?<!\S)—(?=\d)", "-", text)
    text = re.sub(rf"[¼-¾⅐-⅞]|(?<![{_RAISED}])[{_RAISED}]+⁄[{_LOWERED}]+", _fraction, text)
    text = re.sub(rf"[{_RAISED}⁺⁻ⁿˣ]+", lambda match: f"^{{{_compatible(match[0])}}}", text)
    text = re.sub(rf"[{_LOWERED}]+", lambda match: f"_{{{_compatible(match[0])}}}", text)
    text = re.sub("[①-⒛]", " ", text)
    text = _compatible(text.translate(_SIGNS)).translate(_SIGNS)
    text = re.sub(f"(?<={_CJK})(?=[A-Za-z])|(?<=[A-Za-z])(?={_CJK})", " ", text)  # for `\b` in patterns
    text = re.sub(r"(?<![Α-ώ])[αβγδθλσφωπ](?![Α-ώ])", _greek, text)
    return re.sub(r"(?![0-9])\d", lambda match: str(int(match[0])), text)


def without_delimiters(text: str) -> str:
    """Removes `$`, `\\(` and `\\[` around formulas. A lone `$` before a number becomes `\\$`."""
    if len(re.findall(r"(?<!\\)\$", text)) == 1:
        text = re.sub(r"(?<!\\)\$(?= ?-?[\d.])", r"\\$", text)
    return re.sub(r"(?<!\\)(?:\$|\\[][()])", "", text).strip()


@functools.lru_cache(maxsize=4096)
def tidy(answer: str) -> str:
    """Returns an answer in one standard spelling. Nothing is evaluated, and no meaning is lost."""
    if len(answer) > LONGEST or (answer.isascii() and answer.isdigit()):
        return answer.strip()
    text = _unstyled(without_delimiters(plain_characters(answer)))
    for pattern, spelling in _SPELLINGS:
        text = pattern.sub(spelling, text)
    text = _GROUPED.sub(_ungrouped, " ".join(text.split()))
    text = words_to_signs(spelled_numbers(text)).replace("!{}", "!")
    if "\\" in text or not text.isalpha():
        text = re.sub(rf"(?<![\\A-Za-z])({FUNCTIONS})(?= ?[\d(\\^{{]| [a-z]\b)", r"\\\1", text)
    text = _braced(_rewritten_calls(text))
    text = re.sub(rf"(?<=[\d)\]}}]) ?{OR} ?(?=[-\d(\[\\a-z])", " or ", text)
    text = re.sub(rf"(?<=[\d)\]}}]) ?{AND} ?(?=[-\d(\[\\a-z])", " and ", text)
    return re.sub(r"(?<!\.)[.,;]$", "", " ".join(text.split())).strip()


def closing(text: str, start: int) -> int | None:
    """Returns the index of the bracket, of any kind, that closes the one at `start`."""
    depth = 0
    for bracket in re.compile(r"[][(){}]").finditer(text, start):
        depth += 1 if bracket[0] in "([{" else -1
        if depth == 0:
            return bracket.start()
    return None


def split(text: str, separator: str) -> list[str]:
    """Splits at the matches of `separator` that stand outside all brackets and environments."""
    parts = []
    depth = start = 0
    for token in re.finditer(rf"(?P<open>[(\[{{]|\\begin)|(?P<close>[)\]}}]|\\end)|{separator}", text):
        if token["open"]:
            depth += 1
        elif token["close"]:
            depth -= 1
        elif depth == 0:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()]


def _compatible(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _fraction(match: re.Match[str]) -> str:
    top, bottom = _compatible(match[0]).split("⁄")
    return rf"\frac{{{top}}}{{{bottom}}}"


def _greek(match: re.Match[str]) -> str:
    name = unicodedata.name(match[0]).split()[-1].lower().replace("lamda", "lambda")
    return rf"\{name} "


def _unstyled(text: str) -> str:
    """Unwraps `\\text{...}` and its kin, except where it shows that a letter is a unit."""
    for style in reversed(list(_STYLE.finditer(text))):
        end = closing(text, style.end())
        if end is None:
            continue
        before = text[: style.start()]
        content = text[style.end() + 1 : end]
        letter = re.sub(r"\\[, ]|[~\s]", "", content)
        is_unit = len(letter) == 1 and letter in UNIT_LETTERS
        if is_unit and re.search(r"\\pi(?:\\[, ]|[~\s])*$", before):
            text = rf"{before}\text{{{letter}}}{text[end + 1 :]}"
        else:
            text = f"{before} {content}{text[end + 1 :]}"
    return text


def _ungrouped(match: re.Match[str]) -> str:
    if match["spaced"] or match["dotted"]:
        return re.sub("[ .']", "", match[0]).replace(",", ".")
    before, after = match.string[: match.start()], match.string[match.end() :]
    is_pair = re.search(r"(?:[(\[]|\\\{)-?$", before) and re.match(r"[)\]]|\\\}", after)
    return match[0] if is_pair and "," in match[0] else re.sub("[ ,']", "", match[0])


def _rewritten_calls(text: str) -> str:
    for call in reversed(list(re.finditer(CALL, text))):
        end = closing(text, call.end())
        if end is None:
            continue
        try:
            latex = _CALLS[call[0]](*split(text[call.end() + 1 : end], ","))
        except TypeError:  # another number of arguments
            continue
        text = text[: call.start()] + latex + text[end + 1 :]
    return text


def _interval(left: str, low: str, high: str, right: str) -> str:
    left = "(" if "infty" in low else left
    right = ")" if "infty" in high else right
    return f"{left}{low}, {high}{right}"


def _matrix(rows: str) -> str:
    cells = (" & ".join(split(row.strip("[]"), ",")) for row in split(rows[1:-1].strip(), ","))
    return r"\begin{pmatrix}" + r" \\ ".join(cells) + r"\end{pmatrix}"


def _braced(text: str) -> str:
    """Puts braces around each argument of `\\frac`, `\\sqrt` and `^`, from the right."""
    for command in reversed(list(re.finditer(r"\\frac|\\sqrt(?:\[\d+\])?|\^", text))):
        is_fraction = command[0] == r"\frac"
        start = command.end()
        for _ in range(2 if is_fraction else 1):
            rest = text[start:].lstrip()
            if rest[:1] in ("(", "{") and (end := closing(rest, 0)):
                argument, rest = rest[1:end].strip(), rest[end + 1 :]
            elif single := (_ARGUMENT if is_fraction else _OPERAND).match(rest):
                argument, rest = single[1], rest[single.end() :]
            else:
                break
            if command[0] == "^" and rest.startswith("^{") and (end := closing(rest, 1)):
                argument, rest = argument + rest[: end + 1], rest[end + 1 :]  # 2^3^2 is 2^(3^2)
            text = f"{text[:start]}{{{argument}}}{rest}"
            start += len(argument) + 2
    return text
