"""Moved to `marl_llm.training.recipe_set`."""

from marl_llm.training.recipe import RecipeContext
from marl_llm.training.recipe_set import RecipeSet
from marl_llm.training.recipe_set import build_recipes as _build


def build_recipes(context: RecipeContext) -> RecipeSet:
    return _build(context)
