"""Computes the keys and values of new rows' prompts, as far as the cache does not have them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from marl_llm.model.attention import BlockAttention, Weighting
from marl_llm.model.hardware import to_device
from marl_llm.model.packed import PackedModel
from marl_llm.model.projection import Apply
from marl_llm.sampling.native.kv_cache import KvCache
from marl_llm.types import PictureToken


@dataclass(frozen=True)
class Prompt:
    """A sequence to prefill, of which the first `stored` tokens are in the cache or in an earlier prompt."""

    tokens: Sequence[int]
    slots: np.ndarray  # where each token is read, or is to be written
    nodes: Sequence[int]  # of each token, in the model's forward cache
    stored: int


def prefill(model: PackedModel, cache: KvCache, prompts: Sequence[Prompt], apply: Apply) -> int:
    """Runs the new tokens of `prompts` through `model`, end to end, and returns how many they were."""
    columns = [
        np.array([own.tokens, range(len(own.tokens)), own.slots, own.nodes, [number] * len(own.tokens)])[
            :, own.stored :
        ]
        for number, own in enumerate(prompts)
    ]
    new = np.concatenate(columns, axis=1).astype(np.int64)
    for start in range(0, new.shape[1], model.budget.train_tokens):
        _run(model, cache, prompts, apply, new[:, start : start + model.budget.train_tokens])
    return new.shape[1]


def _run(
    model: PackedModel, cache: KvCache, prompts: Sequence[Prompt], apply: Apply, new: np.ndarray
) -> None:
    tokens, positions, _, nodes, owners = new

    def visible(start: int, end: int, window: int | None) -> tuple[np.ndarray, np.ndarray]:
        queries = {owner: np.flatnonzero(owners[start:end] == owner) for owner in set(owners[start:end])}
        seen = {}  # the positions that each prompt's queries see
        for owner, own in queries.items():
            first = max(0, positions[start + own[0]] + 1 - window) if window else 0
            seen[owner] = np.arange(first, positions[start + own[-1]] + 1)
        keys = np.unique(np.concatenate([prompts[owner].slots[own] for owner, own in seen.items()]))
        mask = np.empty((end - start, len(keys)), dtype=bool)
        for owner, own in queries.items():
            key_positions = np.full(len(keys), seen[owner][-1] + 1)
            key_positions[np.searchsorted(keys, prompts[owner].slots[seen[owner]])] = seen[owner]
            distances = positions[start + own, None] - key_positions
            mask[own] = (distances >= 0) & (distances < (window or np.inf))
        return keys, mask

    blocks = BlockAttention(visible, len(owners))
    on_device = to_device(np.ascontiguousarray(new[:3]), cache.device)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, weighting: Weighting) -> Tensor:
        cache.write(layer, on_device[2], key, value)
        return blocks(layer, query, cache.keys[layer], cache.values[layer], weighting)

    pictures = PictureToken.among(prompts[owners[n]].tokens[positions[n]] for n in np.flatnonzero(tokens < 0))
    recording = model.forward_cache.recording(apply, nodes.tolist())
    model.run(on_device[0], on_device[1], attend, recording, pictures)
