"""What an environment gets of a reply that the length limit cut off."""

import re

from marl_llm.types import Reply

_ARITHMETIC = re.compile(r"[\d \t.,:/*^+=\-\u00d7\u00f7\u2212]*")
_NUMBER_START = re.compile(r"[-+.\u2212]?\d")


def is_cut_off(reply: str) -> bool:
    """Whether the length limit ended `reply`, so that the model had more to say.

    Args:
        reply: as the environment got it. A string that was made from it, as by `strip`, does not know.
    """
    return isinstance(reply, Reply) and reply.cut_off


def without_unfinished_number(text: str) -> str:
    """Removes the number or calculation in which `text` stops: "12" may be the start of "120" or "12.5"."""
    # The text is matched backwards, since a search for a pattern at its end takes quadratic time.
    tail = _ARITHMETIC.match(text[::-1])
    number = _NUMBER_START.search(text, len(text) - tail.end()) if tail else None
    return text[: number.start()] if number else text
