"""The rules for whether an episode is a game's, and for who won it."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from marl_llm.types import Episode, Trajectory

Result = Literal["win", "draw", "loss"]


def are_own_payoffs(payoffs: Sequence[float], each_reply: bool) -> bool:
    """Whether the agents' team rewards for one episode are those of a game, and not of one team.

    Where each reply is rewarded they differ in a team too, so only a gain beside a loss counts.
    """
    return min(payoffs) < 0 < max(payoffs) if each_reply else not math.isclose(min(payoffs), max(payoffs))


def show_a_game(episodes: Sequence[Episode]) -> bool:
    """Whether the agents had payoffs of their own in any play that the environment ended."""
    return any(
        are_own_payoffs([reward.team for reward in play.rewards.values()], episode.rewards_each_reply)
        for episode in episodes
        for play in (*episode.trajectories, *episode.fair_plays())
        if play.rewards and play.ending in ("terminated", "truncated")
    )


def payoffs_of(play: Trajectory) -> dict[str, float]:
    """Returns each agent's payoff: its team reward, since a local one only judges a reply."""
    return {agent: reward.team for agent, reward in play.rewards.items()}


def leaders(payoffs: Mapping[str, float]) -> list[str]:
    """Returns the agents with the highest payoff, up to rounding. One has won, and several have drawn."""
    best = max(payoffs.values(), default=0.0)
    return [agent for agent, payoff in payoffs.items() if math.isclose(payoff, best, abs_tol=1e-12)]


def result_of(play: Trajectory, side: Collection[str], agents: Collection[str]) -> Result:
    """Returns how `play` ended for a `side`, which is one or more of the `agents` that played it.

    An agent whose reply crashed the play has lost it.
    """
    crashed = play.crash.agents if play.crash else ()
    payoffs = payoffs_of(play)
    top = leaders({agent: payoffs.get(agent, 0.0) for agent in agents if agent not in crashed})
    ours = [agent for agent in top if agent in side]
    if not ours:
        return "loss"
    return "win" if ours == top else "draw"
