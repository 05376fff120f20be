"""Finds the final answer in a reply. All of it takes linear time, so it needs no time limit."""

import re
from collections.abc import Sequence
from fractions import Fraction
from string import ascii_uppercase

from marl_llm.grading.math.compare import assignment, result_of
from marl_llm.grading.math.notation import LONGEST, plain_characters, tidy, without_delimiters
from marl_llm.grading.math.quantities import plain_number, split_unit
from marl_llm.grading.math.spans import Span, joined, values
from marl_llm.grading.math.words import (
    ANSWER_MARKER,
    MAYBE,
    OR,
    english_separators,
    spelled_numbers,
    words_to_signs,
)
from marl_llm.types import is_cut_off

_TAIL = 20_000  # characters of a reply that are read
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s$]*[^\s$.,]))")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_MARKER = re.compile(rf"(?:{ANSWER_MARKER}|^A:|####(?= *\S+ *$))\s*", re.MULTILINE)
_CLAUSE_END = re.compile(r"\n|[.;](?:\s|$)|,? \b(?:because|since|which|as)\b")
_MARKUP = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in {
        r"<<[^<>\n]{1,200}>>": "",  # GSM8K's calculator notes
        r'"(?:final_)?answer": ?"?([^"\n]{1,200}?)"? ?(?:\}|, ?"|,?$)': r"\nAnswer: \1\n",  # JSON
        r"<sup>([^<]{1,50})</sup>": r"^{\1}",
        r"<sub>([^<]{1,50})</sub>": r"_{\1}",
        r"</?(?:[a-z_]{3,20}|em|br|[bipsu])>|<\|\w{1,30}\|>": " ",
        r"(?:(?<=[\d)])|(?<=\b[A-Za-z])|(?<=\dx)|(?<=pi))(?:\*\*| \*\* )(?=-?[\d(]|[a-z]\b)": "^",
        r"\*\*|`": "",
        r"(?<!\S)\*([^\s*][^*\n]{0,200})\*(?![\w(])": r"\1",
        r"^ *(?:[*•]|[->](?= .*[A-Za-z]{2})) ": "",
        r"[^\S\n]+": " ",
    }.items()
]
# What may stand between two boxes of a list: text, spacing, delimiters, or a variable's name.
_BETWEEN_BOXES = re.compile(r"\\text\{([^{}]*)\}|\\q?quad|\\[][(), ]|\$|\b[a-z](?:_\d)? ?=")

_LEAD_IN = re.compile(
    rf"^(?:(?i:(?:the )?(?:final |correct )?)(?:{ANSWER_MARKER}) ?)?(?i:(?:option|choice) )?"
)
_AFTER_LETTER = r"[.):](?!\w)|$|,? (?=[-—(]|because\b|since\b|is (?:the )?(?:correct|right)\b)"
_LETTER = re.compile(
    r"(?:[(\[](?P<bracketed>[A-Za-z])[)\]]|(?P<small>[a-z])(?:\)|$)"
    rf"|(?P<capital>[A-Z])(?:{_AFTER_LETTER}))(?P<rest>.*)"
)
# Another option's letter, as a label, as an alternative, or alone.
_SECOND_LETTER = re.compile(
    rf"(?<![\w'])[A-J](?:\)|[.:] )|(?:{OR}|\band|{MAYBE}) \(?[A-J]\b|^\W*[A-Z](?:\W*$|,)"
)


def boxed(reply: str) -> str | None:
    """Returns the content of the last `\\boxed{}`, or None. Boxes side by side are one list.

    Args:
        reply: a model's text.
    """
    return _listed(_last_boxes(reply[-_TAIL:])) or None


def final_answer(reply: str) -> str | None:
    """Returns the answer that a reply gives, or None if it gives none.

    That is a box or an `<answer>` tag, else what follows "Answer:", else the reply's last value or
    only word. In a reply that was cut off, only an answer that was stated in full counts.

    Args:
        reply: a model's text, or a program's output.
    """
    text, is_tagged = _within_tags(reply[-_TAIL:])
    is_whole = is_tagged or not is_cut_off(reply)
    reply = reply[-_TAIL:]
    if boxes := _last_boxes(text):
        return english_separators(_listed(boxes + _alternative(text[boxes[-1].end :])), reply)
    answer = _unboxed(_prose(text), is_tagged) if is_whole else _stated(_finished(text))
    if answer is None or re.match(r"\+ ", answer):  # the end of a sum whose start is in words
        return None
    return result_of(tidy(english_separators(_last_step(answer), reply))) or None


