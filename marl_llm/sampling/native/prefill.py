"""Computes the keys and values of new rows' prompts, as far as the cache does not have them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from marl_llm.model.adapter_stack import AdapterStack
from marl_llm.model.attention import BlockAttention, Weighting
from marl_llm.model.hardware import layer_kernels, to_device
from marl_llm.model.packed import PackedModel
from marl_llm.sampling.native.kv_cache import KvCache
from marl_llm.types import PictureToken

log = logging.getLogger("marl_llm")
ReadCache = Callable[[int, Tensor, Weighting], Tensor]  # attention, from a layer's number and its queries


@dataclass(frozen=True)
class Prompt:
    """A sequence to prefill, of which the first `stored` tokens are in the cache or in an earlier prompt."""

    tokens: Sequence[int]
    slots: np.ndarray  # where each token is read, or is to be written
    nodes: Sequence[int]  # of each token, in the model's forward cache
    stored: int
    adapter: int  # its number in the stack


class Prefiller:
    """Runs the new tokens of prompts through `model`, end to end, and those of all policies together.

    Where Triton runs, its kernels do the work. Their first pass is compared with that of torch's own.
    """

    def __init__(self, model: PackedModel) -> None:
        self._model = model
        self._uses_kernels = layer_kernels(model.backbone.device) is not None
        self._is_checked = False

    def __call__(self, cache: KvCache, stack: AdapterStack, prompts: Sequence[Prompt]) -> None:
        """Writes the keys and values of `prompts` to `cache`."""
        prompts = sorted(prompts, key=lambda prompt: prompt.adapter)  # so that a pass has few adapters
        new = np.concatenate([_new_tokens(prompt, number) for number, prompt in enumerate(prompts)], axis=1)
        size = self._model.budget.train_tokens
        for start in range(0, new.shape[1], size):
            self._run(_Pass(self._model, cache, stack, prompts, new[:, start : start + size]))

    def _run(self, one: "_Pass") -> None:
        if not self._uses_kernels:
            one.by_torch()
        elif self._is_checked:
            one.by_kernels()
        else:
            self._check(one)

    def _check(self, one: "_Pass") -> None:
        try:
            if not self._model.agree(one.by_kernels(), one.by_torch()):
                raise ValueError("they differ from torch's")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._uses_kernels = False
            one.by_torch()
            log.warning("Triton's kernels cannot prefill here, so sampling is slower: %.300s", error)
        self._is_checked = True


def _new_tokens(prompt: Prompt, number: int) -> np.ndarray:
    """[6, tokens]: the id, position, slot, adapter and node of each new token, and its prompt's `number`."""
    new = slice(prompt.stored, len(prompt.tokens))
    positions = np.arange(len(prompt.tokens))[new]
    adapters, numbers = np.full_like(positions, prompt.adapter), np.full_like(positions, number)
    rows = prompt.tokens[new], positions, prompt.slots[new], adapters, prompt.nodes[new], numbers
    return np.array(rows, dtype=np.int64)


class _Pass:
    """One pass through the model, over `new` tokens of `prompts`. Both ways return their hidden states."""

    def __init__(
        self,
        model: PackedModel,
        cache: KvCache,
        stack: AdapterStack,
        prompts: Sequence[Prompt],
        new: np.ndarray,
    ) -> None:
        self._model = model
        self._cache = cache
        self._prompts = prompts
        tokens, self._positions, _, adapters, self._nodes, self._owners = new
        on_device = to_device(np.ascontiguousarray(new[:4]), cache.device)
        self._inputs, self._slots = (on_device[0], on_device[1]), on_device[2]
        self._adapters = stack.by_row(on_device[3], range(adapters[0], adapters[-1] + 1))
        self._pictures = PictureToken.among(
            prompts[self._owners[place]].tokens[self._positions[place]]
            for place in np.flatnonzero(tokens < 0)
        )

    def by_torch(self) -> Tensor:
        cache, blocks = self._cache, BlockAttention(self._visible, len(self._owners))

        def read(layer: int, query: Tensor, weighting: Weighting) -> Tensor:
            return blocks(layer, query, cache.keys[layer], cache.values[layer], weighting)

        apply = self._model.forward_cache.recording(self._adapters, self._nodes.tolist())
        return self._model.run(*self._inputs, partial(self._attend, read), apply, self._pictures)

    def by_kernels(self) -> Tensor:
        from marl_llm.sampling.native.paged_kernel import attend_to_slots  # Triton comes with CUDA alone

        owners, starts, lengths = np.unique(self._owners, return_index=True, return_counts=True)
        sequences = [self._prompts[owner].slots for owner in owners]
        offsets = np.cumsum([0, *map(len, sequences[:-1])])
        slots, runs = (
            to_device(array.astype(np.int32), self._cache.device)
            for array in (
                np.concatenate(sequences),
                np.stack([starts, lengths, self._positions[starts], offsets], 1),
            )
        )
        longest = int(lengths.max())

        def read(layer: int, query: Tensor, weighting: Weighting) -> Tensor:
            return attend_to_slots(self._cache.layers[layer], slots, runs, longest, query, weighting)

        return self._model.run_fused(
            *self._inputs, partial(self._attend, read), self._adapters, self._pictures
        )

    def _attend(
        self, read: ReadCache, layer: int, query: Tensor, key: Tensor, value: Tensor, weighting: Weighting
    ) -> Tensor:
        self._cache.write(layer, self._slots, key, value)
        return read(layer, query, weighting)

    def _visible(self, start: int, end: int, window: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The slots that any of the tokens `start:end` attends to, and the mask between the two."""
        prompts, positions, owners = self._prompts, self._positions[start:end], self._owners[start:end]
        queries = {owner: np.flatnonzero(owners == owner) for owner in set(owners)}
        seen = {}  # the positions that each prompt's queries see
        for owner, places in queries.items():
            first = max(0, positions[places[0]] + 1 - window) if window else 0
            seen[owner] = np.arange(first, positions[places[-1]] + 1)
        keys = np.unique(np.concatenate([prompts[owner].slots[places] for owner, places in seen.items()]))
        mask = np.empty((end - start, len(keys)), dtype=bool)
        for owner, places in queries.items():
            key_positions = np.full(len(keys), seen[owner][-1] + 1)
            key_positions[np.searchsorted(keys, prompts[owner].slots[seen[owner]])] = seen[owner]
            distances = positions[places, None] - key_positions
            mask[places] = (distances >= 0) & (distances < (window or np.inf))
        return keys, mask
