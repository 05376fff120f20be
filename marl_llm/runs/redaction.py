"""Moved to `team_folder.py`."""

from marl_llm.runs.team_folder import redact

__all__ = ["redact"]
