"""The words that state, change or join math answers, in the languages that the grader reads."""

# ruff: noqa: RUF001

import re
import unicodedata
from decimal import Decimal

ANSWER_MARKER = (
    r"(?i:(?:answer|correct (?:option|choice))(?: is\b:?| ?:| =)"
    r"|(?:antwort|réponse|respuesta|resposta|risposta|ответ)(?: final[e]?)?"
    r"(?: (?:ist|lautet|est|es|é|è)\b ?:?| ?[:—]))"
    r"|答案(?:[是为為]:?|:)|答:|故选:?|答え(?:は[,:]?|:)|답(?:은|:)"
    r"|(?:الجواب|الإجابة)(?: ه[وي]:?| ?:)|उत्तर ?:"
)
OR = (
    r"(?:\b(?:[Oo]r|oder|bzw\.?|ou|o|oppure|или|либо|أو)(?!\w)"
    r"|या|或者?是?|还是|または|あるいは|か|또는|혹은|이?나)"
)
AND = r"(?:\b(?:and|und|et|и)\b|[和与及と와과و])"
MAYBE = (
    r"(?:(?:but )?it (?:could|might|may) (?:also )?be|maybe|perhaps|possibly|probably|alternatively"
    r"|vielleicht|peut-être|возможно|可能是?|也许是?)"
)
NOT = r"(?:\b(?:not|isn't|never|nicht|pas|не)|不是|不等于|不为)"
# Two values with one of these between them are a range, a remainder or an unfinished calculation.
CONNECTIVE = (
    r"(?:to|through|bis|à|до|إلى|[到至余点]|から|あまり|[~—]|\.\.\.?,?|에서"
    r"|of|in|by|choose|mod|modulo|base|in base"
    r"|(?:with )?(?:a )?remainder(?: of)?|[Rr]est|reste|остаток)"
)

