"""Reserves a run's GPUs and CPUs, starts its actors there, and ends them with the run."""

import contextlib
import logging
import os
from dataclasses import dataclass
from typing import Any

import torch

from marl_llm.cluster.actors import LearnerActor, RayRolloutRunner, RolloutWorker, SamplerActor, ask_learners
from marl_llm.cluster.file_bundle import FileBundle
from marl_llm.cluster.layout import Layout
from marl_llm.cluster.learners import RemoteLearnerGroup, learners_here
from marl_llm.cluster.session import WARNING_SECONDS, ActorPool, connect, ray
from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.learning.learner import LearnerGroup
from marl_llm.model.hardware import learner_device
from marl_llm.model.pool import ModelPool
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.utils.aio import run_sync

log = logging.getLogger("marl_llm")
_CLOSE_SECONDS = 10
_ANYWHERE = "SPREAD"  # the scheduling strategy of an actor that has no reserved place


@dataclass(frozen=True)
class Reservation:
    """Ray's scheduling strategy for each actor of a run."""

    learners: list[list[Any]]  # by data-parallel group
    samplers: list[Any]
    workers: list[Any]
    own_gpu: int | None  # as torch counts them, if this process learns on one of the cluster's


def reserve(layout: Layout, can_grow: bool, resources: contextlib.ExitStack) -> Reservation:
    """Waits until the cluster has room for `layout`, and holds it until `resources` is closed.

    A cluster that is too small but `can_grow` reserves the learners, one sampler and one rollout
    worker. The others start as it grows.
    """
    bundles: list[dict[str, float]] = []

    def bundle(resource: str, amount: float) -> int | None:
        if not amount:
            return None
        bundles.append({resource: amount})
        return len(bundles) - 1

    learners: list[list[int | None]] = [[] for _ in range(layout.learners)]  # each rank's bundle
    for ranks in learners:
        for size in _ranks_by_node(layout):
            ranks += [bundle("GPU", size * layout.learner_gpus)] * size
    here = bundle("GPU", layout.own_gpus)
    if here is not None:
        bundles[here][f"node:{ray.util.get_node_ip_address()}"] = 0.001
    has_gpus = _has_room("GPU", layout.gpus, "ray.sampler_gpus and ray.learner_gpus", can_grow)
    has_cpus = _has_room("CPU", layout.workers, "ray.rollout_workers", can_grow)
    samplers = [
        bundle("GPU", layout.sampler_gpus) if has_gpus or number == 0 else None
        for number in range(layout.samplers)
    ]
    workers = [bundle("CPU", 1) if has_cpus or number == 0 else None for number in range(layout.workers)]

    group = ray.util.placement_group(bundles, strategy="PACK")
    resources.callback(ray.util.remove_placement_group, group)
    while not group.wait(WARNING_SECONDS):
        log.warning("Waiting for the cluster to make room for the run: %s.", layout)

    def strategy(index: int | None) -> Any:
        in_group = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
        return _ANYWHERE if index is None else in_group(group, placement_group_bundle_index=index)

    return Reservation(
        [list(map(strategy, ranks)) for ranks in learners],
        list(map(strategy, samplers)),
        list(map(strategy, workers)),
        None if here is None else _gpu_of(strategy(here), layout.own_gpus),
    )


def gpus_here() -> float:
    """Returns how many of the cluster's GPUs are on this process's node."""
    address = ray.util.get_node_ip_address()
    return sum(node.get("GPU", 0) for node in _nodes() if f"node:{address}" in node)


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _ranks_by_node(layout: Layout) -> list[int]:
    """Cuts a data-parallel group into as few bundles as possible, each of which fits a node."""
    largest = max(int(node.get("GPU", 0)) for node in _nodes())
    size = max(largest, 1) if layout.learner_gpus == 1 else 1  # Ray takes no bundle of 1.5 GPUs
    ranks = layout.data_parallel
    return [min(size, ranks - first) for first in range(0, ranks, size)]


def _has_room(resource: str, needed: float, keys: str, can_grow: bool) -> bool:
    available = ray.cluster_resources().get(resource, 0)
    if needed <= available + 1e-6:
        return True
    message = f"{keys}: the run needs {needed:g} {resource}s, and the cluster has {available:g}."
    if not can_grow:
        raise InputError(f"{message} Ask for fewer actors, or smaller shares.")
    log.warning("%s Its actors start as the cluster grows.", message)
    return False


