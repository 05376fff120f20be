"""Matrix products, each by the kernel that is the fastest for its shape."""

import os
import platform

import torch
from torch import Tensor
from torch.nn.functional import linear

from marl_llm.model.hardware import cpu_features

THIN = 128  # rows; up to here a CPU's product is bound by reading the weight, not by arithmetic
_TINY = 2**14  # numbers in a weight; up to here a call to oneDNN costs more than its arithmetic
_ON_X86 = platform.machine() in ("x86_64", "AMD64")
_ONEDNN_LINEAR = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if _ON_X86 else None  # private
_ON_INTEL = any(word in str(cpu_features().get("cpu_name")) for word in ("Intel", "Xeon"))
# oneDNN and torch each keep the kernels of 1,024 shapes, at some 100 KB a shape. New numbers of rows never
# stop coming, so memory would creep for thousands of steps. Both read these at their first product.
for _cache in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
    os.environ.setdefault(_cache, "128")


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiplies `x` [rows, in] by `weight` [out, in], and adds `bias`."""
    # torch's default is MKL, which is the faster on Intel's processors, but uses no AVX-512 on AMD's.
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


def over_rows(narrow: Tensor, wide: Tensor) -> Tensor:
    """`narrow.T @ wide`. A CPU is twice as fast at it in runs of rows that fit its cache."""
    whole = len(wide) - len(wide) % THIN if wide.is_cpu else 0
    if not whole:
        return narrow.T @ wide
    runs = torch.bmm(narrow[:whole].unflatten(0, (-1, THIN)).mT, wide[:whole].unflatten(0, (-1, THIN)))
    return runs.sum(0).addmm_(narrow[whole:].T, wide[whole:])
