"""MARFT: a team's replies as one chain of actions, with advantages from a central critic's values."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, pstdev

from marl_llm.algorithms.groups import Advantages
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.types import UNFINISHED, Episode, Reward, Trajectory


def gae(
    rewards: Sequence[float], values: Sequence[float], gamma: float, lam: float, next_value: float = 0.0
) -> list[float]:
    """Returns the generalized advantage estimate at each position of a sequence.

    Args:
        rewards: what followed each position.
        values: the critic's value before each position.
        gamma: the discount.
        lam: GAE's lambda.
        next_value: the value after the last position.
    """
    advantages = []
    advantage = 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + gamma * next_value - value + gamma * lam * advantage
        advantages.append(advantage)
        next_value = value
    return advantages[::-1]


def marft(episode: Episode, settings: AlgorithmSettings) -> Advantages:
    """MARFT's advantages: GAE along each trajectory, over the replies or tokens that the critic valued.

    Args:
        episode: one problem's rollouts, with the critic's `values` on its candidates.
        settings: gives `gamma`, `gae_lambda` and how the reward is shared out.
    """
    advantages: Advantages = {}
    for trajectory in episode.trajectories:
        if trajectory.ending == "unscored" or not trajectory.moves:
            continue
        for chain in _own_chains(trajectory) if settings.game else [trajectory]:
            replies = [move.candidate for move in chain.moves]
            rewards: list[float] = []
            for reply, reward in zip(
                replies, reply_rewards(episode, chain, settings, trajectory), strict=True
            ):
                rewards += [0.0] * (len(reply.values) - 1) + [reward]
            values = [value for reply in replies for value in reply.values]
            estimates = iter(gae(rewards, values, settings.gamma, settings.gae_lambda))
            for reply in replies:
                own = [next(estimates) for _ in reply.values]
                advantages[reply] = own if len(own) > 1 else own[0]
    return advantages


def _own_chains(trajectory: Trajectory) -> Iterator[Trajectory]:
    """In a game: each trained agent's part of `trajectory`, with its own replies and its own rewards."""
    for agent in dict.fromkeys(decision.agent for decision, _ in trajectory.moves if not decision.frozen):
        moves = [move for move in trajectory.moves if move.decision.agent == agent]
        yield replace(trajectory, moves=moves, rewards={agent: trajectory.rewards[agent]})


def reply_rewards(
    episode: Episode, trajectory: Trajectory, settings: AlgorithmSettings, whole: Trajectory | None = None
) -> list[float]:
    """Returns the reward of each reply in `trajectory`, as `settings.credit` shares it out.

    The critic is central, so the team's reward is the mean of its agents'. If `trajectory` is one agent's
    part of the `whole`, a reply also has what that agent received during the others' replies after it.
    """
    count = len(trajectory.moves)
    weight = settings.team_weight
    outcome = weight * fmean(reward.team for reward in trajectory.rewards.values())
    if settings.credit == "step_discount":
        return [outcome * settings.credit_discount ** (count - 1 - index) for index in range(count)]
    at_the_end = [0.0] * (count - 1) + [outcome]
    if settings.credit == "equal":
        return at_the_end
    rewards, own = [], set(trajectory.moves)
    paid = 0.0
    for move in (whole or trajectory).moves:
        received = [move.candidate.rewards.get(agent, Reward()) for agent in trajectory.rewards]
        team = 0.0 if episode.rewards_each_reply else weight * fmean(reward.team for reward in received)
        rewards += [0.0] * (move in own)
        if rewards:
            rewards[-1] += team + sum(reward.local for reward in received)
        paid += team
    if episode.rewards_each_reply:
        rewards[-1] += outcome
    elif trajectory.ending in UNFINISHED:  # it is worth less than was paid on the way
        rewards[-1] += outcome - paid
    return rewards


def as_list(advantage: float | list[float]) -> list[float]:
    """Returns a per-reply or per-token `advantage` as a list."""
    return advantage if isinstance(advantage, list) else [advantage]


def standardize(advantages: Advantages, divide_by_std: bool | None) -> Advantages:
    """Centres `advantages` over a whole step, all agents together, and optionally scales them."""
    flat = [value for advantage in advantages.values() for value in as_list(advantage)]
    if not flat:
        return {}
    mean = fmean(flat)
    scale = pstdev(flat) + 1e-8 if divide_by_std else 1.0
    return {
        reply: [(value - mean) / scale for value in own] if isinstance(own, list) else (own - mean) / scale
        for reply, own in advantages.items()
    }
