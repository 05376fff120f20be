"""A team's weights on one device: one copy of each base model, and the adapters on it."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from marl_llm.cast import Cast
from marl_llm.model import hardware
from marl_llm.model.backbone import Adapter, Backbone
from marl_llm.model.heap import prepare_heap
from marl_llm.model.packed import PackedModel
from marl_llm.model.plain import PlainModel
from marl_llm.policies import Policy, distinct
from marl_llm.sampling.plain_engine import PlainEngine
from marl_llm.sampling.torch_sampler import Engine, TorchSampler
from marl_llm.sampling.tree_engine import TreeEngine
from marl_llm.seeding import derive_seed

log = logging.getLogger("marl_llm")


class Weights:
    def __init__(self, cast: Cast, device: torch.device, share: float = 1.0, overlap: bool = False) -> None:
        """`share` is our part of a GPU. With `overlap`, `sampler()` may run during an update."""
        self.cast, self.device, config = cast, device, cast.config
        self.policies = distinct(cast.policies)
        self.dtype = hardware.choose_dtype(config.model.dtype, device)
        footprints = {
            name: hardware.Footprint.of(info.config, self.dtype) for name, info in cast.models.items()
        }
        if device.type == "cpu":
            prepare_heap(hardware.heap_size(config, list(footprints.values())))
        disable_progress_bar()
        backbones = {name: Backbone(info, device, self.dtype) for name, info in cast.models.items()}
        for policy in self.policies:
            self._add_adapters(backbones[policy.model], policy)
        free = hardware.gpu_memory(device, share) // (2 if overlap else 1)
        scorers, self._for_sampling = {}, {}
        for name, backbone in backbones.items():
            budget = hardware.Budget.plan(config, footprints[name], device, free, len(backbones))
            if config.model.packed and (reason := backbone.info.why_not_packed):
                log.warning("'%s' takes the slower plain path: %s.", name, reason)
            path = PackedModel if config.model.packed and not backbone.info.why_not_packed else PlainModel
            twin = path(backbone.twin(), budget) if overlap else None
            scorers[name] = path(backbone, budget)
            self._for_sampling[name] = twin or scorers[name]
        self.scorers = {policy.name: scorers[policy.model] for policy in self.policies}

    def adapters(self) -> Mapping[str, Adapter]:
        """The live parameters of each policy."""
        return {policy: scorer.backbone.adapter(policy) for policy, scorer in self.scorers.items()}

    def sampler(self, live: bool) -> TorchSampler:
        """`live`: it samples from the very parameters that are published to it."""
        engines: dict[str, Engine] = {
            name: TreeEngine(model) if isinstance(model, PackedModel) else PlainEngine(model, live)
            for name, model in self._for_sampling.items()
        }
        return TorchSampler({policy.name: engines[policy.model] for policy in self.policies})

    def hardware(self) -> dict[str, Any]:
        on_gpu = self.device.type == "cuda"
        return {
            "device": str(self.device),
            "name": torch.cuda.get_device_name(self.device)
            if on_gpu
            else torch.cpu.get_capabilities().get("cpu_name"),
            "dtype": str(self.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
        }

    def _add_adapters(self, backbone: Backbone, policy: Policy) -> None:
        config = self.cast.config
        if policy.start:
            backbone.load_adapter(policy.name, policy.start, policy.trained)
            if policy.trained and config.algorithm.kl:
                backbone.load_adapter(reference_of(policy), policy.start, trained=False)
        elif policy.trained:
            backbone.add_adapter(policy.name, config.lora, derive_seed(config.seed, "adapter", policy.name))


def reference_of(policy: Policy) -> str:
    """Names the policy's starting point: a frozen copy if it began from an adapter, else the base model."""
    return f"{policy.name}/start"
