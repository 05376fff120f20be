"""Moved to `marl_llm.training.recipe`."""

from marl_llm.recipes import failure_rate
from marl_llm.training.recipe import Recipe, RecipeResult, Step

__all__ = ["Recipe", "RecipeResult", "Step", "failure_rate"]
