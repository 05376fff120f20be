"""A frozen linear layer with LoRA, where each run of rows may take another adapter."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from marl_llm.model.backbone import LowRank


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[rows, in] by [out, in]."""
    if x.is_cpu and 1 < len(x) <= 128 and weight.is_contiguous():
        # BLAS spreads a thin product badly over its threads; cache-sized slices of the weight are faster.
        count = math.gcd(len(weight), torch.get_num_threads() * (1 if len(weight) < 16_384 else 64))
        parts = torch.bmm(x.expand(count, -1, -1), weight.unflatten(0, (count, -1)).mT)
        output = torch.cat(parts.unbind(), dim=1)
        return output if bias is None else output.add_(bias)
    return torch.nn.functional.linear(x, weight, bias)


def routed_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, routes: Sequence[tuple[LowRank | None, slice]]
) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if torch.is_grad_enabled():
        ((pair, _),) = routes  # the learner takes one policy at a time
        output = _LoraLinear.apply(rows, weight, bias, *pair) if pair else project(rows, weight, bias)
    else:
        output = project(rows, weight, bias)
        for pair, part in routes:
            if pair:
                down, up = pair.down.to(x.dtype), pair.up.to(x.dtype)
                output[part].addmm_(rows[part] @ down.T, up.T, alpha=pair.scale)
    return output.view(*x.shape[:-1], -1)


class _LoraLinear(torch.autograd.Function):
    """Adds the low-rank terms in place, where autograd would make three more passes over the activations."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        down, up = down.to(x.dtype), up.to(x.dtype)
        narrow = x @ down.T
        ctx.save_for_backward(x, weight, down, up, narrow)
        ctx.scale = scale
        return project(x, weight, bias).addmm_(narrow, up.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (x, weight, down, up, narrow) = grads, ctx.saved_tensors
        grad_narrow = (grad @ up).mul_(ctx.scale)
        grad_x = (grad @ weight).addmm_(grad_narrow, down) if ctx.needs_input_grad[0] else None
        grad_up = (narrow.T @ grad).T * ctx.scale
        return grad_x, None, None, grad_narrow.T @ x, grad_up, None
