"""Experiment trackers: Weights & Biases, MLflow, and the user's own."""

import contextlib
import json
import logging
import math
import os
import re
import tempfile
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from filelock import FileLock

from marl_llm.config.loading import flatten
from marl_llm.config.privacy import public_settings
from marl_llm.config.schema import Config, MlflowSettings, TrackerSettings, WandbSettings
from marl_llm.errors import TrainingError, masked
from marl_llm.runs.folder import RunFolder, read_metrics
from marl_llm.utils.aio import Worker
from marl_llm.utils.files import write_atomically
from marl_llm.utils.importing import import_callable, require
from marl_llm.utils.seeding import derive_seed, with_digest

T = TypeVar("T")
log = logging.getLogger("marl_llm")

PATIENCE = 120.0  # seconds for which a finished run waits for trackers that are still taking steps
STOPPING_PATIENCE = 5.0  # the same for a run that was stopped or has failed
HANG_SECONDS = 20.0  # a tracker whose call has taken this long is not waited for
RETRY_SECONDS = 30.0  # between a tracker's failure and the next attempt
_QUIET_SECONDS = 2.0  # a longer wait for a tracker is announced
_SERVER_SECONDS = 15.0


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told of a run.

    Attributes:
        id: the same each time that the run is resumed.
        name: its folder's name, or in a sweep `VARIANT/seed-N`.
        group: in a sweep `SWEEP/VARIANT`, and otherwise None.
        folder: the run's folder.
        config: its settings by dotted key, with "(withheld)" for whatever may be a credential.
    """

    id: str
    name: str
    group: str | None
    folder: Path
    config: Mapping[str, Any]


class Tracker(Protocol):
    """Is built from a `TrackedRun`. All its calls are made on one thread of its own."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Takes one step's metrics. A step comes again if a resume goes back before it."""

    def close(self, status: str) -> None:
        """Ends this part of the run, which has `finished`, `stopped` or `failed`."""


Builder = Callable[[TrackedRun], Tracker]


def find_trackers(settings: TrackerSettings) -> dict[str, Builder]:
    """Returns what builds each tracker, by name. Raises InputError if one cannot be imported."""
    builders: dict[str, Builder] = {}
    if settings.wandb:
        builders["wandb"] = partial(Wandb, require("wandb", "wandb"), settings.wandb)
    if settings.mlflow:
        builders["mlflow"] = partial(Mlflow, require("mlflow", "mlflow"), settings.mlflow)
    for reference in settings.own:
        builders[reference] = import_callable(reference, "trackers.own")
    return builders


class Wandb:
    """Logs to Weights & Biases."""

    def __init__(self, wandb: Any, settings: WandbSettings, run: TrackedRun) -> None:
        self._run = wandb.init(
            project=settings.project or os.environ.get("WANDB_PROJECT") or "marl-llm",
            entity=settings.entity,
            group=settings.group or run.group,
            tags=settings.tags or None,
            mode=settings.mode,
            id=run.id,
            name=run.name,
            dir=run.folder,
            resume="allow",
            reinit="create_new",  # the program that trains may have a run of its own
            settings=wandb.Settings(
                console="off",
                x_disable_meta=True,  # it holds the command line, with any key that was given as an override
                disable_git=True,
                save_code=False,
                # At exit the library waits for these, by default for 90 seconds and for ever.
                init_timeout=_SERVER_SECONDS,
                finish_timeout=_SERVER_SECONDS,
            ),
        )
        self._run.config.update(run.config, allow_val_change=True)
        # Its own step counter cannot go back, as a resume does.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))


class Mlflow:
    """Logs to MLflow, through a client of its own and so without an active run."""

    def __init__(self, mlflow: Any, settings: MlflowSettings, run: TrackedRun) -> None:
        self._entities = mlflow.entities
        # A sweep's runs that create a new database at the same time would damage it.
        database = derive_seed(str(Path.home()), settings.uri)
        with FileLock(Path(tempfile.gettempdir(), f"marl-llm-{database:x}.lock")):
            self._client = mlflow.MlflowClient(settings.uri)
            name = settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "marl-llm"
            experiment = self._client.get_experiment_by_name(name)
            experiment_id = experiment.experiment_id if experiment else self._client.create_experiment(name)
        mlflow_run = self._find_or_create_run(experiment_id, run)
        self._id = mlflow_run.info.run_id
        self._client.update_run(self._id, "RUNNING")
        self._log_settings(run.config, logged=mlflow_run.data.params)

    def _find_or_create_run(self, experiment_id: str, run: TrackedRun) -> Any:
        query = f"tags.marl_llm_id = '{run.id}'"
        if matches := self._client.search_runs([experiment_id], query, max_results=1):
            return matches[0]
        tags = {"marl_llm_id": run.id} | ({"group": run.group} if run.group else {})
        return self._client.create_run(experiment_id, tags=tags, run_name=run.name)

    def _log_settings(self, config: Mapping[str, Any], logged: Mapping[str, str]) -> None:
        """A parameter cannot be changed, so a setting that a resume changed becomes a tag."""
        params, tags = [], []
        for key, value in config.items():
            name, text = _mlflow_name(key), str(value)[:6000]
            if name not in logged:
                params.append(self._entities.Param(name, text))
            elif logged[name] != text:
                tags.append(self._entities.RunTag(f"resumed.{name}", text))
        self._client.log_batch(self._id, params=params, tags=tags)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        now = int(time.time() * 1000)
        metric = self._entities.Metric
        points = [metric(_mlflow_name(tag), value, now, step) for tag, value in metrics.items()]
        self._client.log_batch(self._id, metrics=points)

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, "KILLED" if status == "stopped" else status.upper())


