"""Runs a sweep's jobs as processes on this machine, which divide its cores and GPUs."""

import logging
import os
import signal
import site
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from marl_llm.ablation.jobs import Job
from marl_llm.utils.files import writing
from marl_llm.utils.process import ChildProcess, usable_cores

log = logging.getLogger("marl_llm")
_ORPHAN_SECONDS = 20  # for a run to save its step, if the sweep is killed


class JobPool(Protocol):
    """Runs up to `size` jobs at a time."""

    size: int

    def start(self, job: Job) -> None: ...

    def ended(self) -> dict[Job, str | None]:
        """The jobs that have ended since the last call, each with its error."""

    def stop(self) -> None:
        """Lets the runs save their step, and waits for them. An interrupt ends them at once."""


class RunProcess:
    """The child process of one job, which runs `ablation/worker.py`."""

    def __init__(self, job: Job, variables: Mapping[str, str], folder: str | None = None) -> None:
        self.job = job
        slot = job.slot
        job.prepare()
        arguments = (str(slot.root), slot.variant, str(slot.seed))
        with writing(slot.file(".log")), slot.file(".log").open("ab") as output:
            self.process = ChildProcess(
                [sys.executable, "-um", "marl_llm.ablation.worker", *arguments],
                grace=_ORPHAN_SECONDS,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env={"GOMP_SPINCOUNT": "10000", **os.environ, **variables},  # see cli.main
            )

    def finish(self) -> str | None:
        """Ends the process with all that it started, and returns the run's error, if any."""
        self.process.end()
        record = self.job.slot.record()
        code = self.process.returncode
        if "result" in record:
            return None
        if code == -signal.SIGKILL:
            return record.get("error", "its process was killed, perhaps for lack of memory")
        return record.get("error", f"its process ended with code {code}")


def stop_processes(runs: list[RunProcess]) -> None:
    try:
        for run in runs:
            run.process.terminate()
        for run in runs:
            run.process.wait()
    finally:
        for run in runs:
            run.finish()


class LocalPool:
    """The `JobPool` that runs each job as a process on this machine."""

    def __init__(self, size: int, uses_gpus: bool) -> None:
        self.size = size
        self._shares = shares(size, usable_cores(), _gpus() if uses_gpus and size > 1 else [])
        self._running: dict[int, RunProcess] = {}

    def start(self, job: Job) -> None:
        place = next(place for place in range(self.size) if place not in self._running)
        self._running[place] = RunProcess(job, import_path() | self._shares[place])

    def ended(self) -> dict[Job, str | None]:
        places = [place for place, run in self._running.items() if run.process.poll() is not None]
        return {run.job: run.finish() for run in map(self._running.pop, places)}

    def stop(self) -> None:
        stop_processes(list(self._running.values()))


def shares(size: int, cores: int, gpus: list[str]) -> list[dict[str, str]]:
    """Returns the environment variables of each of `size` runs side by side."""
    if size == 1:
        return [{}]
    if 0 < len(gpus) < size:
        advice = "Set train.token_budget and sampling.cache_tokens."
        log.warning("%d runs share %d GPUs. %s", size, len(gpus), advice)
    by_run = []
    for place in range(size):
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // size))
        variables = {"OMP_NUM_THREADS": threads}
        if gpus:
            count = max(1, len(gpus) // size)
            first = place * count % len(gpus)
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first : first + count])
        by_run.append(variables)
    return by_run


def import_path() -> dict[str, str]:
    """Returns a PYTHONPATH with this process's own modules, such as those beside a script."""
    installed = (*site.getsitepackages(), os.path.dirname(os.__file__))
    paths = filter(os.path.isdir, map(os.path.abspath, sys.path))
    local = [path for path in paths if not any(map(Path(path).is_relative_to, installed))]
    return {"PYTHONPATH": os.pathsep.join(local)}


def _gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [gpu.strip() for gpu in visible.split(",")][:count]
    return [str(number) for number in range(count)]
