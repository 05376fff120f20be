"""How a pass over many sequences is cut up: among data-parallel learners, and to fit in memory."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from marl_llm.errors import TrainingError
from marl_llm.learning.batch import TrainSample
from marl_llm.model.hardware import Budget
from marl_llm.model.plain import Scorer
from marl_llm.model.tensors import is_sharded
from marl_llm.model.trie import ScoredSequence
from marl_llm.types import Decision

log = logging.getLogger("marl_llm")
K = TypeVar("K")
T = TypeVar("T")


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
