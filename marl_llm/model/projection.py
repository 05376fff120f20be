"""Frozen linear layers that read one input, with LoRA adapters on top of them.

The adapters are PEFT's parameters, applied here. Nothing is ever merged into the base weights.
Queries, keys and values are one matrix product, and so are an MLP's gate and value. The sampler
joins all policies' adapters along their rank, and a mask gives each row its own. So a decode step
has as many operations for eight policies as for one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.cuda import Stream
from torch.nn.functional import linear, silu
from transformers.pytorch_utils import Conv1D

from marl_llm.model.backbone import Adapter
from marl_llm.model.cpu import FrozenMatrix, over_rows, project
from marl_llm.model.hardware import triton_kernels
from marl_llm.model.tensors import to_device


class LoraFactors(NamedTuple):
    """Low-rank matrices that add `x @ down.T @ up` to a projection's output."""

    down: Tensor  # [rank, in]
    up: Tensor  # [rank, out], with the adapter's scale in it


class LowRank(NamedTuple):
    """What adapters have yet to add to a projection's output: `(narrow * mask) @ up`."""

    narrow: Tensor  # [rows, rank]
    mask: Tensor | None  # gives each row its own ranks
    up: Tensor  # [rank, out]


Forward = Callable[[Tensor, LoraFactors | None], Tensor]


class Projection:
    """Calls each of `layers`, whatever form its weights have, and puts their outputs side by side.

    If it is `gated`, its input is a gate and a value side by side, and the layers read their SwiGLU.
    """

    def __init__(self, layers: Mapping[str, Any], dtype: torch.dtype, gated: bool) -> None:
        self.name = next(iter(layers))
        self.dtype = dtype
        self.gated = gated
        self._bases = [getattr(layer, "base_layer", layer) for layer in layers.values()]
        self.sizes = {  # the width of each layer's output
            name: base.nf if isinstance(base, Conv1D) else base.out_features
            for name, base in zip(layers, self._bases, strict=True)
        }

    def factors(self, adapter: Adapter) -> LoraFactors | None:
        """Joins what `adapter` has for these layers; None if it has nothing."""
        downs = [adapter[name].down for name in self.sizes if name in adapter]
        if not downs:
            return None
        ups = []
        for name, size in self.sizes.items():
            pair = adapter.get(name)
            ups.append(pair.up.T * pair.scale if pair else downs[0].new_empty(0, size))
        return LoraFactors(torch.cat(downs).to(self.dtype), torch.block_diag(*ups).to(self.dtype))

    def __call__(
        self, x: Tensor, factors: LoraFactors | None, mask: Tensor | None = None, beside: Stream | None = None
    ) -> Tensor:
        """Projects `x` [rows, in]. A `mask` gives each row its own ranks of `factors`.

        In a CUDA graph, their first product hides behind the weight's on the stream `beside`.
        """
        output, term = self.in_parts(swiglu(x) if self.gated else x, factors, mask, beside)
        if term is None:
            return output
        narrow = term.narrow if mask is None else term.narrow.mul_(mask)
        if output.requires_grad:
            return torch.addmm(output, narrow, term.up)
        return output.addmm_(narrow, term.up)

    def in_parts(
        self, x: Tensor, factors: LoraFactors | None, mask: Tensor | None = None, beside: Stream | None = None
    ) -> tuple[Tensor, LowRank | None]:
        """Projects `x` after any SwiGLU, and leaves the adapters' term for a kernel to add."""
        if factors is None:
            return self._product(x), None
        if beside is None:
            output, narrow = self._product(x), linear(x, factors.down)
        else:
            main = torch.cuda.current_stream()
            beside.wait_stream(main)
            with torch.cuda.stream(beside):
                narrow = linear(x, factors.down)
            output = self._product(x)
            main.wait_stream(beside)
        return output, LowRank(narrow, mask, factors.up)

    def with_gradient(self, x: Tensor, factors: LoraFactors | None, forward: Forward) -> Tensor:
        """Returns `forward(x, factors)`, which is this projection's output, with its gradient."""
        return forward(x, factors)

    def _product(self, x: Tensor) -> Tensor:
        outputs = [base(x) for base in self._bases]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)


