"""Triton kernels for attention over the paged cache, which they read in place.

The decoding kernel finds the cache through an address in a tensor. So a CUDA graph that holds it
stays valid when the cache is freed or grows. One compilation serves any number of rows and pages.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from marl_llm.model.attention import AttentionOptions, with_adjacent_numbers

_PROGRAMS = 256  # enough to fill a GPU; few rows are each split into parts, to get there
_MAX_PARTS = 16
_TILE_BYTES = 2**14  # of keys; shared memory must also hold the values and the next tile
_LOWEST = tl.constexpr(-1e30)  # a softmax's first peak; finite, so that an empty one has no NaN
_OPTIONS = {"num_stages": 2, "num_warps": 4}


def attend_in_pages(
    address: Tensor,
    page_size: int,
    table: Tensor,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
) -> Tensor:
    """Stores each row's new `key` and `value`, and returns its attention: [1, rows, heads, dim].

    Args:
        address: [1], of the layer's cache, which is [slots, 2, key heads, dim] in the format of `key`.
        page_size: a power of two, from 16.
        table: [rows, pages], each row's pages in order. What follows them is never read.
        positions: [rows], of the new tokens.
        query: [1, heads, rows, dim].
        key: [1, key heads, rows, dim], like `value`.
    """
    _, heads, rows, dim = query.shape
    key_heads = key.shape[1]
    query, key, value = (with_adjacent_numbers(x) for x in (query.to(key.dtype), key, value))
    output = query.new_empty(1, rows, heads, dim)
    parts = max(1, min(_MAX_PARTS, _PROGRAMS // (rows * key_heads)))
    means = log_totals = None
    if parts > 1:
        means = query.new_empty(rows, heads, parts, dim, dtype=torch.float32)
        log_totals = means.new_empty(rows, heads, parts)
    layer = _layer_constants(query, key_heads, options)
    _decode[rows, key_heads, parts](
        address,
        table,
        table.stride(0),
        positions,
        *(argument for x in (query, key, value) for argument in (x, x.stride(1), x.stride(2))),
        options.sinks,
        output if means is None else means,
        log_totals,
        PAGE=page_size,
        TILE=min(page_size, _tile(query)),
        QUERIES=max(16, triton.next_power_of_2(heads // key_heads)),
        **layer,
        **_OPTIONS,
    )
    if parts > 1:
        _join_parts[rows * heads,](
            means, log_totals, output, parts, dim, layer["WIDTH"], _MAX_PARTS, num_warps=2
        )
    return output


def attend_to_slots(
    cache: Tensor, slots: Tensor, runs: Tensor, longest: int, query: Tensor, options: AttentionOptions
) -> Tensor:
    """Returns the causal attention of runs of tokens that `cache` holds: [1, tokens, heads, dim].

    Args:
        cache: [slots, 2, key heads, dim], of the layer.
        slots: of all the tokens of each run's sequence, one sequence after the other.
        runs: [runs, 4]. Each has its first place in `query`, its length, its first position in its
            sequence, and that sequence's first place in `slots`.
        longest: the length of the longest run.
        query: [1, heads, tokens, dim].
    """
    _, heads, tokens, dim = query.shape
    key_heads = cache.shape[2]
    query = with_adjacent_numbers(query.to(cache.dtype))
    output = query.new_empty(1, tokens, heads, dim)
    tile = _tile(query)
    with torch.cuda.device_of(query):
        _prefill[len(runs), triton.cdiv(longest * heads // key_heads, tile), key_heads](
            cache,
            slots,
            runs,
            query,
            query.stride(1),
            query.stride(2),
            options.sinks,
            output,
            TILE=tile,
            **_layer_constants(query, key_heads, options),
            num_stages=2,
        )
    return output


def _width(query: Tensor) -> int:
    return max(16, triton.next_power_of_2(query.shape[3]))


def _tile(query: Tensor) -> int:
    """The number of tokens that are read at a time."""
    return max(16, min(64, _TILE_BYTES // (_width(query) * query.itemsize)))


def _layer_constants(query: Tensor, key_heads: int, options: AttentionOptions) -> dict[str, float | None]:
    _, heads, _, dim = query.shape
    return {
        "SCALE": options.scale or dim**-0.5,
        "SOFTCAP": options.softcap,
        "WINDOW": options.window,
        "KEY_HEADS": key_heads,
        "GROUP": heads // key_heads,
        "DIM": dim,
        "WIDTH": _width(query),
    }


@triton.jit
def _decode(
    address: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    positions: tl.tensor,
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
    means: tl.tensor,
    log_totals: tl.tensor,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    QUERIES: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One key head's attention over one part of a row. Part 0 has the new token and the sink."""
    row, group, part, parts = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    cache = tl.multiple_of(tl.load(address).to(query.dtype), 16) + group * DIM
    pages = table + row * table_row
    position = tl.load(positions + row).to(tl.int32)
    columns, members = tl.arange(0, WIDTH)[None, :], tl.arange(0, QUERIES)
    heads = group * GROUP + members
    is_query = (members < GROUP)[:, None] & (columns < DIM)
    queries = tl.load(query + row * query_row + heads[:, None] * query_head + columns, is_query, 0.0)
    new_key = tl.load(key + row * key_row + group * key_head + columns, columns < DIM, 0.0)
    new_value = tl.load(value + row * value_row + group * value_head + columns, columns < DIM, 0.0)
    slot = tl.load(pages + position // PAGE).to(tl.int64) * PAGE + position % PAGE

    score = _capped(tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1) * SCALE, SOFTCAP)
    peak, total = _at_sinks(sinks, heads, members < GROUP, QUERIES)
    higher = tl.maximum(peak, score)
    weight = tl.where(part == 0, tl.exp(score - higher), 0.0)
    total = tl.where(part == 0, total * tl.exp(peak - higher), 0.0) + weight
    peak = tl.where(part == 0, higher, _LOWEST)
    summed = weight[:, None] * new_value.to(tl.float32)

    start = 0 if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0)
    share = tl.cdiv(tl.cdiv(position, TILE) - start // TILE, parts)
    first = start // TILE + part * share
    for tile in range(first, tl.minimum(first + share, tl.cdiv(position, TILE))):
        places = tile * TILE + tl.arange(0, TILE)
        slots = tl.load(pages + tile * TILE // PAGE).to(tl.int64) * PAGE + places % PAGE
        seen = (places >= start) & (places < position)
        peak, total, summed = _attend_to_tile(
            queries,
            peak,
            total,
            summed,
            cache,
            slots,
            seen,
            seen[None, :],
            SCALE,
            SOFTCAP,
            KEY_HEADS,
            DIM,
            WIDTH,
        )

    place = (row * KEY_HEADS * GROUP + heads) * parts + part
    total = tl.maximum(total, 1e-30)  # a part may be empty
    tl.store(means + place[:, None] * DIM + columns, summed / total[:, None], is_query)
    if log_totals is not None:
        tl.store(log_totals + place, peak + tl.log(total), members < GROUP)
    if part == 0:
        stored = cache + slot * 2 * KEY_HEADS * DIM + columns
        tl.store(stored, new_key, columns < DIM)
        tl.store(stored + KEY_HEADS * DIM, new_value, columns < DIM)


@triton.jit(do_not_specialize=["parts"])
def _join_parts(
    means: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    parts: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    MAX_PARTS: tl.constexpr,
) -> None:
    """Averages the parts of one head of one row, each by the total of its softmax."""
    head, columns, numbers = tl.program_id(0), tl.arange(0, WIDTH), tl.arange(0, MAX_PARTS)
    places, inside = head * parts + numbers, (numbers < parts)[:, None] & (columns < DIM)[None, :]
    logs = tl.load(log_totals + places, numbers < parts, float("-inf"))
    values = tl.load(means + places[:, None] * DIM + columns[None, :], inside, 0.0)
    weights = tl.exp(logs - tl.max(logs))
    tl.store(
        output + head * DIM + columns, tl.sum(weights[:, None] * values, 0) / tl.sum(weights), columns < DIM
    )


@triton.jit
def _prefill(
    cache: tl.tensor,
    all_slots: tl.tensor,
    runs: tl.tensor,
    query: tl.tensor,
    query_head: tl.tensor,
    query_row: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    TILE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The attention of one tile of a run's queries: token by token, all those of one key head."""
    run, first_query, group = runs + 4 * tl.program_id(0), tl.program_id(1) * TILE, tl.program_id(2)
    length = tl.load(run + 1)
    if first_query >= length * GROUP:
        return
    first_position, own_slots = tl.load(run + 2), all_slots + tl.load(run + 3)
    columns, numbers = tl.arange(0, WIDTH)[None, :], first_query + tl.arange(0, TILE)
    tokens, heads = numbers // GROUP, group * GROUP + numbers % GROUP
    rows, positions = (tl.load(run) + tokens).to(tl.int64), (first_position + tokens)[:, None]
    is_query = (tokens < length)[:, None] & (columns < DIM)
    queries = tl.load(query + (rows * query_row + heads * query_head)[:, None] + columns, is_query, 0.0)

    peak, total = _at_sinks(sinks, heads, tokens < length, TILE)
    summed = tl.zeros([TILE, WIDTH], tl.float32)
    start = 0 if WINDOW is None else tl.maximum(first_position + first_query // GROUP + 1 - WINDOW, 0)
    end = first_position + tl.minimum(length, tl.cdiv(first_query + TILE, GROUP))
    for first in range(start, end, TILE):
        places = first + tl.arange(0, TILE)
        slots = tl.load(own_slots + places, places < end, 0).to(tl.int64)
        seen = places[None, :] <= positions
        if WINDOW is not None:
            seen &= places[None, :] > positions - WINDOW
        peak, total, summed = _attend_to_tile(
            queries,
            peak,
            total,
            summed,
            cache + group * DIM,
            slots,
            places < end,
            seen,
            SCALE,
            SOFTCAP,
            KEY_HEADS,
            DIM,
            WIDTH,
        )
    cells = output + (rows * KEY_HEADS * GROUP + heads)[:, None] * DIM + columns
    tl.store(cells, summed / tl.maximum(total, 1e-30)[:, None], is_query)


@triton.jit
def _at_sinks(
    sinks: tl.tensor, heads: tl.tensor, is_query: tl.tensor, QUERIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The peak and the total with which each query's running softmax starts."""
    if sinks is None:
        peak, total = tl.full([QUERIES], _LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
    else:
        peak, total = tl.load(sinks + heads, is_query, 0.0).to(tl.float32), tl.full([QUERIES], 1, tl.float32)
    return peak, total


@triton.jit
def _attend_to_tile(
    queries: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    summed: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    is_stored: tl.tensor,
    seen: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds the tokens in `slots` to a running softmax: its peak, total and sum of values."""
    columns = tl.arange(0, WIDTH)[None, :]
    cells, inside = (
        cache + slots[:, None] * 2 * KEY_HEADS * DIM + columns,
        is_stored[:, None] & (columns < DIM),
    )
    keys = tl.load(cells, inside, 0.0)
    values = tl.load(cells + KEY_HEADS * DIM, inside, 0.0)
    scores = _capped(tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE, SOFTCAP)
    scores = tl.where(seen, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
    summed = tl.dot(weights.to(values.dtype), values, summed * decay[:, None], input_precision="ieee")
    return higher, total * decay + tl.sum(weights, 1), summed


@triton.jit
def _capped(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    return scores if SOFTCAP is None else SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # a tanh
