"""Lets a run that release 0.2.0 or 0.1.0 began go on reading its problem files as that release did.

Today's reading would refuse some of those files, and give others new prompts and new splits.
"""

import json

from marl_llm.env.splits import is_earlier_run
from marl_llm.problems.text import warn_once


def tolerated(fault: str) -> bool:
    """Whether the run keeps an earlier release's `fault` in reading problems. If so, it warns once.

    Args:
        fault: ends the warning, as in "no prompt shows a row's options".
    """
    if not is_earlier_run():
        return False
    warn_once(f"This run reads its problems as the release that began it did, so {fault}.")
    return True


def earlier_encoding(data: bytes) -> str | None:
    """Returns what an earlier release took a file for that is not Unicode. None in other runs."""
    if is_earlier_run():
        try:
            data.decode(json.detect_encoding(data))
        except UnicodeDecodeError:
            tolerated("a file that is not Unicode is taken for Windows-1252")
            return "cp1252"
    return None
