"""The interface between the vLLM sampler and an engine, and the adapter files that an engine reads."""

import json
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors.torch import save
from torch.nn.functional import pad

from marl_llm.errors import TrainingError
from marl_llm.model.backbone import ADAPTER_CONFIG, ADAPTER_WEIGHTS, LoraWeights
from marl_llm.types import Picture


class Generated(NamedTuple):
    """One reply, as an engine returns it."""

    token_ids: list[int]
    logprobs: list[float]
    stopped: bool  # by a token or a string, not by its length
    cached: int  # prompt tokens that the prefix cache held


class PicturePrompt(NamedTuple):
    """A prompt with pictures. vLLM expands each picture's marker itself."""

    ids: list[int]  # with those markers
    pictures: Sequence[Picture]
    expanded: list[int]  # what the learner will read

    def check(self, theirs: Sequence[int]) -> None:
        """Raises TrainingError unless vLLM expanded the prompt as we do."""
        if list(theirs) != self.expanded:
            raise TrainingError(
                f"vLLM made other tokens of a prompt with pictures than we did: {len(theirs)} against "
                f"{len(self.expanded)}. Give a server model.image_args as --mm-processor-kwargs, or set "
                "sampling.backend=torch."
            )


VllmPrompt = list[int] | PicturePrompt


class VllmEngine(Protocol):
    """A vLLM engine, in a child process or a server. An adapter is named by its folder; None is the base."""

    folder: Path  # where it can read adapters

    async def load(self, adapter: Path) -> None: ...

    async def unload(self, adapter: Path) -> None: ...

    async def generate(
        self, adapter: Path | None, prompt: VllmPrompt, options: dict[str, Any]
    ) -> Generated: ...

    async def sleep(self) -> None: ...

    async def wake(self) -> None: ...

    async def close(self) -> None: ...


def sampling_options(**chosen: Any) -> dict[str, Any]:
    """Fields of both vLLM's `SamplingParams` and its completions API.

    Everything that shapes the distribution is spelled out, or a server fills in the model's own defaults.
    """
    return {
        "top_p": 1.0,
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
        "logprobs": 0,  # of the sampled token alone
        "ignore_eos": True,  # we name the stop tokens
        "skip_special_tokens": False,  # a stop string may be one
        "spaces_between_special_tokens": False,
    } | chosen


def unique_name(label: str) -> str:
    """Returns a name that never repeats, since vLLM keys cached weights and prefixes by adapter name."""
    return f"{label}-{uuid.uuid4().hex}"


def write_adapter(folder: Path, weights: Mapping[str, LoraWeights], dtype: torch.dtype) -> None:
    """Writes PEFT's format with one rank and a scale of 1, whatever each layer's own are."""
    rank = max(len(pair.down) for pair in weights.values())
    tensors = {}
    for layer, (down, up, scale) in weights.items():
        missing = rank - len(down)
        sides = {"A": pad(down.detach(), (0, 0, 0, missing)), "B": pad(up.detach() * scale, (0, missing))}
        for side, tensor in sides.items():
            tensors[f"base_model.model.{layer}.lora_{side}.weight"] = tensor.to("cpu", dtype).contiguous()
    targets = sorted({layer.rpartition(".")[2] for layer in weights})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    try:
        folder.mkdir(parents=True)
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
        (folder / ADAPTER_WEIGHTS).write_bytes(save(tensors))
    except OSError as error:
        raise TrainingError(
            f"Cannot write an adapter for vLLM ({error}). Set sampling.adapter_dir to a folder with room."
        ) from error
