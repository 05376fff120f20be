"""Finds the option that a reply to a multiple-choice question picks, by its letter or its text."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from marl_llm.grading.math.answers import conclusions
from marl_llm.grading.math.notation import LONGEST, tidy
from marl_llm.grading.math.words import ANSWER_MARKER, MAYBE, OR

_LEAD_IN = re.compile(
    rf"^(?:(?i:(?:the )?(?:final |correct )?)(?:{ANSWER_MARKER}) ?)?(?i:(?:option|choice) )?"
)
_AFTER_LETTER = r"[.):](?!\w)|$|,? (?=[-—(]|because\b|since\b|is (?:the )?(?:correct|right)\b)"
_LETTER = re.compile(rf"(?:[(\[]([A-Za-z])[)\]]|([a-z])(?:\)|$)|([A-Z])(?:{_AFTER_LETTER}))(.*)")
# Another option's letter, as a label, as an alternative, or alone.
_SECOND_LETTER = re.compile(
    rf"(?<![\w'])[A-J](?:\)|[.:] )|(?:{OR}|\band|{MAYBE}) \(?[A-J]\b|^\W*[A-Z](?:\W*$|,)"
)


def chosen_letter(reply: str, options: Sequence[str] = ()) -> str | None:
    """Returns the letter of the one option that `reply` picks, or None. `options` may be unknown."""
    texts = [_plain(option) for option in options]
    for conclusion in conclusions(reply):
        lines = [tidy(line) for line in conclusion.splitlines() if 0 < len(line.strip()) <= LONGEST]
        lines = [_LEAD_IN.sub("", line) for line in lines]
        picks = {letter for line in lines if (letter := _picked_in(line, texts))}
        if len(picks) == 1:  # a reply that lists the options picks none
            return picks.pop()
    return None


def _picked_in(line: str, texts: Sequence[str]) -> str | None:
    letters = ascii_uppercase[: len(texts) or 10]
    is_bare_letter = len(line) == 1 and line in letters  # even where an option's text is a letter
    if not is_bare_letter and _plain(line) in texts:
        return letters[texts.index(_plain(line))]
    if not (found := _LETTER.fullmatch(line)):
        return None
    letter, rest = (found[1] or found[2] or found[3]).upper(), found[4]
    if letter not in letters or (found[2] and not texts):  # a lone `b` is mostly a variable
        return None
    if (named := _plain(rest)) in texts:
        return letter if texts[letters.index(letter)] == named else None
    return None if _SECOND_LETTER.search(rest) else letter


def _plain(text: str) -> str:
    """An option's text without case, an article, and the punctuation that sets it off."""
    bare = re.sub(r"^[ .:)]*(?:[-—] )?|[ .!]*$", "", tidy(text[:LONGEST]).casefold())
    return re.sub(r"^(?:an?|the) (?=\w{3})", "", bare)
