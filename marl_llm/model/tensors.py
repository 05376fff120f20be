"""Moves tensors between main memory and a device without waiting, and reads a rank's shard of one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import save
from torch import Tensor

_PIECE_BYTES = 2**26  # small tensors are joined up to this size, for which the device needs room


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Returns `array` as a tensor on `device`. On CUDA it does not wait for queued work."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class HostCopy:
    """A copy of `tensor` in main memory. Nothing may change `tensor` afterwards.

    On CUDA the copy is queued, and reading it waits for no work that was queued later.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = None
        if tensor.is_cuda:
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> Tensor:
        """Returns the copy, once it is made."""
        if self._done:
            self._done.synchronize()
        return self._copy


class Snapshot(Mapping[str, Tensor]):
    """A copy of `tensors` as they are now, in main memory.

    They travel in a few large pieces, since each transfer has a fixed cost.
    """

    @torch.no_grad()
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self._pieces = [
            (names, HostCopy(torch.cat([tensors[name].reshape(-1) for name in names])))
            for names in _pieces(tensors)
        ]

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for names, piece in self._pieces:
            parts = piece.wait().split([self._shapes[name].numel() for name in names])
            for name, part in zip(names, parts, strict=True):
                tensors[name] = part.view(self._shapes[name])
        return tensors


class WeightFiles(Mapping[str, bytes]):
    """The files `names`: `config`, and `weights` as they are now, which are encoded only when read."""

    def __init__(self, names: tuple[str, str], config: bytes, weights: Mapping[str, Tensor]) -> None:
        self._names = names
        self._config = config
        self._weights = Snapshot(weights)

    def __getitem__(self, name: str) -> bytes:
        return self._files[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __reduce__(self) -> tuple[type, tuple[dict[str, bytes]]]:
        return dict, (self._files,)  # another process gets plain bytes

    @cached_property
    def _files(self) -> dict[str, bytes]:
        contents = self._config, save(dict(self._weights), {"format": "pt"})
        return dict(zip(self._names, contents, strict=True))


def _pieces(tensors: Mapping[str, Tensor]) -> Iterator[list[str]]:
    """Groups the names of `tensors`. Each group has one device, one dtype and a bounded size."""
    growing: dict[tuple[torch.device, torch.dtype], tuple[list[str], int]] = {}
    for name, tensor in tensors.items():
        kind = tensor.device, tensor.dtype
        names, size = growing.get(kind, ([], 0))
        if names and size + tensor.nbytes > _PIECE_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        growing[kind] = names, size + tensor.nbytes
    for names, _ in growing.values():
        yield names


def is_sharded(tensor: Tensor) -> bool:
    """Whether this rank holds only some rows of `tensor`."""
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """Returns the rows of `tensor` that this rank holds, as a view without a gradient."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def rows_of(rank: int, ranks: int, shape: Sequence[int]) -> slice:
    """Returns the rows that FSDP gives to `rank`, of a weight of this `shape`."""
    rows = shape[0]
    per_rank = math.ceil(rows / ranks)
    return slice(min(rank * per_rank, rows), min((rank + 1) * per_rank, rows))


def copy_local_rows(whole: Tensor, weight: Tensor) -> None:
    """Copies into `weight` the rows of `whole` that this rank holds. Their shapes must be equal."""
    if whole.shape != weight.shape:
        raise ValueError(f"a weight has the shape {list(whole.shape)}, and not {list(weight.shape)}")
    if is_sharded(weight):
        whole = whole[rows_of(dist.get_rank(), dist.get_world_size(), whole.shape)]
    local(weight).copy_(whole)
