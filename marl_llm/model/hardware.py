"""Chooses the device, the number format and the memory budgets."""

import functools
import logging
import os
import shutil
import subprocess
from dataclasses import dataclass
from typing import Any

import torch

from marl_llm.config.schema import Config
from marl_llm.errors import InputError, NotOnThisMachine
from marl_llm.model.cpu import cpu_features, has_native_bfloat16
from marl_llm.model.loading import Footprint

log = logging.getLogger("marl_llm")
_GIB = 2**30
_CPU_TRAIN_TOKENS = 1536
_GPU_TRAIN_TOKENS = 16_384
_GPU_CACHE_TOKENS = 2**22  # the scheduler's lists grow with it


def learner_device(config: Config) -> torch.device:
    """Returns the device on which `config` has the learner."""
    if config.train.devices:
        return choose_device(f"cuda:{config.train.devices[0]}", "train.devices")
    return choose_device(config.model.device)


def rank_devices(config: Config) -> list[torch.device]:
    """Returns the device of each rank of a sharded learner, without Ray."""
    if config.train.devices:
        return [choose_device(f"cuda:{number}", "train.devices") for number in config.train.devices]
    device = learner_device(config)
    if device.type != "cpu":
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
    """Returns the device of a Ray actor that was given `gpus`."""
    kind = config.model.device.partition(":")[0]  # with no number, since it sees only its own
    return choose_device(kind if gpus else "cpu")


def choose_device(name: str, key: str = "model.device") -> torch.device:
    """Returns the device called `name`, or refuses the configuration `key` if there is none."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu":
            _warn_of_unused_gpu()
    device = torch.device(name)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise NotOnThisMachine(f"{key}: torch sees no Apple GPU for 'mps'. Leave the key out.")
    if device.type != "cuda":
        return device
    index, count = device.index or 0, torch.cuda.device_count()
    if index >= count:
        raise NotOnThisMachine(f"{key}: there is no '{name}'; torch sees {count} GPUs. Leave the key out.")
    return torch.device("cuda", index)


@functools.cache
def _warn_of_unused_gpu() -> None:
    """Says why torch does not use a GPU that the driver lists, unless the user has hidden it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return
    if subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode:
        return
    if torch.version.cuda:
        built = f"torch is built for CUDA {torch.version.cuda}"
        reason = f"{built}, and cannot use it. Is the driver older"
    else:
        reason = "torch is a build for CPUs. Was it installed where there was no GPU"
    log.warning(
        "This runs on the CPU, although the machine has an NVIDIA GPU: %s? "
        "Run scripts/setup again, see docs/index.md, or set model.device=cpu.",
        reason,
    )


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Returns the dtype called `name`. `auto` is bfloat16 where `device` multiplies it natively.

    That follows from the processor's features and not from a timing, so a run can be repeated.
    """
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and has_native_bfloat16()
    return torch.bfloat16 if native else torch.float32


def device_name(device: torch.device) -> str | None:
    """Returns the name of the CUDA GPU `device`, or else of the processor."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return cpu_features().get("cpu_name")


@functools.cache
def triton_kernels(device: torch.device) -> Any:
    """Returns the module `layer_kernels`; None unless `device` has CUDA and Triton runs on it."""
    if device.type != "cuda":
        return None
    try:
        from marl_llm.model import layer_kernels

        layer_kernels.check_kernels(device, choose_dtype("auto", device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.warning("Triton is unusable here, so layers are slower: %.200s", error)
        return None
    return layer_kernels


@dataclass
class Budget:
    """Bounds on one model's work at a time. The sampler frees its cache before an update."""

    train_tokens: int  # in a micro-batch, or in one pass of a prefill
    cache_tokens: int  # whose keys and values the sampler holds
    rows: int  # in a decode step

    @classmethod
    def plan(
        cls, config: Config, footprint: Footprint, device: torch.device, free: int, models: int
    ) -> "Budget":
        """Takes each bound from `config`, or fits it to the `free` bytes that `models` share."""
        if device.type == "cuda":
            train = min(_GPU_TRAIN_TOKENS, int(0.6 * free) // footprint.activations_per_token)
            cache = min(_GPU_CACHE_TOKENS, int(0.6 * free / models) // footprint.cache_per_token)
            rows = 1024
        else:
            train = _CPU_TRAIN_TOKENS
            cache = _GIB // max(footprint.cache_per_token, 2**14)
            rows = 128
        return cls(
            config.train.token_budget or max(train, 256),
            config.sampling.cache_tokens or max(cache, 1024),
            config.sampling.max_rows or rows,
        )


@dataclass(frozen=True)
class SamplerMemory:
    """The bytes that a sampler with its own copy of the weights takes on the learner's GPU."""

    weights: int = 0
    cache: int = 0  # below 0 if the weights do not fit
    sleeps: bool = True  # it frees both during an update


def shares_weights(config: Config) -> bool:
    """Whether a run in one process samples from the learner's own copy of the base model."""
    return config.sampling.backend == "torch" and sampler_device(config) == learner_device(config)


def samples_with_learners_weights(config: Config) -> bool:
    """Whether the torch sampler writes replies with the very weights that then score them."""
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