def _gpu_of(strategy: Any, share: float) -> int:
    """The GPU of a bundle on this node. Only a task in the bundle is told which it is."""
    in_bundle = ray.remote(num_cpus=0, num_gpus=share, scheduling_strategy=strategy)
    task = in_bundle(lambda: ray.get_gpu_ids())
    (name,) = map(str, ray.get(task.remote()))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [entry.strip() for entry in visible.split(",")] if visible else None
    if names and name not in names:
        raise InputError(
            f"ray.learners: Ray keeps GPU {name} for this process, which CUDA_VISIBLE_DEVICES "
            "hides from it. Set ray.learners to 1, or name a GPU that Ray does not use in "
            "model.device."
        )
    return names.index(name) if names else int(name)


def launch(team_spec: TeamSpec, resources: contextlib.ExitStack) -> tuple[RayRolloutRunner, LearnerGroup]:
    """`start_workers`, on Ray."""
    config = team_spec.config
    bundle = FileBundle.pack(config, team_spec.policies, team_spec.teachers)
    resources.enter_context(connect(config.ray.address, config.ray.rollout_workers, _local_gpus(config)))
    layout = Layout.of(config, ray.cluster_resources().get("GPU", 0), gpus_here())
    log.info("On Ray: %s", layout)
    if config.ray.address and config.model.device == "auto" and not layout.gpus:
        log.warning(
            "The cluster has no GPU now, so the whole run takes CPUs. "
            "Set model.device=cuda to wait for GPUs, or model.device=cpu if that is right."
        )
    reserved = reserve(layout, bool(config.ray.address), resources)
    threads = _threads(layout, bool(config.train.max_staleness))
    started: list[Any] = []
    resources.callback(_end, started)

    def start(kind: type, strategies: list[Any], gpus: float, **options: Any) -> list[Any]:
        options = {"num_cpus": 0, "num_gpus": gpus, "max_restarts": -1} | options
        arguments = bundle, gpus, 1 if kind is RolloutWorker else threads
        remote = ray.remote(kind)
        actors = [
            remote.options(scheduling_strategy=strategy, **options).remote(*arguments)
            for strategy in strategies
        ]
        started.extend(actors)
        return actors

    groups = []
    for ranks in reserved.learners:
        groups.append(start(LearnerActor, ranks, layout.learner_gpus, max_restarts=0))
    sampler_actors = start(SamplerActor, reserved.samplers, layout.sampler_gpus, max_concurrency=2**20)
    workers = ActorPool("rollout worker", start(RolloutWorker, reserved.workers, 0, num_cpus=1))
    # An actor loads once its pool probes it. vLLM sizes its cache by how free memory changes while
    # it starts, so samplers on shared cards load after the learners, and one by one.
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
        learners = learners_here(ModelPool(team_spec, device, layout.own_gpus or 1))
    if shares_cards:
        for actor, strategy in zip(sampler_actors, reserved.samplers, strict=True):
            if strategy != _ANYWHERE:  # which may have no room yet
                ray.wait([actor.ready.remote()])
        samplers = ActorPool("sampler", sampler_actors)
    for pool in (samplers, workers):  # the rest join in as they come up
        run_sync(pool.pick(0))
    runner = RayRolloutRunner(workers, samplers)
    for policy, adapter in learners.adapters().items():
        runner.sampler.publish(policy, adapter, 0)
    return runner, learners


def _local_gpus(config: Config) -> int:
    """The GPUs of a cluster that the run starts. Ray would count Apple's even if it is unused."""
    return 1 if config.model.device == "mps" else torch.cuda.device_count()


def _threads(layout: Layout, overlap: bool) -> int:
    """The threads of each sampler and learner. Ray would give one, however many cores are idle."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdecimal():
        return max(int(chosen), 1)
    learners = max(layout.learners * layout.data_parallel, 1)
    busy_at_once = layout.samplers + learners if overlap else max(layout.samplers, learners)
    cores = [node.get("CPU", 0) for node in _nodes()]
    return max(1, int(min(sum(cores) / busy_at_once, max(cores), 16)))


def _end(actors: list[Any]) -> None:
    """Has the actors end their children and remove their files, and then kills them."""
    if actors:
        ray.wait([actor.close.remote() for actor in actors], num_returns=len(actors), timeout=_CLOSE_SECONDS)
    for actor in actors:
        ray.kill(actor)
