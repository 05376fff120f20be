"""What makes a CPU fast: private calls of torch, and settings of oneDNN and of glibc's allocator.

Every private call is looked up here, and has a public fallback for a torch that lacks it. Matrix
products in float32 on x86 go to oneDNN where that beats torch's default: for thin batches, and on
AMD's processors for all. A frozen weight that fits 16 bits goes to FBGEMM. On other devices the
products below are torch's own.
"""

import ctypes
import os
import platform
import weakref
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

THIN = 128  # rows; up to here a product is bound by reading the weight, not by arithmetic
_VERY_THIN = 16
_TINY = 2**14  # numbers in a weight; up to here a call to oneDNN costs more than its arithmetic
_ROUNDING = 2**-24  # of float32
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of glibc's mallopt


def cpu_features() -> Mapping[str, Any]:
    """Returns the processor's name and instruction sets; nothing if this torch cannot tell."""
    return getattr(torch.cpu, "get_capabilities", dict)()


def has_native_bfloat16() -> bool:
    """Whether the processor has AMX, and the operating system lets us use it."""
    init_amx = getattr(torch.cpu, "_init_amx", None)
    return bool(cpu_features().get("amx_bf16") and init_amx and init_amx())


_ON_X86 = platform.machine() in ("x86_64", "AMD64")
_ON_INTEL = any(word in str(cpu_features().get("cpu_name")) for word in ("Intel", "Xeon"))
_ONEDNN_LINEAR = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if _ON_X86 else None

_PACK_HALF = getattr(torch.ops.quantized, "linear_prepack_fp16", None) if _ON_X86 else None
# The operator itself: torch's wrapper searches the arguments in Python at each call.
_HALF_LINEAR: Any = getattr(getattr(torch.ops.quantized, "linear_dynamic_fp16", None), "_op", None)

# The two halves of torch's attention kernel. The public call keeps more for the backward pass.
_FLASH = "_scaled_dot_product_flash_attention_for_cpu"
flash_forward: Any = getattr(torch.ops.aten, _FLASH, None)
flash_backward: Any = getattr(torch.ops.aten, f"{_FLASH}_backward", None)

# oneDNN and torch each keep the kernels of 1,024 shapes, at some 100 KB a shape. New numbers of
# rows never stop coming, so memory would creep. Both read these at their first product.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "128")


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiplies `x` [rows, in] by `weight` [out, in], and adds `bias`."""
    # torch's default is MKL, which is the faster on Intel, but uses no AVX-512 on AMD.
    return linear(x, weight, bias) if _ON_INTEL else by_onednn(x, weight, bias)


def project_thin(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`project`, for what may be a few rows. The result may be transposed in memory."""
    if not x.is_cpu or weight.numel() <= _TINY:
        return linear(x, weight, bias)
    if x.shape[0] > THIN:
        return project(x, weight, bias)
    if x.shape[0] <= _VERY_THIN or not weight.is_contiguous():
        return by_onednn(x, weight, bias)
    # With the operands swapped, oneDNN streams the weight and does not repack it first.
    output = by_onednn(weight, x).T
    return output if bias is None else output.add_(bias)


class FrozenMatrix:
    """A `weight` [out, in] and a `bias` that never change, as a function of some rows.

    A thin product waits for memory. Most models are published in 16 bits, so in float32 half of what
    it reads is zeros. FBGEMM reads a copy in float16, and widens it in registers: all arithmetic is
    still in float32. A weight that such a copy would change gets none.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight
        self._bias = bias

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> "FrozenMatrix":
        """Returns the matrix of `weight`. Two threads' views of one model share it, and its copy."""
        return _matrices.setdefault((weight.data_ptr(), weight.numel()), cls(weight, bias))

    def __call__(self, x: Tensor) -> Tensor:
        needs_gradient = x.requires_grad and torch.is_grad_enabled()
        is_thin = x.shape[0] <= THIN and x.dtype == torch.float32
        if is_thin and not needs_gradient and self._in_half is not None:
            return _HALF_LINEAR(x, self._in_half)
        return project_thin(x, self._weight, self._bias)

    @cached_property
    def _in_half(self) -> Any:
        weight = self._weight.detach()
        has_fbgemm = _PACK_HALF and _HALF_LINEAR and torch.backends.quantized.engine in ("x86", "fbgemm")
        if not (has_fbgemm and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() > _TINY):
            return None
        assert _PACK_HALF is not None
        # Of bfloat16's numbers, float16 rounds only those below 2**-17, and holds none above 65,504.
        if not torch.dist(weight.half().float(), weight) <= _ROUNDING * weight.norm():
            return None
        return _PACK_HALF(weight, self._bias)


_matrices: weakref.WeakValueDictionary[tuple[int, int], FrozenMatrix] = weakref.WeakValueDictionary()


def by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, by oneDNN if it is in float32 on an x86 CPU and needs no gradient."""
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    in_float32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if _ONEDNN_LINEAR and in_float32 and not needs_gradient:
        return _ONEDNN_LINEAR.default(x, weight, bias, "none", [], "")
    return linear(x, weight, bias)


def over_rows(narrow: Tensor, wide: Tensor) -> Tensor:
    """Returns `narrow.T @ wide`. A CPU is twice as fast at it in runs of rows that fit its cache."""
    if not wide.is_cpu or len(wide) < THIN:
        return narrow.T @ wide
    end = len(wide) - len(wide) % THIN  # of the whole runs
    narrow_runs = narrow[:end].unflatten(0, (-1, THIN))
    wide_runs = wide[:end].unflatten(0, (-1, THIN))
    return torch.bmm(narrow_runs.mT, wide_runs).sum(0).addmm_(narrow[end:].T, wide[end:])


def keep_freed_memory() -> None:
    """Has glibc keep freed memory, so that a micro-batch reuses the pages of the one before."""
    set_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not set_by_user:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # its largest; larger blocks would fragment the heap


def release_freed_memory() -> None:
    """Has glibc return its free memory to the system.

    Each thread has its own heap. So what the threads that loaded a model have freed would else stay
    resident, and be of no use to any other thread.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
