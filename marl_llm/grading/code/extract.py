"""Finds the program in a model's reply."""

import re
import textwrap
import warnings
from typing import NamedTuple

_FENCE = re.compile(
    r"```(?:[ \t]*(?P<language>[\w+#-]*)[ \t]*\r?\n|(?:python3?[ \t]+)?)(?P<code>.*?)(?P<end>```|\Z)",
    re.DOTALL,
)
_PYTHON = ("python", "python3", "py")
UNTRUSTED = "<untrusted>"  # the file name under which others' code is compiled, never run

# Hides the compiler's warnings about such code by name: `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", module=UNTRUSTED)


class Block(NamedTuple):
    """A fenced block of code in a reply."""

    code: str
    finished: bool  # false if the reply ends inside it
    labelled: bool  # as Python


def code_blocks(reply: str) -> list[Block]:
    """Returns the fenced blocks that are labelled as Python or not at all.

    Args:
        reply: a model's text.

    Returns:
        Each block's `code`, whether it is `finished` by a fence, and whether it is `labelled`.
    """
    blocks = []
    for match in _FENCE.finditer(reply):
        language = match["language"]
        if match["code"].strip() and (not language or language.lower() in _PYTHON):
            code = _tidy(match["code"].rstrip("`"))
            blocks.append(Block(code, finished=bool(match["end"]), labelled=bool(language)))
    return blocks


def python_block(reply: str) -> str | None:
    """Returns the program in a reply, or None if there is none.

    That is the last Python block, else the first unlabelled one, else the reply or its first line
    if it is code. Unlabelled blocks after the first tend to show output. A block that the length
    limit cut off counts only when there is no finished one.

    Args:
        reply: a model's text.
    """
    blocks = code_blocks(reply)
    preferred = [block for block in reversed(blocks) if block.labelled] or blocks
    if preferred:
        finished = [block for block in preferred if block.finished]
        return (finished or preferred)[0].code
    whole = _tidy(reply.rstrip().rstrip("`"))
    for code in whole, whole.partition("\n")[0]:
        # A lone word or number compiles too, but a program needs a call or a definition.
        if "(" in code and compiles(code):
            return code
    return None


def compiles(source: str) -> bool:
    """Returns whether a text is valid Python, without running it.

    Args:
        source: the program.
    """
    try:
        compile(source, UNTRUSTED, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError):
        return False
    return True


def _tidy(code: str) -> str:
    return textwrap.dedent(code).strip()
