"""Sampling through Transformers' `generate`: for models that the tuned path does not fit, and its oracle."""

from collections import Counter

import torch
from torch import Tensor
from transformers import GenerationConfig

from marl_llm.model.plain import PlainModel, padded
from marl_llm.sampling.native.draw import TokenDraw
from marl_llm.sampling.native.sequence import SequenceState


class PlainEngine:
    """The engine of the plain path: one padded batch of one policy at a time.

    It samples through PEFT's layers. Unless those are `live`, each version is copied into them.
    """

    def __init__(self, model: PlainModel, live: bool) -> None:
        self.backbone, self.budget, self._live = model.backbone, model.budget, live
        self.computed: Counter[str] = Counter()
        self.clear()

    def clear(self) -> None:
        self._waiting: list[SequenceState] = []

    def submit(self, reply: SequenceState) -> None:
        self._waiting.append(reply)

    @torch.no_grad()
    def step(self) -> list[SequenceState]:
        """Writes one policy's next batch to its end."""
        if not self._waiting:
            return []
        batch = self._next_batch()
        policy = batch[0].version.policy
        prompts = [reply.request.prompt_ids for reply in batch]
        ids, mask = padded(prompts, "left", self.backbone.device)

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            live = [row for row, reply in enumerate(batch) if not reply.stop_reason]
            TokenDraw([[batch[row]] for row in live]).append_from(logits[live])
            forced = torch.full_like(logits, float("-inf"))
            forced[range(len(batch)), [reply.token_ids[-1] for reply in batch]] = 0
            return forced

        def finished(*_: object, **__: object) -> Tensor:
            return torch.tensor([reply.stop_reason is not None for reply in batch], device=ids.device)

        self.backbone.activate(policy)
        for layer, pair in batch[0].version.adapter.items():
            own = self.backbone.adapter(policy)[layer]
            # A frozen adapter has later versions only where it stands for a past one of another policy.
            if self._live and (own.down.requires_grad or not batch[0].version.number):
                break
            own.down.copy_(pair.down)
            own.up.copy_(pair.up)
        limit = max(reply.request.max_new_tokens for reply in batch)
        written = self.backbone.model.generate(
            **self.backbone.stock_inputs(prompts, ids),
            attention_mask=mask,
            generation_config=GenerationConfig(max_new_tokens=limit, do_sample=False, pad_token_id=0),
            logits_processor=[choose],
            stopping_criteria=[finished],
        )
        self.computed[policy] += written.numel() - len(batch)
        return batch

    def _next_batch(self) -> list[SequenceState]:
        batch: list[SequenceState] = []
        longest = 0
        for reply in self._waiting:
            # Rows of one length limit, so that none is carried past the end of the context.
            alike = (reply.version, reply.request.max_new_tokens)
            if batch and alike != (batch[0].version, batch[0].request.max_new_tokens):
                continue
            longest = max(longest, len(reply.request.prompt_ids) + reply.request.max_new_tokens)
            if batch and (
                len(batch) >= self.budget.rows or (len(batch) + 1) * longest > self.budget.cache_tokens
            ):
                break
            batch.append(reply)
        self._waiting = [reply for reply in self._waiting if reply not in batch]
        return batch
