"""Starts a run's actors, and ends them with it."""

import contextlib
import logging
import os
from typing import Any

import torch

from marl_llm.cluster.actors import LearnerActor, RolloutWorker, SamplerActor, ask_learners
from marl_llm.cluster.file_bundle import FileBundle
from marl_llm.cluster.layout import Layout
from marl_llm.cluster.learners import RemoteLearnerGroup
from marl_llm.cluster.placement_group import gpus_here, reserve
from marl_llm.cluster.pool import ActorPool
from marl_llm.cluster.rollouts import RayRolloutRunner
from marl_llm.cluster.session import connect, ray
from marl_llm.config.schema import Config
from marl_llm.learning.group import LearnerGroup, LocalLearnerGroup
from marl_llm.model.hardware import learner_device
from marl_llm.model.pool import ModelPool
from marl_llm.policies.policy import distinct
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.utils.aio import run_sync

log = logging.getLogger("marl_llm")
_CLOSE_SECONDS = 10


def launch(team_spec: TeamSpec, resources: contextlib.ExitStack) -> tuple[RayRolloutRunner, LearnerGroup]:
    """Starts the actors, and returns the rollout runner and the learners. Closing `resources` ends them."""
    config = team_spec.config
    policies = distinct(team_spec.policies)
    bundle = FileBundle.pack(config, team_spec.policies)
    resources.enter_context(connect(config.ray.address, config.ray.rollout_workers, _local_gpus(config)))
    layout = Layout.of(config, ray.cluster_resources().get("GPU", 0), gpus_here())
    log.info("On Ray: %s", layout)
    reserved = reserve(layout, bool(config.ray.address), resources)
    threads = _threads(layout, bool(config.train.max_staleness))
    started: list[Any] = []
    resources.callback(_end, started)

    def start(kind: type, strategies: list[Any], gpus: float, **options: Any) -> list[Any]:
        options = {"num_cpus": 0, "num_gpus": gpus, "max_restarts": -1} | options
        arguments = bundle, gpus, 1 if kind is RolloutWorker else threads
        remote = ray.remote(kind)
        actors = [remote.options(scheduling_strategy=own, **options).remote(*arguments) for own in strategies]
        started.extend(actors)
        return actors

    groups = [start(LearnerActor, ranks, layout.learner_gpus, max_restarts=0) for ranks in reserved.learners]
    sampler_actors = start(SamplerActor, reserved.samplers, layout.sampler_gpus, max_concurrency=2**20)
    workers = ActorPool("rollout worker", start(RolloutWorker, reserved.workers, 0, num_cpus=1))
    # vLLM sizes its cache by how free memory changes while it starts, so on a shared card it starts alone.
    shares_cards = 0 < layout.sampler_gpus < 1
    if not shares_cards:
        samplers = ActorPool("sampler", sampler_actors)
    learners: LearnerGroup
    if layout.learners:
        learners = RemoteLearnerGroup(groups, team_spec, ask_learners)
    else:
        device = learner_device(config)
        if device.type == "cuda" and reserved.own_gpu is not None:
            device = torch.device("cuda", reserved.own_gpu)
        trained = [policy.name for policy in policies if policy.trained]
        learners = LocalLearnerGroup(ModelPool(team_spec, device, layout.own_gpus or 1), trained)
    if shares_cards:
        for actor, strategy in zip(sampler_actors, reserved.samplers, strict=True):
            if strategy != "SPREAD":  # which may have no room yet
                ray.wait([actor.ready.remote()])
        samplers = ActorPool("sampler", sampler_actors)
    for pool in (samplers, workers):  # the rest join in as they come up
        run_sync(pool.pick(0))
    runner = RayRolloutRunner(workers, samplers)
    for policy, adapter in learners.adapters().items():
        runner.sampler.publish(policy, adapter, 0)
    return runner, learners


def _local_gpus(config: Config) -> int:
    """The GPUs of a cluster that the run starts. Ray would count an Apple GPU, which `auto` does not take."""
    return 1 if config.model.device == "mps" else torch.cuda.device_count()


def _threads(layout: Layout, overlap: bool) -> int:
    """Returns the threads of each sampler and learner. Ray would give one, however many cores are idle."""
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(int(chosen), 1)
    busy = [layout.samplers, max(layout.learners * layout.data_parallel, 1)]
    cores = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
    return max(1, int(min(sum(cores) / (sum(busy) if overlap else max(busy)), max(cores), 16)))


def _end(actors: list[Any]) -> None:
    """Kills the actors once each has ended its children and removed its files: a cluster may outlive us."""
    if actors:
        ray.wait([actor.close.remote() for actor in actors], num_returns=len(actors), timeout=_CLOSE_SECONDS)
    for actor in actors:
        ray.kill(actor)
