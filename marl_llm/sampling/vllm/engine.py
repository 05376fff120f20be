"""The interface between the vLLM sampler and an engine, and the adapters that an engine holds."""

import asyncio
import json
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors.torch import save
from torch.nn.functional import pad

from marl_llm.errors import InputError, TrainingError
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
                f"vLLM made other tokens of a prompt with pictures than we did: {len(theirs)} "
                f"against {len(self.expanded)}. Give a server model.image_args as "
                "--mm-processor-kwargs, or set sampling.backend=torch."
            )


VllmPrompt = list[int] | PicturePrompt


class VllmEngine(Protocol):
    """An engine in a child process or a server. An adapter is a folder; None is the base model."""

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

    All that shapes the distribution is spelled out, or a server would take the model's defaults.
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
    """Returns a name that never repeats, since vLLM keys its caches by an adapter's name."""
    return f"{label}-{uuid.uuid4().hex}"


def write_adapter(folder: Path, weights: Mapping[str, LoraWeights], dtype: torch.dtype) -> None:
    """Writes PEFT's format with one rank and a scale of 1, whatever each layer's own are."""
    rank = max(len(pair.down) for pair in weights.values())
    tensors = {}
    for layer, (down, up, scale) in weights.items():
        missing = rank - len(down)
        prefix = f"base_model.model.{layer}"
        tensors[f"{prefix}.lora_A.weight"] = pad(down.detach(), (0, 0, 0, missing))
        tensors[f"{prefix}.lora_B.weight"] = pad(up.detach() * scale, (0, missing))
    tensors = {name: tensor.to("cpu", dtype).contiguous() for name, tensor in tensors.items()}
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


@dataclass(eq=False)
class AdapterVersion:
    """One published version of a policy's adapter, and the number of requests that use it."""

    number: int
    adapter: Path | None  # None for the base model
    users: int = 0
    loaded: bool = False


class Adapters:
    """The adapters and the sleep state of one engine. Use it from one event loop.

    An adapter is loaded on its first request, since a sleeping engine has no memory for it.
    """

    def __init__(self, engine: VllmEngine, sleeps: bool) -> None:
        self.engine = engine
        self._sleeps = sleeps
        self._asleep = False
        self._retired: list[AdapterVersion] = []
        self._checked: set[str] = set()
        self._lock = asyncio.Lock()

    def is_ready(self, version: AdapterVersion) -> bool:
        is_loaded = version.loaded or not version.adapter
        return is_loaded and not self._asleep and not self._lock.locked()

    async def prepare(self, version: AdapterVersion) -> None:
        """Wakes the engine, and loads `version` into it."""
        async with self._lock:
            if self._asleep:
                await self.engine.wake()
                self._asleep = False
            await self._remove_retired()
            if version.adapter and version.users and not version.loaded:
                await self.engine.load(version.adapter)
                version.loaded = True

    def retire(self, version: AdapterVersion) -> None:
        self._retired.append(version)

    async def remove_retired(self) -> None:
        """Unloads and deletes the retired versions that no request uses."""
        async with self._lock:
            await self._remove_retired()

    async def release(self) -> None:
        """Removes the retired versions, and puts an engine on the learner's GPU to sleep."""
        async with self._lock:
            await self._remove_retired()
            if self._sleeps and not self._asleep:
                await self.engine.sleep()
                self._asleep = True

    async def check_layers(self, weights: Mapping[str, LoraWeights]) -> None:
        """Raises unless each kind of layer changes the output. vLLM would skip an unknown name."""
        kinds: dict[str, dict[str, LoraWeights]] = defaultdict(dict)
        for layer in sorted(weights.keys() - self._checked):
            kinds[re.sub(r"\.\d+\.", ".*.", layer)][layer] = weights[layer]
        if not kinds:
            return
        plain = await self._probe({})
        for kind, layers in kinds.items():
            try:
                changed = await self._probe(layers)
            except TrainingError as error:
                raise InputError(f"lora.targets: vLLM cannot load an adapter for '{kind}'. {error}") from None
            gap = max(abs(a - b) for a, b in zip(plain.logprobs, changed.logprobs, strict=True))
            if changed.token_ids == plain.token_ids and gap < 1e-3:
                raise InputError(
                    f"lora.targets: vLLM would ignore the adapter's layers '{kind}'. "
                    "Leave them out, or use sampling.backend=torch."
                )
            self._checked.update(layers)

    async def _probe(self, layers: Mapping[str, LoraWeights]) -> Generated:
        """Samples greedily with large random weights in `layers`, since a new adapter's are 0."""
        generator = torch.Generator().manual_seed(0)
        large = {
            layer: LoraWeights(
                torch.randn(1, down.shape[1], generator=generator) / down.shape[1] ** 0.5,
                torch.randn(len(up), 1, generator=generator),
                2.0,
            )
            for layer, (down, up, _) in layers.items()
        }
        folder = self.engine.folder / unique_name("probe") if large else None
        probe = AdapterVersion(0, folder, users=1)
        self.retire(probe)
        try:
            if probe.adapter:
                write_adapter(probe.adapter, large, torch.float32)
            await self.prepare(probe)
            options = sampling_options(temperature=0.0, max_tokens=3)
            return await self.engine.generate(probe.adapter, list(range(40, 120, 10)), options)
        finally:
            probe.users = 0

    async def _remove_retired(self) -> None:
        for version in list(self._retired):
            if version.users or (version.loaded and self._asleep):
                continue
            self._retired.remove(version)
            if version.adapter:
                if version.loaded:
                    await self.engine.unload(version.adapter)
                shutil.rmtree(version.adapter, ignore_errors=True)
