"""Records a training run as it goes."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from filelock import FileLock, Timeout

from marl_llm.errors import InputError, TrainingError
from marl_llm.monitoring.tensorboard import TensorBoardLogger, add_scalars
from marl_llm.monitoring.trackers import Tracking, find_trackers
from marl_llm.runs.folder import RunFolder, numbered, read_metrics
from marl_llm.runs.rollouts import write_episodes
from marl_llm.types import Episode, is_measure
from marl_llm.utils.files import PARTIAL, Harmless, write_atomically, writing


@contextlib.contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """Locks a run folder against other processes. The system frees the lock if this one dies."""
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.path / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"--out: another process is training in {folder.path}. Wait for it, or end it."
        ) from None
    except OSError as error:
        raise InputError(
            f"--out: cannot write to {folder.path}: {error.strerror}. Choose another folder."
        ) from None
    with lock:
        yield


class RunLogger:
    """Writes a run's episodes and metrics to its folder, to TensorBoard and to its trackers."""

    def __init__(self, folder: RunFolder, done: int) -> None:
        """Drops whatever an earlier process recorded after step `done`."""
        self._folder = folder
        _drop_records_after(done, folder)
        for pattern in (f"**/.*{PARTIAL}", "checkpoints/.tmp*", "best/.tmp*"):  # ours, and safetensors' own
            for path in folder.path.glob(pattern):
                path.unlink()
        # A disk that takes no rollouts would take no checkpoint either, so that does end the run.
        self._recording = Harmless("Recording a step's episodes", fatal=(TrainingError,))
        self._tensorboard = TensorBoardLogger(folder, done)
        self._tracking = _open_trackers(folder)

    def episodes(self, step: int, episodes: Sequence[Episode]) -> None:
        with self._recording.attempt():
            write_episodes(self._folder.rollout(step), episodes, step)
        self._tensorboard.episodes(step, episodes)

    def validation(self, step: int, episodes: Sequence[Episode]) -> None:
        with self._recording.attempt():
            write_episodes(self._folder.evaluation(f"step-{step:06d}-validation"), episodes, step)
        self._tensorboard.validation(step, episodes)

    def metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        metrics = _finite(metrics)
        self._tensorboard.metrics(step, metrics)
        with writing(self._folder.metrics), self._folder.metrics.open("a") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")
        if self._tracking:
            self._tracking.log(step, metrics)

    def untrained(self, metrics: Mapping[str, float]) -> None:
        """Logs the validation before the first step as step 0, so that TensorBoard's curves start from it."""
        self._tensorboard.metrics(0, _finite(metrics))

    def __enter__(self) -> "RunLogger":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._tensorboard.close()
        if self._tracking:
            how_it_broke = "stopped" if kind is KeyboardInterrupt else "failed"
            self._tracking.close(how_it_broke if kind else "finished")


def log_test_result(folder: RunFolder, result: Mapping[str, Any]) -> None:
    """Adds a sweep's test `result` to a run's last step, in TensorBoard and its trackers."""
    step = max((int(row["step"]) for row in read_metrics(folder)), default=0)
    names = [name for name in result if is_measure(name) or name == "mean_turns"]
    metrics = {f"{result['settings']['split']}/{name}": result[name] for name in names}
    add_scalars(folder, step, metrics)
    if tracking := _open_trackers(folder):
        tracking.log(step, metrics)
        tracking.close("finished")


def _finite(metrics: Mapping[str, float]) -> dict[str, float]:
    # JSON has no NaN or infinity, and some trackers refuse a whole step that holds one.
    return {tag: value for tag, value in metrics.items() if math.isfinite(value)}


def _open_trackers(folder: RunFolder) -> Tracking | None:
    builders = find_trackers(folder.config().trackers)
    return Tracking(folder, builders) if builders else None


def _drop_records_after(last_step: int, folder: RunFolder) -> None:
    lines = [json.dumps(row) + "\n" for row in read_metrics(folder) if row["step"] <= last_step]
    write_atomically(folder.metrics, "".join(lines).encode())
    validations = numbered(folder.path / "evals", "-validation.parquet")
    for step, path in [*folder.rollouts().items(), *validations.items()]:
        if step > last_step:
            path.unlink()