class MatrixProjection(Projection):
    """Multiplies plain frozen layers as one matrix, of which their weights become views."""

    def __init__(self, layers: Mapping[str, Any], dtype: torch.dtype, gated: bool) -> None:
        super().__init__(layers, dtype, gated)
        bases = self._bases
        weights = [base.weight.T if isinstance(base, Conv1D) else base.weight for base in bases]
        self.weight = _concatenate_in_place(weights)
        self.bias = None
        if bases[0].bias is not None:
            self.bias = _concatenate_in_place([base.bias for base in bases])
        self._matrix = FrozenMatrix.of(self.weight, self.bias)

    @staticmethod
    def fits(layers: Mapping[str, Any]) -> bool:
        """Whether `layers` are plain, and not quantised or otherwise special."""
        bases = [getattr(layer, "base_layer", layer) for layer in layers.values()]
        return all(type(base) in (nn.Linear, Conv1D) for base in bases)

    def with_gradient(self, x: Tensor, factors: LoraFactors | None, forward: Forward) -> Tensor:
        down, up = factors or (None, None)
        return _LoraLinear.apply(x, down, up, self, forward)

    def _product(self, x: Tensor) -> Tensor:
        return self._matrix(x)


# Computes a projection of [rows, in], with the adapters that the rows take.
Apply = Callable[[Projection, Tensor], Tensor]


def swiglu(both: Tensor) -> Tensor:
    """Multiplies the second half of `both` by the SiLU of the first."""
    kernels = triton_kernels(both.device)
    if kernels and not (both.requires_grad and torch.is_grad_enabled()):
        return kernels.swiglu(both)
    gate, up = both.chunk(2, -1)
    return silu(gate).mul_(up)


def _concatenate_in_place(parts: Sequence[Tensor]) -> Tensor:
    """Returns `parts` as one tensor, and makes them views of it, so that no memory is added."""
    first = parts[0]
    if len(parts) == 1:
        return first
    one_storage = len({part.untyped_storage().data_ptr() for part in parts}) == 1
    if one_storage and all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(parts)):
        # Joined already, for another thread's copy of the model.
        return first.data.as_strided((sum(map(len, parts)), *first.shape[1:]), first.stride())
    whole = torch.cat(list(parts))
    for part, view in zip(parts, whole.split(list(map(len, parts))), strict=True):
        part.data = view
    return whole


class _LoraLinear(torch.autograd.Function):
    """Adds the low-rank terms in place, where autograd would pass over them three more times."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, down: Tensor | None, up: Tensor | None, projection: Projection, forward: Forward
    ) -> Tensor:
        ctx.save_for_backward(x if projection.gated or down is not None else None, down, up)
        ctx.projection = projection
        return forward(x, None if down is None or up is None else LoraFactors(down, up))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        x, down, up = ctx.saved_tensors
        projection = ctx.projection
        grad_x = project(grad, projection.weight.T) if ctx.needs_input_grad[0] else None
        # The adapter's part of grad_x.
        term = None if down is None else LowRank(linear(grad, up), None, down)
        if projection.gated:  # computing the SwiGLU again saves a fifth of what is kept
            x, grad_x = _swiglu_backward(x, grad_x, term)
        elif grad_x is not None and term:
            grad_x.addmm_(term.narrow, down)
        if term is None:
            return grad_x, None, None, None, None
        return grad_x, over_rows(term.narrow, x), over_rows(linear(x, down), grad), None, None


def _swiglu_backward(both: Tensor, grad: Tensor | None, term: LowRank | None) -> tuple[Tensor, Tensor | None]:
    """The SwiGLU of `both`, and the gradient of `both`. The SwiGLU's own is `grad` plus `term`."""
    if grad is None:
        return swiglu(both), None
    if kernels := triton_kernels(both.device):
        return kernels.swiglu_backward(both, grad, term)
    if term:
        grad.addmm_(term.narrow, term.up)
    gate, value = both.detach().chunk(2, -1)
    with torch.enable_grad():
        opened = silu(gate.requires_grad_())
    (through_silu,) = torch.autograd.grad(opened, gate, grad)
    opened = opened.detach()
    grad_both = torch.empty_like(both)
    grad_gate, grad_value = grad_both.chunk(2, -1)
    torch.mul(through_silu, value, out=grad_gate)
    torch.mul(opened, grad, out=grad_value)
    return opened.mul_(value), grad_both


JoinedAdapter = dict[Projection, LoraFactors]  # one adapter, as projections take it


def joined(projections: Sequence[Projection], adapter: Adapter) -> JoinedAdapter:
    """Returns the factors of `adapter` for each of `projections` that it adapts."""
    factors = {projection: projection.factors(adapter) for projection in projections}
    return {projection: pair for projection, pair in factors.items() if pair}


