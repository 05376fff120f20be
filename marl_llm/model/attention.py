"""Attention over a prefix tree, in which a token sees its ancestors and itself.

There is no dense mask over the whole tree. A block of tokens reads only its ancestors, so the cost
is linear in the size of the tree. Each layer brings its own window, cap and sinks. On a GPU the
learner uses FlexAttention's block-sparse kernel, on a tree that is padded to whole blocks.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from marl_llm.model import cpu
from marl_llm.model.tensors import to_device
from marl_llm.model.trie import Trie

log = logging.getLogger("marl_llm")


class AttentionOptions(NamedTuple):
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


# Takes a layer's number, and its queries, keys and values, each [1, heads, tokens, dim].
# Returns [1, tokens, heads, dim].
Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionOptions], Tensor]
# Takes a start, an end and a window. Returns the sorted places of the keys that any of the queries
# start:end sees, and the mask between those queries and keys.
Visible = Callable[[int, int, int | None], tuple[np.ndarray, np.ndarray]]

FLEX_BLOCK = 128


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns a boolean `mask` into 0 and -inf, once: attention would convert it in each layer."""
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill_(~mask, float("-inf"))


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions
) -> Tensor:
    """Attention under an additive `mask`, which has the window in it. Sinks must broadcast."""
    scale, _, softcap, sinks = options
    if softcap is None and sinks is None:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)
    # torch's fused kernels for masks have neither.
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks[..., None].expand(*scores.shape[:-1], 1)], -1)
    return scores.float().softmax(-1)[..., : key.shape[-2]].to(value.dtype) @ value


def by_head(options: AttentionOptions) -> AttentionOptions:
    """Shapes the sinks for queries that are [rows, heads, tokens, dim]."""
    return options if options.sinks is None else options._replace(sinks=options.sinks[:, None])


def with_adjacent_numbers(x: Tensor) -> Tensor:
    """Returns `x` with each head's numbers adjacent in memory, which kernels take for granted."""
    return x if x.stride(-1) == 1 else x.contiguous()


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
    """Masked attention of `count` queries, in blocks that each read only the keys `visible` to them."""

    def __init__(self, visible: Visible, count: int) -> None:
        self._visible = visible
        self._count = count
        self._blocks: dict[int | None, list[_Block]] = {}  # by window

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        window = options.window
        if window not in self._blocks:
            self._blocks[window] = list(self._cut(window, query.device, query.dtype))
        blocks = self._blocks[window]
        is_plain = options.softcap is None and options.sinks is None
        if query.is_cpu and is_plain and cpu.flash_forward and cpu.flash_backward:
            query, key, value = map(with_adjacent_numbers, (query, key, value))
            return _CpuBlocks.apply(query, key, value, blocks, options.scale)
        outputs = []
        group = query.shape[1] // key.shape[1]
        for block in blocks:
            # CUDA's fused kernels take either a mask or grouped heads.
            k, v = (block.read(x).repeat_interleave(group, dim=1) for x in (key, value))
            output = masked_attention(query[:, :, block.queries], k, v, block.mask, by_head(options))
            outputs.append(rearrange(output, "1 heads tokens dim -> 1 tokens heads dim"))
        return torch.cat(outputs, dim=1)

    def _cut(self, window: int | None, device: torch.device, dtype: torch.dtype) -> Iterator[_Block]:
        size = 64 if device.type == "cpu" else 1024
        for first in range(0, self._count, size):
            places, mask = self._visible(first, min(first + size, self._count), window)
            lowest, highest = int(places[0]), int(places[-1])
            consecutive = highest - lowest == len(places) - 1
            keys = slice(lowest, highest + 1) if consecutive else to_device(places, device)
            yield _Block(slice(first, first + size), keys, additive(to_device(mask, device), dtype))