def conclusions(reply: str) -> list[str]:
    """Returns the texts that may state a reply's answer, as written, and the most binding first.

    They are its last box, and the line after a later "Answer:". A whole reply with neither gives itself.
    """
    text, is_tagged = _within_tags(reply[-_TAIL:])
    is_whole = is_tagged or not is_cut_off(reply)
    stated = []
    if boxes := _last_boxes(text):
        text = text[boxes[-1].end :]
        hedge = re.match(rf"[ $,(]*{OR} .*", text)
        stated.append(_listed(boxes) + (f" {hedge[0]}" if hedge else ""))
    prose = _prose(text) if is_whole else _finished(text)
    if markers := list(_MARKER.finditer(prose)):
        stated.append(prose[markers[-1].end() :].partition("\n")[0])
    return [prose] if is_whole and not stated else stated


def numeric_value(answer: str) -> Fraction | None:
    """Returns the exact value of an answer that is one plain number, or else None.

    Args:
        answer: an answer such as `-3`, `$1,200.50`, `x = 7/2` or `5 cm`.
    """
    name, quantity = assignment(tidy(answer)[: LONGEST + 1])
    value, unit = split_unit(quantity)
    if unit == "%" or not re.fullmatch("[A-Za-z]*", name) or len(answer) > LONGEST:
        return None
    number = plain_number(value)
    return number.value if number else None


def _within_tags(reply: str) -> tuple[str, bool]:
    """The text that holds the answer, and whether that is an `<answer>` tag. A later box wins."""
    tags = [Span(tag.start(), tag.end(), tag[1]) for tag in _TAGGED.finditer(reply)]
    if tags and not _BOX.search(reply, tags[-1].end):
        return _listed(_last_list(reply, tags)), True
    return reply, False


def _last_boxes(reply: str) -> list[Span]:
    boxes: list[Span] = []
    for box in _BOX.finditer(reply):
        if boxes and box.start() < boxes[-1].end:
            continue
        end = box.end() if box[1] else _closing_brace(reply, box.end())
        if end is None:
            break
        if content := box[1] or reply[box.end() : end - 1].strip():
            boxes.append(Span(box.start(), end, content))
    return _last_list(reply, boxes)


def _alternative(after_box: str) -> list[Span]:
    """The 4 of `\\boxed{3} or 4`, if there is one."""
    after = without_delimiters(after_box[:200].partition("\n")[0].lstrip("$"))
    hedge = re.match(rf"[ ,(]*{OR} ?(?:{MAYBE} ?)?", after)
    return [span for span in values(after[hedge.end() :]) if span.start == 0] if hedge else []


def _listed(spans: list[Span]) -> str:
    return ", ".join(dict.fromkeys(span.text for span in spans))


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for token in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.end()
    return None


def _last_list(reply: str, spans: list[Span]) -> list[Span]:
    """The last box or tag, with those that stand beside it."""
    first = len(spans) - 1
    while first > 0 and _are_listed(reply[spans[first - 1].end : spans[first].start]):
        first -= 1
    return spans[first:]


def _are_listed(gap: str) -> bool:
    """Whether two boxes with this text between them are one list. A new line ends a list."""
    if len(gap) > 100 or "\n" in gap:
        return False
    gap = " ".join(_BETWEEN_BOXES.sub(r" \1 ", plain_characters(gap)).split())
    # They are if two numbers with the same gap would be.
    text = f"1 {gap} 2"
    numbers = [Span(0, 1, "1"), Span(len(text) - 1, len(text), "2")]
    return len(joined(text, numbers)) == 1


def _prose(reply: str) -> str:
    """The reply without markup, and with signs in place of spoken math."""
    text = plain_characters(reply)
    for pattern, replacement in _MARKUP:
        text = pattern.sub(replacement, text)
    return words_to_signs(text).strip()


