"""KVCOMM's engines: one that reuses texts, beside an exact one for all other prompts."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_llm.model.attention import AttentionOptions, BlockAttention
from marl_llm.model.packed import PackedModel
from marl_llm.model.tensors import to_device
from marl_llm.model.trie import Trie
from marl_llm.sampling.kvcomm.pool import Estimate, Reader, Reading, TextPool
from marl_llm.sampling.native.decode import Decoder
from marl_llm.sampling.native.kv_cache import KvCache
from marl_llm.sampling.native.paged_engine import Admitted, PagedEngine, Prefill
from marl_llm.sampling.native.sampler import SequenceState
from marl_llm.sampling.native.scheduler import DecodeRow
from marl_llm.types import Request

_TRIAL_TOKENS = (5, 9, 14, 7, 21, 11, 6, 18, 8, 23, 12)
_TRIAL_SHIFT = 1000
# The largest error of a moved key, relative to its norm.
_EXACT_TOLERANCE = 2e-3
_ROUNDED_TOLERANCE = 0.1


class LongText(NamedTuple):
    """Where a prompt holds a text that other roles may read too."""

    place: tuple[int, int]  # the number of its message, and of its part in that message
    start: int  # in the prompt's tokens
    end: int


@dataclass(frozen=True)
class RequestWithTexts(Request):
    """A `Request` whose prompt has long texts."""

    texts: tuple[LongText, ...] = ()


@dataclass(frozen=True, eq=False)
class Rope:
    """How a layer rotates its keys: their pair j of numbers by `position * frequencies[j]`."""

    frequencies: Tensor  # empty in a layer without positions
    interleaved: bool = False  # a pair's numbers are adjacent, and not one in each half

    def moved(self, keys: Tensor, shift: int) -> Tensor:
        """Returns `keys` [..., dim] as they would be `shift` positions later, in float32."""
        count = len(self.frequencies)
        first = torch.arange(count) * (2 if self.interleaved else 1)
        second = first + (1 if self.interleaved else count)
        angles = self.frequencies.double() * shift
        # All keys turn by the same angles, so one product moves them.
        matrix = torch.eye(keys.shape[-1])
        matrix[first, first] = matrix[second, second] = angles.cos().float()
        matrix[first, second] = angles.sin().float()
        matrix[second, first] = -matrix[first, second]
        return (keys.flatten(0, -2).float() @ matrix.to(keys.device)).view(keys.shape)


@torch.no_grad()
def find_ropes(model: PackedModel) -> dict[int, Rope] | str:
    """Returns the rotation of each attention layer, or the reason why the keys cannot be moved.

    It runs a few tokens at two positions, and takes the rotation that best maps keys between them.
    """
    buffers = model.backbone.decoder.named_buffers()
    frequencies = [buffer.float().cpu() for name, buffer in buffers if name.endswith("inv_freq")]
    candidates = [Rope(torch.empty(0))]
    for rates in frequencies:
        candidates += [Rope(rates), Rope(rates, interleaved=True)]
    shift = min(_TRIAL_SHIFT, model.backbone.info.context - len(_TRIAL_TOKENS))
    before, after = _keys_and_values(model, 0), _keys_and_values(model, shift)
    tolerance = _EXACT_TOLERANCE if model.backbone.is_exact else _ROUNDED_TOLERANCE
    ropes = {}
    for layer, (keys, values) in before.items():
        later_keys, later_values = after[layer]
        fitting = [rope for rope in candidates if 2 * len(rope.frequencies) <= keys.shape[-1]]
        errors = {rope: _error(rope.moved(keys, shift), later_keys) for rope in fitting}
        best = ropes[layer] = min(errors, key=errors.__getitem__)
        if not max(errors[best], _error(values, later_values)) < tolerance:
            return f"in layer {layer}, a move does more than rotate the keys"
    return ropes


def _keys_and_values(model: PackedModel, start: int) -> dict[int, tuple[Tensor, Tensor]]:
    by_layer = {}
    trie = Trie()
    trie.add(_TRIAL_TOKENS)
    blocks = BlockAttention(trie.visible, len(trie))

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        by_layer[layer] = key.float(), value.float()
        return blocks(layer, query, key, value, options)

    tokens, depths = torch.tensor([trie.tokens, trie.depths], device=model.backbone.device)
    model.run(tokens, depths + start, attend, lambda projection, x: projection(x, None))
    return by_layer


def _error(got: Tensor, expected: Tensor) -> float:
    # The median, since rounding can send a token to other experts.
    errors = (got - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)
    return errors.median().item()


class KvcommEngine:
    """Sends prompts with long texts to a `ReusingEngine`, and all others to an exact engine.

    Each has its own cache, of half the budget, so no exact prompt can read an estimate. `clear`
    empties the caches, and leaves `texts` as it is. What is reused is added to `counts`.
    """

    def __init__(
        self, model: PackedModel, ropes: Mapping[int, Rope], texts: TextPool, counts: Counter[str]
    ) -> None:
        self.backbone = model.backbone
        self.budget = replace(model.budget, cache_tokens=max(model.budget.cache_tokens // 2, 1))
        self.computed: Counter[str] = Counter()
        self.texts = texts
        self._exact = PagedEngine(model)
        self._reusing = ReusingEngine(model, ropes, texts, counts)
        for engine in self._exact, self._reusing:
            engine.budget, engine.computed = self.budget, self.computed

    def submit(self, reply: SequenceState) -> None:
        engine = self._reusing if isinstance(reply.request, RequestWithTexts) else self._exact
        engine.submit(reply)

    def step(self) -> list[SequenceState]:
        return self._exact.step() + self._reusing.step()

    def clear(self) -> None:
        self._exact.clear()
        self._reusing.clear()


class ReusingEngine(PagedEngine):
    """A `PagedEngine` whose prefill takes the long texts that it can from the pool `texts`.

    All other tokens are computed, and attend to the estimated keys and values before them.
    """

    def __init__(
        self, model: PackedModel, ropes: Mapping[int, Rope], texts: TextPool, counts: Counter[str]
    ) -> None:
        super().__init__(model)
        self._counts = counts
        self._ropes = ropes
        self._texts = texts

    def _prefill(self, cache: KvCache, decoder: Decoder, admitted: list[Admitted]) -> None:
        waiting: list[Prefill] = []  # to be computed together
        for new in admitted:
            readings = _readings(new.row, new.stored)
            estimates, to_record = self._choose(readings)
            for text, estimate in estimates.items():
                self._write(cache, new.slots, text, estimate, new.stored)
            for start, end in _gaps(new, list(estimates)):
                waiting.append(self._plan(decoder, new, start, end))
            was_preempted = bool(new.row.replies[0].token_ids)  # and so is counted already
            if estimates and not was_preempted:
                reused = sum(text.end - max(text.start, new.stored) for text in estimates)
                self._counts.update(reused_calls=1, reused_tokens=reused)
            if to_record:
                self._prefiller(cache, decoder.stack, waiting)  # now: the next rows may read them
                waiting = []
                for text in to_record:
                    self._texts.record(readings[text], self._read(cache, new.slots, text))
        if waiting:
            self._prefiller(cache, decoder.stack, waiting)

    def _choose(
        self, readings: Mapping[LongText, Reading]
    ) -> tuple[dict[LongText, Estimate], list[LongText]]:
        """The estimates of the texts that are reused, and the texts to record once computed."""
        offered = {text: self._texts.estimate(reading) for text, reading in readings.items()}
        missing = [text for text, estimate in offered.items() if estimate is None]
        if any(readings[text].tokens in self._texts for text in missing):
            return {}, missing  # an offset is taken from a prompt that is computed whole
        estimates = {text: estimate for text, estimate in offered.items() if estimate is not None}
        for estimate in estimates.values():
            for anchor in estimate.used:
                anchor.uses += 1
        return estimates, missing

    def _write(
        self, cache: KvCache, slots: np.ndarray, text: LongText, estimate: Estimate, stored: int
    ) -> None:
        """Puts `estimate` into the cache, but for its first tokens if the cache has those."""
        start = max(text.start, stored)
        index = to_device(slots[start : text.end], cache.device)
        for layer, rope in self._ropes.items():
            kv = estimate.layer(layer)[start - text.start :]
            kv[:, 0] = rope.moved(kv[:, 0], text.start)
            cache.layers[layer].index_copy_(0, index, kv.to(cache.dtype))

    def _read(self, cache: KvCache, slots: np.ndarray, text: LongText) -> dict[int, Tensor]:
        """A copy of the keys and values of `text`, moved to position 0."""
        index = to_device(slots[text.start : text.end], cache.device)
        kv = {layer: cache.layers[layer].index_select(0, index) for layer in self._ropes}
        for layer, rope in self._ropes.items():
            kv[layer][:, 0] = rope.moved(kv[layer][:, 0], -text.start)
        return kv


def _readings(row: DecodeRow, stored: int) -> dict[LongText, Reading]:
    """The long texts of `row` that go beyond its first `stored` tokens."""
    request = row.replies[0].request
    assert isinstance(request, RequestWithTexts)
    ids = request.prompt_ids
    return {
        text: Reading(
            ids[text.start : text.end],
            Reader(row.version, request.role, text.place),
            hash((row.version, ids[: text.start])),
        )
        for text in request.texts
        if text.end > stored
    }


def _gaps(admitted: Admitted, reused: list[LongText]) -> list[tuple[int, int]]:
    """The runs of tokens that are left to compute: before, between and after the `reused` texts."""
    starts = [admitted.stored, *(text.end for text in reused)]
    ends = [*(max(text.start, admitted.stored) for text in reused), admitted.row.length]
    return list(zip(starts, ends, strict=True))
