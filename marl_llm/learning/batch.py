"""Turns episodes into training rows, one for each reply, and cuts the rows up.

They go into mini-batches, then into the shares of data-parallel learners, and then into
micro-batches that fit in memory.
"""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from marl_llm.config.algorithm import Normalization
from marl_llm.errors import TrainingError
from marl_llm.learning.losses import Tokens
from marl_llm.model.hardware import Budget
from marl_llm.model.plain import Scorer
from marl_llm.model.tensors import is_sharded, to_device
from marl_llm.model.trie import ScoredSequence
from marl_llm.types import Candidate, Decision, Episode, Move

log = logging.getLogger("marl_llm")
K = TypeVar("K")
T = TypeVar("T")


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
    teacher_logprobs: list[float] | None = None
    teacher_weight: float = 0.0  # on the reverse KL to those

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
    allowed = tuple(compress(completion.allowed, completion.loss_mask))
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


@dataclass(frozen=True)
class DataParallelGroup:
    """One learner's `rank` among `size` learners, each of which takes a share of every batch.

    More than one need torch's default process group.
    """

    rank: int
    size: int
    sharded: bool = False  # each holds a part of the weights, so every pass needs them all

    def shard(self, rows: Sequence[TrainSample]) -> list[TrainSample]:
        """Returns this learner's rows. Similar prompts stay together, to share their tokens."""
        if self.size == 1:
            return list(rows)
        groups: dict[Decision, list[TrainSample]] = defaultdict(list)
        for row in rows:
            groups[row.decision].append(row)
        tokens = {asked: len(asked.prompt_ids) + sum(map(len, group)) for asked, group in groups.items()}
        total = sum(tokens.values())
        tokens_before = 0
        share = []
        for decision in sorted(groups, key=lambda decision: decision.prompt_ids):
            middle = tokens_before + tokens[decision] // 2
            if middle * self.size // total == self.rank:
                share += groups[decision]
            tokens_before += tokens[decision]
        return share

    def all_gather(self, value: T) -> list[T]:
        """Returns every learner's `value`, by rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each of `tensors` with its sum over all learners."""
        if self.size == 1:
            return
        replicated = [tensor for tensor in tensors if not is_sharded(tensor)]  # FSDP sums the rest
        if not replicated:
            return
        flat = torch.cat([tensor.flatten() for tensor in replicated])
        dist.all_reduce(flat)
        totals = flat.split([tensor.numel() for tensor in replicated])
        for tensor, total in zip(replicated, totals, strict=True):
            tensor.copy_(total.view_as(tensor))


SINGLE_LEARNER = DataParallelGroup(0, 1)


@torch.no_grad()
def forward_each(
    scorer: Scorer,
    sequences: Mapping[K, ScoredSequence],
    forward: Callable[[list[ScoredSequence]], Tensor],
    group: DataParallelGroup = SINGLE_LEARNER,
) -> dict[K, Tensor]:
    """Runs `forward` over `sequences`, and returns each one's part of the output, by key.

    Every learner of `group` must call it with the same sequences, and computes its share of them.
    """
    keys, listed = list(sequences), list(sequences.values())
    share = list(range(len(listed)))  # the numbers of this learner's sequences
    if group.size > 1:
        share.sort(key=lambda number: listed[number].ids)  # so that prefixes stay shared
        first = len(share) * group.rank // group.size
        end = len(share) * (group.rank + 1) // group.size
        share = share[first:end]

    def run() -> dict[int, Tensor]:
        outputs: dict[int, Tensor] = {}
        for indices in scorer.micro_batches([listed[number] for number in share]):
            numbers = [share[index] for index in indices]
            batch = [listed[number] for number in numbers]
            lengths = [len(sequence.loss_positions) for sequence in batch]
            outputs.update(zip(numbers, forward(batch).split(lengths), strict=True))
        return outputs

    outputs = within_memory(scorer.budget, run, group)
    if group.size > 1:
        on_host = {number: output.to("cpu", copy=True) for number, output in outputs.items()}
        outputs = {
            number: output.to(scorer.backbone.device)
            for part in group.all_gather(on_host)
            for number, output in part.items()
        }
    return {keys[number]: output for number, output in outputs.items()}


def within_memory(budget: Budget, work: Callable[[], T], group: DataParallelGroup = SINGLE_LEARNER) -> T:
    """Returns `work()`. Whenever that runs out of memory, halves `budget` and calls it again."""
    while True:
        try:
            return work()
        except torch.OutOfMemoryError:
            if budget.train_tokens == 1:
                raise TrainingError(
                    "Out of memory on a single sequence. Shorten the prompts or the replies, "
                    "or use a smaller model."
                ) from None
            if group.sharded:  # the other ranks are in the middle of the pass
                raise TrainingError(
                    "A rank of the sharded learner ran out of memory. Go on with --resume and "
                    f"train.token_budget={budget.train_tokens // 2}, or more shards."
                ) from None
        # Not in the handler, where the traceback still holds the failed pass's tensors.
        budget.train_tokens //= 2
        log.warning("Out of memory: trying the update again with train.token_budget=%d.", budget.train_tokens)
