"""The keys and values of all sequences, in pages, and which token prefixes the pages store."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from marl_llm.model.attention import Weighting, additive, masked_attention
from marl_llm.model.hardware import to_device
from marl_llm.model.packed import PackedModel
from marl_llm.model.trie import common_length
from marl_llm.sampling.native.sampler import Version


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


Tokens = tuple[int, ...]


class PagePool:
    """Hands out `count` pages of `size` tokens. Page 0 is never handed out: padding writes to it.

    A page is pinned while a running sequence reads it. A remembered sequence keeps its pages until they are
    needed for something else, so that a later prompt can share them.
    """

    def __init__(self, count: int, size: int) -> None:
        self.count = count
        self.size = size
        self.highest = 0  # that was ever handed out
        self._free = list(range(count - 1, 0, -1))
        self._pins = np.zeros(count, dtype=np.int64)
        self._holders = np.zeros(count, dtype=np.int64)  # pins and remembered sequences
        self._remembered: OrderedDict[tuple[Version, Tokens], list[int]] = OrderedDict()  # oldest first
        self._sorted: dict[Version, list[Tokens]] = {}

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    @property
    def available(self) -> int:
        """The number of pages that are not pinned."""
        return self.count - 1 - int(np.count_nonzero(self._pins))

    def allocate(self) -> int | None:
        """Returns a pinned page, or None if all are pinned."""
        if not self._free and self.available:
            while not self._free:
                self._forget(*next(iter(self._remembered)))
        if not self._free:
            return None
        page = self._free.pop()
        self._pins[page] = self._holders[page] = 1
        self.highest = max(self.highest, page)
        return page

    def pin(self, pages: Sequence[int]) -> None:
        self._pins[list(pages)] += 1
        self._holders[list(pages)] += 1

    def unpin(self, pages: Sequence[int]) -> None:
        self._pins[list(pages)] -= 1
        self._release(list(pages))

    def remember(self, version: Version, tokens: Tokens, pages: Sequence[int]) -> None:
        """Notes that `pages` store `tokens`, as computed by `version`."""
        if tokens and (version, tokens) not in self._remembered:
            own = self._remembered[version, tokens] = list(pages[: self.pages_for(len(tokens))])
            self._holders[own] += 1
            insort(self._sorted.setdefault(version, []), tokens)

    def match(self, version: Version, tokens: Tokens) -> tuple[int, list[int]]:
        """Returns the length of the longest stored prefix of `tokens`, and its pages."""
        known = self._sorted.get(version, [])
        place = bisect_left(known, tokens)
        # In sorted order, the longest common prefix is with a neighbour.
        neighbours = [(common_length(tokens, other), other) for other in known[max(place - 1, 0) : place + 1]]
        length, best = max(neighbours, default=(0, ()))
        if not length:
            return 0, []
        self._remembered.move_to_end((version, best))
        return length, self._remembered[version, best][: self.pages_for(length)]

    def forget_version(self, version: Version) -> None:
        for tokens in list(self._sorted.get(version, ())):
            self._forget(version, tokens)

    def _forget(self, version: Version, tokens: Tokens) -> None:
        known = self._sorted[version]
        del known[bisect_left(known, tokens)]
        if not known:
            del self._sorted[version]
        self._release(self._remembered.pop((version, tokens)))

    def _release(self, pages: list[int]) -> None:
        self._holders[pages] -= 1
        self._free += [page for page in reversed(pages) if not self._holders[page]]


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
