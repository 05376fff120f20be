"""Finds the program in a model's reply."""

import re
import textwrap
import warnings

_FENCE = re.compile(
    r"```(?:[ \t]*(?P<language>[\w+#-]*)[ \t]*\r?\n|(?:python3?[ \t]+)?)(?P<code>.*?)(?P<end>```|\Z)",
    re.DOTALL,
)
_PYTHON = ("python", "python3", "py")
UNTRUSTED = "<untrusted>"  # the file name under which others' code is compiled, never run

# `catch_warnings` is not thread-safe, so the compiler's remarks on such code are turned off by name.
warnings.filterwarnings("ignore", module=UNTRUSTED)


def python_block(reply: str) -> str | None:
    """The last Python block, else the first unlabelled one, else the reply or its first line, if code.

    Unlabelled blocks after the first tend to show output. A block that the length limit cut off counts
    only when there is no finished one.
    """
    blocks = [block for block in _FENCE.finditer(reply) if block["code"].strip()]
    labelled = [block for block in reversed(blocks) if (block["language"] or "").lower() in _PYTHON]
    unlabelled = [block for block in blocks if not block["language"]]
    if found := labelled or unlabelled:
        return _tidy(next((block for block in found if block["end"]), found[0])["code"].rstrip("`"))
    whole = _tidy(reply.rstrip().rstrip("`"))
    # A lone word or number compiles too, but no program does anything without a call or a definition.
    return next((code for code in (whole, whole.partition("\n")[0]) if "(" in code and compiles(code)), None)


def compiles(source: str) -> bool:
    try:
        compile(source, UNTRUSTED, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError):
        return False
    return True


def _tidy(code: str) -> str:
    return textwrap.dedent(code).strip()
