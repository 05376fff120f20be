"""Compares the learner's Triton kernels with torch on a small input, before a run relies on them."""

from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from marl_llm.model import layer_kernels as kernels

_ROWS, _WIDTH, _RANK = 600, 256, 8  # enough rows for the tiles that a learner takes


@torch.inference_mode(False)
@torch.enable_grad()
def check_kernels(device: torch.device, dtype: torch.dtype) -> None:
    """Raises if a kernel does not run on `device`, or differs from torch by more than rounding."""
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    x = random(_ROWS, 2 * _WIDTH).requires_grad_()
    _check_swiglu(x, random(_ROWS, _WIDTH), random(_ROWS, _RANK), random(_RANK, _WIDTH))
    heads = x.view(1, _ROWS, 4, -1)
    _check_rotation(
        heads, random(*heads.shape), random(1, _ROWS, heads.shape[3] // 2), random(heads.shape[3])
    )
    probs = x.detach().clone()
    log_totals = kernels.softmax_in_place(probs, torch.full((_ROWS,), 2.0, device=device))
    _require_close("softmax", probs, (2 * x.float()).softmax(-1))
    _require_close("softmax", log_totals, (2 * x.float()).logsumexp(-1))


def _check_swiglu(both: Tensor, grad: Tensor, narrow: Tensor, up: Tensor) -> None:
    gate, value = both.float().chunk(2, -1)
    expected = silu(gate) * value
    (expected_grad,) = torch.autograd.grad(expected, both, grad.float() + narrow.float() @ up.float())
    _require_close("SwiGLU", kernels.swiglu(both), expected)
    again, grad_both = kernels.swiglu_backward(both, grad, (narrow, None, up))
    _require_close("SwiGLU", again, expected)
    _require_close("SwiGLU's gradient", grad_both, expected_grad)


def _check_rotation(heads: Tensor, grad: Tensor, angles: Tensor, gain: Tensor) -> None:
    """Of `heads`, two are queries, one is a key and one a value."""
    cos, sin = angles.cos().repeat(1, 1, 2), angles.sin().repeat(1, 1, 2)
    norm = SimpleNamespace(weight=gain, variance_epsilon=1e-6)
    output = kernels.NormAndRotate.apply(heads, cos, sin, 1, (norm, norm))
    normed = rms_norm(heads[:, :, :3].float(), gain.shape, gain.float(), 1e-6)
    first, second = normed.chunk(2, -1)
    rotated = normed * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]
    expected = torch.cat([rotated, heads[:, :, 3:].float()], 2)
    _require_close("rotation", output, expected)
    (got_grad,) = torch.autograd.grad(output, heads, grad)
    (expected_grad,) = torch.autograd.grad(expected, heads, grad.float())
    _require_close("rotation's gradient", got_grad, expected_grad)


def _require_close(name: str, got: Tensor, expected: Tensor) -> None:
    if not (got.float() - expected).norm() <= 0.02 * expected.float().norm():
        raise ValueError(f"the {name} differs from torch's")
