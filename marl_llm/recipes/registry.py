"""Builds the recipes that a configuration switches on."""

from typing import Any

from marl_llm.errors import InputError
from marl_llm.recipes.base import Recipe
from marl_llm.recipes.context import RecipeContext
from marl_llm.utils.importing import import_callable

# In the order in which they act: hints are for the problems that a curriculum chose.
_CLASSES = {
    "chain_of_agents": "ChainOfAgents",
    "sec": "Sec",
    "dots": "Dots",
    "progsearch": "Progsearch",
    "uft": "Uft",
    "self_play": "SelfPlay",
    "relift": "Relift",
    "l2t": "L2t",
    "sparse": "Sparse",
}


def build_recipes(context: RecipeContext) -> dict[str, Recipe]:
    """Returns the recipes of the run that `context` describes, by name. Bad settings raise InputError."""
    config = context.config
    chosen = {name: own for name in _CLASSES if (own := getattr(config.recipes, name)) is not None}
    curricula: list[str] = [name for name in ("sec", "dots") if name in chosen]
    if "progsearch" in chosen and chosen["progsearch"].every:
        curricula.append("progsearch")
    if len(curricula) > 1:
        raise InputError(f"recipes: {' and '.join(curricula)} would each choose the problems. Keep one.")

    def build(name: str, kind: str, *settings: Any) -> Recipe:
        # Imported late, since some bring SciPy or pandas.
        return import_callable(f"marl_llm.recipes.{name}:{kind}", name)(context, *settings)

    warm_start = config.supervised.steps and "chain_of_agents" not in chosen
    recipes = {"supervised": build("supervised", "Supervised")} if warm_start else {}
    return recipes | {name: build(name, _CLASSES[name], settings) for name, settings in chosen.items()}
