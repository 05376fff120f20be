"""Triton kernels that each make one pass over a layer's activations, where torch makes several."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_HEADS, _COLUMNS = 8, 1024  # of one token, in one program


def swiglu(both: Tensor, grad: Tensor | None = None) -> Tensor:
    """Returns the SwiGLU of `both` [rows, 2 * width]; or, given that result's `grad`, the one of `both`."""
    rows, width = len(both), both.shape[1] // 2
    output = both.new_empty(rows, width if grad is None else 2 * width)
    grad = None if grad is None else grad.contiguous()
    with torch.cuda.device_of(both):
        _swiglu[rows, triton.cdiv(width, _COLUMNS)](both.contiguous(), grad, output, width, _COLUMNS)
    return output


@triton.jit
def _swiglu(
    both: tl.tensor, grad: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    start, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, gates = columns < WIDTH, 2 * start + columns
    gate = tl.load(both + gates, inside).to(tl.float32)
    value = tl.load(both + gates + WIDTH, inside).to(tl.float32)
    opening = tl.sigmoid(gate)
    if grad is None:
        tl.store(output + start + columns, gate * opening * value, inside)
    else:
        opened = tl.load(grad + start + columns, inside).to(tl.float32) * opening
        tl.store(output + gates, opened * value * (1 + gate * (1 - opening)), inside)
        tl.store(output + gates + WIDTH, opened * gate, inside)


class NormAndRotate(torch.autograd.Function):
    """Applies the frozen RMS `norms`, if any, and RoPE to the queries and keys among `heads`.

    `heads` is [1, tokens, heads, dim]: the queries, and then `key_heads` each of keys and values.
    """

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, key_heads: int, norms: Any) -> Tensor:
        ctx.save_for_backward(heads if norms else None, cos, sin)
        ctx.settings = key_heads, norms
        return _launch(heads, None, cos, sin, key_heads, norms, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (heads, cos, sin), (key_heads, norms) = ctx.saved_tensors, ctx.settings
        return _launch(grads[0], heads, cos, sin, key_heads, norms, -1), None, None, None, None


def _launch(
    x: Tensor, heads: Tensor | None, cos: Tensor, sin: Tensor, key_heads: int, norms: Any, direction: int
) -> Tensor:
    _, tokens, count, dim = x.shape
    output = x.new_empty(x.shape)
    inputs = x.contiguous(), heads, *(each.reshape(tokens, dim).contiguous() for each in (cos, sin))
    weights = (norms[0].weight, norms[1].weight, norms[0].variance_epsilon) if norms else (None, None, None)
    sizes = count, key_heads, dim // 2, triton.next_power_of_2(dim // 2), _HEADS
    with torch.cuda.device_of(x):
        _rotate[tokens, triton.cdiv(count, _HEADS)](*inputs, output, *weights, direction, *sizes, num_warps=2)
    return output


@triton.jit
def _rotate(
    x: tl.tensor,
    before: tl.tensor,  # in the backward pass, where `x` is the gradient: the norms' input
    cosines: tl.tensor,
    sines: tl.tensor,
    output: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    EPSILON: tl.constexpr,
    DIRECTION: tl.constexpr,
    COUNT: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads, columns = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None], tl.arange(0, COLUMNS)[None, :]
    cells, inside = (token * COUNT + heads) * 2 * HALF + columns, (heads < COUNT) & (columns < HALF)
    first_in, second_in = _halves(x + cells, inside, HALF)
    cos = tl.load(cosines + token * 2 * HALF + columns, columns < HALF, 0.0).to(tl.float32)
    sin = tl.load(sines + token * 2 * HALF + columns, columns < HALF, 0.0).to(tl.float32) * DIRECTION
    first, second = first_in, second_in
    if EPSILON is not None:
        is_query = heads < COUNT - 2 * KEY_HEADS
        query_first, query_second = _halves(query_weight + columns, columns < HALF, HALF)
        key_first, key_second = _halves(key_weight + columns, columns < HALF, HALF)
        a, b = (first, second) if before is None else _halves(before + cells, inside, HALF)
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + EPSILON)
        first_factor = scale * tl.where(is_query, query_first, key_first)
        second_factor = scale * tl.where(is_query, query_second, key_second)
        if before is None:
            first, second = first * first_factor, second * second_factor
    first, second = first * cos - second * sin, second * cos + first * sin
    if before is not None:
        first, second = first * first_factor, second * second_factor
        along = tl.sum(first * a + second * b, 1, keep_dims=True) / (2 * HALF) * scale * scale
        first, second = first - a * along, second - b * along
    is_value = heads >= COUNT - KEY_HEADS
    tl.store(output + cells, tl.where(is_value, first_in, first), inside)
    tl.store(output + cells + HALF, tl.where(is_value, second_in, second), inside)


@triton.jit
def _halves(cells: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(cells, inside, 0.0).to(tl.float32), tl.load(cells + HALF, inside, 0.0).to(tl.float32)
