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
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.reading import read_metrics
from marl_llm.utils.aio import Worker
from marl_llm.utils.files import write_atomically
from marl_llm.utils.importing import import_callable, require
from marl_llm.utils.seeding import derive_seed, with_digest

_SERVER_SECONDS = 15.0


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told of a run.

    Attributes:
        id: the same each time that the run is resumed.
        name: its folder's name, or in a sweep `VARIANT/seed-N`.
        group: in a sweep `SWEEP/VARIANT`, and otherwise None.
        folder: the run's folder.
        config: its configuration by dotted key, with "(withheld)" for whatever may be a credential.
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


def find_trackers(settings: TrackerSettings) -> dict[str, Callable[[TrackedRun], Tracker]]:
    """Returns what builds each tracker, by name. Raises InputError for one that cannot be imported."""
    found: dict[str, Callable[[TrackedRun], Tracker]] = {}
    if settings.wandb:
        found["wandb"] = partial(Wandb, require("wandb", "wandb"), settings.wandb)
    if settings.mlflow:
        found["mlflow"] = partial(Mlflow, require("mlflow", "mlflow"), settings.mlflow)
    return found | {reference: import_callable(reference, "trackers.own") for reference in settings.own}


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
        with FileLock(
            Path(tempfile.gettempdir(), f"marl-llm-{derive_seed(str(Path.home()), settings.uri):x}.lock")
        ):
            self._client = mlflow.MlflowClient(settings.uri)
            name = settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "marl-llm"
            found = self._client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else self._client.create_experiment(name)
        earlier = self._client.search_runs([experiment], f"tags.marl_llm_id = '{run.id}'", max_results=1)
        tags = {"marl_llm_id": run.id} | ({"group": run.group} if run.group else {})
        own = earlier[0] if earlier else self._client.create_run(experiment, tags=tags, run_name=run.name)
        self._id, before = own.info.run_id, own.data.params
        self._client.update_run(self._id, "RUNNING")
        now = {_mlflow_name(key): str(value)[:6000] for key, value in run.config.items()}
        self._client.log_batch(
            self._id,
            params=[self._entities.Param(key, value) for key, value in now.items() if key not in before],
            tags=[  # a parameter cannot be changed
                self._entities.RunTag(f"resumed.{key}", value)
                for key, value in now.items()
                if before.get(key, value) != value
            ],
        )

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        now = int(time.time() * 1000)
        points = [
            self._entities.Metric(_mlflow_name(tag), value, now, step) for tag, value in metrics.items()
        ]
        self._client.log_batch(self._id, metrics=points)

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, "KILLED" if status == "stopped" else status.upper())


def _mlflow_name(name: str) -> str:
    """Replaces each character that MLflow refuses by its code, so that different names stay different."""
    allowed = re.sub(r"[^\w./ -]", lambda found: f"_{ord(found[0]):x}_", name.replace("@", "_at_"))
    return allowed if len(allowed) <= 240 else with_digest(allowed, name)


T = TypeVar("T")
log = logging.getLogger("marl_llm")
PATIENCE = 120.0  # seconds for which a finished run waits for trackers that are still taking steps
STOPPING_PATIENCE = 5.0  # the same for a run that was stopped or has failed
HANG_SECONDS = 20.0  # a tracker whose call has taken this long is not waited for
RETRY_SECONDS = 30.0
_QUIET_SECONDS = 2.0


class Tracking:
    """A run's trackers. `trackers.json` holds the run's id, and the last step that each has taken.

    Args:
        folder: the run's. Whatever a tracker lacks of its `metrics.jsonl` is sent first.
    """

    def __init__(self, folder: RunFolder) -> None:
        config, self._path = folder.config(), folder.path / "trackers.json"
        self._queues: dict[str, _Queue] = {}
        if not (builders := find_trackers(config.trackers)):
            return
        self._id, self._sent = uuid.uuid4().hex, dict[str, int]()
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(self._path.read_bytes())
            sent_before = {name: int(step) for name, step in dict(stored["sent"]).items()}
            self._id, self._sent = str(stored["id"]), sent_before
        run = _tracked_run(self._id, folder.path.resolve(), config)
        rows = {int(row.pop("step")): row for row in read_metrics(folder)}
        for tracker, build in builders.items():
            sent = min(self._sent.get(tracker, 0), max(rows, default=0))
            lacking = [(step, row) for step, row in rows.items() if step > sent]
            self._queues[tracker] = _Queue(tracker, build, run, sent, lacking)
        self._save()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for queue in self._queues.values():
            queue.put(step, dict(metrics))
        self._save()

    def close(self, status: str) -> None:
        deadline = time.monotonic() + (PATIENCE if status == "finished" else STOPPING_PATIENCE)
        closing = {name: queue.close(status) for name, queue in self._queues.items()}
        for name, closed in closing.items():
            self._queues[name].wait_for(closed, deadline)
            if rows := self._queues[name].rows:
                log.warning("The tracker %s lacks %d steps. `train --resume` sends them.", name, len(rows))
        self._save()

    def _save(self) -> None:
        if self._queues:
            self._sent |= {name: queue.sent for name, queue in self._queues.items()}
            with contextlib.suppress(TrainingError):  # a full disk is reported by the run's own files
                write_atomically(self._path, json.dumps({"id": self._id, "sent": self._sent}).encode())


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
        self,
        name: str,
        build: Callable[[TrackedRun], Tracker],
        run: TrackedRun,
        sent: int,
        rows: list[tuple[int, dict[str, float]]],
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
