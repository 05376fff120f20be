"""Moved to `splits`."""

from marl_llm.env.splits import report_origin, with_origin  # noqa: F401
