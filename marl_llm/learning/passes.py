"""Passes of a learner over many sequences: in micro-batches, within memory, and in step with its group."""

import logging
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from marl_llm.errors import TrainingError
from marl_llm.learning.data_parallel import SINGLE_LEARNER, DataParallelGroup
from marl_llm.model.hardware import Budget
from marl_llm.model.plain import Scorer
from marl_llm.model.trie import ScoredSequence

log = logging.getLogger("marl_llm")
K = TypeVar("K")
T = TypeVar("T")
# What a sharded learner with no micro-batch left computes, since the others need its weights.
FILLER = ScoredSequence((1, 1, 1), (2,))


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
    keys, every = list(sequences), list(sequences.values())
    own = list(range(len(every)))
    if group.size > 1:
        own.sort(key=lambda number: every[number].ids)  # shared tokens remain shared
        own = own[len(own) * group.rank // group.size : len(own) * (group.rank + 1) // group.size]

    def run() -> dict[int, Tensor]:
        outputs: dict[int, Tensor] = {}
        for indices in group.in_step(scorer.split([every[number] for number in own])):
            batch = {own[index]: every[own[index]] for index in indices}
            output = forward(list(batch.values()) or [FILLER])
            if batch:
                lengths = [len(sequence.loss_positions) for sequence in batch.values()]
                outputs |= zip(batch, output.split(lengths), strict=True)
        return outputs

    outputs = within_memory(scorer.budget, run, group)
    if group.size > 1:
        parts = group.all_gather({number: output.to("cpu", copy=True) for number, output in outputs.items()})
        outputs = {number: own.to(scorer.backbone.device) for part in parts for number, own in part.items()}
    return {keys[number]: output for number, output in outputs.items()}


def within_memory(budget: Budget, work: Callable[[], T], group: DataParallelGroup = SINGLE_LEARNER) -> T:
    """Returns `work()`. Each time that it runs out of memory, halves `budget` and calls it again."""
    while True:
        try:
            return work()
        except torch.OutOfMemoryError:
            if budget.train_tokens == 1:
                raise TrainingError(
                    "Out of memory on a single sequence. Shorten prompts or replies, or use a smaller model."
                ) from None
            if group.sharded:  # the other ranks are in the middle of the pass
                raise TrainingError(
                    "A rank of the sharded learner ran out of memory. "
                    f"Go on with --resume and train.token_budget={budget.train_tokens // 2}, or more shards."
                ) from None
        # Not in the handler, where the traceback still holds the failed pass's tensors.
        budget.train_tokens //= 2
        log.warning("Out of memory: trying the update again with train.token_budget=%d.", budget.train_tokens)
