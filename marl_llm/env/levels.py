"""Moved to `registry`."""

from marl_llm.env.registry import levelled_seed  # noqa: F401
