"""The engines that sample with KVCOMM: one that reuses texts, beside an exact one for all other prompts."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from marl_llm.model.attention import BlockAttention, Weighting
from marl_llm.model.forward_cache import NOT_KEPT
from marl_llm.model.hardware import to_device
from marl_llm.model.packed import PackedModel
from marl_llm.model.trie import Trie
from marl_llm.rollout.kvcomm_client import Slot, SlottedRequest
from marl_llm.sampling.kvcomm.pool import Estimate, Reader, Reading, TextPool
from marl_llm.sampling.native.decode import Decoder
from marl_llm.sampling.native.kv_cache import KvCache
from marl_llm.sampling.native.paged_engine import PagedEngine, Prompt
from marl_llm.sampling.native.sampler import SequenceState
from marl_llm.sampling.native.scheduler import Row

_TRIAL_TOKENS = (5, 9, 14, 7, 21, 11, 6, 18, 8, 23, 12)
_TRIAL_SHIFT = 1000
_EXACT, _ROUNDED = 2e-3, 0.1  # the error of a moved key, relative to its norm


@dataclass(frozen=True, eq=False)
class Rope:
    """How a layer rotates its keys: pair j of their first numbers, by `position * frequencies[j]`."""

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
    """Returns the rotation of each attention layer; or else the reason why the keys cannot be moved.

    It runs a few tokens at two positions, and takes the rotation that turns the first keys into the second.
    """
    buffers = model.backbone.decoder.named_buffers()
    frequencies = [buffer.float().cpu() for name, buffer in buffers if name.endswith("inv_freq")]
    ropes = [Rope(torch.empty(0)), *(Rope(own, pairs) for own in frequencies for pairs in (False, True))]
    shift = min(_TRIAL_SHIFT, model.backbone.info.context - len(_TRIAL_TOKENS))
    before, after = _keys_and_values(model, 0), _keys_and_values(model, shift)
    limit = _EXACT if model.backbone.is_exact else _ROUNDED
    found = {}
    for layer, (keys, values) in before.items():
        later_keys, later_values = after[layer]
        fitting = [rope for rope in ropes if 2 * len(rope.frequencies) <= keys.shape[-1]]
        errors = {rope: _error(rope.moved(keys, shift), later_keys) for rope in fitting}
        found[layer] = min(errors, key=errors.__getitem__)
        if not max(errors[found[layer]], _error(values, later_values)) < limit:
            return f"in layer {layer}, a move does more than rotate the keys"
    return found


def _keys_and_values(model: PackedModel, start: int) -> dict[int, tuple[Tensor, Tensor]]:
    trie, found = Trie(), {}
    trie.add(_TRIAL_TOKENS)
    blocks = BlockAttention(trie.visible, len(trie))

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, weighting: Weighting) -> Tensor:
        found[layer] = key.float(), value.float()
        return blocks(layer, query, key, value, weighting)

    tokens, depths = torch.tensor([trie.tokens, trie.depths], device=model.backbone.device)
    model.run(tokens, depths + start, attend, lambda projection, x: projection(x, None))
    return found


def _error(got: Tensor, expected: Tensor) -> float:
    # The median, since rounding can send a token to other experts.
    return ((got - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)).median().item()


class KvcommEngine:
    """Sends prompts with slots to a `ReusingEngine`, and all others to an exact engine.

    Each has its own cache, of half the budget, so no exact prompt can read an estimate. `clear` empties the
    caches, and leaves `texts` as it is.
    """

    def __init__(
        self,
        model: PackedModel,
        ropes: Mapping[int, Rope],
        texts: TextPool,
        counts: Counter[str],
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
        (self._reusing if isinstance(reply.request, SlottedRequest) else self._exact).submit(reply)

    def step(self) -> list[SequenceState]:
        return self._exact.step() + self._reusing.step()

    def clear(self) -> None:
        self._exact.clear()
        self._reusing.clear()


class ReusingEngine(PagedEngine):
    """A `PagedEngine` for `SlottedRequest`s, whose prefill takes the slots that it can from `texts`.

    All other tokens are computed, and attend to the estimated keys and values before them.
    """

    def __init__(
        self,
        model: PackedModel,
        ropes: Mapping[int, Rope],
        texts: TextPool,
        counts: Counter[str],
    ) -> None:
        super().__init__(model)
        self._counts = counts
        self._ropes = ropes
        self._texts = texts

    def _prefill(
        self, cache: KvCache, decoder: Decoder, admitted: list[tuple[Row, int]], origins: np.ndarray
    ) -> None:
        waiting: list[Prompt] = []  # to be computed together
        for row, stored in admitted:
            places = origins[cache.slots_of(row.pages, row.length)]
            readings = _readings(row, stored)
            estimates, recorded = self._plan(readings)
            for slot, estimate in estimates.items():
                self._write(cache, places, slot, estimate, stored)
            runs = _between(row, places, stored, list(estimates), decoder.numbers[row.version])
            waiting += runs
            self.computed[row.version.policy] += sum(len(run.tokens[run.stored :]) for run in runs)
            if estimates and not row.replies[0].token_ids:  # or else it was preempted, and is counted already
                self._counts["reused_calls"] += 1
                self._counts["reused_tokens"] += sum(slot.end - max(slot.start, stored) for slot in estimates)
            if recorded:
                self._prefiller(cache, decoder.stack, waiting)  # the next rows may read the same texts
                waiting = []
                for slot in recorded:
                    self._texts.record(readings[slot], self._read(cache, places, slot))
        if waiting:
            self._prefiller(cache, decoder.stack, waiting)

    def _plan(self, readings: Mapping[Slot, Reading]) -> tuple[dict[Slot, Estimate], list[Slot]]:
        """The estimates of the slots that are reused, and the slots to record once they are computed."""
        found = {slot: self._texts.estimate(reading) for slot, reading in readings.items()}
        missing = [slot for slot, estimate in found.items() if estimate is None]
        if any(readings[slot].tokens in self._texts for slot in missing):
            return {}, missing  # an offset is taken from a prompt that is computed whole
        estimates = {slot: estimate for slot, estimate in found.items() if estimate is not None}
        for estimate in estimates.values():
            for anchor in estimate.used:
                anchor.uses += 1
        return estimates, missing

    def _write(self, cache: KvCache, places: np.ndarray, slot: Slot, estimate: Estimate, stored: int) -> None:
        """Puts `estimate` into the cache, but for its first tokens if the cache has those."""
        start = max(slot.start, stored)
        index = to_device(places[start : slot.end], cache.device)
        for layer, rope in self._ropes.items():
            kv = estimate.layer(layer)[start - slot.start :]
            kv[:, 0] = rope.moved(kv[:, 0], slot.start)
            cache.layers[layer].index_copy_(0, index, kv.to(cache.dtype))

    def _read(self, cache: KvCache, places: np.ndarray, slot: Slot) -> dict[int, Tensor]:
        """A copy of the keys and values of `slot`, moved to position 0."""
        index = to_device(places[slot.start : slot.end], cache.device)
        kv = {layer: cache.layers[layer].index_select(0, index) for layer in self._ropes}
        for layer, rope in self._ropes.items():
            kv[layer][:, 0] = rope.moved(kv[layer][:, 0], -slot.start)
        return kv


def _readings(row: Row, stored: int) -> dict[Slot, Reading]:
    """The slots of `row` that go beyond its first `stored` tokens."""
    request = row.replies[0].request
    assert isinstance(request, SlottedRequest)
    ids = request.prompt_ids
    return {
        slot: Reading(
            ids[slot.start : slot.end],
            Reader(row.version, request.role, slot.place),
            hash((row.version, ids[: slot.start])),
        )
        for slot in request.slots
        if slot.end > stored
    }


def _between(row: Row, places: np.ndarray, stored: int, reused: list[Slot], adapter: int) -> list[Prompt]:
    """The runs of tokens that are left to compute, before, between and after the `reused` slots."""
    tokens = row.history()
    starts = [stored, *(slot.end for slot in reused)]
    ends = [*(max(slot.start, stored) for slot in reused), len(tokens)]
    return [
        Prompt(tokens[:end], places[:end], [NOT_KEPT] * end, start, adapter)
        for start, end in zip(starts, ends, strict=True)
    ]
