"""The keys and values of all sequences, in pages."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from marl_llm.model.hardware import to_device
from marl_llm.model.packed import PackedModel


class KvCache:
    """Holds up to `pages` pages of `page_size` tokens. A token's slot is `page * page_size + offset`."""

    def __init__(self, model: PackedModel, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self.device = model.backbone.device
        self.dtype = model.backbone.compute_dtype
        self.layers = {  # a tensor for each, since small ones fit the gaps that the learner leaves
            number: torch.empty(0, 2, shape.key_heads, shape.dim, dtype=self.dtype, device=self.device)
            for number, shape in model.shapes.items()
        }
        self._limit = pages * page_size
        self._cleared = 0
        # Main memory is taken only when it is written. A GPU's is taken at once, so there the cache grows.
        self._allocate(self._limit if self.device.type == "cpu" else 0)

    def prepare(self, highest_page: int) -> None:
        """Makes room for pages, and zeroes it: masked slots are still multiplied, so they must be finite."""
        needed = (highest_page + 1) * self.page_size
        if needed > self._slots:
            self._allocate(min(self._limit, 2 * needed))
        if needed > self._cleared:
            end = min(self._slots, needed + self._limit // 32)
            for layer in self.layers.values():
                layer[self._cleared : end] = 0
            self._cleared = end

    def _allocate(self, slots: int) -> None:
        """Moves to `slots` slots, a layer at a time, so that two whole caches never exist."""
        self._slots = slots
        self.pages: dict[int, Tensor] = {}
        self.keys: dict[int, Tensor] = {}  # [1, key heads, slots, dim], as attention takes them
        self.values: dict[int, Tensor] = {}
        self.addresses = [0] * (max(self.layers) + 1)
        for number, old in self.layers.items():
            layer = self.layers[number] = old.new_empty(slots, *old.shape[1:])
            layer[: self._cleared] = old[: self._cleared]
            self.pages[number] = layer.unflatten(0, (slots // self.page_size, self.page_size))
            self.keys[number], self.values[number] = layer[None].permute(2, 0, 3, 1, 4)
            self.addresses[number] = layer.data_ptr()

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """Stores `key` and `value`, each [1, key heads, tokens, dim], in `slots`."""
        self.keys[layer].index_copy_(2, slots, key)
        self.values[layer].index_copy_(2, slots, value)

    def copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Copies the slots `sources` to `targets`, in every layer."""
        read, written = to_device(np.stack([sources, targets]), self.device)
        for layer in self.layers.values() if len(sources) else ():
            layer.index_copy_(0, written, layer.index_select(0, read))

    def slots_of(self, pages: Sequence[int], length: int) -> np.ndarray:
        """Returns the slots of the first `length` tokens in `pages`."""
        return (
            np.array(pages, dtype=np.int64)[:, None] * self.page_size + np.arange(self.page_size)
        ).ravel()[:length]

    def copied_slots(self, copies: Sequence[tuple[int, int, int]]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the slots to read and to write, for a scheduler's `copies`."""
        sources, targets, counts = np.array(copies, dtype=np.int64).reshape(-1, 3).T[:, :, None]
        offsets = np.arange(self.page_size)
        used = offsets < counts
        return (sources * self.page_size + offsets)[used], (targets * self.page_size + offsets)[used]
