"""Turns episodes into training rows, one per reply, and rows into mini-batches and tensors."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from torch import Tensor

from marl_llm.config.algorithm import Normalization
from marl_llm.learning.losses import Tokens
from marl_llm.model.hardware import to_device
from marl_llm.model.trie import ScoredSequence
from marl_llm.types import Candidate, Decision, Episode, Move


@dataclass(frozen=True, eq=False)
class TrainSample:
    """One row of a training batch: a prompt and a sampled reply. Its length counts the trained tokens."""

    decision: Decision
    sequence: ScoredSequence
    sampled_logprobs: list[float]  # from the sampler; each of these lists has a value per trained token
    old_logprobs: list[float] | None  # the ratio's denominator; None if the policy has not moved since
    advantages: list[float]
    weight: float  # the reply's share of a loss that averages over replies
    words: int
    replayed: bool = False  # from an earlier step, so left out of the log-prob gap

    @classmethod
    def of(cls, decision: Decision, candidate: Candidate, replayed: bool = False) -> "TrainSample":
        """Builds the row for one `candidate` reply of `decision`."""
        completion = candidate.completion
        logprobs = list(compress(completion.logprobs, completion.loss_mask))
        advantage = candidate.advantage or 0.0
        advantages = advantage if isinstance(advantage, list) else [advantage] * len(logprobs)
        words = max(1, len(completion.text.split()))
        sequence = scored_sequence(decision, candidate)
        return cls(decision, sequence, logprobs, logprobs, advantages, candidate.weight, words, replayed)

    def __len__(self) -> int:
        return len(self.advantages)


TokenWeights = dict[TrainSample, float]  # the factor on the loss of each of a row's tokens


def scored_sequence(decision: Decision, candidate: Candidate) -> ScoredSequence:
    """Returns the ids of a prompt and its reply exactly as sampled, with the trained positions."""
    mask = enumerate(candidate.completion.loss_mask, start=len(decision.prompt_ids))
    positions = tuple(position for position, sampled in mask if sampled)
    ids = decision.prompt_ids + candidate.completion.token_ids
    allowed = tuple(tokens for tokens in candidate.completion.allowed if len(tokens) > 1)
    return ScoredSequence(ids, positions, decision.temperature, allowed)


def rows_by_policy(
    episodes: Iterable[Episode], replayed: Iterable[Move] = ()
) -> dict[str, list[TrainSample]]:
    """Returns, by policy, a row for each reply in `episodes` or `replayed` that has an advantage to learn."""
    rows = defaultdict(list)
    fresh = (move for episode in episodes for move in episode.moves())
    for moves, is_replayed in (fresh, False), (replayed, True):
        for decision, candidate in moves:
            if (
                candidate.advantage is not None
                and not decision.frozen
                and any(candidate.completion.loss_mask)
            ):
                rows[decision.policy].append(TrainSample.of(decision, candidate, is_replayed))
    return rows


def minibatches(rows: Sequence[TrainSample], count: int, seed: int) -> list[list[TrainSample]]:
    """Splits `rows` at random into `count` mini-batches, some of which may be empty.

    The replies to one prompt stay together, so that the prompt is still computed once.
    """
    decisions = list(dict.fromkeys(row.decision for row in rows))
    random.Random(seed).shuffle(decisions)
    batch_of = {decision: index % count for index, decision in enumerate(decisions)}
    return [[row for row in rows if batch_of[row.decision] == index] for index in range(count)]


def token_weights(rows: Sequence[TrainSample], normalization: Normalization | None) -> TokenWeights:
    """Returns each row's factor on its tokens' losses, such that their sum is the normalized loss.

    `rows` is a whole mini-batch, so the result does not depend on how that is cut into micro-batches.
    """
    if normalization == "token":
        return dict.fromkeys(rows, 1 / max(sum(map(len, rows)), 1))
    total = sum(row.weight for row in rows)
    return {row: row.weight / total / (len(row) if normalization == "sequence" else 1) for row in rows}


def tokens_of(rows: Sequence[TrainSample], logprobs: Tensor) -> Tokens:
    """Builds a loss function's input from `rows` and their current `logprobs`."""
    old = [value for row in rows for value in row.old_logprobs or ()]
    reply_numbers = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    return Tokens(
        logprobs,
        tensor_like(logprobs, old) if old else logprobs.detach(),
        tensor_like(logprobs, [value for row in rows for value in row.advantages]),
        to_device(reply_numbers, logprobs.device),
        tensor_like(logprobs, [row.words for row in rows]),
    )


def tensor_like(other: Tensor, values: Sequence[float]) -> Tensor:
    """Returns `values` on the device of `other` and in its format, without waiting for that device."""
    with np.errstate(over="ignore"):  # an infinite loss has its own message
        return to_device(np.array(values, dtype=np.float32), other.device).to(other.dtype)
