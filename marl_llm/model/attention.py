"""Attention over a prefix tree, in which a token sees its ancestors and itself."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from marl_llm.model.trie import Trie

log = logging.getLogger("marl_llm")

# (layer, query, key, value, scale), each tensor [1, heads, tokens, dim] -> [1, tokens, heads, dim]
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Made once for all layers; attention would convert a boolean mask in each, and keep every copy."""
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill_(~mask, float("-inf"))


class BlockAttention:
    """Nodes `start:end` in blocks. A block reads only its own ancestors, so cost is linear in the tree."""

    def __init__(self, trie: Trie, start: int, end: int, device: torch.device, dtype: torch.dtype) -> None:
        self._size = 1024 if device.type == "cuda" else 128
        self._blocks: list[tuple[Tensor | slice, Tensor]] = []
        for first in range(start, end, self._size):
            nodes, mask = trie.visible(first, min(first + self._size, end))
            in_a_row = nodes[-1] - nodes[0] == len(nodes) - 1
            keys = (
                slice(int(nodes[0]), int(nodes[-1]) + 1) if in_a_row else torch.from_numpy(nodes).to(device)
            )
            self._blocks.append((keys, additive(torch.from_numpy(mask).to(device), dtype)))

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """`key` and `value` hold the nodes from 0, `query` those from `start`."""
        outputs = []
        for block, (keys, mask) in zip(query.split(self._size, dim=2), self._blocks, strict=True):
            k, v = (
                x[:, :, keys] if isinstance(keys, slice) else x.index_select(2, keys) for x in (key, value)
            )
            if query.is_cuda:  # its fused kernels take either a mask or grouped heads
                k, v = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (k, v))
            output = scaled_dot_product_attention(
                block, k, v, mask, scale=scale, enable_gqa=not query.is_cuda
            )
            outputs.append(rearrange(output, "1 heads tokens dim -> 1 tokens heads dim"))
        return torch.cat(outputs, dim=1)


class SparseAttention:
    """FlexAttention's block-sparse kernel over a whole trie whose sequences were added in sorted order."""

    def __init__(self, trie: Trie, device: torch.device) -> None:
        size = len(trie)
        # The kernel reads whole blocks of 128, past the last node.
        ends = torch.tensor(trie.subtree_ends() + [0] * (-size % 128), device=device)

        def is_ancestor(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key])

        self._mask = create_block_mask(is_ancestor, None, None, size, size, device=device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        kernel = _compiled() if query.is_cuda else flex_attention
        output = kernel(query, key, value, block_mask=self._mask, scale=scale, enable_gqa=True)
        return rearrange(output, "1 heads tokens dim -> 1 tokens heads dim")


@cache
def _compiled() -> Any:
    return torch.compile(flex_attention, dynamic=True)


@cache
def sparse_kernel_works(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, dim: int
) -> bool:
    """The kernel is compiled on the user's machine, so check it there before it trains anything."""
    if device.type != "cuda":
        return False
    trie = Trie()
    for branch in range(3):
        trie.add([0] * 150 + [branch + 1] * 90)
    generator = torch.Generator(device).manual_seed(0)
    inputs = [
        torch.randn(1, len(trie), count, dim, device=device, dtype=dtype, generator=generator)
        .transpose(1, 2)
        .requires_grad_()
        for count in (heads, key_heads, key_heads)
    ]

    @torch.enable_grad()
    def run(attend: Attend) -> list[Tensor]:
        output = attend(0, inputs[0], inputs[1], inputs[2], dim**-0.5)
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    try:
        expected = run(BlockAttention(trie, 0, len(trie), device, dtype))
        for got, wanted in zip(run(SparseAttention(trie, device)), expected, strict=True):
            if not (got - wanted).float().norm() <= 0.03 * wanted.float().norm():
                raise ValueError("its results differ from the reference")
    except Exception as error:
        log.warning("FlexAttention is unusable here, so the tree is attended in dense blocks: %.200s", error)
        return False
    return True
