"""Moved to `marl_llm.training.recipe`."""

from marl_llm.training.recipe import RecipeContext

__all__ = ["RecipeContext"]
