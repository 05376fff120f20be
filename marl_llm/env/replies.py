"""What an environment gets of a reply: its text without thoughts, and a mark if it was cut off."""

import re
from collections.abc import Sequence

from marl_llm.types import Reply

FEW_TOKENS = 16  # a task that sets so low a limit means to read what fits in it
_WORD = re.compile(r"[\w'\u2019-]*")
_ARITHMETIC = re.compile(r"[\d \t.,:/*^+=\-\u00d7\u00f7\u2212]*")
_NUMBER_START = re.compile(r"[-+.\u2212]?\d")


def is_cut_off(reply: str) -> bool:
    """Whether the length limit ended `reply`, so that the model had more to say.

    Args:
        reply: as the environment got it. A string that was made from it, as by `strip`, does not know.
    """
    return isinstance(reply, Reply) and reply.cut_off


def cut_reply(text: str, keep_last_word: bool) -> Reply:
    """Marks `text` as cut off, and removes the part of it that may have been meant to go on."""
    return Reply.cut(without_unfinished_number(text if keep_last_word else without_unfinished_word(text)))


def without_unfinished_word(text: str) -> str:
    """Removes the word in which `text` stops: "cat" may be the start of "catalog"."""
    return text[: _start_of_tail(_WORD, text)]


def without_unfinished_number(text: str) -> str:
    """Removes the number or calculation in which `text` stops: "12" may be the start of "120" or "12.5"."""
    number = _NUMBER_START.search(text, _start_of_tail(_ARITHMETIC, text))
    return text[: number.start()] if number else text


def _start_of_tail(characters: re.Pattern[str], text: str) -> int:
    # The text is matched backwards, since a search for a pattern at its end takes quadratic time.
    tail = characters.match(text[::-1])
    return len(text) - (tail.end() if tail else 0)


_OPENINGS = ("<think>", "<|channel>thought", "[THINK]", "<seed:think>")  # a prompt keeps its model's own
_THINKING = re.compile(r"<think>.*?(?:</think>\s*|\Z)", re.DOTALL)


def visible_text(prompt: str, reply: str, pauses: Sequence[str] = ()) -> str:
    """Returns what the environment gets of a reply's first piece.

    Args:
        prompt: the rendered prompt, whose template may already have opened a `<think>` block.
        reply: the sampled text.
        pauses: the environment's pause strings. With any, thinking is kept, since it may hold a tool call.
    """
    thinking = f"<think>{reply}" if opens_thinking(prompt) else reply
    return thinking if pauses else without_thinking(thinking)


def opens_thinking(prompt: str) -> bool:
    """Whether the rendered `prompt` ends by opening a thought."""
    return prompt.rstrip().endswith(_OPENINGS)


def without_thinking(reply: str) -> str:
    """Returns a reply without its `<think>` blocks, closed or not.

    Args:
        reply: the sampled text.
    """
    return _THINKING.sub("", reply)
