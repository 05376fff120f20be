"""Has moved to `marl_llm.problems.cells`."""

from marl_llm.problems.cells import image_sources

__all__ = ["image_sources"]
