"""Finds the one answer that a reply commits to. It takes linear time, so it needs no time limit."""

import re
from fractions import Fraction

_TAIL = 20_000  # characters of a reply that are read
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = rf"(?<![\w.])(?:(?<!\))-)?(?:\\?[$€£])?(?:{_DIGITS})(?:e[-+]?\d{{1,3}}\b)?(?:/\d+)?(?:\\?%)?"
_LATEX = (
    r"\$\$[^$]{1,500}\$\$|\\\[.{1,500}?\\\]|\\\(.{1,500}?\\\)"
    # Between two prices stands prose, not a formula.
    r"|(?<![\\\d])\$(?!\d[\d.,]* [A-Za-z]{2})[^$\n]{1,500}\$(?![\d<])"
    r"|-?\\[dt]?frac\{\d+\}\{\d+\}"
)
_VALUE = re.compile(rf"{_LATEX}|{_NUMBER}", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +(-?[\d.]*\d))")
_MARKER = re.compile(r"(?:(?i:answer)(?: is\b:?|:| =)|^A:|####(?= *\S+ *$))\s*", re.MULTILINE)
_CLAUSE_END = re.compile(r"\n|[.;!](?:\s|$)|\b(?:because|since|which|as)\b")
_LIST_GAP = re.compile(r"[\s,;$]*+(?:(?:and|or)[\s$]*+)?")
_OPERAND = re.compile(r"[\d)] ?[-+*/x×÷^] ?[({]?$")  # noqa: RUF001
_WORDS = re.compile(r"\\(?:text|mathrm|mbox|begin|end)\w*\{[^{}]*\}|\\[A-Za-z]+|sqrt|pi|sin|cos|tan|log|ln")
_PLAIN = re.compile(rf"[-+]?(?:{_DIGITS})(?:e[-+]?\d{{1,3}})?(?:/0*[1-9]\d*)?")


def boxed(reply: str) -> str | None:
    """The last box's content. Boxes that stand side by side are one list."""
    reply = reply[-_TAIL:]
    found: list[tuple[int, int, str]] = []
    for box in _BOX.finditer(reply):
        if found and box.start() < found[-1][1]:
            continue
        end = box.end() if box[1] else _closing_brace(reply, box.end())
        if end is None:
            break
        if content := box[1] or reply[box.end() : end - 1].strip():
            found.append((box.start(), end, content))
    lines = reply.replace("\n", "|")  # a box on a line of its own replaces the one before
    return _as_list(lines, found, len(found) - 1) if found else None


def final_answer(reply: str) -> str | None:
    """A box, else what follows "Answer:", else a reply that is only a formula, else its last value."""
    if (content := boxed(reply)) is not None:
        return content
    text = re.sub(r"(?<![\d)])\*\*|\*\*(?![\d(-])", "", reply[-_TAIL:]).replace("\u2212", "-").strip()
    for marker in reversed(list(_MARKER.finditer(text))[-3:]):
        clause = _CLAUSE_END.split(text[marker.end() :], 1)[0].strip(" ,")
        if _is_formula(clause):
            return _bare(clause)
        if _VALUE.match(clause):
            return _value(clause, last="=" in clause)
        if _is_name(clause) and not _VALUE.search(text, marker.end()):
            return clause
    if _is_formula(text) or re.fullmatch(r"[A-Za-z]+\.?", text):
        return _bare(text)
    # What ends in a question has answered nothing.
    return _value(text.rpartition("?")[2], last=True)


def number(answer: str) -> Fraction | None:
    """The value of an answer that is one plain number, such as `-3`, `$1,200.50` or `7/2`."""
    text = re.sub(r"\\?[$€£]|\\!", "", answer).replace("{,}", ",").strip().removesuffix(".")
    if len(text) > 1000 or not _PLAIN.fullmatch(text):
        return None
    top, _, bottom = text.replace(",", "").partition("/")
    return Fraction(top) / int(bottom or 1)


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for token in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.end()
    return None


def _value(text: str, last: bool) -> str | None:
    found = [(match.start(), match.end(), _bare(match[0])) for match in _VALUE.finditer(text)]
    if not found:
        return None
    index = len(found) - 1 if last else 0
    start = found[index][0]
    if _OPERAND.search(text[max(0, start - 5) : start]):  # the sum was never finished
        return None
    return _as_list(text, found, index)


def _as_list(text: str, found: list[tuple[int, int, str]], index: int) -> str:
    """The value at `index` with those listed beside it, so that naming many does not hit one."""

    def joined(left: int) -> bool:
        after_sum = "\n" in text[found[left][1] : found[left + 1][0]] and "=" in text[: found[left][0]][-3:]
        return not after_sum and bool(_LIST_GAP.fullmatch(text, found[left][1], found[left + 1][0]))

    first = last = index
    while first > 0 and joined(first - 1):
        first -= 1
    while last + 1 < len(found) and joined(last):
        last += 1
    return ", ".join(dict.fromkeys(content for _, _, content in found[first : last + 1]))


def _is_formula(text: str) -> bool:
    if not text or len(text) > 500 or "\n" in text or "?" in text:
        return False
    prose = re.search(r"[A-Za-z]{2}|\d\.?\s+\d|:", _WORDS.sub("_", text))
    return not prose and bool(re.search(r"\w", text))


def _is_name(clause: str) -> bool:
    return 0 < len(clause.split()) <= 3 and not re.search(r"\d", clause)


def _bare(formula: str) -> str:
    """Without delimiters, and of a worked sum only the result."""
    formula = re.sub(r"(?<!\\)\$|(?<!\\)\\[][()]", "", formula).strip().removesuffix(".").strip()
    work, _, result = formula.rpartition("=")
    is_sum = work and not re.search(r"[A-Za-z]", re.sub(r"\\[A-Za-z]+| x ", "", work))
    return result.strip() if is_sum and result.strip() else formula
