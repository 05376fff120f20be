"""A checkpoint is one safetensors file, so it is written atomically and opening it executes nothing."""

import logging
from collections.abc import Mapping
from hashlib import blake2b
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from marl_llm.runs.files import replacing
from marl_llm.runs.folder import RunFolder, numbered

log = logging.getLogger("marl_llm")
_SUFFIX = ".safetensors"


def save_checkpoint(folder: RunFolder, step: int, state: Mapping[str, Tensor], keep: int) -> None:
    """Random streams, problems and schedules follow from the step, so tensors are all there is to save."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in state.items()}
    path = folder.path / "checkpoints" / f"step-{step:06d}{_SUFFIX}"
    with replacing(path) as partial:
        try:
            save_file(tensors, partial, {"checksum": _checksum(tensors)})
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(str(error)) from error
    earlier = [old for number, old in checkpoints(folder).items() if number <= step]
    for old in earlier[:-keep]:
        old.unlink()


def load_checkpoint(folder: RunFolder) -> tuple[int, dict[str, Tensor]]:
    """The newest sound checkpoint and its step; step 0 if there is none."""
    for step, path in reversed(checkpoints(folder).items()):
        try:
            with safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
                if (file.metadata() or {}).get("checksum") != _checksum(tensors):
                    raise ValueError("its checksum is wrong")
        except (SafetensorError, ValueError) as error:
            log.warning("The checkpoint %s is damaged (%s), so the run goes on from before it.", path, error)
        else:
            return step, tensors
    return 0, {}


def checkpoints(folder: RunFolder) -> dict[int, Path]:
    return numbered(folder.path / "checkpoints", _SUFFIX)


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = blake2b(digest_size=16)
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