class AdapterStack:
    """A copy of `adapters`, side by side along their rank.

    They may differ in rank and in the layers that they adapt. An empty one is the base model.
    """

    def __init__(self, adapters: Sequence[JoinedAdapter]) -> None:
        self._factors: dict[Projection, LoraFactors] = {}
        self._ranks: dict[Projection, tuple[int, ...]] = {}  # of each adapter
        # The adapter that each stacked rank belongs to. Projections with equal ranks share one.
        self._owners: dict[tuple[int, ...], Tensor] = {}
        self._alone: dict[range, RowAdapters] = {}  # for rows that all take one adapter
        projections = dict.fromkeys(projection for adapter in adapters for projection in adapter)
        for projection in projections:
            parts = [adapter.get(projection) for adapter in adapters]
            down = torch.cat([part.down for part in parts if part])
            up = torch.cat([part.up for part in parts if part])
            ranks = tuple(len(part.down) if part else 0 for part in parts)
            self._factors[projection] = LoraFactors(down, up)
            self._ranks[projection] = ranks
            if ranks not in self._owners:
                self._owners[ranks] = to_device(np.repeat(np.arange(len(ranks)), ranks), up.device)

    def adapters(self, count: int) -> list[JoinedAdapter]:
        """Returns the `count` adapters that it was made of, as views."""
        adapters: list[JoinedAdapter] = [{} for _ in range(count)]
        for projection, stacked in self._factors.items():
            ranks = self._ranks[projection]
            parts = zip(adapters, stacked.down.split(ranks), stacked.up.split(ranks), strict=True)
            for adapter, down, up in parts:
                if len(down):
                    adapter[projection] = LoraFactors(down, up)
        return adapters

    def refill(self, other: "AdapterStack") -> bool:
        """Copies the adapters of `other` into this stack's tensors, which CUDA graphs may read.

        Returns False, and changes nothing, if they do not fit.
        """
        changes = {
            (self._ranks.get(projection, ()), other._ranks.get(projection, ()))
            for projection in self._factors.keys() | other._factors.keys()
        }
        if len(dict(changes)) < len(changes):  # projections that share owners here do not there
            return False
        if any(sum(new) > sum(old) for old, new in changes):
            return False
        self._alone.clear()
        for old, new in changes:
            self._owners[old].fill_(-1)
            if new:
                self._owners[old][: sum(new)] = other._owners[new]
        for projection, factors in other._factors.items():
            for target, source in zip(self._factors[projection], factors, strict=True):
                target[: len(source)] = source
        return True

    def by_row(
        self, numbers: Tensor, among: range | None = None, beside: Stream | None = None
    ) -> "RowAdapters":
        """Gives each row the adapter that `numbers` [rows] names. `beside` is as for `Projection`.

        If all of `numbers` are `among` a range, no arithmetic is spent on other adapters.
        """
        if among in self._alone and beside is None:
            return self._alone[among]
        masks: dict[tuple[int, ...], Tensor | None] = {}
        chosen = {}
        alone = among is not None and len(among) == 1  # then all rows take all ranks
        for projection, factors in self._factors.items():
            ranks = self._ranks[projection]
            span = slice(None)
            if among is not None and len(among) < len(ranks):
                span = slice(sum(ranks[: among.start]), sum(ranks[: among.stop]))
                factors = LoraFactors(factors.down[span], factors.up[span])
            if ranks not in masks:
                owners = self._owners[ranks][span]
                masks[ranks] = None if alone else (owners == numbers[:, None]).to(projection.dtype)
            if len(factors.down):
                chosen[projection] = factors, masks[ranks]
        if among and alone:
            self._alone[among] = RowAdapters(chosen, None)
        return RowAdapters(chosen, beside)


@dataclass(frozen=True)
class RowAdapters:
    """The `Apply` that gives each row its own adapter."""

    chosen: Mapping[Projection, tuple[LoraFactors, Tensor | None]]  # the factors and their mask
    beside: Stream | None

    def __call__(self, projection: Projection, x: Tensor) -> Tensor:
        factors, mask = self.chosen.get(projection, (None, None))
        return projection(x, factors, mask, self.beside)

    def in_parts(self, projection: Projection, x: Tensor) -> tuple[Tensor, LowRank | None]:
        factors, mask = self.chosen.get(projection, (None, None))
        return projection.in_parts(x, factors, mask, self.beside)
