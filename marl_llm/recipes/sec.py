"""SEC (self-evolving curriculum): a bandit over difficulty levels."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Annotated

import numpy as np
from pydantic import Field

from marl_llm.config.fields import Share
from marl_llm.env.registry import levelled_seed
from marl_llm.recipes import SettingsWithRoles, SoftmaxTemperature
from marl_llm.rollout.runner import RolloutRequest
from marl_llm.training.recipe import Recipe, RecipeContext, RecipeResult, Step
from marl_llm.types import Episode
from marl_llm.utils.seeding import derive_seed


class SecSettings(SettingsWithRoles):
    """`recipes.sec`."""

    rate: Annotated[Share, Field(gt=0)] = 0.5
    temperature: SoftmaxTemperature = 0.4
    keep_absent: bool = True


class Sec(Recipe):
    """Draws each problem's level, and favours levels whose advantages have been large.

    Its state is each level's value: a running mean of the absolute advantage there.
    """

    Settings = SecSettings
    chooses_problems = True

    def __init__(self, context: RecipeContext, settings: SecSettings) -> None:
        super().__init__(context, settings)
        self._levels = context.levels("recipes.sec")
        self._roles = context.roles("recipes.sec", settings.roles)
        self.state = [0.0] * len(self._levels)

    def select_problems(self, step: Step, request: RolloutRequest) -> RolloutRequest:
        rng = random.Random(derive_seed(*request.key, "sec"))
        count = len(self._levels)
        weights = probabilities(self.state, self.settings.temperature)
        problems = []
        for index, seed in request.problems:
            (level,) = rng.choices(range(count), weights)
            problems.append((index, levelled_seed(seed, level, count)))
        return replace(request, problems=problems)

    def after_publish(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        self.state = updated(self.state, self._gains(episodes), self.settings)
        chances = probabilities(self.state, self.settings.temperature)
        names = [f"sec/probability/{level}" for level in self._levels]
        return RecipeResult(dict(zip(names, chances, strict=True)))

    def _gains(self, episodes: Sequence[Episode]) -> dict[int, float]:
        """Returns the mean absolute advantage at each level that was played."""
        sizes_by_level = defaultdict(list)
        for episode in episodes:
            level = episode.seed % len(self._levels)
            for decision, reply in episode.moves():
                if decision.role in self._roles and reply.advantage is not None:
                    sizes_by_level[level].append(float(np.abs(reply.advantage).mean()))
        return {level: fmean(sizes) for level, sizes in sizes_by_level.items()}


def probabilities(values: Sequence[float], temperature: float) -> list[float]:
    """Returns each level's probability of being drawn: the softmax of its value."""
    from scipy.special import softmax

    return softmax(np.array(values) / temperature).tolist()


def updated(values: Sequence[float], gains: Mapping[int, float], settings: SecSettings) -> list[float]:
    """Moves each level's value towards its gain in this step, by `settings.rate`."""
    moved = []
    for level, value in enumerate(values):
        gain_if_absent = value if settings.keep_absent else 0.0
        moved.append(value + settings.rate * (gains.get(level, gain_if_absent) - value))
    return moved
