"""A reply's `<think>` blocks, which are trained on but hidden from other roles and from graders."""

import re
from collections.abc import Sequence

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
