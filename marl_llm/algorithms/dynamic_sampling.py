"""Dynamic sampling: a step plays further problems in place of those whose rewards all tie."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from marl_llm.algorithms.groups import Advantages
from marl_llm.types import Episode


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
