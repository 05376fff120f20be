"""Chooses the device, the number format and the memory budgets."""

import ctypes
import functools
import logging
import os
import platform
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from marl_llm.config.schema import Config
from marl_llm.errors import InputError, NotOnThisMachine
from marl_llm.model.loading import Footprint
from marl_llm.model.tensors import to_device as to_device

log = logging.getLogger("marl_llm")
_GIB = 2**30
_CPU_TRAIN_TOKENS = 1536
_GPU_CACHE_TOKENS = 2**22  # the scheduler's lists grow with it
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of glibc's mallopt


def learner_device(config: Config) -> torch.device:
    """Returns the device on which `config` has the learner."""
    if config.train.devices:
        return choose_device(f"cuda:{config.train.devices[0]}", "train.devices")
    return choose_device(config.model.device)


def rank_devices(config: Config) -> list[torch.device]:
    """Returns the device of each rank of a sharded learner, without Ray."""
    if config.train.devices:
        return [choose_device(f"cuda:{number}", "train.devices") for number in config.train.devices]
    if (device := learner_device(config)).type != "cpu":
        raise InputError("train.shards: name the learner's GPUs in train.devices, or set model.device=cpu.")
    return [device] * config.train.ranks


def sampler_device(config: Config, gpus: float | None = None) -> torch.device:
    """Returns the sampler's device: that of a Ray actor with `gpus`, or else the configured one."""
    if gpus is not None:
        return actor_device(config, gpus)
    if config.sampling.devices:
        return choose_device(f"cuda:{config.sampling.devices[0]}", "sampling.devices")
    return learner_device(config)


def actor_device(config: Config, gpus: float) -> torch.device:
    """Returns the device of a Ray actor that was given `gpus`. It sees no others, and one may be Apple's."""
    return choose_device(config.model.device.partition(":")[0] if gpus else "cpu")


def choose_device(name: str, key: str = "model.device") -> torch.device:
    """Returns the device called `name`, or refuses the configuration `key` if there is none."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu":
            _warn_of_unused_gpu()
    device = torch.device(name)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise NotOnThisMachine(f"{key}: torch sees no Apple GPU, so there is no 'mps'. Leave the key out.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise NotOnThisMachine(
            f"{key}: there is no '{name}'; torch sees {torch.cuda.device_count()} GPUs. Leave the key out."
        )
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


@functools.cache
def _warn_of_unused_gpu() -> None:
    """Says why torch does not use a GPU that the driver lists, unless the user has hidden it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return
    if subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode:
        return
    if torch.version.cuda:
        reason = f"torch is built for CUDA {torch.version.cuda}, and cannot use it. Is the driver older"
    else:
        reason = "torch is a build for CPUs. Was it installed where there was no GPU"
    log.warning(
        "This runs on the CPU, although the machine has an NVIDIA GPU: %s? "
        "Run scripts/setup again, see docs/index.md, or set model.device=cpu.",
        reason,
    )


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Returns the dtype called `name`. `auto` is bfloat16 only where `device` multiplies it natively.

    The answer comes from the processor's features, not a timing, so that one machine always gives one run.
    """
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    elif device.type == "mps":
        native = False
    else:
        # The operating system must allow AMX too, which only a private function tells.
        native = bool(cpu_features().get("amx_bf16")) and getattr(torch.cpu, "_init_amx", bool)()
    return torch.bfloat16 if native else torch.float32


def device_name(device: torch.device) -> str | None:
    """Returns the name of the CUDA GPU `device`, or else of the processor."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return cpu_features().get("cpu_name")


@functools.cache
def layer_kernels(device: torch.device) -> Any:
    """Returns the module of that name if Triton runs on `device`, which takes CUDA and a C compiler."""
    if device.type != "cuda":
        return None
    try:
        from marl_llm.model import layer_kernels as kernels
        from marl_llm.model.layer_kernels import check_kernels

        check_kernels(device, choose_dtype("auto", device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.warning("Triton is unusable here, so layers take torch's slower operations: %.200s", error)
        return None
    return kernels


def keep_freed_memory() -> None:
    """Has glibc keep what a pack frees for the next one, which would otherwise fault each page in again."""
    set_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not set_by_user:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # its largest; larger blocks in the heap would fragment it


def release_freed_memory() -> None:
    """Has glibc give back what is free. It would keep what other threads allocated for those alone."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def cpu_features() -> Mapping[str, Any]:
    """Returns the processor's name and instruction sets; nothing if this torch cannot tell."""
    return getattr(torch.cpu, "get_capabilities", dict)()


@dataclass
class Budget:
    """Bounds on one model's work at a time. The sampler frees its cache before the learner starts."""

    train_tokens: int
    cache_tokens: int
    rows: int

    @classmethod
    def plan(
        cls, config: Config, footprint: Footprint, device: torch.device, free: int, models: int
    ) -> "Budget":
        """Takes each bound from `config`, or else fits it to the `free` bytes that `models` models share."""
        if device.type == "cuda":
            train = min(16_384, int(0.6 * free) // footprint.activations_per_token)
            cache, rows = min(_GPU_CACHE_TOKENS, int(0.6 * free / models) // footprint.cache_per_token), 1024
        else:
            train, cache, rows = _CPU_TRAIN_TOKENS, _GIB // max(footprint.cache_per_token, 2**14), 128
        return cls(
            config.train.token_budget or max(train, 256),
            config.sampling.cache_tokens or max(cache, 1024),
            config.sampling.max_rows or rows,
        )


def shares_weights(config: Config) -> bool:
    """Whether a run in one process samples from the learner's own copy of the base model."""
    return config.sampling.backend == "torch" and sampler_device(config) == learner_device(config)


def samples_with_learners_weights(config: Config) -> bool:
    """Whether replies come from the very weights that the learner then scores, through the torch sampler."""
    return config.sampling.backend == "torch" and not config.train.max_staleness


def keeps_forward_passes(config: Config, device: torch.device) -> bool:
    """Whether the learner reuses the sampler's products, which takes equal weights in one process.

    Only on a CPU: a GPU computes in a few milliseconds what its memory could keep.
    """
    one_process = not config.ray.in_use and config.train.ranks == 1
    return samples_with_learners_weights(config) and one_process and device.type == "cpu"


def gpu_memory(device: torch.device, share: float = 1.0) -> int:
    """Returns the free bytes of this process's `share` of the GPU `device`; 0 on a CPU."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return max(0, min(free, int(share * total) - torch.cuda.memory_reserved(device)))
