"""`TokenDraw`'s plain case in two Triton kernels, which make one pass over the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048  # tokens


def draw_tokens(logits: Tensor, settings: Tensor, draws: Tensor) -> Tensor:
    """Returns the tokens and their log-probs, [2, replies], drawn from the whole vocabulary.

    Args:
        logits: [rows, vocabulary].
        settings: [rows, any], whose first column is the temperature; 0 takes the likeliest token.
        draws: [replies, 2], each with its row and its uniform number.
    """
    rows, size = logits.shape
    blocks = triton.cdiv(size, _BLOCK)
    summaries = logits.new_empty(rows, blocks, 2, dtype=torch.float32)
    drawn = summaries.new_empty(2, len(draws))
    shared = logits.contiguous(), settings, settings.stride(0), summaries, size, _BLOCK
    with torch.cuda.device_of(logits):
        _summarize[rows, blocks](*shared)
        _draw[len(draws),](*shared, draws, drawn, triton.next_power_of_2(blocks))
    return drawn


@triton.jit
def _summarize(
    logits: tl.tensor,
    settings: tl.tensor,
    settings_row: tl.tensor,
    summaries: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The highest score in one block of a row, and the block's total weight relative to that."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    scores = _scores(logits + row * SIZE, block, tl.load(settings + row * settings_row), SIZE, BLOCK)
    peak = tl.maximum(tl.max(scores), -1e38)  # finite, also if every token of the block is barred
    summary = summaries + 2 * (row * tl.num_programs(1) + block)
    tl.store(summary, peak)
    tl.store(summary + 1, tl.sum(tl.exp(scores - peak)))


@triton.jit
def _draw(
    logits: tl.tensor,
    settings: tl.tensor,
    settings_row: tl.tensor,
    summaries: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    draws: tl.tensor,
    drawn: tl.tensor,
    MAX_BLOCKS: tl.constexpr,
) -> None:
    """Picks one reply's block, and then its token in that block."""
    reply, blocks, numbers = tl.program_id(0), tl.cdiv(SIZE, BLOCK), tl.arange(0, MAX_BLOCKS)
    row, uniform = tl.load(draws + 2 * reply).to(tl.int64), tl.load(draws + 2 * reply + 1)
    temperature = tl.load(settings + row * settings_row)
    summary = summaries + 2 * (row * blocks + numbers)
    peaks = tl.load(summary, numbers < blocks, float("-inf"))
    peak = tl.max(peaks)
    weights = tl.load(summary + 1, numbers < blocks, 0.0) * tl.exp(peaks - peak)
    block, uniform = _invert(weights, uniform, MAX_BLOCKS)
    block = tl.where(temperature == 0, tl.argmax(peaks, 0), block)
    scores = _scores(logits + row * SIZE, block, temperature, SIZE, BLOCK) - peak
    token, _ = _invert(tl.exp(scores), uniform, BLOCK)
    token = tl.where(temperature == 0, tl.argmax(scores, 0), token)
    score = tl.sum(tl.where(tl.arange(0, BLOCK) == token, scores, 0.0))
    tl.store(drawn + reply, tl.minimum(block * BLOCK + token, SIZE - 1).to(tl.float32))  # also from NaN
    tl.store(drawn + tl.num_programs(0) + reply, score - tl.log(tl.sum(weights)))


@triton.jit
def _scores(
    logits: tl.tensor, block: tl.tensor, temperature: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + tokens, tokens < SIZE, float("-inf")).to(tl.float32)
    return scores / tl.where(temperature == 0, 1.0, temperature)


@triton.jit
def _invert(weights: tl.tensor, uniform: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The entry that `uniform` falls in, and how far into it. Rounding never picks one of no weight."""
    numbers, cumulative = tl.arange(0, COUNT), tl.cumsum(weights, 0)
    target = uniform * tl.sum(weights)
    last = tl.max(tl.where(weights > 0, numbers, 0))
    entry = tl.min(tl.where((cumulative > target) & (weights > 0), numbers, last))
    end = tl.sum(tl.where(numbers == entry, cumulative, 0.0))
    return entry, 1 - (end - target) / tl.sum(tl.where(numbers == entry, weights, 0.0))
