"""A reply's form: a thought in `<think>`, and then exactly one action in its own tags."""

import re
from typing import NamedTuple

from marl_llm import is_cut_off, without_thinking
from marl_llm.grading import python_block

KINDS = ("problem", "code", "search", "answer")
DAMAGE_NAMES = ("rotation90", "rotation180", "dark", "overexposure", "blur", "noise", "crop", "none")
_ACTION = re.compile(rf"<({'|'.join(KINDS)})>(.*?)</\1>", re.DOTALL)
_WHOLE = re.compile(rf"<think>.*?</think>\s*<({'|'.join(KINDS)})>.*?</\1>", re.DOTALL)
_SET = re.compile(r"\{\s*'[^']+'\s*(,\s*'[^']+'\s*)*\}")


class Action(NamedTuple):
    """What a reply does."""

    kind: str  # empty if it has no action in tags
    text: str  # within the tags, or else the whole reply
    well_formed: bool = False
    alone: bool = True  # no other action's tag appears

    @property
    def names(self) -> frozenset[str]:
        """The kinds of damage that a `<problem>` names."""
        return frozenset(re.findall(r"\w+", self.text))

    @property
    def program(self) -> str:
        """The Python of a `<code>`, with or without a fence."""
        return (python_block(self.text) if "```" in self.text else None) or self.text


def read_action(reply: str) -> Action:
    """Returns the first action of `reply` outside its thought."""
    said = without_thinking(reply)
    if not (found := _ACTION.search(said)):
        return Action("", "" if is_cut_off(reply) else said.strip())
    kind, text = found[1], found[2].strip()
    alone = not any(f"<{other}>" in reply for other in KINDS if other != kind)
    once = all(reply.count(f"<{tag}>") == 1 for tag in ("think", kind))
    fits = _WHOLE.fullmatch(reply.strip()) and (kind != "problem" or _SET.fullmatch(text))
    return Action(kind, text, bool(fits and once and alone), alone)
