"""Products with frozen weights, and with one LoRA adapter on top of them."""

import platform
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, silu
from transformers.pytorch_utils import Conv1D

from marl_llm.model.backbone import Adapter
from marl_llm.model.hardware import cpu_features

THIN = 128  # rows; up to here a CPU's product is bound by reading the weight, not by arithmetic
_TINY = 2**14  # numbers in a weight; up to here a call to oneDNN costs more than its arithmetic
_ON_X86 = platform.machine() in ("x86_64", "AMD64")
_ONEDNN_LINEAR = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if _ON_X86 else None  # private
_ON_INTEL = any(word in str(cpu_features().get("cpu_name")) for word in ("Intel", "Xeon"))


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiplies `x` [rows, in] by `weight` [out, in], and adds `bias`."""
    # torch's default is MKL, which is the faster on Intel's processors, and much the slower on AMD's.
    return linear(x, weight, bias) if _ON_INTEL else by_onednn(x, weight, bias)


def project_thin(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`project`, for what may be a few rows. The result may be transposed in memory."""
    if not x.is_cpu or weight.numel() <= _TINY:
        return linear(x, weight, bias)
    if x.shape[0] > THIN:
        return project(x, weight, bias)
    if x.shape[0] <= 16 or not weight.is_contiguous():
        return by_onednn(x, weight, bias)
    # This way round the weight is streamed, where it would first be repacked.
    output = by_onednn(weight, x).T
    return output if bias is None else output.add_(bias)


def by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, by oneDNN if it is in float32 on an x86 CPU and needs no gradient."""
    tracked = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    plain = x.is_cpu and x.dtype == torch.float32 and not (tracked or torch.is_autocast_enabled("cpu"))
    if _ONEDNN_LINEAR and plain:
        return _ONEDNN_LINEAR.default(x, weight, bias, "none", [], "")
    return linear(x, weight, bias)


class Factors(NamedTuple):
    """Low-rank matrices that add `x @ down.T @ up` to a projection's output."""

    down: Tensor  # [rank, in]
    up: Tensor  # [rank, out], with the adapter's scale in it


class Projection:
    """Frozen linear layers that read one input, multiplied as one matrix.

    Args:
        layers: by module name, in the order of their outputs. Their weights become views of that matrix.
        gated: the input is a gate and a value side by side, and the layers read their SwiGLU.
    """

    def __init__(self, layers: Mapping[str, Any], gated: bool = False) -> None:
        self.gated = gated
        bases = [getattr(layer, "base_layer", layer) for layer in layers.values()]
        weights = [base.weight.T if isinstance(base, Conv1D) else base.weight for base in bases]
        self.sizes = {name: len(weight) for name, weight in zip(layers, weights, strict=True)}
        self.weight = _joined(weights)
        self.bias = None if bases[0].bias is None else _joined([base.bias for base in bases])

    def factors(self, adapter: Adapter) -> Factors | None:
        """Joins what `adapter` has for these layers; None if it has nothing."""
        downs, ups = [], []
        for name, size in self.sizes.items():
            if pair := adapter.get(name):
                downs.append(pair.down)
                ups.append(pair.up.T * pair.scale)
            else:
                ups.append(self.weight.new_empty(0, size))
        if not downs:
            return None
        return Factors(torch.cat(downs).to(self.weight.dtype), torch.block_diag(*ups).to(self.weight.dtype))

    def __call__(self, x: Tensor, factors: Factors | None, mask: Tensor | None = None) -> Tensor:
        """Projects `x` [rows, in], with no gradient. `mask` [rows, rank] gives each row its own ranks."""
        x = swiglu(x) if self.gated else x
        output = project_thin(x, self.weight, self.bias)
        if factors is None:
            return output
        narrow = linear(x, factors.down)
        return output.addmm_(narrow if mask is None else narrow.mul_(mask), factors.up)


# Computes a projection of [rows, in], with the adapters that the rows take.
Apply = Callable[[Projection, Tensor], Tensor]


def swiglu(both: Tensor) -> Tensor:
    """Multiplies the second half of `both` by the SiLU of the first."""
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


def with_gradient(projection: Projection, x: Tensor, factors: Factors | None, forward: Any) -> Tensor:
    """Returns `forward(x, factors)`, which is `projection`'s output, with its gradient."""
    return _LoraLinear.apply(x, *factors or (None, None), projection, forward)


class _LoraLinear(torch.autograd.Function):
    """Adds the low-rank terms in place, where autograd would make three more passes over the activations."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, down: Tensor | None, up: Tensor | None, projection: Projection, forward: Any
    ) -> Tensor:
        ctx.save_for_backward(x if projection.gated or down is not None else None, down, up)
        ctx.projection = projection
        return forward(x, None if down is None or up is None else Factors(down, up))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (x, down, up), projection = grads, ctx.saved_tensors, ctx.projection
        grad_x = project(grad, projection.weight.T) if ctx.needs_input_grad[0] else None
        if projection.gated:  # computing the SwiGLU again saves a fifth of what is kept
            grad_both = torch.empty_like(x)
            (gate, value), (grad_gate, grad_value) = x.chunk(2, -1), grad_both.chunk(2, -1)
            x = torch.ops.aten.silu.out(gate, out=grad_value) * value
        by_factor: tuple[Tensor | None, ...] = None, None
        if down is not None:
            grad_narrow = linear(grad, up)
            by_factor = _over_rows(grad_narrow, x), _over_rows(linear(x, down), grad)
            if grad_x is not None:
                grad_x.addmm_(grad_narrow, down)
        if projection.gated and grad_x is not None:
            torch.ops.aten.silu_backward.grad_input(grad_x, gate, grad_input=grad_gate).mul_(value)
            grad_value.mul_(grad_x)
            grad_x = grad_both
        return grad_x, *by_factor, None, None


def _over_rows(narrow: Tensor, wide: Tensor) -> Tensor:
    """`narrow.T @ wide`. A CPU is twice as fast at it in runs of rows that fit its cache."""
    whole = len(wide) - len(wide) % THIN if wide.is_cpu else 0
    if not whole:
        return narrow.T @ wide
    runs = torch.bmm(narrow[:whole].unflatten(0, (-1, THIN)).mT, wide[:whole].unflatten(0, (-1, THIN)))
    return runs.sum(0).addmm_(narrow[whole:].T, wide[whole:])
