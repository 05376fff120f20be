"""Attention over a prefix tree, in which a token sees its ancestors and itself."""

import logging
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from marl_llm.model.hardware import to_device
from marl_llm.model.trie import Trie

log = logging.getLogger("marl_llm")


class Weighting(NamedTuple):
    """How a layer turns queries and keys into attention weights."""

    scale: float | None = None
    window: int | None = None  # a token sees so many, itself included
    softcap: float | None = None  # scores pass through a tanh that levels off here
    sinks: Tensor | None = None  # [heads], one more score in each softmax, with no value


class LayerShape(NamedTuple):
    """What decides the cache and the kernels of one attention layer."""

    heads: int
    key_heads: int
    dim: int
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False


# (layer, query, key, value, weighting), each tensor [1, heads, tokens, dim] -> [1, tokens, heads, dim]
Attend = Callable[[int, Tensor, Tensor, Tensor, Weighting], Tensor]
# (start, end, window) -> the sorted places of the keys that any of the queries start:end sees, and a mask
Visible = Callable[[int, int, int | None], tuple[np.ndarray, np.ndarray]]

FLEX_BLOCK = 128
# Private, so a torch without them takes the public kernel, which keeps more for the backward pass.
_CPU_FORWARD: Any = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
_CPU_BACKWARD: Any = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu_backward", None)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns a boolean `mask` into 0 and -inf, once: attention would convert it in each layer."""
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill_(~mask, float("-inf"))


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, weighting: Weighting) -> Tensor:
    """Attention under an additive `mask` that has the window in it. Sinks must broadcast to the queries."""
    scale, _, softcap, sinks = weighting
    if softcap is None and sinks is None:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)
    # torch's fused kernels for masks have neither.
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    scores = (scores if softcap is None else (scores / softcap).tanh() * softcap) + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks[..., None].expand(*scores.shape[:-1], 1)], -1)
    return scores.float().softmax(-1)[..., : key.shape[-2]].to(value.dtype) @ value


def by_head(weighting: Weighting) -> Weighting:
    """Shapes the sinks for queries that are [rows, heads, tokens, dim]."""
    return weighting if weighting.sinks is None else weighting._replace(sinks=weighting.sinks[:, None])


class _Block(NamedTuple):
    """A run of queries, the keys that any of them sees, and the mask between the two."""

    queries: slice
    keys: Tensor | slice
    mask: Tensor

    def read(self, x: Tensor) -> Tensor:
        if isinstance(self.keys, slice):
            return x[:, :, self.keys]
        # A token's heads are adjacent in memory, and this way they are copied in one piece.
        return x.transpose(0, 2).index_select(0, self.keys).transpose(0, 2)

    def add_to(self, total: Tensor, part: Tensor) -> None:
        if isinstance(self.keys, slice):
            total[:, :, self.keys] += part
        else:
            total.transpose(0, 2).index_add_(0, self.keys, part.transpose(0, 2))


class BlockAttention:
    """Masked attention in blocks of queries, which each read only the keys that they see.

    Args:
        visible: tells which keys those are.
        count: the number of queries.
    """

    def __init__(self, visible: Visible, count: int) -> None:
        self._visible = visible
        self._count = count
        self._blocks: dict[int | None, list[_Block]] = {}  # by window

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, weighting: Weighting) -> Tensor:
        if weighting.window not in self._blocks:
            self._blocks[weighting.window] = list(self._cut(weighting.window, query.device, query.dtype))
        blocks = self._blocks[weighting.window]
        if query.is_cpu and _CPU_FORWARD and _CPU_BACKWARD and weighting.softcap is weighting.sinks is None:
            # That kernel takes it for granted that a head's numbers are adjacent.
            query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
            return _CpuBlocks.apply(query, key, value, blocks, weighting.scale)
        outputs, group = [], query.shape[1] // key.shape[1]
        for block in blocks:
            # CUDA's fused kernels take either a mask or grouped heads.
            k, v = (block.read(x).repeat_interleave(group, dim=1) for x in (key, value))
            output = masked_attention(query[:, :, block.queries], k, v, block.mask, by_head(weighting))
            outputs.append(rearrange(output, "1 heads tokens dim -> 1 tokens heads dim"))
        return torch.cat(outputs, dim=1)

    def _cut(self, window: int | None, device: torch.device, dtype: torch.dtype) -> Iterator[_Block]:
        size = 64 if device.type == "cpu" else 1024
        for first in range(0, self._count, size):
            places, mask = self._visible(first, min(first + size, self._count), window)
            in_a_row = places[-1] - places[0] == len(places) - 1
            keys = slice(int(places[0]), int(places[-1]) + 1) if in_a_row else to_device(places, device)
            yield _Block(slice(first, first + size), keys, additive(to_device(mask, device), dtype))


