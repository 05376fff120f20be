"""Frozen linear layers that read one input, with a LoRA adapter on top of them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.cuda import Stream
from torch.nn.functional import linear, silu
from transformers.pytorch_utils import Conv1D

from marl_llm.model.backbone import Adapter
from marl_llm.model.hardware import layer_kernels
from marl_llm.model.linear import over_rows, project, project_thin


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
