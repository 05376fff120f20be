"""Adds rewards up into the returns of replies and plays, and says who won a game."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from marl_llm.types import LIMITS, Candidate, Ending, Episode, Move, Outcome, Reward, Shortfall, Trajectory

Result = Literal["win", "draw", "loss"]


# Returns


def reply_reward(moves: Sequence[Move], each_reply: bool) -> Reward:
    """Returns the first move's reward when play is followed through `moves`.

    A local reward judges one reply, so it is counted only until the agent replies again.
    Otherwise a long episode would outscore a short one.
    """
    agent = moves[0].decision.agent
    own_places = (place for place in range(1, len(moves)) if moves[place].decision.agent == agent)
    until_next_reply = moves[: next(own_places, len(moves))]
    team = path_reward(moves, agent, each_reply).team
    local = _paid_on_the_way(until_next_reply, agent, each_reply).local
    return Reward(team, local + late_rewards(moves)[0])


def path_reward(moves: Sequence[Move], agent: str, each_reply: bool) -> Reward:
    """Returns the reward of `agent` over `moves`.

    With `each_reply`, a team reward says how the team stands after a reply, so only the last one
    counts. What a crash is charged is not the environment's reward, and is left out.
    """
    team, local = _paid_on_the_way(moves, agent, each_reply)
    late = zip(moves, late_rewards(moves), strict=True)
    return Reward(team, local + sum(paid for move, paid in late if move.decision.agent == agent))


def late_rewards(moves: Sequence[Move]) -> Sequence[float]:
    """Returns what the end of a play has paid for each of `moves`, which are its latest."""
    paid = moves[-1].candidate.late_rewards if moves else ()
    return paid[-len(moves) :] or [0.0] * len(moves)


class OwnReturns(NamedTuple):
    """An agent's return in one play."""

    shared: Reward  # without its late rewards
    by_reply: dict[Candidate, Reward]  # with only that reply's late reward


def own_returns(play: Trajectory, agent: str) -> OwnReturns:
    """Returns what the replies of `agent` are credited with, where they share the play's return."""
    paid = zip(play.moves, late_rewards(play.moves), strict=True)
    late = {move.candidate: reward for move, reward in paid if move.decision.agent == agent}
    team, local = play.rewards.get(agent, Reward())
    local -= sum(late.values())
    by_reply = {reply: Reward(team, local + late[reply]) for reply in late}
    return OwnReturns(Reward(team, local), by_reply)


def _paid_on_the_way(moves: Sequence[Move], agent: str, each_reply: bool) -> Reward:
    replies = [move.candidate for move in moves if not move.candidate.crash]
    rewards = [reply.rewards[agent] for reply in replies if agent in reply.rewards]
    team = sum(reward.team for reward in (rewards[-1:] if each_reply else rewards))
    return Reward(float(team), float(sum(reward.local for reward in rewards)))


def sum_rewards(steps: Iterable[Mapping[str, Reward]]) -> dict[str, Reward]:
    """Returns each agent's total over `steps`, which took the pieces of one reply."""
    totals: dict[str, Reward] = {}
    for rewards in steps:
        for agent, reward in rewards.items():
            if before := totals.get(agent):
                reward = Reward(before.team + reward.team, before.local + reward.local)
            totals[agent] = reward
    return totals


def shortfall(ending: Ending | None, moves: Sequence[Move], agent: str, each_reply: bool) -> Shortfall | None:
    """Returns why the play through `moves` has no reward of its own for `agent`, if it has none.

    A play that reaches one of our limits keeps its reward if it has gained one on the way.
    """
    if ending == "crashed":
        return "crash"
    if ending in LIMITS and not each_reply and path_reward(moves, agent, each_reply).team <= 0:
        return "limit"
    return None


def expected_reward(outcomes: Sequence[Outcome]) -> Reward:
    """Returns the mean reward of `outcomes`, weighted by their shares."""
    total = sum(outcome.share for outcome in outcomes)
    return Reward(
        sum(outcome.share * outcome.reward.team for outcome in outcomes) / total,
        sum(outcome.share * outcome.reward.local for outcome in outcomes) / total,
    )


# Games


def are_own_payoffs(payoffs: Sequence[float], each_reply: bool) -> bool:
    """Whether the agents' team rewards for one episode are those of a game, not of one team.

    Where each reply is rewarded they differ in a team too, so only a gain beside a loss counts.
    """
    if each_reply:
        return min(payoffs) < 0 < max(payoffs)
    return not math.isclose(min(payoffs), max(payoffs))


def show_a_game(episodes: Sequence[Episode]) -> bool:
    """Whether the agents had payoffs of their own in any play that the environment ended."""
    return any(
        are_own_payoffs(list(payoffs_of(play).values()), episode.rewards_each_reply)
        for episode in episodes
        for play in (*episode.trajectories, *episode.fair_plays())
        if play.rewards and play.ending in ("terminated", "truncated")
    )


def payoffs_of(play: Trajectory) -> dict[str, float]:
    """Returns each agent's payoff: its team reward, since a local one only judges a reply."""
    return {agent: reward.team for agent, reward in play.rewards.items()}


def leaders(payoffs: Mapping[str, float]) -> list[str]:
    """Returns the agents with the highest payoff, up to rounding: one winner, or several in a draw."""
    best = max(payoffs.values(), default=0.0)
    return [agent for agent in payoffs if math.isclose(payoffs[agent], best, abs_tol=1e-12)]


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