def _mlflow_name(name: str) -> str:
    """Replaces each character that MLflow refuses by its code, so that names stay distinct."""
    spelled = name.replace("@", "_at_")
    allowed = re.sub(r"[^\w./ -]", lambda match: f"_{ord(match[0]):x}_", spelled)
    return allowed if len(allowed) <= 240 else with_digest(allowed, name)


class Tracking:
    """A run's trackers. Each is first sent whatever it lacks of `metrics.jsonl`.

    `trackers.json` holds the run's id, and the last step that each has taken.
    """

    def __init__(self, folder: RunFolder, builders: Mapping[str, Builder]) -> None:
        self._path = folder.path / "trackers.json"
        self._id, self._sent = _read_progress(self._path)
        run = _tracked_run(self._id, folder.path.resolve(), folder.config())
        rows = {int(row.pop("step")): row for row in read_metrics(folder)}
        last_step = max(rows, default=0)
        self._queues: dict[str, _Queue] = {}
        for name, build in builders.items():
            sent = min(self._sent.get(name, 0), last_step)
            unsent = [(step, row) for step, row in rows.items() if step > sent]
            self._queues[name] = _Queue(name, build, run, sent, unsent)
        self._save()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for queue in self._queues.values():
            queue.put(step, dict(metrics))
        self._save()

    def close(self, status: str) -> None:
        deadline = time.monotonic() + (PATIENCE if status == "finished" else STOPPING_PATIENCE)
        closing = {name: queue.close(status) for name, queue in self._queues.items()}
        for name, closed in closing.items():
            queue = self._queues[name]
            queue.wait_for(closed, deadline)
            if unsent := len(queue.rows):
                log.warning("The tracker %s lacks %d steps. `train --resume` sends them.", name, unsent)
        self._save()

    def _save(self) -> None:
        self._sent |= {name: queue.sent for name, queue in self._queues.items()}
        with contextlib.suppress(TrainingError):  # a full disk is reported by the run's own files
            write_atomically(self._path, json.dumps({"id": self._id, "sent": self._sent}).encode())


def _read_progress(path: Path) -> tuple[str, dict[str, int]]:
    """Returns the run's id and each tracker's last step. A missing or damaged file begins anew."""
    try:
        stored = json.loads(path.read_bytes())
        return str(stored["id"]), {name: int(step) for name, step in dict(stored["sent"]).items()}
    except (OSError, ValueError, LookupError, TypeError):
        return uuid.uuid4().hex, {}


def _tracked_run(id: str, path: Path, config: Config) -> TrackedRun:
    """A sweep's run is named after its variant and seed, and grouped by its sweep and variant."""
    settings = public_settings(config)
    del settings["trackers"]
    name, group = path.name, None
    if (path.parent.parent / "sweep.json").is_file():
        name, group = "/".join(path.parts[-2:]), "/".join(path.parts[-3:-1])
    return TrackedRun(id, name, group, path, flatten(settings))


class _Queue:
    """The steps that one tracker has yet to take, and the thread that gives them to it."""

    def __init__(
        self, name: str, build: Builder, run: TrackedRun, sent: int, rows: list[tuple[int, dict[str, float]]]
    ) -> None:
        self.sent, self.rows = sent, deque(rows)
        self._name, self._build, self._run = name, build, run
        self._tracker: Tracker | None = None
        self._failed_at: float | None = None
        self._call_began: float | None = None
        self._closed_at = math.inf
        self._worker = Worker()
        self._worker.submit(self._send)

    def put(self, step: int, metrics: dict[str, float]) -> None:
        self.rows.append((step, metrics))
        self._worker.submit(self._send)

    def close(self, status: str) -> Future[None]:
        self._closed_at = time.monotonic()
        return self._worker.submit(self._send, status)

    def wait_for(self, closed: Future[None], deadline: float) -> None:
        """Waits until the tracker has `closed`, or hangs, or the `deadline` has passed."""
        quiet_until = time.monotonic() + _QUIET_SECONDS
        while not closed.done() and time.monotonic() < deadline and not self._hangs():
            if time.monotonic() > quiet_until:
                log.info("Waiting for the tracker %s. Ctrl-C ends the wait.", self._name)
                quiet_until = deadline
            wait([closed], timeout=0.05)

    def _hangs(self) -> bool:
        began = self._call_began
        return began is not None and time.monotonic() - began > HANG_SECONDS

    def _timed(self, call: Callable[..., T], *args: object) -> T:
        self._call_began = time.monotonic()
        try:
            return call(*args)
        finally:
            self._call_began = None

    def _send(self, status: str | None = None) -> None:
        """Gives the tracker the waiting steps. With a `status`, it then closes the tracker."""
        if not status and self._failed_at and time.monotonic() - self._failed_at < RETRY_SECONDS:
            return
        if self._tracker is None and self._failed_at and self._failed_at > self._closed_at:
            return  # it has had its last attempt to start
        try:
            if self._tracker is None:
                self._tracker = self._timed(self._build, self._run)
            try:
                while self.rows:
                    self._timed(self._tracker.log, *self.rows[0])
                    self.sent = self.rows.popleft()[0]
            finally:
                if status:
                    self._timed(self._tracker.close, status)
        except BaseException as error:
            if self._failed_at is None:
                reason = masked(f"{type(error).__name__}: {error}")
                log.warning("The tracker %s failed, and training goes on. %.300s", self._name, reason)
            self._failed_at = time.monotonic()