_SCALES = {
    "hundreds?": 2,
    r"thousands?|tausend|mille|mil|тысяч[аи]?|тыс\.?|ألف|آلاف|हज़ार|हजार": 3,
    "lakhs?|लाख": 5,
    r"million(?:s|en)?|mio\.?|millones|milhões|milioni|миллион(?:а|ов)?|млн\.?|مليون|ملايين": 6,
    "crores?|करोड़": 7,
    r"billions?|milliard(?:s|en?)?|mrd\.?|миллиард(?:а|ов)?|млрд\.?|مليار": 9,
    "trillions?": 12,
}
_PARTS = dict(enumerate(["third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth"], 3))
_AFTER = r"(?:(?<=[\d)}$])|(?<=\\pi)|(?<=\b[b-z]))"  # a value ends here
_BEFORE = r"(?=[\d(\\$]|-\d|[b-z]\b)"  # a value starts here
_REWRITES = [
    (re.compile(pattern, re.IGNORECASE), sign)
    for pattern, sign in {
        r"\b(?:approximately|approx\.|about|roughly|exactly|equal to) (?=-?[\d(\\$])": "",
        r"(?<![\\a-z])pi(?![^\W_]|-[a-z]{2})": r"\\pi ",
        r"(?<![\\a-z])(alpha|beta|gamma|theta|lambda|omega)\b(?! [a-z]{3})": r"\\\1 ",
        r"(?<![\\a-z])cbrt(?=\()": r"\\sqrt[3]",
        r"(?<=\d)倍的?(?=根号)": "",
        r"(?<![\\a-z])(?:infinity|inf|oo)\b": r"\\infty ",
        rf"(?:\b(?:the )?(?:square root of|root(?= ?\d)|wurzel aus|racine(?: carrée)? de|корень из)"
        rf"|根号|ルート|루트) ?{_BEFORE}": r"\\sqrt ",
        rf"\b(?:the )?cube root of {_BEFORE}": r"\\sqrt[3] ",
        rf"{_AFTER} ?(?:squared\b|的平方(?!根))": "^{2}",
        rf"{_AFTER} ?(?:cubed\b|的立方(?!根))": "^{3}",
        rf"{_AFTER} (?:(?:raised )?to the(?: power(?: of)?)?|hoch|puissance|в степени) (-?\d+)"
        r"(?:st|nd|rd|th)?(?: power)?": r"^{\1}",
        r"(?<=\d)[的の의] ?(\d+) ?(?:次方|次幂|乗|제곱)": r"^{\1}",
        rf"{_AFTER} ?(?:factorial\b(?!\()|的阶乘)": "!{}",
        rf"{_AFTER} ?(?:per ?cent|prozent|pour ?cent|por ciento|процент(?:а|ов)?)\b": "%",
        r"百分之(\d+(?:\.\d+)?)": r"\1%",
        r"(?<!\d)(\d+) ?(?:分之|分の|분의) ?(\d+)": r"\\frac{\2}{\1}",
        r"(?<=\d)([个天年])半": r".5\1",
        r"(?<=\d)又(?=\\frac)": "",
        r"(?<=\d) and (?:a|one)[ -]half\b": " 1/2",
        rf"{_AFTER} plus or minus {_BEFORE}": r" \\pm ",
        rf"{_AFTER} (?:plus|плюс) {_BEFORE}": " + ",
        rf"{_AFTER} (?:minus|moins|минус) {_BEFORE}": " - ",
        rf"{_AFTER} (?:times|multiplied by|mal|fois) {_BEFORE}": r" \\times ",
        rf"{_AFTER} (?:divided by|over|out of|(?:geteilt )?durch|sur|из) {_BEFORE}": "/",
        r"(?<=\d) ?加上? ?(?=\d)": " + ",
        r"(?<=\d) ?减去? ?(?=\d)": " - ",
        r"(?<=\d) ?乘以? ?(?=\d)": r" \\times ",
        r"(?<=\d) ?除以 ?(?=\d)": "/",
        r"(?<=\d) ?[比対] ?(?=\d)": ":",
        r"(?:\b(?:negative|minus|(?<!au )moins|menos|минус|سالب) "
        r"|(?:[负負]|零下|マイナス|(?<![ァ-ヶ])ー|마이너스) ?)(?=[\d\\$])": "-",
        r"\bhalf of (?=[\d\\$])": r"1/2 \\times ",
        r"\btwice (?=[\d\\$])": r"2 \\times ",
        r"(?:\b(?:more than|greater than|larger than|mehr als|plus de|больше) |大于)(?=-?[\d\\$])": "> ",
        r"(?:\b(?:less than|fewer than|smaller than|weniger als|moins de|меньше) |小于)(?=-?[\d\\$])": "< ",
        rf"{_AFTER} ?(?:or (?:more|greater|higher|above)\b|以上|이상)": r" \\le \\ldots ",
        rf"{_AFTER} ?(?:or (?:less|fewer|lower|below)\b|以下|이하)": r" \\ge \\ldots ",
        **{
            rf"(?:(?<=\d)[ -]{name}s|(?<=\b1)[ -]{name}(?![ -]grade))\b": f"/{n}"
            for n, name in _PARTS.items()
        },
        **{rf"(?<=[\d}}$]) ?(?:{name})(?!\w)": rf"\\times10^{{{power}}}" for name, power in _SCALES.items()},
    }.items()
]

