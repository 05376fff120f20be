"""Attention of one new token in each row over that row's pages, by two of torch's kernels."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from marl_llm.model.attention import Weighting, additive, flex, masked_attention
from marl_llm.model.hardware import to_device
from marl_llm.sampling.native.kv_cache import KvCache

_TILE = 4  # rows that attend together; each passes over the others' own tokens, so more would waste work
_MAX_GATHERED = 2**16  # tokens in one call


class GatheredAttention:
    """Gathers the pages of a few adjacent rows, each shared page once, and masks them. For any device.

    Args:
        cache: where the keys and values are.
        table: [rows, pages], each row's pages in order.
        lengths: [rows], in tokens, with the new one.
    """

    def __init__(self, cache: KvCache, table: np.ndarray, lengths: np.ndarray) -> None:
        self._cache = cache
        self._width = min(_TILE, len(table))
        self._padding = -len(table) % self._width
        rows = np.minimum(np.arange(len(table) + self._padding), len(table) - 1)
        self._table, self._lengths = table[rows], lengths[rows]
        self._calls: dict[tuple[int | None, int], list[tuple[slice, Tensor, Tensor]]] = {}

    def __call__(self, layer: int, query: Tensor, weighting: Weighting) -> Tensor:
        """Takes `query` [1, heads, rows, dim], and returns [1, rows, heads, dim]."""
        _, heads, rows, dim = query.shape
        key_heads = self._cache.layers[layer].shape[2]
        group = heads // key_heads
        if (kind := (weighting.window, group)) not in self._calls:
            self._calls[kind] = list(self._plan(*kind))
        if self._padding:
            query = pad(query, (0, 0, 0, self._padding))
        # A key head's queries from all rows of a tile go through the kernel as one sequence.
        query = query.view(key_heads, group, -1, self._width, dim).permute(2, 0, 3, 1, 4).flatten(2, 3)
        if weighting.sinks is not None:
            weighting = weighting._replace(
                sinks=weighting.sinks.view(key_heads, group).repeat(1, self._width)
            )
        outputs = []
        for tiles, pages, mask in self._calls[kind]:
            gathered = self._cache.pages[layer].index_select(0, pages).view(len(mask), -1, 2, key_heads, dim)
            keys, values = gathered.permute(2, 0, 3, 1, 4).unbind()
            outputs.append(masked_attention(query[tiles], keys, values, mask, weighting))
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
            visible = (starts[tiles, :, :longest, None] <= offsets) & (
                offsets < ends[tiles, :, :longest, None]
            )
            mask = additive(to_device(visible, cache.device).flatten(2), cache.dtype)
            mask = mask[:, None, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)
            yield tiles, to_device(pages[tiles, :longest].ravel(), cache.device), mask


def _union(table: np.ndarray, spans: np.ndarray, width: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each tile's distinct pages, padded with 0, and where its rows' `spans` start and end in each."""
    in_page = (spans[:, :, None] - size * np.arange(table.shape[1])).clip(0, size)
    rows, columns = np.nonzero(in_page[0] < in_page[1])
    tiles = rows // width
    distinct, inverse = np.unique(tiles << 32 | table[rows, columns], return_inverse=True)
    places = inverse - np.searchsorted(distinct, tiles << 32)
    pages = np.zeros((len(table) // width, places.max() + 1), dtype=np.int64)
    pages[tiles, places] = table[rows, columns]
    by_row = np.zeros((2, len(pages), width, pages.shape[1]), dtype=np.int64)
    by_row[:, tiles, rows % width, places] = in_page[:, rows, columns]
    return pages, by_row


def _similar_runs(counts: list[int], limit: int) -> list[slice]:
    """Cuts tiles into runs that are little padded, so that one long row does not slow all the others."""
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


class FlexPagedAttention:
    """FlexAttention with the page table as its block mask. It reads pages in place, and its shapes are fixed.

    Args:
        cache: where the keys and values are.
        table: [rows, pages] in int32, each row's pages in order. What follows them is never read.
        positions: [rows], of the new tokens.
        slots: [rows], of the new tokens.
    """

    def __init__(self, cache: KvCache, table: Tensor, positions: Tensor, slots: Tensor) -> None:
        self._cache = cache
        self._table = table
        self._positions = positions
        self._slots = slots.clone()  # the compiled kernel wants a tensor of its own, not a view
        self._masks: dict[tuple[int | None, int], BlockMask] = {}

    def __call__(self, layer: int, query: Tensor, weighting: Weighting) -> Tensor:
        """Takes `query` [1, heads, rows, dim], and returns [1, rows, heads, dim]."""
        keys, values = self._cache.keys[layer], self._cache.values[layer]
        # A key head's queries go in as a sequence, since the kernel's own grouping takes only powers of two.
        grouped = query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1)).contiguous()
        if (kind := (weighting.window, grouped.shape[2])) not in self._masks:
            self._masks[kind] = self._mask(*kind)
        if weighting.sinks is not None:
            weighting = weighting._replace(sinks=weighting.sinks.view(keys.shape[1], -1))
        output = flex(flex_kernel(), grouped, keys, values, weighting, block_mask=self._masks[kind])
        return output.flatten(1, 2)[None]

    def _mask(self, window: int | None, group: int) -> BlockMask:
        size, slots, table = self._cache.page_size, self._slots, self._table
        first = (self._positions + 1 - (window or self._cache.slots)).clamp(min=0)  # position that a row sees
        if window:
            columns = first[:, None] // size + torch.arange(table.shape[1], device=table.device)
            table = table.gather(1, columns.clamp(max=table.shape[1] - 1))
        first_page, last_page_end = table[:, 0].long() * size, (slots // size + 1) * size
        first_slot = first_page + first % size

        def is_seen(row: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
            is_written = (slot <= slots[row]) | (slot >= last_page_end[row])
            return is_written & ((slot >= first_slot[row]) | (slot < first_page[row]))

        return BlockMask.from_kv_blocks(
            (self._positions // size - first // size + 1).int()[:, None, None],
            table[:, None, None],
            BLOCK_SIZE=(128, size),
            mask_mod=is_seen,
            seq_lengths=(group, self._cache.slots),
            compute_q_blocks=False,
        )


@cache
def flex_kernel() -> Any:
    """FlexAttention, compiled for each shape: its decoding kernel needs a fixed number of rows."""

    # A function of its own, or it would share the limit on recompiling with the learner's.
    def decode(query: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Any:
        return flex_attention(query, keys, values, **options)

    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 64)
    # Not compiled, it would ignore the page table. With `fullgraph` that is an error.
    return torch.compile(decode, dynamic=False, fullgraph=True)
