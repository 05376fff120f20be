"""DAPO's dynamic sampling: a step plays further problems in place of those whose rewards all tie."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.types import Episode


def with_signal(episodes: Sequence[Episode], trained: Iterable[str]) -> list[Episode]:
    """The episodes in which a reply of one of the `trained` policies has an advantage other than 0."""
    policies = set(trained)
    return [
        episode
        for episode in episodes
        if any(
            decision.policy in policies and np.any(candidate.advantage or 0)
            for decision, candidate in episode.moves()
        )
    ]


def refill_size(wanted: int, found: int, played: int) -> int:
    """How many more problems should fill the batch, given that `found` of `played` had a signal.

    It is 0 for a full batch, and never more than `wanted`, the size of a batch.
    """
    missing = max(wanted - found, 0)
    return min(wanted, math.ceil(missing * played / found)) if found else wanted


def check_recipes(config: Config) -> None:
    """Refuses the recipes that choose or change a step's problems, since a refill would bypass them."""
    recipes = config.recipes
    in_use = {
        "sec": recipes.sec,
        "dots": recipes.dots,
        "uft": recipes.uft,
        "self_play": recipes.self_play,
        "progsearch": recipes.progsearch and recipes.progsearch.every,
    }
    for name in filter(in_use.get, in_use):
        raise InputError(
            f"recipes.{name} decides how a step's problems are played, and so does dynamic sampling. "
            "Leave the recipe out, or set algorithm.dynamic_sampling=false."
        )
