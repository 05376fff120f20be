"""Triton kernels that each make one pass over a layer's activations, where torch makes several.

Those between a decoder's products can first add an adapter's low-rank term to what they read,
which saves that term a pass of its own.
"""

from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import rms_norm, silu

# Stands for `(narrow * mask) @ up`: narrow [rows, rank], such a mask or None, up [rank, width].
Term = tuple[Tensor, Tensor | None, Tensor]
_COLUMNS = 128


def _tile_rows(rows: int) -> int:
    """A decode step needs many small tiles to fill the GPU. Large ones read a term less often."""
    return 16 if rows <= 512 else 32


def _arguments(term: Term | None, at_most: int = 64) -> tuple[Tensor | int | None, ...]:
    """The tensors and the rank of `term`, and how many ranks to read at a time: 0 without a term.

    Only that last number is compiled in, so that teams of all sizes share a few kernels.
    """
    if term is None:
        return None, None, None, 0, 0
    narrow, mask, up = term
    at_a_time = min(at_most, max(16, triton.next_power_of_2(len(up))))
    return narrow.contiguous(), mask, up.contiguous(), len(up), at_a_time


@triton.jit
def _read(
    x: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    has_row: tl.tensor,
    has_column: tl.tensor,
    narrow: tl.tensor,
    mask: tl.tensor,
    up: tl.tensor,
    rank: tl.tensor,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A tile of `x` in float32, with the low-rank term added if there is one."""
    tile = tl.load(x + rows * WIDTH + columns, has_row & has_column, 0.0).to(tl.float32)
    if RANKS > 0:
        for first in tl.range(0, rank, RANKS, num_stages=1):
            ranks = first + tl.arange(0, RANKS)
            cells, inside = rows * rank + ranks[None, :], has_row & (ranks[None, :] < rank)
            factors = tl.load(narrow + cells, inside, 0.0)
            if mask is not None:
                factors *= tl.load(mask + cells, inside, 0.0)
            ups = tl.load(up + ranks[:, None] * WIDTH + columns, (ranks[:, None] < rank) & has_column, 0.0)
            tile = tl.dot(factors, ups, tile, input_precision="ieee")
    return tile


def swiglu(both: Tensor, term: Term | None = None) -> Tensor:
    """Returns the SwiGLU of `both` [rows, 2 * width] plus `term`."""
    output = both.new_empty(len(both), both.shape[1] // 2)
    _launch_swiglu(both, output, None, None, term)
    return output


def swiglu_backward(both: Tensor, grad: Tensor, term: Term | None = None) -> tuple[Tensor, Tensor]:
    """Returns the SwiGLU of `both`, and the gradient of `both`. The SwiGLU's is `grad` + `term`."""
    output, grad_both = both.new_empty(grad.shape), both.new_empty(both.shape)
    _launch_swiglu(both, output, grad.contiguous(), grad_both, term)
    return output, grad_both


def _launch_swiglu(
    both: Tensor, output: Tensor, grad: Tensor | None, grad_both: Tensor | None, term: Term | None
) -> None:
    rows, width = output.shape
    tile = _tile_rows(rows)
    tiles = triton.cdiv(rows, tile) * triton.cdiv(width, _COLUMNS)
    with torch.cuda.device_of(both):
        _swiglu[tiles,](
            both.contiguous(), output, grad, grad_both, rows, *_arguments(term), width, tile, _COLUMNS
        )


@triton.jit(do_not_specialize=["count"])
def _swiglu(
    both: tl.tensor,
    output: tl.tensor,
    grad: tl.tensor,
    grad_both: tl.tensor,
    count: tl.tensor,
    narrow: tl.tensor,
    mask: tl.tensor,
    up: tl.tensor,
    rank: tl.tensor,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(WIDTH, COLUMNS)
    rows = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    has_row, has_column = rows < count, columns < WIDTH
    inside = has_row & has_column
    RANKS_OF_BOTH: tl.constexpr = RANKS if grad is None else 0
    gate = _read(both, rows, columns, has_row, has_column, narrow, mask, up, rank, RANKS_OF_BOTH, 2 * WIDTH)
    value = _read(
        both, rows, WIDTH + columns, has_row, has_column, narrow, mask, up, rank, RANKS_OF_BOTH, 2 * WIDTH
    )
    opening = tl.sigmoid(gate)
    tl.store(output + rows * WIDTH + columns, gate * opening * value, inside)
    if grad is not None:
        opened = (
            _read(grad, rows, columns, has_row, has_column, narrow, mask, up, rank, RANKS, WIDTH) * opening
        )
        gates = grad_both + rows * 2 * WIDTH + columns
        tl.store(gates, opened * value * (1 + gate * (1 - opening)), inside)
        tl.store(gates + WIDTH, opened * gate, inside)


def add_and_norm(residual: Tensor, x: Tensor, term: Term | None, norm: Any) -> Tensor:
    """Adds `x` [rows, width] and `term` to `residual` in place, and returns the sum's `norm`."""
    rows, width = residual.shape
    output = torch.empty_like(residual)
    columns = triton.next_power_of_2(width)
    inputs = residual, x.contiguous(), norm.weight, output, *_arguments(term, at_most=16)
    with torch.cuda.device_of(x):
        _add_and_norm[rows,](
            *inputs, norm.variance_epsilon, width, columns, num_warps=min(16, max(1, columns // 256))
        )
    return output


@triton.jit
def _add_and_norm(
    residual: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    narrow: tl.tensor,
    mask: tl.tensor,
    up: tl.tensor,
    rank: tl.tensor,
    RANKS: tl.constexpr,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A norm needs a whole row, and a single row is too thin for `tl.dot`."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    cells, inside = row * WIDTH + columns, columns < WIDTH
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    total = tl.load(residual + cells, inside, 0.0).to(tl.float32) + tl.load(x + cells, inside, 0.0)
    if RANKS > 0:
        for first in range(0, rank, RANKS):
            for offset in tl.static_range(RANKS):
                number = first + offset
                factor = tl.load(narrow + row * rank + number, number < rank, 0.0).to(tl.float32)
                if mask is not None:
                    factor *= tl.load(mask + row * rank + number, number < rank, 0.0)
                width = tl.where(factor != 0, WIDTH, 0)  # other rows' adapters are not read
                total += factor * tl.load(up + number * WIDTH + columns, columns < width, 0.0)
    tl.store(residual + cells, total, inside)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + EPSILON)
    tl.store(output + cells, total * scale * gain, inside)


def softmax_in_place(x: Tensor, factors: Tensor) -> Tensor:
    """Turns each row of `x` times its factor into its softmax, and returns the log-sum-exps."""
    log_totals = x.new_empty(len(x), dtype=torch.float32)
    with torch.cuda.device_of(x):
        _softmax[len(x),](x, factors, log_totals, x.shape[1], 8192, num_warps=16)
    return log_totals


@triton.jit
def _softmax(
    x: tl.tensor, factors: tl.tensor, log_totals: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, factor = x + tl.program_id(0).to(tl.int64) * WIDTH, tl.load(factors + tl.program_id(0))
    peak, total = float("-inf"), 0.0
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        scores = tl.load(row + columns, columns < WIDTH, float("-inf")).to(tl.float32) * factor
        higher = tl.maximum(peak, tl.max(scores))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(scores - higher))
        peak = higher
    log_total = peak + tl.log(total)
    tl.store(log_totals + tl.program_id(0), log_total)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        scores = tl.load(row + columns, columns < WIDTH, 0.0).to(tl.float32) * factor
        tl.store(row + columns, tl.exp(scores - log_total), columns < WIDTH)


def norm_and_rotate(
    heads: Tensor, cos: Tensor, sin: Tensor, key_heads: int, norms: Any, term: Term | None = None
) -> Tensor:
    """Applies any frozen RMS `norms`, and RoPE, to the queries and keys in `heads` plus `term`.

    `heads` is [1, tokens, heads, dim]: the queries, and then `key_heads` each of keys and values.
    """
    return _launch_rotate(heads, None, cos, sin, key_heads, norms, 1, term)


class NormAndRotate(torch.autograd.Function):
    """`norm_and_rotate`, with a gradient."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, key_heads: int, norms: Any) -> Tensor:
        ctx.save_for_backward(heads if norms else None, cos, sin)
        ctx.settings = key_heads, norms
        return norm_and_rotate(heads, cos, sin, key_heads, norms)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (heads, cos, sin), (key_heads, norms) = ctx.saved_tensors, ctx.settings
        return _launch_rotate(grads[0], heads, cos, sin, key_heads, norms, -1, None), None, None, None, None


def _launch_rotate(
    x: Tensor,
    before: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    key_heads: int,
    norms: Any,
    direction: int,
    term: Term | None,
) -> Tensor:
    _, tokens, heads, dim = x.shape
    output = x.new_empty(x.shape)
    inputs = x.contiguous(), before, cos.contiguous(), sin.contiguous(), output, tokens, *_arguments(term)
    weights = (norms[0].weight, norms[1].weight, norms[0].variance_epsilon) if norms else (None, None, None)
    tile = _tile_rows(tokens)
    sizes = heads, key_heads, dim // 2, tile, max(16, triton.next_power_of_2(dim // 2))
    with torch.cuda.device_of(x):
        _rotate[triton.cdiv(tokens, tile) * heads,](*inputs, *weights, direction, *sizes)
    return output


@triton.jit(do_not_specialize=["count"])
def _rotate(
    x: tl.tensor,
    before: tl.tensor,  # in the backward pass, where `x` is the gradient: the norms' input
    cosines: tl.tensor,
    sines: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    narrow: tl.tensor,
    mask: tl.tensor,
    up: tl.tensor,
    rank: tl.tensor,
    RANKS: tl.constexpr,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    EPSILON: tl.constexpr,
    DIRECTION: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One head of a few tokens."""
    WIDTH: tl.constexpr = HEADS * 2 * HALF
    head = tl.program_id(0) % HEADS
    rows = (tl.program_id(0) // HEADS * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    in_half = tl.arange(0, COLUMNS)[None, :]
    columns, has_row, has_column = head * 2 * HALF + in_half, rows < count, in_half < HALF
    cells, inside = rows * WIDTH + columns, has_row & has_column
    cos = tl.load(cosines + rows * 2 * HALF + in_half, inside, 0.0).to(tl.float32)
    sin = tl.load(sines + rows * 2 * HALF + in_half, inside, 0.0).to(tl.float32) * DIRECTION
    if EPSILON is not None:
        weight = query_weight if head < HEADS - 2 * KEY_HEADS else key_weight
        first_gain, second_gain = _halves(weight + in_half, has_column, HALF)
    first_in = _read(x, rows, columns, has_row, has_column, narrow, mask, up, rank, RANKS, WIDTH)
    second_in = _read(x, rows, HALF + columns, has_row, has_column, narrow, mask, up, rank, RANKS, WIDTH)
    first, second = first_in, second_in
    if EPSILON is not None:
        a, b = (first, second) if before is None else _halves(before + cells, inside, HALF)
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + EPSILON)
        if before is None:
            first, second = first * scale * first_gain, second * scale * second_gain
    first, second = first * cos - second * sin, second * cos + first * sin
    if before is not None:
        first, second = first * scale * first_gain, second * scale * second_gain
        along = tl.sum(first * a + second * b, 1, keep_dims=True) / (2 * HALF) * scale * scale
        first, second = first - a * along, second - b * along
    is_value = head >= HEADS - KEY_HEADS
    tl.store(output + cells, tl.where(is_value, first_in, first), inside)
    tl.store(output + cells + HALF, tl.where(is_value, second_in, second), inside)


@triton.jit
def _halves(cells: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(cells, inside, 0.0).to(tl.float32), tl.load(cells + HALF, inside, 0.0).to(tl.float32)


_ROWS, _WIDTH, _RANK = 600, 256, 8  # of the check; enough rows for the tiles that a learner takes


@torch.inference_mode(False)
@torch.enable_grad()
def check_kernels(device: torch.device, dtype: torch.dtype) -> None:
    """Raises if a kernel does not run on `device`, or differs from torch by more than rounding."""
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    x = random(_ROWS, 2 * _WIDTH).requires_grad_()
    _check_swiglu(x, random(_ROWS, _WIDTH), random(_ROWS, _RANK), random(_RANK, _WIDTH))
    heads = x.view(1, _ROWS, 4, -1)
    _check_rotation(
        heads, random(*heads.shape), random(1, _ROWS, heads.shape[3] // 2), random(heads.shape[3])
    )
    probs = x.detach().clone()
    log_totals = softmax_in_place(probs, torch.full((_ROWS,), 2.0, device=device))
    _require_close("softmax", probs, (2 * x.float()).softmax(-1))
    _require_close("softmax", log_totals, (2 * x.float()).logsumexp(-1))


def _check_swiglu(both: Tensor, grad: Tensor, narrow: Tensor, up: Tensor) -> None:
    gate, value = both.float().chunk(2, -1)
    expected = silu(gate) * value
    (expected_grad,) = torch.autograd.grad(expected, both, grad.float() + narrow.float() @ up.float())
    _require_close("SwiGLU", swiglu(both), expected)
    again, grad_both = swiglu_backward(both, grad, (narrow, None, up))
    _require_close("SwiGLU", again, expected)
    _require_close("SwiGLU's gradient", grad_both, expected_grad)


def _check_rotation(heads: Tensor, grad: Tensor, angles: Tensor, gain: Tensor) -> None:
    """Of `heads`, two are queries, one is a key and one a value."""
    cos, sin = angles.cos().repeat(1, 1, 2), angles.sin().repeat(1, 1, 2)
    norm = SimpleNamespace(weight=gain, variance_epsilon=1e-6)
    output = NormAndRotate.apply(heads, cos, sin, 1, (norm, norm))
    normed = rms_norm(heads[:, :, :3].float(), gain.shape, gain.float(), 1e-6)
    first, second = normed.chunk(2, -1)
    rotated = normed * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]
    expected = torch.cat([rotated, heads[:, :, 3:].float()], 2)
    _require_close("rotation", output, expected)
    (got_grad,) = torch.autograd.grad(output, heads, grad)
    (expected_grad,) = torch.autograd.grad(expected, heads, grad.float())
    _require_close("rotation's gradient", got_grad, expected_grad)


def _require_close(name: str, got: Tensor, expected: Tensor) -> None:
    if not (got.float() - expected).norm() <= 0.02 * expected.float().norm():
        raise ValueError(f"the {name} differs from torch's")
