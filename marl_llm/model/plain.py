"""The learner's interface to a model, and the plain path.

The plain path is padded batches through unmodified Transformers and PEFT. It serves the models that
the packed path does not, and is the reference against which that is tested.
"""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from marl_llm.model.backbone import Backbone
from marl_llm.model.hardware import Budget
from marl_llm.model.head import restricted
from marl_llm.model.loading import Footprint
from marl_llm.model.trie import ScoredSequence


class Scores(NamedTuple):
    """The result of scoring a micro-batch."""

    logprobs: Tensor  # [loss positions of all sequences, in order]
    entropy: Tensor | None
    computed: int  # tokens that went through the model
    reused: int = 0  # of those, the ones whose forward products came from the sampler


class Scorer(Protocol):
    """Computes log-probs and hidden states with any policy of one base model."""

    backbone: Backbone
    budget: Budget

    def micro_batches(self, sequences: Sequence[ScoredSequence]) -> Iterable[list[int]]:
        """Cuts `sequences` into micro-batches within the token budget, and gives their indices.

        Loop over the result to its end, and make each micro-batch's passes inside that loop.
        """

    def score(
        self, adapter: str | None, sequences: Sequence[ScoredSequence], with_entropy: bool = False
    ) -> Scores:
        """Returns the log-probs at the loss positions of `sequences`, under policy `adapter`."""

    def features(self, sequences: Sequence[ScoredSequence]) -> Tensor:
        """Returns the base model's last hidden state before each loss position."""


@dataclass(eq=False)
class PlainModel:
    """The `Scorer` that runs each sequence whole, in padded batches."""

    backbone: Backbone
    budget: Budget

    def micro_batches(self, sequences: Sequence[ScoredSequence]) -> list[list[int]]:
        lengths = [len(sequence.inputs) for sequence in sequences]
        footprint = Footprint.of(self.backbone.info, self.backbone.dtype)
        logit_cost = footprint.logits_per_token / footprint.activations_per_token  # in tokens
        batches: list[list[int]] = []
        columns: set[int] = set()  # every row of a batch gets logits wherever any needs some
        for index in sorted(range(len(lengths)), key=lengths.__getitem__):
            columns.update(sequences[index].loss_positions)
            row_cost = lengths[index] + logit_cost * len(columns)
            if not batches or (len(batches[-1]) + 1) * row_cost > self.budget.train_tokens:
                batches.append([])
                columns = set(sequences[index].loss_positions)
            batches[-1].append(index)
        return batches

    def score(
        self, adapter: str | None, sequences: Sequence[ScoredSequence], with_entropy: bool = False
    ) -> Scores:
        backbone, model = self.backbone, self.backbone.model
        tensor = partial(torch.tensor, device=backbone.device)
        inputs, rows, columns = self._pad(sequences)
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            inputs["logits_to_keep"], columns = columns.unique(return_inverse=True)
        size = inputs["input_ids"].numel()
        activate = partial(self.backbone.activate, adapter)
        activate()
        with backbone.autocast(), backbone.checkpointing(size > self.budget.train_tokens, activate):
            logits = model(**inputs).logits[rows, columns].float()
        temperatures = tensor([sequence.temperature for sequence in sequences])[rows, None]
        logits = logits / temperatures
        allowed = [tokens for sequence in sequences for tokens in sequence.allowed_tokens]
        if any(allowed):
            logits = restricted(logits, allowed)
        logprobs = logits.log_softmax(-1)
        targets = [sequence.ids[place] for sequence in sequences for place in sequence.loss_positions]
        entropy = -(logprobs.exp() * logprobs).sum(-1) if with_entropy else None
        return Scores(logprobs.gather(1, tensor(targets)[:, None])[:, 0], entropy, size)

    def features(self, sequences: Sequence[ScoredSequence]) -> Tensor:
        inputs, rows, columns = self._pad(sequences)
        self.backbone.activate(None)
        return self.backbone.model.base_model(**inputs).last_hidden_state[rows, columns]

    def _pad(self, sequences: Sequence[ScoredSequence]) -> tuple[dict[str, Any], Tensor, Tensor]:
        """The model's arguments, and the row and column that predict each scored token."""
        inputs = [sequence.inputs for sequence in sequences]
        ids, mask = padded(inputs, "right", self.backbone.device)
        cells = []
        for row, sequence in enumerate(sequences):
            cells += [(row, place - 1) for place in sequence.loss_positions]
        rows, columns = torch.tensor(cells, device=ids.device).T
        arguments = self.backbone.stock_inputs(inputs, ids)
        return arguments | {"attention_mask": mask, "use_cache": False}, rows, columns


def padded(sequences: Sequence[Sequence[int]], side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Pads `sequences` on one `side`, and returns their ids and attention mask on `device`."""
    rows = [torch.tensor(ids, device=device) for ids in sequences]
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    return pad(rows), pad([torch.ones_like(row) for row in rows])
