"""Forks of environments that use the global generators, copy themselves, or are slow."""

import random

import numpy as np
import pytest
from scripted import by_trajectory, play
from toy_games import CopiedDice, Dice

from marl_llm.env.isolation.guard import GuardedEnvironment
from marl_llm.env.replay import ReplayEnvironment
from marl_llm.utils.aio import run_sync


def rolls(seed):
    python, numpy = random.Random(seed), np.random.RandomState(seed)
    return [f"{python.random()} {numpy.random()}" for _ in range(4)]


@pytest.mark.parametrize(("kind", "pause"), [(Dice, 0.0), (Dice, 0.001), (CopiedDice, 0.001)])
def test_every_fork_rolls_what_the_game_alone_would(monkeypatch, kind, pause):
    monkeypatch.setattr(kind, "pause", pause)
    episodes = play(kind, lambda prompt, place: str(place), seeds=[3, 4, 5], group_size=2)
    for seed, episode in zip([3, 4, 5], episodes, strict=True):
        assert episode.failure is None and len(episode.decisions) > 5
        assert all(rolls(seed)[each.turn - 1] in each.prompt for each in episode.decisions if each.turn)


def test_a_copy_takes_the_place_of_replay(monkeypatch):
    for kind in Dice, CopiedDice:
        monkeypatch.setattr(kind, "resets", 0)
    replayed, copied = (play(kind, lambda prompt, place: str(place))[0] for kind in (Dice, CopiedDice))
    assert CopiedDice.resets <= 5 < 10 < Dice.resets  # the first step finds that it draws, and begins again
    assert by_trajectory(copied) == by_trajectory(replayed)


def test_replay_does_not_count_against_the_time_limit(monkeypatch):
    """Five steps take longer than the limit, and one takes well under it."""
    monkeypatch.setattr(Dice, "pause", 0.15)

    game = run_sync(GuardedEnvironment(ReplayEnvironment(Dice, Dice()), 0.6).begin(0, "train"))
    for _ in range(4):
        game = run_sync(game.step("1"))
    live, replayed = (run_sync(game.step("1")).view for _ in range(2))
    assert live == replayed and not live.prompts
