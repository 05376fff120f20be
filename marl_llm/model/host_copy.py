"""Copies of tensors in main memory. On CUDA they are queued, and waited for only when they are read."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import torch
from safetensors.torch import save
from torch import Tensor

_PIECE_BYTES = 2**26  # small tensors are joined up to this size, which the device must hold once more


class HostCopy:
    """A copy of `tensor`, which nothing may change afterwards. It waits for no work that is queued later."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        """Returns the copy, once it is made."""
        if self._done:
            self._done.synchronize()
        return self._copy


class Snapshot(Mapping[str, Tensor]):
    """`tensors` as they are now. They travel in a few large pieces, since each transfer has a fixed cost."""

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
    """A configuration file and a safetensors file, by name. The second is encoded only if it is read.

    Args:
        names: of the two files.
        config: the first one's content.
        weights: the second one's, which are copied as they are now.
    """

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
    """Groups the names of `tensors`, so that each group has one device and format, and a bounded size."""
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
