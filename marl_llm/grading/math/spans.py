"""Finds the values in prose. A value is a whole formula, with all that is listed beside it."""

import re
from dataclasses import dataclass

from marl_llm.grading.math.notation import CALL, FUNCTIONS, VARIABLES
from marl_llm.grading.math.quantities import CONSONANTS, MEASURE
from marl_llm.grading.math.words import AND, CONNECTIVE, MAYBE, NOT, OR

_LETTER = "A-Za-zÀ-ÖØ-öø-ɏ"
_DELIMITED = (
    r"\$\$[^$]{1,1000}\$\$|\\\[.{1,1000}?\\\]|\\\(.{1,1000}?\\\)"
    r"|\\begin\{(?P<environment>[a-z]+\*?)\}.{1,1000}?\\end\{(?P=environment)\}"
    # Between two prices stands prose, not a formula.
    r"|(?<![\\\d])\$(?!\d[\d.,]* [^\W\d]{2}[^$]* \$)[^$\n]{1,1000}\$(?![\d<]|\.\d)"
)
_MATH = (
    r"\\(?:text|math|mbox|operatorname)[a-z]*\{[^{}]{0,200}\}|\\[A-Za-z]+|\\[^\n]|\{[A-Za-z]+\}"
    rf"|(?<=\d )(?!{MEASURE}){CONSONANTS}|[ap]\.m\.|[a-z]{{2,20}}(?=\(-?\d|\+\d)|\b(?:lg|tg)(?= ?\d)"
    r"|\d+\.(?=\\(?:overline|bar|dot))|(?<=[{ ][a-z]):(?= -?\d[^ ]*[,}])"
    r"|(?:\d+|(?<![\w.)])\.\d+)(?:[.']\d+)*(?:\.\.\.(?<=\d{3}\.\.\.))?(?:[A-Za-z]{1,3}(?![A-Za-z]))?"
    rf"|(?:(?:np|math)\.)?{CALL}|(?:a?(?:{FUNCTIONS})|log)(?=[\d(\\^_{{]| [\d(\\]| [b-z]\b)|'[\d.]+'(?=\))"
    rf"|(?:[A-Za-z]|{VARIABLES})(?![{_LETTER}]|['&][{_LETTER}]|-[a-z]{{3}}(?![a-z(]*\())'?"
    r"|[-+*/^_=<>!%|&()\[\]{}$€£¥₹‰\u2200-\u22ff\u2308-\u230b]"
    r"|,|(?<= ):(?= )|:(?=[\d\\])|;(?= ?-?[\d\\])|(?<=\d)~(?=\d)"
)
_PROSE = (
    r"--?>|=>|\\(?:Rightarrow|implies|therefore)\b|\b(?:e\.g|i\.e)\."
    rf"|(?<![-+*/=^] )(?<![-+*/=^(\d])\b[aAI](?= [{_LETTER}]{{2}})"  # the article and the pronoun
    rf"|[-/](?!{FUNCTIONS}|log|{VARIABLES})(?=[{_LETTER}]{{2}})"  # 5-year, $5/hour
)
_WORD = rf"[{_LETTER}]+(?:['/&-][{_LETTER}]+|-?\d+(?:\.\d+)?|\^\{{?[23]\}}?)*"
_TOKEN = re.compile(rf"(?P<formula>{_DELIMITED})|{_PROSE}|(?P<math>{_MATH})|{_WORD}|[^ ]", re.DOTALL)
_UNIT = re.compile(rf" ?{MEASURE}")
_NOISE_BEFORE = re.compile(r"(?:[ ,;:|&!]|(?:[A-Za-z] )+(?=[\d$]|\\[(\[$])(?<!\bx ))*")
_IS_VALUE = re.compile(
    r"\d|\\[A-Za-z]|[A-Za-z] ?[+=^<>] ?-?[A-Za-z]|\b[a-z] ?- ?[a-z]\b|^\([A-J]\)$|^[$\\].*\w"
)
_VARIABLE = re.compile(r"(?:\$|\\\() ?[A-Za-z][.,]? ?(?:\$|\\\))")
_OPERATOR = r"(?:[+*/^]|\\times|\\cdot|\\div|\\pm)"
_NOUN = r"(?:[^\W\d]{1,20} ?){0,2}?"
_OR_GAP = re.compile(
    rf" ?{_NOUN}[ ,.(]*(?:{OR}[ ,]*(?:{MAYBE} ?)?(?:it is |it's |even )?|{MAYBE} ?)", re.IGNORECASE
)
_AND_GAP = re.compile(rf"[ ,;]*{AND}? *")
_CONNECTIVE_GAP = re.compile(rf",? ?\(?{CONNECTIVE} ?")
_CONDITION = re.compile(r"(?i)\b(?:since|because|when|if|at|for) $")
_NEGATION = re.compile(rf"{NOT} ?$")


@dataclass(frozen=True)
class Span:
    """A value and its place in the text."""

    start: int
    end: int
    text: str
    unit: str = ""  # of measure, at the end of `text`


