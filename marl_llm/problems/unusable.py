"""Has moved to `marl_llm.problems.loading`."""

from marl_llm.problems.loading import report_unusable

__all__ = ["report_unusable"]
