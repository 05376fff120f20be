"""A reply as an environment gets it: its text without thoughts, and whether it was cut off."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from marl_llm.types import Completion

FEW_TOKENS = 16  # a task that sets so low a limit means to read what fits in it
# The families' markers that open a thought. Replies are read into the first, but prompts are not.
_OPENINGS = ("<think>", "<|channel>thought", "[THINK]", "<seed:think>")
_THINKING = re.compile(r"<think>.*?(?:</think>\s*|\Z)", re.DOTALL)
_WORD = re.compile(r"[\w'\u2019-]*")
_ARITHMETIC = re.compile(r"[\d \t.,:/*^+=\-\u00d7\u00f7\u2212]*")
_NUMBER_START = re.compile(r"[-+.\u2212]?\d")


@dataclass(frozen=True)
class Refusal:
    """Why a model gives no reply to a prompt."""

    reason: str
    too_long: bool  # for the model's context


@dataclass(frozen=True)
class Reply:
    """What `Game.step` takes."""

    text: str  # as the environment reads it
    cut_off: bool = False  # by a length limit
    prompt_tokens: int = 0
    tokens: int = 0  # with any thinking
    refusal: Refusal | None = None  # in place of a text, only for a view that has a `request`

    @classmethod
    def of(cls, reply: "Reply | str") -> "Reply":
        """Returns a `Reply` for a text that a person, a script or another environment gave."""
        return reply if isinstance(reply, Reply) else cls(reply, is_cut_off(reply))

    @classmethod
    def sampled(cls, text: str, completion: Completion, prompt_ids: Sequence[int]) -> "Reply":
        """Returns the reply for `completion`, of which `text` is the visible part."""
        cut_off = completion.stop_reason == "length"
        return cls(text, cut_off, len(prompt_ids), len(completion.token_ids))

    def as_string(self) -> str:
        """Returns the string that a user's environment gets, on which `is_cut_off` works."""
        return CutOffText(self.text) if self.cut_off else self.text


class CutOffText(str):
    """The text of a reply that a length limit ended."""


def is_cut_off(reply: str) -> bool:
    """Whether the length limit ended `reply`, so that the model had more to say.

    Args:
        reply: as the environment got it, and not a string made from it, as by `strip`.
    """
    return isinstance(reply, CutOffText)


def without_unfinished_word(text: str) -> str:
    """Removes the word in which `text` stops: "cat" may be the start of "catalog"."""
    return text[: _start_of_tail(_WORD, text)]


def without_unfinished_number(text: str) -> str:
    """Removes the number or calculation in which `text` stops: "12" may be the start of "12.5"."""
    number = _NUMBER_START.search(text, _start_of_tail(_ARITHMETIC, text))
    return text[: number.start()] if number else text


def _start_of_tail(characters: re.Pattern[str], text: str) -> int:
    # Matched backwards, since a search for a pattern at the end takes quadratic time.
    tail = characters.match(text[::-1])
    return len(text) - (tail.end() if tail else 0)


def visible_text(prompt: str, reply: str, pauses: Sequence[str] = ()) -> str:
    """Returns what the environment gets of a reply's first piece.

    The rendered `prompt` may have opened a thought. With any `pauses`, thinking is kept, since it
    may hold a tool call.
    """
    if opens_thinking(prompt):
        reply = f"<think>{reply}"
    return reply if pauses else without_thinking(reply)


def opens_thinking(prompt: str) -> bool:
    """Whether the rendered `prompt` ends by opening a thought."""
    return prompt.rstrip().endswith(_OPENINGS)


def without_thinking(reply: str) -> str:
    """Returns a reply without its `<think>` blocks, closed or not.

    Args:
        reply: the sampled text.
    """
    return _THINKING.sub("", reply)
