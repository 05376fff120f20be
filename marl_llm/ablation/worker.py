"""A sweep's runs as processes: the pool that divides this machine among them, and what each one does."""

import gc
import logging
import os
import signal
import site
import subprocess
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from marl_llm.ablation.jobs import Job, split_test
from marl_llm.ablation.store import Slot
from marl_llm.config.loading import load_config
from marl_llm.errors import InputError, TrainingError, masked
from marl_llm.monitoring.alerts import left_out
from marl_llm.runs.best import Leader
from marl_llm.teams.evaluation import evaluate
from marl_llm.utils.files import writing
from marl_llm.utils.process import ChildProcess, collect_less_often, usable_cores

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
    """The child process of one job, which runs `main`."""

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


class _Warnings(logging.Handler):
    """A log handler that keeps a run's first ten warnings."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.first: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.first = [*self.first, record.getMessage()][:10]


def work(slot: Slot) -> None:
    """Adds the `result` or the `error` to the run's record, with its first `warnings`."""
    warnings = _Warnings()
    log.addHandler(warnings)
    try:
        outcome: dict[str, Any] = {"result": _train_and_test(slot)}
    except Exception as error:
        print(masked(traceback.format_exc()), file=sys.stderr)
        kind = "" if isinstance(error, InputError | TrainingError) else f"{type(error).__name__}: "
        outcome = {"error": masked(f"{kind}{error}")[:1000]}
    finally:
        log.removeHandler(warnings)
    slot.write(slot.record() | outcome | {"warnings": warnings.first})


def _train_and_test(slot: Slot) -> dict[str, Any]:
    from marl_llm.monitoring.logger import log_test_result
    from marl_llm.training.train import train

    config = load_config(slot.file(".yaml"))
    leader = Leader(slot.run)

    def on_step(step: int, metrics: dict[str, float]) -> None:
        measure = leader.after(metrics)
        figures = [
            f"{part}{measure} {metrics[f'{part}{measure}']:.3f} ({left_out(metrics, part)})"
            for part in ("train/", "eval/")
            if f"{part}{measure}" in metrics
        ]
        log.info("step %d  %s", step, "  ".join(figures))

    train(config, out=slot.run.path, resume=True, on_step=on_step)
    gc.collect()  # the trainer's model, before the evaluation loads its own
    overrides, options = split_test(slot.record()["test"])
    if not config.train.trains:
        options.pop("step", None)
    result = evaluate(slot.run.path, overrides | {"accept_changed": config.accept_changed}, **options)
    for name, scored in result.get("problems", {"the test split": result}).items():
        if not scored["episodes"]:
            raise InputError(f"Every problem of {name} was trained on or imitated. Test on others.")
    log_test_result(slot.run, result)
    return result


def main(root: str, variant: str, seed: str) -> int:
    collect_less_often()
    slot = Slot(Path(root), variant, int(seed))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        work(slot)
    except KeyboardInterrupt as interrupt:
        log.info("%s", str(interrupt) or "Stopped.")
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
