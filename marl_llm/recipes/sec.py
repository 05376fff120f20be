"""SEC: a bandit over difficulty levels, which favours those that give large advantages."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
from scipy.special import softmax

from marl_llm.env.levels import levelled_seed
from marl_llm.players import Batch
from marl_llm.recipe_settings import SecSettings
from marl_llm.recipes.base import Metrics, Recipe, Workshop
from marl_llm.seeding import derive_seed
from marl_llm.types import Episode


def probabilities(values: Sequence[float], temperature: float) -> list[float]:
    return softmax(np.array(values) / temperature).tolist()


def updated(values: Sequence[float], gains: Mapping[int, float], settings: SecSettings) -> list[float]:
    return [
        value + settings.rate * (gains.get(level, value if settings.keep_absent else 0.0) - value)
        for level, value in enumerate(values)
    ]


class Sec(Recipe):
    def __init__(self, shop: Workshop, settings: SecSettings) -> None:
        self._settings, self._levels = settings, shop.levels("recipes.sec")
        self._roles = shop.roles("recipes.sec", settings.roles)
        self.state = [0.0] * len(self._levels)

    def choose(self, step: int, batch: Batch) -> Batch:
        rng, count = random.Random(derive_seed(*batch.key, "sec")), len(self._levels)
        weights = probabilities(self.state, self._settings.temperature)
        levels = rng.choices(range(count), weights, k=len(batch.problems))
        pairs = zip(batch.problems, levels, strict=True)
        return replace(
            batch, problems=[(index, levelled_seed(seed, level, count)) for (index, seed), level in pairs]
        )

    def review(self, step: int, episodes: Sequence[Episode]) -> Metrics:
        sizes = defaultdict(list)
        for episode in episodes:
            for decision, reply in episode.moves():
                if decision.role in self._roles and reply.advantage is not None:
                    sizes[episode.seed % len(self._levels)].append(float(np.abs(reply.advantage).mean()))
        self.state = updated(self.state, {level: fmean(own) for level, own in sizes.items()}, self._settings)
        chances = probabilities(self.state, self._settings.temperature)
        return {f"sec/probability/{name}": chance for name, chance in zip(self._levels, chances, strict=True)}
