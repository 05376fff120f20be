"""Ways to compare rewards, from which estimators are built, and to replace groups that tie."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from statistics import fmean, pstdev, stdev

import numpy as np

from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.types import Candidate, Episode, Trajectory

Advantage = float | list[float]  # for a whole reply, or for each of its sampled tokens
Advantages = dict[Candidate, Advantage]
Group = Mapping[Candidate, float]  # replies to compare, with their rewards
Member = tuple[Hashable, Candidate]  # the key of a group, and a reply in it


def all_equal(rewards: Sequence[float]) -> bool:
    """Whether `rewards` differ only by rounding, which dividing by the deviation would amplify."""
    return max(rewards) - min(rewards) <= 1e-9 * max(map(abs, rewards))


def normalize(
    rewards: Sequence[float], divide_by_std: bool | None = True, divide_by_mean: bool | None = False
) -> list[float]:
    """Turns one group's rewards into advantages by subtracting their mean. A tie gives zeros.

    Args:
        rewards: of the group's members.
        divide_by_std: divide by their standard deviation.
        divide_by_mean: divide by their mean instead, counted from the lowest of them.
    """
    if not rewards or all_equal(rewards):
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    if divide_by_mean:
        scale = mean - min(rewards)
    elif divide_by_std:
        scale = stdev(rewards) + 1e-6
    else:
        scale = 1.0
    return [(reward - mean) / scale for reward in rewards]


def compare_within(groups: Iterable[Group], settings: AlgorithmSettings) -> Advantages:
    """Normalizes the rewards of each of `groups`."""
    advantages: Advantages = {}
    for group in groups:
        relative = normalize(list(group.values()), settings.divide_by_std, settings.divide_by_mean)
        advantages.update(zip(group, relative, strict=True))
    return advantages


def compare_replies(members: Iterable[Member], settings: AlgorithmSettings) -> Advantages:
    """Sorts `members` into groups, and compares each group's replies by their `reward`."""
    groups: dict[Hashable, dict[Candidate, float]] = defaultdict(dict)
    for key, reply in members:
        if reply.reward is not None:
            groups[key][reply] = reply.reward.total(settings.team_weight)
    return compare_within(groups.values(), settings)


def scored_trajectories(episode: Episode) -> list[Trajectory]:
    """Returns the trajectories of `episode`, without those whose grader failed."""
    return [trajectory for trajectory in episode.trajectories if trajectory.ending != "unscored"]


def averaged(estimates: Iterable[tuple[Candidate, Advantage]]) -> Advantages:
    """Collects (reply, advantage) pairs. A reply that several trajectories share gets their mean.

    Args:
        estimates: a pair for each reply of each trajectory.
    """
    by_reply = defaultdict(list)
    for reply, advantage in estimates:
        by_reply[reply].append(advantage)
    return {reply: np.mean(values, axis=0).tolist() for reply, values in by_reply.items()}


def as_list(advantage: Advantage) -> list[float]:
    """Returns a per-reply or per-token `advantage` as a list."""
    return advantage if isinstance(advantage, list) else [advantage]


def standardize(advantages: Advantages, divide_by_std: bool | None) -> Advantages:
    """Centres `advantages` over a whole step, all agents together, and optionally scales them."""
    values = [value for advantage in advantages.values() for value in as_list(advantage)]
    if not values:
        return {}
    mean = fmean(values)
    scale = pstdev(values) + 1e-8 if divide_by_std else 1.0
    return {reply: ((np.asarray(raw) - mean) / scale).tolist() for reply, raw in advantages.items()}


def with_signal(
    episodes: Sequence[Episode], advantages: Advantages, trained: Collection[str]
) -> list[Episode]:
    """Returns the episodes in which a reply of a `trained` policy has a non-zero advantage."""

    def teaches(episode: Episode) -> bool:
        replies = (reply for decision, reply in episode.moves() if decision.policy in trained)
        return any(np.any(advantages.get(reply, 0)) for reply in replies)

    return list(filter(teaches, episodes))


def refill_size(wanted: int, useful: int, played: int) -> int:
    """Returns how many more problems should fill a batch, if `useful` of `played` had a signal.

    It is 0 for a full batch, and never more than `wanted`, the size of a batch.
    """
    if not useful:
        return wanted
    missing = max(wanted - useful, 0)
    return min(wanted, math.ceil(missing * played / useful))


def assigned_advantages(episodes: Sequence[Episode]) -> Advantages:
    """Returns the advantages that are stored on the candidates of `episodes`."""
    replies = (reply for episode in episodes for _, reply in episode.moves())
    return {reply: reply.advantage for reply in replies if reply.advantage is not None}
