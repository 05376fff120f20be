"""A Triton kernel for the attention of one new token in each row, which reads that row's pages in place.

It finds the cache through an address in a tensor. So a CUDA graph that holds it stays valid when the cache
is freed for an update, or grows. One compilation serves any number of rows and pages.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from marl_llm.model.attention import Weighting

_PROGRAMS = 512  # enough to fill a GPU; few rows are each split into parts, to get there
_MAX_PARTS = 16
_TILE_BYTES = 2**14  # of keys; shared memory must also hold the values and the next tile


def attend_in_pages(
    address: Tensor,
    page_size: int,
    table: Tensor,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weighting: Weighting,
) -> Tensor:
    """Stores each row's new `key` and `value`, and returns its attention: [1, rows, heads, dim].

    Args:
        address: [1], of the layer's cache, which is [slots, 2, key heads, dim] in the format of `key`.
        page_size: a power of two, from 16.
        table: [rows, pages], each row's pages in order. What follows them is never read.
        positions: [rows], of the new tokens.
        query: [1, heads, rows, dim].
        key: [1, key heads, rows, dim].
        value: like `key`.
        weighting: the layer's.
    """
    _, heads, rows, dim = query.shape
    key_heads, width = key.shape[1], max(16, triton.next_power_of_2(dim))
    query, key, value = (x if x.stride(3) == 1 else x.contiguous() for x in (query.to(key.dtype), key, value))
    parts = max(1, min(_MAX_PARTS, _PROGRAMS // (rows * key_heads)))
    sums = query.new_empty(rows, heads, parts, dim, dtype=torch.float32)
    peaks, totals = sums.new_empty(2, rows, heads, _MAX_PARTS)
    output = query.new_empty(1, rows, heads, dim)
    shared = address, table, table.stride(0), positions, sums, peaks, totals, query, *query.stride()[1:3]
    fixed = weighting.scale or dim**-0.5, weighting.softcap, page_size, key_heads, heads // key_heads, dim
    tile = max(16, min(page_size, _TILE_BYTES // (width * key.itemsize)))
    queries = max(16, triton.next_power_of_2(heads // key_heads))
    _over_stored[rows, key_heads, parts](
        *shared, *fixed, width, _MAX_PARTS, weighting.window, tile, queries, num_stages=2
    )
    new = key, *key.stride()[1:3], value, *value.stride()[1:3], weighting.sinks, output, parts
    _with_new[rows, heads](*shared, *new, *fixed, width, _MAX_PARTS, num_warps=2)
    return output


@triton.jit
def _over_stored(
    address: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    positions: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    query: tl.tensor,
    query_head: tl.tensor,
    query_row: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """A running softmax of one key head's queries, over one part of a row's earlier tokens."""
    row, key_head, part, parts = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    cache = tl.multiple_of(tl.load(address).to(query.dtype), 16)
    columns, members = tl.arange(0, WIDTH)[None, :], tl.arange(0, QUERIES)
    heads = key_head * GROUP + members
    is_query = (members < GROUP)[:, None] & (columns < DIM)
    queries = tl.load(query + row * query_row + heads[:, None] * query_head + columns, is_query, 0.0)
    end = tl.load(positions + row).to(tl.int32)
    start = 0 if WINDOW is None else tl.maximum(end + 1 - WINDOW, 0)
    share = tl.cdiv(tl.cdiv(end, TILE) - start // TILE, parts)
    first = start // TILE + part * share
    peak = tl.full([QUERIES], -1e30, tl.float32)  # finite, so that a part with no tokens has no NaN
    total = tl.zeros([QUERIES], tl.float32)
    summed = tl.zeros([QUERIES, WIDTH], tl.float32)
    for tile in range(first, tl.minimum(first + share, tl.cdiv(end, TILE))):
        places = tile * TILE + tl.arange(0, TILE)
        page = tl.load(table + row * table_row + tile * TILE // PAGE).to(tl.int64)
        cells = cache + ((page * PAGE + places % PAGE) * 2 * KEY_HEADS + key_head)[:, None] * DIM + columns
        seen = (places >= start) & (places < end)
        keys = tl.load(cells, seen[:, None] & (columns < DIM), 0.0)
        values = tl.load(cells + KEY_HEADS * DIM, seen[:, None] & (columns < DIM), 0.0)
        scores = _capped(tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE, SOFTCAP)
        scores = tl.where(seen[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = total * decay + tl.sum(weights, 1)
        summed = tl.dot(weights.to(values.dtype), values, summed * decay[:, None], input_precision="ieee")
        peak = higher
    own = row * KEY_HEADS * GROUP + heads
    tl.store(sums + (own * parts + part)[:, None] * DIM + columns, summed, is_query)
    tl.store(peaks + own * MAX_PARTS + part, peak, members < GROUP)
    tl.store(totals + own * MAX_PARTS + part, total, members < GROUP)


@triton.jit(do_not_specialize=["parts"])
def _with_new(
    address: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    positions: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    query: tl.tensor,
    query_head: tl.tensor,
    query_row: tl.tensor,
    key: tl.tensor,
    key_head: tl.tensor,
    key_row: tl.tensor,
    value: tl.tensor,
    value_head: tl.tensor,
    value_row: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    parts: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PAGE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    MAX_PARTS: tl.constexpr,
) -> None:
    """Joins one head's parts with the new token and the sink. A group's first head stores that token."""
    row, head = tl.program_id(0), tl.program_id(1)
    columns, each = tl.arange(0, WIDTH), tl.arange(0, MAX_PARTS)
    inside, own = columns < DIM, row * KEY_HEADS * GROUP + head
    new_query = tl.load(query + row * query_row + head * query_head + columns, inside, 0.0)
    new_key = tl.load(key + row * key_row + head // GROUP * key_head + columns, inside, 0.0)
    new_value = tl.load(value + row * value_row + head // GROUP * value_head + columns, inside, 0.0)
    score = _capped(tl.sum(new_query.to(tl.float32) * new_key.to(tl.float32)) * SCALE, SOFTCAP)
    sink = float("-inf") if sinks is None else tl.load(sinks + head).to(tl.float32)
    peak = tl.load(peaks + own * MAX_PARTS + each, each < parts, float("-inf"))
    highest = tl.maximum(tl.maximum(tl.max(peak), score), sink)
    weights, weight = tl.exp(peak - highest), tl.exp(score - highest)
    total = tl.sum(weights * tl.load(totals + own * MAX_PARTS + each, each < parts, 0.0))
    cells = sums + (own * parts + each)[:, None] * DIM + columns[None, :]
    summed = tl.sum(weights[:, None] * tl.load(cells, (each < parts)[:, None] & inside[None, :], 0.0), 0)
    result = (summed + weight * new_value.to(tl.float32)) / (total + weight + tl.exp(sink - highest))
    tl.store(output + own * DIM + columns, result, inside)
    if head % GROUP == 0:
        position = tl.load(positions + row)
        slot = tl.load(table + row * table_row + position // PAGE).to(tl.int64) * PAGE + position % PAGE
        stored = tl.load(address).to(key.dtype) + (slot * 2 * KEY_HEADS + head // GROUP) * DIM + columns
        tl.store(stored, new_key, inside)
        tl.store(stored + KEY_HEADS * DIM, new_value, inside)


@triton.jit
def _capped(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    return scores if SOFTCAP is None else SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # a tanh
