"""Moved to `recipe.py`."""

from marl_llm.training.recipe import Demonstration, Script, example_of, examples_in

__all__ = ["Demonstration", "Script", "example_of", "examples_in"]
