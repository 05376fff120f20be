"""Moved to `game.py`."""

from marl_llm.env.game import (  # noqa: F401
    CutOffText,
    Refusal,
    Reply,
    is_cut_off,
    opens_thinking,
    visible_text,
    without_thinking,
)
