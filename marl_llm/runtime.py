"""A team with its weights loaded: one copy of each base model, the adapters, and a sampler."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from marl_llm.cast import Cast
from marl_llm.env.game import Environment
from marl_llm.model import hardware
from marl_llm.model.backbone import Backbone
from marl_llm.model.packed import PackedModel
from marl_llm.model.plain import PlainModel
from marl_llm.model.scorer import Scorer
from marl_llm.policies import Policy, distinct
from marl_llm.rollout.episodes import play_episodes
from marl_llm.rollout.shapes import Shape, independent
from marl_llm.rollout.tree import Stage
from marl_llm.sampling.plain_engine import PlainEngine
from marl_llm.sampling.torch_sampler import Engine, TorchSampler
from marl_llm.sampling.tree_engine import TreeEngine
from marl_llm.seeding import derive_seed
from marl_llm.settings import AlgorithmSettings
from marl_llm.types import Episode, Sampler, Split, TokenCount
from marl_llm.waiting import run_sync

log = logging.getLogger("marl_llm")


class Runtime:
    def __init__(self, cast: Cast) -> None:
        self.cast, config = cast, cast.config
        self.policies = distinct(cast.policies)
        self.device = hardware.choose_device(config.model.device)
        self.dtype = hardware.choose_dtype(config.model.dtype, self.device)
        if self.device.type == "cpu":
            hardware.keep_freed_memory()
        disable_progress_bar()
        backbones = {name: Backbone(info, self.device, self.dtype) for name, info in cast.models.items()}
        for policy in self.policies:
            self._add_adapters(backbones[policy.model], policy)
        free = hardware.gpu_memory(self.device)
        paths = {name: self._choose_path(backbone, free) for name, backbone in backbones.items()}
        self.scorers: Mapping[str, Scorer] = {policy.name: paths[policy.model][0] for policy in self.policies}
        self.sampler: Sampler = TorchSampler(
            {policy.name: paths[policy.model][1] for policy in self.policies}
        )
        self.publish(0)

    def publish(self, version: int) -> None:
        for policy, scorer in self.scorers.items():
            self.sampler.publish(policy, scorer.backbone.adapter(policy), version)

    def roll_out(
        self,
        environment: Environment,
        shape: Shape,
        settings: AlgorithmSettings,
        seeds: Sequence[int],
        split: Split,
        key: tuple[object, ...],
        temperature: float | None = None,
        on_episode: Callable[[], object] = lambda: None,
    ) -> tuple[list[Episode], dict[str, TokenCount]]:
        config = self.cast.config
        lockstep = self.device.type == "cpu" if config.sampling.lockstep is None else config.sampling.lockstep
        speakers = self.cast.speakers(temperature)
        stage = Stage(environment, speakers, self.sampler, config.env, lockstep, config.sampling.max_episodes)
        try:
            episodes = run_sync(play_episodes(stage, shape, settings, seeds, split, key, on_episode))
        finally:
            # Also keeps a step's rounding from depending on what was cached before it.
            counts = self.sampler.release()
        return episodes, counts

    def play(
        self,
        environment: Environment,
        seeds: Sequence[int],
        split: Split,
        temperature: float,
        on_episode: Callable[[], object] = lambda: None,
    ) -> list[Episode]:
        """One reply per decision, and no reward has any say in the episode."""
        once, key = AlgorithmSettings(group_size=1), (split, seeds[0])
        return self.roll_out(environment, independent, once, seeds, split, key, temperature, on_episode)[0]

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

    def _choose_path(self, backbone: Backbone, free: int) -> tuple[Scorer, Engine]:
        config, info = self.cast.config, backbone.info
        footprint = hardware.Footprint.of(info.config, self.dtype)
        budget = hardware.Budget.plan(config, footprint, self.device, free, len(self.cast.models))
        if config.model.packed and not info.why_not_packed:
            packed = PackedModel(backbone, budget)
            return packed, TreeEngine(packed)
        if config.model.packed:
            log.warning("'%s' takes the slower plain path: %s.", info.name, info.why_not_packed)
        plain = PlainModel(backbone, budget)
        return plain, PlainEngine(plain)


def reference_of(policy: Policy) -> str:
    """Names the policy's starting point: a frozen copy if it began from an adapter, else the base model."""
    return f"{policy.name}/start"
