"""Runs a sweep's jobs as Ray tasks. They write to the sweep's folder, which all nodes must see."""

import contextlib
import math
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from marl_llm.ablation.jobs import Job
from marl_llm.ablation.worker import RunProcess, import_path, stop_processes
from marl_llm.cluster.session import connect, ray
from marl_llm.config.schema import Config
from marl_llm.errors import InputError


@contextlib.contextmanager
def ray_pool(address: str, jobs: list[Job], size: int | None) -> Iterator["RayPool"]:
    for job in jobs:
        if job.config.ray.address or job.config.ray.rollout_workers:
            raise InputError(
                f"--ray: the variant '{job.slot.variant}' uses Ray itself, and would wait for the "
                "cores that its own task holds. Leave out --ray, or its ray keys."
            )
    # A file that no earlier sweep can have left on a node's own disk.
    with (
        tempfile.NamedTemporaryFile(dir=jobs[0].slot.root, prefix=".shared-") as token,
        connect(None if address == "local" else address, cpus=size or 1),
    ):
        yield RayPool(jobs, size, token.name)


class RayPool:
    """The `JobPool` that runs each job as a Ray task, with a share of a node's cores and GPUs."""

    def __init__(self, jobs: list[Job], size: int | None, token: str) -> None:
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        has_gpus = any(node["Resources"].get("GPU") for node in nodes)
        self._gpus = {job: _gpus_needed(job.config) if has_gpus else 0 for job in jobs}
        needed = max(self._gpus.values())
        nodes = [node for node in nodes if node["Resources"].get("GPU", 0) >= needed]
        if not nodes:
            raise InputError(f"--ray: no node has a core and the {needed} GPUs that a run needs. Add one.")
        _check_nodes(nodes, token)
        room = sum(int(node["Resources"]["GPU"] // needed) if needed else 1 for node in nodes)
        self.size = min(size or room, len(jobs))
        jobs_per_node = math.ceil(self.size / len(nodes))
        self._cores = max(1, int(min(node["Resources"]["CPU"] for node in nodes) // jobs_per_node))
        self._token = token
        self._task = ray.remote(max_retries=0)(_run)
        self._running: dict[Any, Job] = {}

    def start(self, job: Job) -> None:
        threads = os.environ.get("OMP_NUM_THREADS") or str(self._cores)
        variables = import_path() | {"OMP_NUM_THREADS": threads}
        task = self._task.options(num_cpus=self._cores, num_gpus=self._gpus[job])
        self._running[task.remote(job, variables, os.getcwd(), self._token)] = job

    def ended(self) -> dict[Job, str | None]:
        errors: dict[Job, str | None] = {}
        tasks = list(self._running)
        finished, _ = ray.wait(tasks, num_returns=max(1, len(tasks)), timeout=0)
        for task in finished:
            job = self._running.pop(task)
            try:
                errors[job] = ray.get(task)
            except ray.exceptions.RayError as error:
                detail = str(error).strip()[-300:]
                errors[job] = f"Ray lost its task: {type(error).__name__}: {detail}"
        return errors

    def stop(self) -> None:
        tasks = list(self._running)
        try:
            for task in tasks:
                ray.cancel(task)
            ray.wait(tasks, num_returns=max(1, len(tasks)))
        except KeyboardInterrupt:
            for task in tasks:
                ray.cancel(task, force=True)  # a run ends with its parent
            raise


def _run(job: Job, variables: Mapping[str, str], folder: str, token: str) -> str | None:
    if not os.path.exists(token):  # a node that joined later
        return f"the node {ray.util.get_node_ip_address()} does not see {job.slot.root}"
    # Ray cancels by this signal, which a node that a script started in the background ignores.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run = RunProcess(job, variables, folder if os.path.isdir(folder) else None)
    try:
        while run.process.poll() is None:
            time.sleep(0.1)  # Ray cannot cancel a task that is blocked in `wait`
    finally:
        stop_processes([run])
    return run.finish()


def _check_nodes(nodes: list[dict[str, Any]], token: str) -> None:
    pinned = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    look = ray.remote(num_cpus=0)(lambda: (os.path.exists(token), bool(find_spec("marl_llm"))))
    looks = [look.options(scheduling_strategy=pinned(node["NodeID"], False)) for node in nodes]
    answers = ray.get([task.remote() for task in looks])
    for node, (sees, installed) in zip(nodes, answers, strict=True):
        address = node["NodeManagerAddress"]
        if not installed:
            raise InputError(f"--ray: install marl-llm on the node {address}.")
        if not sees:
            raise InputError(
                f"--ray: the node {address} does not see {Path(token).parent}. "
                "Put --out on a file system that all nodes share, under the same path."
            )


def _gpus_needed(config: Config) -> int:
    if config.model.device == "cpu":
        return 0
    model_gpu = int(config.model.device.partition(":")[2] or 0)
    return 1 + max([model_gpu, *(config.train.devices or ()), *(config.sampling.devices or ())])
