"""Frozen linear layers that read one input, with a LoRA adapter on top of them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.cuda import Stream
from torch.nn.functional import linear, silu
from transformers.pytorch_utils import Conv1D

from marl_llm.model.backbone import Adapter
from marl_llm.model.cpu import over_rows, project, project_thin
from marl_llm.model.hardware import layer_kernels, to_device


class Factors(NamedTuple):
    """Low-rank matrices that add `x @ down.T @ up` to a projection's output."""

    down: Tensor  # [rank, in]
    up: Tensor  # [rank, out], with the adapter's scale in it


class LowRank(NamedTuple):
    """What adapters have yet to add to a projection's output: `(narrow * mask) @ up`."""

    narrow: Tensor  # [rows, rank]
    mask: Tensor | None  # gives each row its own ranks
    up: Tensor  # [rank, out]


Forward = Callable[[Tensor, Factors | None], Tensor]


class Projection:
    """Calls each of `layers`, whatever form its weights have, and puts their outputs side by side.

    Args:
        layers: by module name, in the order of their outputs.
        dtype: of their inputs.
        gated: the input is a gate and a value side by side, and the layers read their SwiGLU.
    """

    def __init__(self, layers: Mapping[str, Any], dtype: torch.dtype, gated: bool) -> None:
        self.dtype = dtype
        self.gated = gated
        self._bases = [getattr(layer, "base_layer", layer) for layer in layers.values()]
        widths = (base.nf if isinstance(base, Conv1D) else base.out_features for base in self._bases)
        self.sizes = dict(zip(layers, widths, strict=True))

    def factors(self, adapter: Adapter) -> Factors | None:
        """Joins what `adapter` has for these layers; None if it has nothing."""
        if not (downs := [adapter[name].down for name in self.sizes if name in adapter]):
            return None
        ups = [
            pair.up.T * pair.scale if (pair := adapter.get(name)) else downs[0].new_empty(0, size)
            for name, size in self.sizes.items()
        ]
        return Factors(torch.cat(downs).to(self.dtype), torch.block_diag(*ups).to(self.dtype))

    def __call__(
        self, x: Tensor, factors: Factors | None, mask: Tensor | None = None, beside: Stream | None = None
    ) -> Tensor:
        """Projects `x` [rows, in].

        Args:
            x: the input.
            factors: the adapters.
            mask: [rows, rank], gives each row its own ranks of `factors`.
            beside: runs their first product, which in a CUDA graph then hides behind the weight's.
        """
        output, term = self.in_parts(swiglu(x) if self.gated else x, factors, mask, beside)
        if term is None:
            return output
        narrow = term.narrow if mask is None else term.narrow.mul_(mask)
        return (torch.addmm if output.requires_grad else Tensor.addmm_)(output, narrow, term.up)

    def in_parts(
        self, x: Tensor, factors: Factors | None, mask: Tensor | None = None, beside: Stream | None = None
    ) -> tuple[Tensor, LowRank | None]:
        """Like a call, for `x` after any SwiGLU, but it leaves the adapters' term to the next kernel."""
        if factors is None:
            return self._product(x), None
        if beside is None:
            output, narrow = self._product(x), linear(x, factors.down)
        else:
            beside.wait_stream(main := torch.cuda.current_stream())
            with torch.cuda.stream(beside):
                narrow = linear(x, factors.down)
            output = self._product(x)
            main.wait_stream(beside)
        return output, LowRank(narrow, mask, factors.up)

    def with_gradient(self, x: Tensor, factors: Factors | None, forward: Forward) -> Tensor:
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
        self.weight = _joined([base.weight.T if isinstance(base, Conv1D) else base.weight for base in bases])
        self.bias = None if bases[0].bias is None else _joined([base.bias for base in bases])

    @staticmethod
    def fits(layers: Mapping[str, Any]) -> bool:
        """Whether `layers` are plain, and not quantised or otherwise special."""
        return all(
            type(getattr(layer, "base_layer", layer)) in (nn.Linear, Conv1D) for layer in layers.values()
        )

    def with_gradient(self, x: Tensor, factors: Factors | None, forward: Forward) -> Tensor:
        return _LoraLinear.apply(x, *factors or (None, None), self, forward)

    def _product(self, x: Tensor) -> Tensor:
        return project_thin(x, self.weight, self.bias)


# Computes a projection of [rows, in], with the adapters that the rows take.
Apply = Callable[[Projection, Tensor], Tensor]


def swiglu(both: Tensor) -> Tensor:
    """Multiplies the second half of `both` by the SiLU of the first."""
    if (kernels := layer_kernels(both.device)) and not (both.requires_grad and torch.is_grad_enabled()):
        return kernels.swiglu(both)
    gate, up = both.chunk(2, -1)
    return silu(gate).mul_(up)


