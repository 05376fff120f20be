"""Data parallelism: several learners train one policy, each on its shard of every batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from marl_llm.learning.batch import TrainSample
from marl_llm.model.sharding import is_sharded
from marl_llm.types import Decision

T = TypeVar("T")


@dataclass(frozen=True)
class DataParallelGroup:
    """One learner's `rank` among `size` learners. More than one need torch's default process group."""

    rank: int
    size: int
    sharded: bool = False  # they hold a part of the weights each, so every pass needs them all

    def shard(self, rows: Sequence[TrainSample]) -> list[TrainSample]:
        """Returns this learner's rows. Similar prompts stay together, so shared tokens remain shared."""
        if self.size == 1:
            return list(rows)
        groups: dict[Decision, list[TrainSample]] = defaultdict(list)
        for row in rows:
            groups[row.decision].append(row)
        costs = {decision: len(decision.prompt_ids) + sum(map(len, own)) for decision, own in groups.items()}
        total = sum(costs.values())
        before = 0
        part = []
        for decision in sorted(groups, key=lambda decision: decision.prompt_ids):
            if (before + costs[decision] // 2) * self.size // total == self.rank:
                part += groups[decision]
            before += costs[decision]
        return part

    def in_step(self, micro_batches: list[list[int]]) -> list[list[int]]:
        """Adds empty ones to this learner's `micro_batches`, until sharded learners have equally many."""
        most = max(self.all_gather(len(micro_batches))) if self.sharded else 0
        return micro_batches + [[]] * (most - len(micro_batches))

    def all_gather(self, value: T) -> list[T]:
        """Returns every learner's `value`, by rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replaces each of `tensors` with its sum over all learners. FSDP has added up the sharded ones."""
        if self.size > 1 and (tensors := [tensor for tensor in tensors if not is_sharded(tensor)]):
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(total.view_as(tensor))


SINGLE_LEARNER = DataParallelGroup(0, 1)
