"""Has moved to `marl_llm.runs.viewer.selection`."""

from marl_llm.runs.viewer.selection import is_game, total_tally

__all__ = ["is_game", "total_tally"]