_CHINESE_SCALES = {"十": 1, "百": 2, "千": 3, "万": 4, "萬": 4, "亿": 8, "億": 8}
_KOREAN_SCALES = {"십": 1, "백": 2, "천": 3, "만": 4, "억": 8}
_CJK_SCALES = _CHINESE_SCALES | _KOREAN_SCALES
_CJK_SCALE = rf"[{''.join(_CJK_SCALES)}](?![克米瓦卡焦帕分])"  # 千克 is a kilogram
_CJK_SCALED = re.compile(
    rf"(?<![\d.])(?:\d{{1,12}}(?:\.\d{{1,9}})? ?(?:{_CJK_SCALE}){{1,3}} ?){{1,9}}(?:\d{{1,8}})?"
)
_CJK_DIGIT = "一二两三四五六七八九"
# A numeral counts only before a measure word or at the end: 三角形 is a triangle, and 一个 an article.
_CJK_SPELLED = re.compile(
    rf"(?!一[个個本只名次天])[零十{_CJK_DIGIT}][零十百千万亿{_CJK_DIGIT}]{{0,30}}+"
    r"(?=[个個本元只人名天次岁]|分之|[. ]*$)"
)
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
_SMALL += " sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ENGLISH = {name: value for value, name in enumerate(_SMALL.split())} | {
    f"{tens} {ones}".removesuffix(" zero"): 10 * high + low
    for high, tens in enumerate(_TENS.split(), 2)
    for low, ones in enumerate(_SMALL.split()[:10])
}

_DOT_GROUPS = re.compile(
    r"(?i)\b(?:ist|sind|und|antwort|ergebnis|beträgt|kostet|insgesamt|also hat|respuesta|resposta|risposta"
    r"|entonces|portanto|quindi)\b"
)
_SPACE_GROUPS = re.compile(r"(?i)\b(?:est|sont|donc|réponse|résultat|coûte|il y a)\b|[а-я]{4}")


def words_to_signs(text: str) -> str:
    """Rewrites spoken math, such as `negative 3`, `2 million` or `4分之3`, with digits and signs."""
    if not re.search(r"(?<![\\A-Za-z])[A-Za-z]{2}|[^\x00-\x7f]", text):
        return text
    for pattern, sign in _REWRITES:
        text = pattern.sub(sign, text)
    return _CJK_SCALED.sub(lambda match: _cjk_number(match[0]) + " ", text)


def spelled_numbers(text: str) -> str:
    """Writes Chinese numerals in digits, and also a lone English number below 100."""
    value = _ENGLISH.get(text.lower().replace("-", " ").rstrip("."))
    return _CJK_SPELLED.sub(_cjk_numeral, text) if value is None else str(value)


def english_separators(answer: str, reply: str) -> str:
    """Rewrites `1.200` and `1,200` in `answer` if the language of `reply` has a decimal comma."""
    if not re.search(r"\d\.\d{3}|\d(?:,|\{,\})\d", answer):
        return answer
    if _DOT_GROUPS.search(reply):
        answer = re.sub(r"(?<![\d.,])([1-9]\d{0,2})\.(\d{3})(?!\.?\d)", r"\1\2", answer)
    elif not _SPACE_GROUPS.search(reply):
        return answer
    # Without an operator `3,5` may be a list, and the gold answer decides.
    decimals = r"\d+" if re.search(r"[=+*/]|\\times| - ", answer) else r"\d{3}"
    return re.sub(rf"(?<![\d.,(\[])(\d+)(?:,|\{{,\}})({decimals})(?![.,]?\d|[)\]])", r"\1.\2", answer)


def _cjk_numeral(match: re.Match[str]) -> str:
    if re.search(f"[{_CJK_DIGIT}]{{2}}|[百千万亿][{_CJK_DIGIT}]$", match[0]):
        return match[0]  # 三四 is "three or four", and 三万五 is short for 35,000
    numeral = match[0].replace("两", "二")
    signs = [sign if sign in _CJK_SCALES else f"{unicodedata.numeric(sign):.0f}" for sign in numeral]
    return _cjk_number("".join(signs))


def _cjk_number(text: str) -> str:
    """The digits for `3万5千`. A scale multiplies all smaller terms before it."""
    terms: list[Decimal] = []
    for digits, scale in re.findall(r"([\d.]*) ?([^\d. ]?)", text):
        size = 10 ** _CJK_SCALES.get(scale, 0)
        value = Decimal(digits or 0)
        while scale and terms and terms[-1] < size:
            value += terms.pop()
        if scale and not digits and not value:  # a scale alone, as 十, is one of it
            value = Decimal(1)
        terms.append(size * value)
    return f"{sum(terms, Decimal(0)).normalize():f}"
