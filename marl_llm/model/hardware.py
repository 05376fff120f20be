"""Chooses the device, the number format and the memory budgets."""

import ctypes
import platform
from dataclasses import dataclass
from typing import Any

import torch

from marl_llm.errors import InputError
from marl_llm.settings import Config

_GIB = 2**30


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"model.device: there is no '{name}'; torch sees {torch.cuda.device_count()} GPUs. Use 'auto'."
        )
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """bfloat16 only where the hardware multiplies it natively: emulated, it is several times slower.

    The answer comes from the processor's features, not a timing, so that one machine always gives one run.
    """
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        features = torch.cpu.get_capabilities()
        native = bool(features.get("amx_bf16")) and torch.cpu._init_amx()  # the kernel must allow it too
    return torch.bfloat16 if native else torch.float32


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel at once, and each step then faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


@dataclass(frozen=True)
class Footprint:
    """A model's memory, in bytes, estimated from its configuration."""

    weights: int
    cache_per_token: int
    activations_per_token: int
    adapter_per_rank: int  # parameters, with every linear layer adapted

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype) -> "Footprint":
        config = config.get_text_config()
        hidden, layers = config.hidden_size, config.num_hidden_layers
        heads = getattr(config, "num_attention_heads", 1)
        head = getattr(config, "head_dim", None) or hidden // heads
        query, key = heads * head, (getattr(config, "num_key_value_heads", None) or heads) * head
        inner = getattr(config, "intermediate_size", None) or 4 * hidden
        embeddings = config.vocab_size * hidden * (1 if getattr(config, "tie_word_embeddings", True) else 2)
        return cls(
            weights=(layers * hidden * (2 * query + 2 * key + 3 * inner) + embeddings) * dtype.itemsize,
            cache_per_token=layers * 2 * key * dtype.itemsize,
            activations_per_token=layers * (4 * hidden + 3 * query + 6 * key + 3 * inner) * dtype.itemsize,
            adapter_per_rank=layers * (7 * hidden + 2 * query + 2 * key + 3 * inner),
        )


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
        """`free` is the GPU memory that the weights leave. Samplers of all `models` run side by side."""
        if device.type == "cuda":
            train = min(16_384, int(0.6 * free) // footprint.activations_per_token)
            cache, rows = int(0.6 * free / models) // footprint.cache_per_token, 1024
        else:
            train, cache, rows = 1536, _GIB // max(footprint.cache_per_token, 2**14), 128
        return cls(
            config.train.token_budget or max(train, 256),
            config.sampling.cache_tokens or max(cache, 1024),
            config.sampling.max_rows or rows,
        )


def gpu_memory(device: torch.device) -> int:
    """The free memory of a GPU; 0 on a CPU."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
