"""Moved to `tagged.py`."""

from marl_llm.config.tagged import check_limits

__all__ = ["check_limits"]
