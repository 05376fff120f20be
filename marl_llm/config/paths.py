"""Moved to `tagged.py`."""

from marl_llm.config.tagged import with_absolute_paths

__all__ = ["with_absolute_paths"]
