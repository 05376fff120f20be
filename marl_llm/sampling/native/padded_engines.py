"""The engines that decode padded batches in Transformers' own cache, with no pages.

`PlainEngine` serves the plain path, and is the reference for all others. `HybridEngine` serves the
packed path of models with recurrent layers, whose state does not fit a paged cache.
"""

import inspect
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig

from marl_llm.model.attention import AttentionOptions, additive, by_head, masked_attention
from marl_llm.model.packed import PackedModel
from marl_llm.model.plain import PlainModel, padded
from marl_llm.model.projection import AdapterStack, joined
from marl_llm.sampling.native.draw import TokenDraw
from marl_llm.sampling.native.sampler import PolicyVersion, SequenceState
from marl_llm.sampling.native.scheduler import row_key


class PlainEngine:
    """Samples one batch of one policy at a time, by Transformers' `generate`.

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
            """Draws each reply's token, and leaves `generate` no other one to take."""
            live = [row for row, reply in enumerate(batch) if not reply.stop_reason]
            TokenDraw([[batch[row]] for row in live]).append_from(logits[live])
            forced = torch.full_like(logits, float("-inf"))
            forced[range(len(batch)), [reply.token_ids[-1] for reply in batch]] = 0
            return forced

        def finished(*_: object, **__: object) -> Tensor:
            return torch.tensor([reply.stop_reason is not None for reply in batch], device=ids.device)

        self.backbone.activate(policy)
        self._load(batch[0].version)
        limit = batch[0].request.max_new_tokens
        greedy = GenerationConfig(max_new_tokens=limit, do_sample=False, pad_token_id=0)
        written = self.backbone.model.generate(
            **self.backbone.stock_inputs(prompts, ids),
            attention_mask=mask,
            generation_config=greedy,
            logits_processor=[choose],
            stopping_criteria=[finished],
        )
        self.computed[policy] += written.numel() - len(batch)
        return batch

    def _load(self, version: PolicyVersion) -> None:
        """Copies the adapter of `version` into PEFT's layers, unless they hold it already."""
        for layer, published in version.adapter.items():
            held = self.backbone.adapter(version.policy)[layer]
            # A frozen adapter gets later versions only if it stands for another policy's past.
            if self._live and (held.down.requires_grad or version.number == 0):
                return
            held.down.copy_(published.down)
            held.up.copy_(published.up)

    def _next_batch(self) -> list[SequenceState]:
        first = self._waiting[0]
        batch = [first]
        longest = first.longest
        for reply in self._waiting[1:]:
            # Rows of one length limit, so that none is carried past the end of the context.
            same_limit = reply.request.max_new_tokens == first.request.max_new_tokens
            if reply.version is not first.version or not same_limit:
                continue
            longest = max(longest, reply.longest)
            rows = len(batch) + 1
            if rows > self.budget.rows or rows * longest > self.budget.cache_tokens:
                break
            batch.append(reply)
        self._waiting = [reply for reply in self._waiting if reply not in batch]
        return batch


Rows = list[list[SequenceState]]  # the replies that have been equal so far


class HybridEngine:
    """Decodes one batch of any policies at a time. Each prompt is read once."""

    def __init__(self, model: PackedModel) -> None:
        self.backbone, self.budget = model.backbone, model.budget
        self.computed: Counter[str] = Counter()
        self._model = model
        self.clear()

    def clear(self) -> None:
        self._waiting: dict[Any, list[SequenceState]] = {}
        self._batch: _Batch | None = None

    def submit(self, reply: SequenceState) -> None:
        self._waiting.setdefault(row_key(reply), []).append(reply)

    @torch.inference_mode()
    def step(self) -> list[SequenceState]:
        """Adds a token to every reply of the batch. The next batch starts when this one has ended."""
        if self._batch is None and not self._waiting:
            return []
        batch = self._batch = self._batch or _Batch(self._model, self._admit())
        for row, tokens in zip(batch.rows, batch.unread(), strict=True):
            self.computed[row[0].version.policy] += len(tokens)
        finished = batch.step()
        if not batch.rows:
            self._batch = None
        return finished

    def _admit(self) -> Rows:
        rows: Rows = []
        count = longest = 0
        for key, replies in list(self._waiting.items()):
            request = replies[0].request
            count += len(replies)
            longest = max(longest, replies[0].longest)
            prefilled = (len(rows) + 1) * (longest - request.max_new_tokens)
            too_many = count > self.budget.rows or count * longest > self.budget.cache_tokens
            if rows and (too_many or prefilled > 4 * self.budget.train_tokens):
                break
            rows.append(self._waiting.pop(key))
        return rows


class _Batch:
    """Rows that are padded on the left, with their cache. A row is copied when its replies part."""

    def __init__(self, model: PackedModel, rows: Rows) -> None:
        self.rows = rows
        self._model = model
        self._versions = list(dict.fromkeys(row[0].version for row in rows))
        self._stack = AdapterStack([joined(model.projections, version.adapter) for version in self._versions])
        decoder = model.backbone.decoder
        self._cache = DynamicCache(config=decoder.config)
        parameters = inspect.signature(decoder.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._mask = torch.zeros(len(rows), 0, dtype=torch.long, device=model.backbone.device)

    def unread(self) -> list[Any]:
        return [row[0].token_ids[-1:] or row[0].request.prompt_ids for row in self.rows]

    def step(self) -> list[SequenceState]:
        device = self._model.backbone.device
        TokenDraw(self.rows).append_from(self._model.logits(self._read()))
        replies = [(number, reply) for number, row in enumerate(self.rows) for reply in row]
        branches: dict[tuple[int, int], list[SequenceState]] = {}
        for number, reply in replies:
            if not reply.stop_reason:
                branches.setdefault((number, reply.token_ids[-1]), []).append(reply)
        sources = [number for number, _ in branches]
        if sources and sources != list(range(len(self.rows))):
            self._cache.reorder_cache(torch.tensor(sources, device=device))
            self._mask = self._mask[sources]
        self.rows = list(branches.values())
        return [reply for _, reply in replies if reply.stop_reason]

    def _read(self) -> Tensor:
        """Runs the unread tokens, and returns each row's last hidden state."""
        backbone = self._model.backbone
        ids, mask = padded(self.unread(), "left", backbone.device)
        self._mask = torch.cat([self._mask, mask], 1)
        adapters = [self._versions.index(row[0].version) for row in self.rows]
        numbers = torch.tensor(adapters, device=ids.device)
        return self._model.call(
            self._stack.by_row(numbers.repeat_interleave(ids.shape[1])),
            ids,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            attention_mask=self._mask,
            attend=self._attend,
            use_cache=True,
            **{self._cache_name: self._cache},
        )[:, -1]

    def _attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        places = torch.arange(key.shape[2], device=key.device)
        distances = places[-query.shape[2] :, None] - places
        # Padding sees itself, or its softmax would be over nothing.
        is_token = self._mask[:, None, None, -len(places) :].bool()
        seen = (is_token & (distances > 0)) | (distances == 0)
        seen &= distances < (options.window or len(places))
        group = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        mask = additive(seen, query.dtype)
        return masked_attention(query, key, value, mask, by_head(options)).transpose(1, 2)
