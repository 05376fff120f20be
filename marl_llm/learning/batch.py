"""Turns episodes into training rows, one for each reply, and rows into batches and tensors."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from torch import Tensor

from marl_llm.config.algorithm import Normalization
from marl_llm.learning.losses import Tokens
from marl_llm.model.tensors import to_device
from marl_llm.model.trie import ScoredSequence
from marl_llm.types import Candidate, Decision, Episode, Move


@dataclass(frozen=True, eq=False)
class TrainSample:
    """One row of a training batch: a prompt and a sampled reply.

    Its length is the number of trained tokens, and each of its lists has a value for each of them.
    """

    decision: Decision
    sequence: ScoredSequence
    trained_ids: tuple[int, ...]
    sampled_logprobs: list[float]
    old_logprobs: list[float] | None  # the ratio's denominator; None if the policy has not moved
    advantages: list[float]
    weight: float  # the reply's share of a loss that averages over replies
    words: int
    replayed: bool = False  # from an earlier step, so left out of the log-prob gap

    @classmethod
    def of(cls, decision: Decision, candidate: Candidate, replayed: bool = False) -> "TrainSample":
        """Builds the row for one `candidate` reply of `decision`."""
        completion = candidate.completion
        is_trained = completion.loss_mask
        logprobs = list(compress(completion.logprobs, is_trained))
        advantage = candidate.advantage or 0.0
        return cls(
            decision,
            scored_sequence(decision, candidate),
            trained_ids=tuple(compress(completion.token_ids, is_trained)),
            sampled_logprobs=logprobs,
            old_logprobs=logprobs,
            advantages=advantage if isinstance(advantage, list) else [advantage] * len(logprobs),
            weight=candidate.weight,
            words=max(1, len(completion.text.split())),
            replayed=replayed,
        )

    def __len__(self) -> int:
        return len(self.advantages)


TokenWeights = dict[TrainSample, float]  # the factor on the loss of each of a row's tokens


def scored_sequence(decision: Decision, candidate: Candidate) -> ScoredSequence:
    """Returns the ids of a prompt and its reply exactly as sampled, with the trained positions."""
    completion = candidate.completion
    ids = decision.prompt_ids + completion.token_ids
    positions = tuple(compress(range(len(decision.prompt_ids), len(ids)), completion.loss_mask))
    allowed = tuple(tokens for tokens in completion.allowed if len(tokens) > 1)
    return ScoredSequence(ids, positions, decision.temperature, allowed)


def rows_by_policy(
    episodes: Iterable[Episode], replayed: Iterable[Move] = ()
) -> dict[str, list[TrainSample]]:
    """Returns each policy's rows: the replies in `episodes` or `replayed` with an advantage."""
    fresh = (move for episode in episodes for move in episode.moves())
    rows = [TrainSample.of(*move) for move in fresh if _is_trained(move)]
    rows += [TrainSample.of(*move, replayed=True) for move in replayed if _is_trained(move)]
    by_policy = defaultdict(list)
    for row in rows:
        by_policy[row.decision.policy].append(row)
    return by_policy


def _is_trained(move: Move) -> bool:
    decision, candidate = move
    if decision.frozen or candidate.advantage is None:
        return False
    return any(candidate.completion.loss_mask)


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

    `rows` is a whole mini-batch, so that cutting it into micro-batches changes nothing.
    """
    if normalization == "token":
        tokens = sum(len(row) for row in rows)
        return {row: 1 / tokens for row in rows}
    total = sum(row.weight for row in rows)
    if normalization == "sequence":
        return {row: row.weight / total / len(row) for row in rows}
    return {row: row.weight / total for row in rows}


def tokens_of(rows: Sequence[TrainSample], logprobs: Tensor) -> Tokens:
    """Builds a loss function's input from `rows` and their current `logprobs`."""
    old = [value for row in rows for value in row.old_logprobs or ()]
    reply_numbers = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    return Tokens(
        logprobs,
        old_logprobs=tensor_like(logprobs, old) if old else logprobs.detach(),
        advantages=tensor_like(logprobs, [value for row in rows for value in row.advantages]),
        reply=to_device(reply_numbers, logprobs.device),
        words=tensor_like(logprobs, [row.words for row in rows]),
        reply_ids=tuple(row.trained_ids for row in rows),
        roles=tuple(row.decision.role for row in rows),
    )


def tensor_like(other: Tensor, values: Sequence[float]) -> Tensor:
    """Returns `values` with the device and dtype of `other`, without waiting for that device."""
    with np.errstate(over="ignore"):  # an infinite loss has its own message
        return to_device(np.array(values, dtype=np.float32), other.device).to(other.dtype)
