"""The recipes that a configuration switches on, as one."""

from collections.abc import Iterable, Sequence
from typing import Any

from marl_llm.cast import Cast
from marl_llm.errors import InputError
from marl_llm.importing import import_callable
from marl_llm.players import Batch
from marl_llm.recipes.base import Metrics, Recipe, Workshop
from marl_llm.runs.folder import RunFolder
from marl_llm.types import Episode, Lesson

# In the order in which they act: hints are for the problems that a curriculum chose.
_CLASSES = {
    "chain_of_agents": "ChainOfAgents",
    "sec": "Sec",
    "dots": "Dots",
    "progsearch": "Progsearch",
    "uft": "Uft",
    "relift": "Relift",
    "l2t": "L2t",
    "sparse": "Sparse",
}


class Book(Recipe):
    def __init__(self, cast: Cast) -> None:
        self.shop, config = Workshop(cast), cast.config
        chosen = {name: own for name in _CLASSES if (own := getattr(config.recipes, name)) is not None}
        curricula: list[str] = [name for name in ("sec", "dots") if name in chosen]
        if "progsearch" in chosen and chosen["progsearch"].every:
            curricula.append("progsearch")
        if len(curricula) > 1:
            raise InputError(f"recipes: {' and '.join(curricula)} would each choose the problems. Keep one.")
        self._recipes: dict[str, Recipe] = {}
        if config.supervised.steps and "chain_of_agents" not in chosen:
            self._add("supervised", "Supervised")
        for name, settings in chosen.items():
            self._add(name, _CLASSES[name], settings)

    def choose(self, step: int, batch: Batch) -> Batch:
        for recipe in self._recipes.values():
            batch = recipe.choose(step, batch)
        return batch

    def reward(self, episodes: Sequence[Episode]) -> Metrics:
        return _merged(recipe.reward(episodes) for recipe in self._recipes.values())

    def extend(self, step: int, lesson: Lesson) -> Metrics:
        return _merged(recipe.extend(step, lesson) for recipe in self._recipes.values())

    def learn(self, step: int, episodes: Sequence[Episode]) -> Metrics:
        return _merged(recipe.learn(step, episodes) for recipe in self._recipes.values())

    def review(self, step: int, episodes: Sequence[Episode]) -> Metrics:
        return _merged(recipe.review(step, episodes) for recipe in self._recipes.values())

    def conclude(self, folder: RunFolder) -> None:
        for recipe in self._recipes.values():
            recipe.conclude(folder)

    def states(self) -> dict[str, Any]:
        return {name: recipe.state for name, recipe in self._recipes.items()}

    def restore(self, states: dict[str, Any]) -> None:
        for name, recipe in self._recipes.items():
            recipe.state = states[name]

    def _add(self, name: str, kind: str, *settings: Any) -> None:
        """Imported late, since some bring SciPy or pandas."""
        self._recipes[name] = import_callable(f"marl_llm.recipes.{name}:{kind}", name)(self.shop, *settings)


def _merged(parts: Iterable[Metrics]) -> Metrics:
    return {tag: value for part in parts for tag, value in part.items()}