def values(text: str) -> list[Span]:
    """Returns the values that the text states, in order. Those that it denies are left out."""
    spans = [span for start, end in _runs(text) if (span := _span(text, start, end))]
    # In "18 is the value of $x$" the variable is not the answer.
    spans = [span for span in spans if not _VARIABLE.fullmatch(span.text)] or spans
    spans = joined(text, spans)
    return [span for span in spans if not _NEGATION.search(text[max(0, span.start - 9) : span.start])]


def joined(text: str, spans: list[Span]) -> list[Span]:
    """Merges neighbours that belong together, so that a list of guesses is one wrong answer."""
    merged: list[Span] = []
    for before, span in zip([None, *spans], spans, strict=False):
        link = _link(before, text[before.end : span.start], span) if before else None
        if link is None:
            merged.append(span)
        else:
            merged[-1] = Span(merged[-1].start, span.end, merged[-1].text + link + span.text)
    return merged


def _link(left: Span, gap: str, right: Span) -> str | None:
    """The text that joins two values, or None if they are separate statements."""
    if len(gap) > 60:
        return None
    if "\n" in gap and not gap.strip(" \n,;"):
        if re.search(rf"(?:{_OPERATOR}|[-=])$", left.text) or right.text.startswith("="):
            return " "
        return None if "=" in left.text + right.text else ", "
    ends_in_operator = re.search(rf"(?:{_OPERATOR}| -)$", left.text)
    continues = ends_in_operator or re.match(rf"{_OPERATOR}|=|- |x \d", right.text)
    same_sentence = not re.search(r"[\n:]|\. ", gap)
    if continues and same_sentence and (left.unit or not right.text.startswith("=")):
        return gap
    if _OR_GAP.fullmatch(gap):
        return " or "
    if left.unit and right.unit and left.unit != right.unit and not gap.strip():
        return " "  # 2 hours 30 minutes
    if _AND_GAP.fullmatch(gap):
        return " and " if gap.strip(" ,;") else ", "
    return gap if _CONNECTIVE_GAP.fullmatch(gap) else None


def _runs(text: str) -> list[tuple[int, int]]:
    """The stretches without prose. A parenthesis that opens or closes a remark ends one."""
    runs: list[list[re.Match[str]]] = [[]]
    for token in _TOKEN.finditer(text):
        if token["formula"] or token["math"]:
            runs[-1].append(token)
        elif runs[-1]:
            runs.append([])
    stretches = []
    for run in filter(None, runs):
        start = run[0].start()
        for index in _remark_brackets(text, run):
            stretches.append((start, index))
            start = index + 1
        stretches.append((start, run[-1].end()))
    return stretches


def _remark_brackets(text: str, run: list[re.Match[str]]) -> list[int]:
    opened: list[int] = []
    unopened = []
    for token in run:
        if token[0] in ("(", "["):
            opened.append(token.start())
        elif token[0] in (")", "]") and opened:
            opened.pop()
        elif token[0] in (")", "]"):
            unopened.append(token.start())
    unclosed = [index for index in opened if not text[index - 1 : index].isalnum()]  # not `f(`
    return sorted(unopened + unclosed)


def _span(text: str, start: int, end: int) -> Span | None:
    raw = text[start:end]
    noise = _NOISE_BEFORE.match(raw)
    is_absolute_value = re.fullmatch(r"\|[^ |][^|]*\|.*", raw.strip())
    skipped = noise.end() if noise and not is_absolute_value else 0
    value = raw[skipped:].rstrip(" ,;:&").removesuffix(" |")
    start += skipped
    end = start + len(value)
    if premise := _premise(text[max(0, start - 12) : start], value):
        return _span(text, start + premise, end)
    if not _IS_VALUE.search(value):
        return None
    # "18 (3 * 6)" says one value twice, and is no product.
    value = re.sub(r"(?<=[\d%]) \(([^()a-z]+(?:\\times[^()a-z]+)*)\)$", r" or \1", value)
    if _is_exclamation(value, text[end : end + 2]):
        value = value.rstrip("!")
    if unit := _UNIT.match(text, end):
        return Span(start, unit.end(), value + unit[0], unit[0].strip())
    return Span(start, end, value)


def _premise(before: str, value: str) -> int:
    """The length of the clause before the comma in "When $t = 2$, $x = 5$" or "After day 3, 4 + 5 = 9"."""
    match = re.match(r"([^,]*)(?:, |,\$ )(?=[^,]*=|\$?\([a-z], ?[a-z]\) ?=)", value)
    if not match:
        return 0
    clause = match[1]
    is_premise = "=" not in clause or _CONDITION.search(before)
    opens_a_tuple = re.search(r"[(\[{]$|^\$?\\?[(\[{]", clause)
    return match.end() if is_premise and not opens_a_tuple else 0


def _is_exclamation(value: str, after: str) -> bool:
    """Whether a final `!` is punctuation. After a whole number up to 12 it is a factorial."""
    if not value.endswith("!") or re.match(r" [a-z]|[.,]", after):
        return False
    whole = re.search(r"(?<![\d.,$])(?:(\d{1,2})|[a-z)])!$", value)
    return not whole or (int(whole[1] or 0) > 12 and value.count("!") == 1)
