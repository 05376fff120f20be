"""Adds up the environment's rewards into the return of a reply or of a whole trajectory."""

import math
from collections.abc import Iterable, Mapping, Sequence

from marl_llm.types import Move, Reward


def reply_reward(moves: Sequence[Move], each_reply: bool) -> Reward:
    """The first move's reward when play is followed through `moves`.

    A local reward judges one reply, so it is counted only until the agent replies again. Otherwise a long
    episode would outscore a short one.
    """
    agent = moves[0].decision.agent
    again = next((i for i, move in enumerate(moves) if i and move.decision.agent == agent), len(moves))
    return Reward(path_reward(moves, agent, each_reply).team, path_reward(moves[:again], agent, False).local)


def path_reward(moves: Sequence[Move], agent: str, each_reply: bool) -> Reward:
    """Returns the reward of `agent` over `moves`.

    With `each_reply`, a team reward says how the team stands after a reply, so only the last one counts.
    """
    rewards = [move.candidate.rewards[agent] for move in moves if agent in move.candidate.rewards]
    team = sum(reward.team for reward in (rewards[-1:] if each_reply else rewards))
    return Reward(float(team), float(sum(reward.local for reward in rewards)))


def sum_rewards(steps: Iterable[Mapping[str, Reward]]) -> dict[str, Reward]:
    """Returns each agent's total over `steps`, the environment steps for the pieces of one reply."""
    totals: dict[str, Reward] = {}
    for rewards in steps:
        for agent, reward in rewards.items():
            if before := totals.get(agent):
                reward = Reward(before.team + reward.team, before.local + reward.local)
            totals[agent] = reward
    return totals


def are_own_payoffs(payoffs: Sequence[float], each_reply: bool) -> bool:
    """Whether the agents' team rewards for one episode are those of a game, and not of one team.

    Where each reply is rewarded they differ in a team too, so only a gain beside a loss counts.
    """
    return min(payoffs) < 0 < max(payoffs) if each_reply else not math.isclose(min(payoffs), max(payoffs))
