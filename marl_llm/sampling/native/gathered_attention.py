"""Attention of one new token in each row over that row's pages, by torch's own kernels."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from marl_llm.model.attention import Weighting, additive, masked_attention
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
