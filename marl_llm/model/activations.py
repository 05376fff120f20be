"""Two stock layers with a backward pass that keeps less and makes fewer passes over memory."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu


def slim_down(model: Any) -> None:
    """For the gated families among `PACKED_FAMILIES`, whose MLP and norm are all written alike."""
    for module in model.modules():
        if hasattr(module, "gate_proj") and model.config.hidden_act == "silu":
            module.forward = partial(_gated_mlp, module)
        elif type(module).__name__.endswith("RMSNorm"):
            module.forward = partial(_rms_norm, module.weight, module.variance_epsilon)


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(_SiluGate.apply(mlp.gate_proj(x), mlp.up_proj(x)))


def _rms_norm(weight: nn.Parameter, epsilon: float, x: Tensor) -> Tensor:
    if x.is_cpu and x.dtype == torch.float32:
        return _RmsNorm.apply(x, weight, epsilon)
    return nn.functional.rms_norm(x, weight.shape, weight, epsilon)  # one kernel on a GPU


class _SiluGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        (grad,), (gate, up) = grads, ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad, gate).mul_(up), silu(gate).mul_(grad)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = x.norm(dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (grad,), (x, weight, scale) = grads, ctx.saved_tensors
        grad = grad * weight
        along_x = (grad * x).mean(-1, keepdim=True).mul_(scale.square())
        return grad.addcmul_(x, along_x, value=-1).mul_(scale), None, None
