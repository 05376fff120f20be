"""The keys and values of all sequences, in pages, and attention that reads them there."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from marl_llm.model.attention import AttentionOptions, additive, masked_attention
from marl_llm.model.packed import PackedModel
from marl_llm.model.tensors import to_device
from marl_llm.sampling.native.scheduler import PageCopy

_TILE = 4  # rows that attend together; each passes over the others' tokens, so more would be waste
_MAX_GATHERED = 2**16  # tokens in one call


class KvCache:
    """Holds up to `pages` pages of tokens. A token's slot is `page * page_size + offset`."""

    def __init__(self, model: PackedModel, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self.device = model.backbone.device
        self.dtype = model.backbone.compute_dtype
        # A tensor for each layer, since small ones fit the gaps that the learner leaves in memory.
        empty = partial(torch.empty, dtype=self.dtype, device=self.device)
        self.layers = {
            number: empty(0, 2, shape.key_heads, shape.dim) for number, shape in model.shapes.items()
        }
        self._limit = pages * page_size
        self._cleared = 0
        # Main memory is taken only when it is written. A GPU's is not, so there the cache grows.
        self._allocate(self._limit if self.device.type == "cpu" else 0)

    def prepare(self, highest_page: int) -> None:
        """Makes room up to `highest_page`, and zeroes it: even masked slots must be finite."""
        needed = (highest_page + 1) * self.page_size
        if needed > self._slots:
            self._allocate(min(self._limit, 2 * needed))
        if needed > self._cleared:
            end = min(self._slots, 2 * needed, needed + self._limit // 32)
            for layer in self.layers.values():
                layer[self._cleared : end] = 0
            self._cleared = end

    def _allocate(self, slots: int) -> None:
        """Moves to `slots` slots, a layer at a time, so that two whole caches never exist."""
        self._slots = slots
        self.pages: dict[int, Tensor] = {}
        self.keys: dict[int, Tensor] = {}  # [1, key heads, slots, dim], for attention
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
        if not len(sources):
            return
        read, written = to_device(np.stack([sources, targets]), self.device)
        for layer in self.layers.values():
            layer.index_copy_(0, written, layer.index_select(0, read))

    def slots_of(self, pages: Sequence[int], length: int) -> np.ndarray:
        """Returns the slots of the first `length` tokens in `pages`."""
        starts = np.array(pages, dtype=np.int64)[:, None] * self.page_size
        return (starts + np.arange(self.page_size)).ravel()[:length]

    def copied_slots(self, copies: Sequence[PageCopy]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the slots to read and to write, for a scheduler's `copies`."""
        sources, targets, counts = np.array(copies, dtype=np.int64).reshape(-1, 3).T[:, :, None]
        offsets = np.arange(self.page_size)
        used = offsets < counts
        source_slots = sources * self.page_size + offsets
        target_slots = targets * self.page_size + offsets
        return source_slots[used], target_slots[used]


class GatheredAttention:
    """Attention of one new token in each row over that row's pages, by torch's own kernels.

    `table` is [rows, pages], and `lengths` count the new token. A tile of adjacent rows gathers its
    pages, each shared one once, and masks them.
    """

    def __init__(self, cache: KvCache, table: np.ndarray, lengths: np.ndarray) -> None:
        self._cache = cache
        self._width = min(_TILE, len(table))
        self._padding = -len(table) % self._width
        rows = np.minimum(np.arange(len(table) + self._padding), len(table) - 1)
        self._table, self._lengths = table[rows], lengths[rows]
        self._calls: dict[tuple[int | None, int], list[tuple[slice, Tensor, Tensor]]] = {}

    def __call__(self, layer: int, query: Tensor, options: AttentionOptions) -> Tensor:
        """Takes `query` [1, heads, rows, dim], and returns [1, rows, heads, dim]."""
        _, heads, rows, dim = query.shape
        key_heads = self._cache.layers[layer].shape[2]
        group = heads // key_heads
        kind = options.window, group
        if kind not in self._calls:
            self._calls[kind] = list(self._plan(*kind))
        if self._padding:
            query = pad(query, (0, 0, 0, self._padding))
        # A key head's queries from all rows of a tile go through the kernel as one sequence.
        query = query.view(key_heads, group, -1, self._width, dim)
        query = query.permute(2, 0, 3, 1, 4).flatten(2, 3)
        if options.sinks is not None:
            options = options._replace(sinks=options.sinks.view(key_heads, group).repeat(1, self._width))
        outputs = []
        for tiles, pages, mask in self._calls[kind]:
            gathered = self._cache.pages[layer].index_select(0, pages)
            gathered = gathered.view(len(mask), -1, 2, key_heads, dim)
            keys, values = gathered.permute(2, 0, 3, 1, 4).unbind()
            outputs.append(masked_attention(query[tiles], keys, values, mask, options))
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        output = output.unflatten(2, (self._width, -1)).transpose(1, 2).reshape(1, -1, heads, dim)
        return output[:, :rows] if self._padding else output

    def _plan(self, window: int | None, group: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """The tiles, the pages and the mask of each call to the kernel."""
        cache, lengths = self._cache, self._lengths
        spans = np.stack([lengths - window if window else np.zeros_like(lengths), lengths])
        pages, (starts, ends) = _union(self._table, spans, self._width, cache.page_size)
        counts = np.count_nonzero(ends.any(1), axis=1).tolist()
        offsets = np.arange(cache.page_size)
        for tiles in _similar_runs(counts, _MAX_GATHERED // cache.page_size):
            longest = max(counts[tiles])
            first, last = starts[tiles, :, :longest, None], ends[tiles, :, :longest, None]
            visible = (first <= offsets) & (offsets < last)
            mask = additive(to_device(visible, cache.device).flatten(2), cache.dtype)
            mask = mask[:, None, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)
            yield tiles, to_device(pages[tiles, :longest].ravel(), cache.device), mask


def _union(table: np.ndarray, spans: np.ndarray, width: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each tile's distinct pages, padded with 0, and where its rows' `spans` lie in each page."""
    in_page = (spans[:, :, None] - size * np.arange(table.shape[1])).clip(0, size)
    rows, columns = np.nonzero(in_page[0] < in_page[1])
    tiles = rows // width
    # One number for a tile and a page, so that one sort serves all tiles.
    distinct, inverse = np.unique(tiles << 32 | table[rows, columns], return_inverse=True)
    places = inverse - np.searchsorted(distinct, tiles << 32)
    pages = np.zeros((len(table) // width, places.max() + 1), dtype=np.int64)
    pages[tiles, places] = table[rows, columns]
    by_row = np.zeros((2, len(pages), width, pages.shape[1]), dtype=np.int64)
    by_row[:, tiles, rows % width, places] = in_page[:, rows, columns]
    return pages, by_row


def _similar_runs(counts: list[int], limit: int) -> list[slice]:
    """Cuts tiles into runs with similar `counts` of pages, so that a long row slows few others."""
    runs = []
    start = longest = total = 0
    for tile, count in enumerate(counts):
        longest = max(longest, count)
        total += count
        if tile > start and (tile + 1 - start) * longest > min(1.25 * total + 32, limit):
            runs.append(slice(start, tile))
            start = tile
            longest = total = count
    return [*runs, slice(start, len(counts))]
