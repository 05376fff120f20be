"""The machine that a benchmark runs on, and the rates that it can reach."""

import time
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch

from marl_llm.model.cpu import by_onednn, cpu_features


def describe_machine(device: str) -> dict[str, Any]:
    name = torch.cuda.get_device_name() if device.startswith("cuda") else cpu_features().get("cpu_name")
    versions = {each: version(each) for each in ("torch", "transformers", "peft", "trl") if find_spec(each)}
    return {"hardware": name, "threads": torch.get_num_threads()} | versions


def matrix_rate(device: str, dtype: str) -> float:
    """The best GFLOP/s of a large square product, by torch's default kernel or by oneDNN's."""
    size = 2048 if device == "cpu" else 8192
    matrix, seconds = torch.randn(size, size, device=device, dtype=getattr(torch, dtype)), []
    for product in (torch.matmul, by_onednn) * 12:
        start = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) / 1e9


def memory_rate(device: str) -> float:
    """The best GB/s of a large copy, counting what is read and what is written."""
    source = torch.ones(2**26 if device == "cpu" else 2**29, device=device)
    target, seconds = torch.empty_like(source), []
    for _ in range(6):
        start = time.perf_counter()
        target.copy_(source)[0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * source.nbytes / min(seconds) / 1e9