def _joined(parts: Sequence[Tensor]) -> Tensor:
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
    """Adds the low-rank terms in place, where autograd would make three more passes over the activations."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, down: Tensor | None, up: Tensor | None, projection: Projection, forward: Forward
    ) -> Tensor:
        ctx.save_for_backward(x if projection.gated or down is not None else None, down, up)
        ctx.projection = projection
        return forward(x, None if down is None or up is None else Factors(down, up))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (x, down, up), projection = grads, ctx.saved_tensors, ctx.projection
        grad_x = project(grad, projection.weight.T) if ctx.needs_input_grad[0] else None
        term = None if down is None else LowRank(linear(grad, up), None, down)  # the adapter's part of grad_x
        if projection.gated:  # computing the SwiGLU again saves a fifth of what is kept
            x, grad_x = _swiglu_backward(x, grad_x, term)
        elif grad_x is not None and term:
            grad_x.addmm_(term.narrow, down)
        if term is None:
            return grad_x, None, None, None, None
        return grad_x, over_rows(term.narrow, x), over_rows(linear(x, down), grad), None, None


def _swiglu_backward(both: Tensor, grad: Tensor | None, term: LowRank | None) -> tuple[Tensor, Tensor | None]:
    """The SwiGLU of `both`, and the gradient of `both`, given that of the SwiGLU as `grad` plus `term`."""
    if grad is None:
        return swiglu(both), None
    if kernels := layer_kernels(both.device):
        return kernels.swiglu_backward(both, grad, term)
    if term:
        grad.addmm_(term.narrow, term.up)
    grad_both = torch.empty_like(both)
    (gate, value), (grad_gate, grad_value) = both.chunk(2, -1), grad_both.chunk(2, -1)
    output = torch.ops.aten.silu.out(gate, out=grad_value) * value
    torch.ops.aten.silu_backward.grad_input(grad, gate, grad_input=grad_gate).mul_(value)
    grad_value.mul_(grad)
    return output, grad_both


Joined = dict[Projection, Factors]  # one adapter, in the form in which projections take it


def joined(projections: Sequence[Projection], adapter: Adapter) -> Joined:
    """Returns the factors of `adapter` for each of `projections` that it adapts."""
    factors = {projection: projection.factors(adapter) for projection in projections}
    return {projection: pair for projection, pair in factors.items() if pair}


class AdapterStack:
    """A copy of `adapters`, side by side along their rank.

    The adapters may differ in rank and in the layers that they adapt. An empty one is the base model.
    """

    def __init__(self, adapters: Sequence[Joined]) -> None:
        self._factors: dict[Projection, Factors] = {}
        self._ranks: dict[Projection, tuple[int, ...]] = {}
        self._owners: dict[tuple[int, ...], Tensor] = {}  # the adapter that each stacked rank belongs to
        for projection in dict.fromkeys(projection for adapter in adapters for projection in adapter):
            parts = [adapter.get(projection) for adapter in adapters]
            present = [part for part in parts if part]
            self._factors[projection] = Factors(*map(torch.cat, zip(*present, strict=True)))
            ranks = self._ranks[projection] = tuple(len(part.down) if part else 0 for part in parts)
            if ranks not in self._owners:
                self._owners[ranks] = to_device(np.repeat(np.arange(len(ranks)), ranks), present[0].up.device)

    def adapters(self, count: int) -> list[Joined]:
        """Returns the `count` adapters that it was made of, as views."""
        adapters: list[Joined] = [{} for _ in range(count)]
        for projection, (down, up) in self._factors.items():
            ranks = self._ranks[projection]
            for adapter, own_down, own_up in zip(adapters, down.split(ranks), up.split(ranks), strict=True):
                if len(own_down):
                    adapter[projection] = Factors(own_down, own_up)
        return adapters

    def refill(self, other: "AdapterStack") -> bool:
        """Makes what `by_row` has returned apply the adapters of `other`. False if they do not fit."""
        projections = self._factors.keys() | other._factors.keys()
        pairs = {(self._ranks.get(each, ()), other._ranks.get(each, ())) for each in projections}
        # Projections that share their owners here must do so there.
        if len(dict(pairs)) < len(pairs) or any(sum(new) > sum(own) for own, new in pairs):
            return False
        for own, new in pairs:
            self._owners[own].fill_(-1)
            if new:
                self._owners[own][: sum(new)] = other._owners[new]
        for projection, factors in other._factors.items():
            for target, source in zip(self._factors[projection], factors, strict=True):
                target[: len(source)] = source
        return True

    def by_row(
        self, numbers: Tensor, among: range | None = None, beside: torch.cuda.Stream | None = None
    ) -> "RowAdapters":
        """Gives each row the adapter that `numbers` [rows] names, in as many operations for any of them.

        Args:
            numbers: on the device.
            among: holds all of `numbers`, so that no arithmetic is spent on other adapters.
            beside: a stream for the adapters' first product.
        """
        masks: dict[tuple[int, ...], Tensor | None] = {}
        chosen = {}
        for projection, factors in self._factors.items():
            ranks = self._ranks[projection]
            span = slice(None)
            if among is not None and len(among) < len(ranks):
                span = slice(sum(ranks[: among.start]), sum(ranks[: among.stop]))
                factors = Factors(factors.down[span], factors.up[span])
            if ranks not in masks:
                is_alone = among is not None and len(among) == 1
                owners = self._owners[ranks][span]
                masks[ranks] = None if is_alone else (owners == numbers[:, None]).to(projection.dtype)
            if len(factors.down):
                chosen[projection] = factors, masks[ranks]
        return RowAdapters(chosen, beside)


class RowAdapters:
    """The `Apply` that gives each row its own adapter, from each projection's factors and mask."""

    def __init__(
        self, chosen: Mapping[Projection, tuple[Factors, Tensor | None]], beside: torch.cuda.Stream | None
    ) -> None:
        self._chosen = chosen
        self._beside = beside

    def __call__(self, projection: Projection, x: Tensor) -> Tensor:
        factors, mask = self._chosen.get(projection, (None, None))
        return projection(x, factors, mask, self._beside)

    def in_parts(self, projection: Projection, x: Tensor) -> tuple[Tensor, LowRank | None]:
        """Returns `Projection.in_parts`, with the rows' adapters."""
        factors, mask = self._chosen.get(projection, (None, None))
        return projection.in_parts(x, factors, mask, self._beside)