class _CpuBlocks(torch.autograd.Function):
    """Autograd would keep each block's copy of the keys, and give each block a gradient of the whole row."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[_Block], scale: float | None
    ) -> Tensor:
        output = query.new_empty(query.transpose(1, 2).shape)
        log_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
        for block in blocks:
            inputs = query[:, :, block.queries], block.read(key), block.read(value)
            output.transpose(1, 2)[:, :, block.queries], log_sums[:, :, block.queries] = _CPU_FORWARD(
                *inputs, attn_mask=block.mask, scale=scale
            )
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # In bfloat16 this kernel takes twice as long. Autograd converts the results back.
        grad, query, key, value, output, log_sums = (x.float() for x in (*grads, *ctx.saved_tensors))
        grad_query, grad_key, grad_value = torch.empty_like(query), *map(torch.zeros_like, (key, value))
        by_query = grad.transpose(1, 2), query, output.transpose(1, 2), log_sums
        for block in ctx.blocks:
            g, q, *results = (x[:, :, block.queries] for x in by_query)
            inputs = q, block.read(key), block.read(value)
            grad_query[:, :, block.queries], to_key, to_value = _CPU_BACKWARD(
                g, *inputs, *results, 0.0, False, attn_mask=block.mask.float(), scale=ctx.scale
            )
            block.add_to(grad_key, to_key)
            block.add_to(grad_value, to_value)
        return grad_query, grad_key, grad_value, None, None


class SparseAttention:
    """FlexAttention's block-sparse kernel over a whole trie whose sequences were added in sorted order.

    It is faster if the trie is padded to a multiple of `FLEX_BLOCK`.
    """

    def __init__(self, trie: Trie) -> None:
        self._trie = trie
        self._masks: dict[int | None, BlockMask] = {}  # by window

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, weighting: Weighting) -> Tensor:
        if weighting.window not in self._masks:
            self._masks[weighting.window] = block_mask(self._trie, weighting.window, query.device)
        scale, _, softcap, sinks = by_head(weighting)
        kernel: Any = _compiled() if query.is_cuda else flex_attention
        # The strides of a view would be compiled as unknowns, and the kernels would take twice as long.
        query, key, value = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (query, key, value))
        capping = None if softcap is None else _capping(softcap, query.shape[1], query.device)
        options: Any = {"block_mask": self._masks[weighting.window], "scale": scale, "enable_gqa": True}
        # With sizes that vary the compiler cannot tell, and would check the bounds of every read.
        options["kernel_options"] = {"IS_DIVISIBLE": len(self._trie) % FLEX_BLOCK == 0}
        if sinks is None:
            output = kernel(query, key, value, capping, **options)
        else:
            output, extra = kernel(query, key, value, capping, return_aux=AuxRequest(lse=True), **options)
            output = output * torch.sigmoid(extra.lse - sinks)[..., None].to(output.dtype)
        return rearrange(output, "1 heads tokens dim -> 1 tokens heads dim")


@cache
def _capping(softcap: float, heads: int, device: torch.device) -> Callable[..., Tensor]:
    # A Python float would be compiled as a symbol, which FlexAttention refuses.
    caps = torch.full((heads,), softcap, device=device)
    return lambda score, batch, head, query, key: (score / caps[head]).tanh() * caps[head]


def block_mask(trie: Trie, window: int | None, device: torch.device) -> BlockMask:
    """Returns FlexAttention's mask for `trie`, from its nodes' intervals and depths."""
    size = len(trie)
    # The kernel reads whole blocks, past the last node.
    nodes = np.pad([trie.subtree_ends(), trie.depths], ((0, 0), (0, -size % FLEX_BLOCK)))
    ends, depths = (to_device(each.astype(np.int32), device) for each in nodes)
    reach = depths + (window or size)  # the first depth that does not see a key

    def is_ancestor(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    def is_near_ancestor(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return is_ancestor(batch, head, query, key) & (depths[query] < reach[key])

    # A key is seen by the queries from itself to the end of its subtree, so the ends in a block of keys
    # tell which later blocks of queries see some of it, and which see all.
    block_ends, block_depths = nodes.reshape(2, -1, FLEX_BLOCK)
    blocks = np.arange(len(block_ends))
    first_query = FLEX_BLOCK * blocks[:, None]
    some = (blocks <= blocks[:, None]) & (block_ends.max(1) > first_query)
    whole = (blocks < blocks[:, None]) & (block_ends.min(1) >= first_query + FLEX_BLOCK)
    some &= block_depths.min(1)[:, None] - block_depths.max(1) < (window or size)
    whole &= block_depths.max(1)[:, None] - block_depths.min(1) < (window or size)
    return BlockMask.from_kv_blocks(
        *_listed(some & ~whole, device),
        *_listed(whole, device),
        BLOCK_SIZE=FLEX_BLOCK,
        mask_mod=is_near_ancestor if window else is_ancestor,
        seq_lengths=(size, size),
    )


def _listed(blocks: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """How many blocks each row of `blocks` marks, and their numbers, as `BlockMask` takes them."""
    counts, numbers = blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
    return to_device(counts[None, None].astype(np.int32), device), to_device(
        numbers[None, None].astype(np.int32), device
    )


@cache
def _compiled() -> Any:
    # Each kind of layer takes a few compilations. Past the limit it would hold all scores in memory.
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 64)
    return torch.compile(flex_attention, dynamic=True)


@cache
def sparse_kernel_works(device: torch.device, dtype: torch.dtype, shape: LayerShape) -> bool:
    """Whether FlexAttention compiles on `device` for this shape, and agrees with `BlockAttention`."""
    if device.type != "cuda":
        return False
    trie = Trie()
    for branch in range(3):
        trie.add([0] * 350 + [branch + 1] * 170)
    trie.pad(FLEX_BLOCK)  # like the learner's, so that one compilation serves both
    generator = torch.Generator(device).manual_seed(0)
    counts = [shape.heads, shape.key_heads, shape.key_heads]
    heads = torch.randn(1, len(trie), sum(counts), shape.dim, device=device, dtype=dtype, generator=generator)
    sinks = torch.linspace(0, 5, shape.heads, device=device, dtype=dtype) if shape.has_sinks else None
    weighting = Weighting(shape.dim**-0.5, shape.window and 100, shape.softcap, sinks)

    @torch.enable_grad()
    def run(attend: Attend) -> list[Tensor]:
        inputs = [part.transpose(1, 2) for part in heads.requires_grad_().split_with_sizes(counts, 2)]
        output = attend(0, inputs[0], inputs[1], inputs[2], weighting)
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    try:
        expected = run(BlockAttention(trie.visible, len(trie)))
        for got, wanted in zip(run(SparseAttention(trie)), expected, strict=True):
            if not (got - wanted).float().norm() <= 0.03 * wanted.float().norm():
                raise ValueError("its results differ from the reference")
    except Exception as error:
        log.warning("FlexAttention is unusable here, so the tree is attended in dense blocks: %.200s", error)
        return False
    return True
