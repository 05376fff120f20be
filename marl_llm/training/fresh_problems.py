"""Replaces those of an environment's generated test problems that a run has trained on."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from marl_llm.env.game import Environment
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.splits import problem_seed
from marl_llm.runs.trained import TrainedProblems
from marl_llm.utils.aio import run_sync

_MOST_DRAWS = 10  # for each problem that is wanted


class FreshProblems(NamedTuple):
    """The seeds of a test, and how many of those that it began with were trained on."""

    seeds: list[int]
    replaced: int


def fresh_problems(
    environment: Environment, seeds: Sequence[int], stream: int, trained: TrainedProblems, game: bool
) -> FreshProblems:
    """Returns test `seeds` in which later ones of their `stream` stand in for trained problems.

    A game has no test set, nor has a task whose problems mostly repeat or were all trained on. There the
    untrained rest would be a few odd cases, so `seeds` stay as they are.
    """
    unchanged = FreshProblems(list(seeds), 0)
    if game or not trained.states or environment.problem_count("test") is not None:
        return unchanged
    states = run_sync(_first_states(environment, seeds))
    drawn = set(states.values())
    if 2 * len(drawn) <= len(seeds):
        return unchanged
    kept = [seed for seed in seeds if states[seed] not in trained.states]
    replaced = len(seeds) - len(kept)
    for index in range(len(seeds), _MOST_DRAWS * len(seeds)):
        if len(kept) == len(seeds):
            break
        seed = problem_seed("test", stream, index)
        state = run_sync(_first_state(environment, seed))
        if state not in drawn and state not in trained.states:
            drawn.add(state)
            kept.append(seed)
    return FreshProblems(kept, replaced) if kept else unchanged


async def _first_states(environment: Environment, seeds: Sequence[int]) -> dict[int, str | None]:
    states = await asyncio.gather(*(_first_state(environment, seed) for seed in seeds))
    return dict(zip(seeds, states, strict=True))


async def _first_state(environment: Environment, seed: int) -> str | None:
    try:
        return (await environment.begin(seed, "test")).view.first_state
    except Failure:
        return None  # the evaluation counts it