def _finished(text: str) -> str:
    """The prose of a reply that was cut off, without its last, unfinished sentence."""
    ends = [end.end() for end in re.finditer(r"\n|[.!]\s", text)]
    return _prose(text[: ends[-1]]) if ends else ""


def _stated(text: str) -> str | None:
    """What follows one of the last few markers such as "Answer:"."""
    for marker in reversed(list(_MARKER.finditer(text))[-3:]):
        if answer := _after_marker(text[marker.end() :]):
            return answer
    return None


def _unboxed(text: str, is_tagged: bool) -> str | None:
    """The answer in prose: a stated one, or else all of a short text, or else its last value."""
    if answer := _stated(text):
        return answer
    # What ends in a question has answered nothing.
    statement = text.rpartition("?")[2].strip()
    spans = values(statement) or values(words_to_signs(spelled_numbers(statement)))
    if "?" not in text and "\n" not in text:
        is_one_value = len(spans) == 1 and spans[0].end - spans[0].start == len(text)
        is_factorial = is_one_value and text.endswith("!")
        is_name = not spans and (is_tagged or len(text.split()) == 1)
        if is_factorial or is_name or _is_choice(text):
            return text
    return spans[-1].text if spans else None


def _after_marker(text: str) -> str | None:
    """The choice, value or name that the text starts with."""
    line = text.partition("\n")[0]
    clause = _CLAUSE_END.split(text, 1)[0].strip(" ,")
    if _is_choice(clause):
        return line if re.fullmatch(r"[A-J]\. \S+", line) else clause
    spans = values(text)
    if spans and spans[0].start == 0:
        results = [span for span in spans if span.start < len(clause) and "=" in span.text]
        return (results or spans[:1])[-1].text
    is_name = not spans and 0 < len(clause.split()) <= 3
    return re.sub("(?:です|입니다|!)$", "", clause) if is_name else None


def _is_choice(text: str) -> bool:
    return bool(re.match(r"(?:(?i:option|choice) )?(?:\([A-J]\)|[A-J](?:[.)]|$| \())", text))


def _last_step(formula: str) -> str:
    """Of a derivation on several rows or with arrows, the conclusion."""
    formula = re.sub(r"\\(?:begin|end)\{(?:align|aligned|eqnarray|equation|gather)\*?\}", "", formula)
    if "\\begin" in formula:
        return formula
    steps = re.split(r"\\\\|\\(?:Rightarrow|implies|Longrightarrow|iff)\b", without_delimiters(formula))
    return next((re.sub(r"&(?! \()", "", step) for step in reversed(steps) if step.strip()), "")


def chosen_letter(reply: str, options: Sequence[str] = ()) -> str | None:
    """Returns the letter of the one option that `reply` picks. `options` may be left out."""
    texts = [_plain(option) for option in options]
    for conclusion in conclusions(reply):
        lines = [tidy(line) for line in conclusion.splitlines() if 0 < len(line.strip()) <= LONGEST]
        picks = {_picked_in(_LEAD_IN.sub("", line), texts) for line in lines} - {None}
        if len(picks) == 1:  # a reply that lists the options picks none
            return picks.pop()
    return None


def _picked_in(line: str, texts: Sequence[str]) -> str | None:
    letters = ascii_uppercase[: len(texts) or 10]
    is_bare_letter = len(line) == 1 and line in letters  # even where an option's text is a letter
    if not is_bare_letter and _plain(line) in texts:
        return letters[texts.index(_plain(line))]
    match = _LETTER.fullmatch(line)
    if not match:
        return None
    letter = (match["bracketed"] or match["small"] or match["capital"]).upper()
    if letter not in letters or (match["small"] and not texts):  # a lone `b` is mostly a variable
        return None
    named = _plain(match["rest"])
    if named in texts:
        return letter if texts[letters.index(letter)] == named else None
    return None if _SECOND_LETTER.search(match["rest"]) else letter


def _plain(text: str) -> str:
    """An option's text without case, an article, and the punctuation that sets it off."""
    bare = re.sub(r"^[ .:)]*(?:[-—] )?|[ .!]*$", "", tidy(text[:LONGEST]).casefold())
    return re.sub(r"^(?:an?|the) (?=\w{3})", "", bare)