class _CpuBlocks(torch.autograd.Function):
    """`BlockAttention` on a CPU, with a backward pass of its own.

    Autograd would keep each block's copy of the keys, and give each block a gradient as large as
    the whole tree.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[_Block], scale: float | None
    ) -> Tensor:
        output = query.new_empty(query.transpose(1, 2).shape)
        log_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
        for block in blocks:
            inputs = query[:, :, block.queries], block.read(key), block.read(value)
            attended, block_sums = cpu.flash_forward(*inputs, attn_mask=block.mask, scale=scale)
            output.transpose(1, 2)[:, :, block.queries] = attended
            log_sums[:, :, block.queries] = block_sums
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # In bfloat16 this kernel takes twice as long. Autograd converts the results back.
        grad, query, key, value, output, log_sums = (x.float() for x in (*grads, *ctx.saved_tensors))
        grad_query = torch.empty_like(query)
        grad_key, grad_value = torch.zeros_like(key), torch.zeros_like(value)
        by_query = grad.transpose(1, 2), query, output.transpose(1, 2), log_sums
        for block in ctx.blocks:
            g, q, *results = (x[:, :, block.queries] for x in by_query)
            inputs = q, block.read(key), block.read(value)
            grad_query[:, :, block.queries], to_key, to_value = cpu.flash_backward(
                g, *inputs, *results, 0.0, False, attn_mask=block.mask.float(), scale=ctx.scale
            )
            block.add_to(grad_key, to_key)
            block.add_to(grad_value, to_value)
        return grad_query, grad_key, grad_value, None, None


Tiles = Mapping[str, int]  # options of FlexAttention's kernels; none for torch's own


class SparseAttention:
    """FlexAttention's block-sparse kernel, over a trie whose sequences were added in sorted order.

    It is faster if the trie is padded to a multiple of `FLEX_BLOCK`. `tiles` has the kernel's options
    for each layer, from `fitting_tiles`.
    """

    def __init__(self, trie: Trie, tiles: Mapping[int, Tiles]) -> None:
        self._trie = trie
        self._tiles = tiles
        self._masks: dict[int | None, BlockMask] = {}  # by window

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        if options.window not in self._masks:
            self._masks[options.window] = block_mask(self._trie, options.window, query.device)
        scale, _, softcap, sinks = by_head(options)
        kernel: Any = _compiled() if query.is_cuda else flex_attention
        # A view's strides would be compiled as unknowns, and the kernels would take twice as long.
        query, key, value = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (query, key, value))
        capping = None if softcap is None else _capping(softcap, query.shape[1], query.device)
        # With sizes that vary the compiler cannot tell, and would check the bounds of every read.
        is_divisible = len(self._trie) % FLEX_BLOCK == 0
        attend = partial(
            kernel,
            block_mask=self._masks[options.window],
            scale=scale,
            enable_gqa=True,
            kernel_options={"IS_DIVISIBLE": is_divisible, **self._tiles[layer]},
        )
        if sinks is None:
            output = attend(query, key, value, capping)
        else:
            output, extra = attend(query, key, value, capping, return_aux=AuxRequest(lse=True))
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
    ends, depths = (to_device(row.astype(np.int32), device) for row in nodes)
    reach = depths + (window or size)  # the first depth that does not see a key

    def is_ancestor(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    def is_near_ancestor(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return is_ancestor(batch, head, query, key) & (depths[query] < reach[key])

    # A key is seen by the queries from itself to the end of its subtree. So the ends in a block of
    # keys tell which later blocks of queries see some of it, and which see all.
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
    counts = blocks.sum(1)[None, None].astype(np.int32)
    numbers = np.argsort(~blocks, axis=1, kind="stable")[None, None].astype(np.int32)
    return to_device(counts, device), to_device(numbers, device)


@cache
def _compiled() -> Any:
    # Each kind of layer takes a few compilations. Past the limit, all scores would be in memory.
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, 64)
    return torch.compile(flex_attention, dynamic=True)


@cache
def fitting_tiles(device: torch.device, dtype: torch.dtype, shape: LayerShape) -> Tiles | None:
    """Returns the options under which FlexAttention works on `device` for `shape`; None if none do.

    Torch's own tiles need more shared memory than many cards have, so smaller ones are tried next.
    """
    if device.type != "cuda":
        return None
    errors = []
    for tiles in {}, _small_tiles(32), _small_tiles(16):
        try:
            _check_sparse_kernel(device, dtype, shape, tiles)
        except Exception as error:
            errors.append(str(error))
        else:
            return tiles
    log.warning("FlexAttention is unusable here, so attention is slower: %.200s", errors[0])
    return None


def _small_tiles(size: int) -> Tiles:
    names = "M", "N", "M1", "N1", "M2", "N2"  # of the forward kernel, and the backward one's two loops
    return {f"BLOCK_{name}": size for name in names} | {"num_stages": 1, "num_warps": 4}


def _check_sparse_kernel(device: torch.device, dtype: torch.dtype, shape: LayerShape, tiles: Tiles) -> None:
    """Raises unless FlexAttention compiles with `tiles`, and agrees with `BlockAttention`."""
    trie = Trie()
    for branch in range(3):
        trie.add([0] * 350 + [branch + 1] * 170)
    trie.pad(FLEX_BLOCK)  # like the learner's, so that one compilation serves both
    generator = torch.Generator(device).manual_seed(0)
    counts = [shape.heads, shape.key_heads, shape.key_heads]
    size = 1, len(trie), sum(counts), shape.dim
    heads = torch.randn(size, device=device, dtype=dtype, generator=generator)
    sinks = None
    if shape.has_sinks:
        sinks = torch.linspace(0, 5, shape.heads, device=device, dtype=dtype)
    options = AttentionOptions(shape.dim**-0.5, shape.window and 100, shape.softcap, sinks)

    @torch.enable_grad()
    def run(attend: Attend) -> list[Tensor]:
        parts = heads.requires_grad_().split_with_sizes(counts, 2)
        inputs = [part.transpose(1, 2) for part in parts]
        output = attend(0, inputs[0], inputs[1], inputs[2], options)
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    expected = run(BlockAttention(trie.visible, len(trie)))
    for got, wanted in zip(run(SparseAttention(trie, {0: tiles})), expected, strict=True):
        if not (got - wanted).float().norm() <= 0.03 * wanted.float().norm():
            raise ValueError("its results differ from the reference")
