"""Sends a run's metrics to its trackers, so that one which fails or hangs costs training nothing."""

import contextlib
import json
import logging
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from marl_llm.config.loading import flatten
from marl_llm.config.privacy import public_settings
from marl_llm.errors import TrainingError
from marl_llm.monitoring.trackers import TrackedRun, Tracker, find_trackers
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.reading import read_metrics
from marl_llm.utils.aio import Worker
from marl_llm.utils.files import write_atomically

log = logging.getLogger("marl_llm")
PATIENCE = 120.0  # seconds for which the end of a run waits for its trackers
RETRY_SECONDS = 30.0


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
            self._id, self._sent = str(stored["id"]), dict(stored["sent"])
        path = folder.path.resolve()
        in_sweep = (path.parent.parent / "sweep.json").is_file()
        name, group = (
            ("/".join(path.parts[-2:]), "/".join(path.parts[-3:-1])) if in_sweep else (path.name, None)
        )
        settings = public_settings(config)
        del settings["trackers"]
        run = TrackedRun(self._id, name, group, path, flatten(settings))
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
        deadline = time.monotonic() + PATIENCE
        closing = {name: queue.close(status) for name, queue in self._queues.items()}
        for name, closed in closing.items():
            with contextlib.suppress(TimeoutError):
                closed.result(max(deadline - time.monotonic(), 0))
            if rows := self._queues[name].rows:
                log.warning("The tracker %s lacks %d steps. `train --resume` sends them.", name, len(rows))
        self._save()

    def _save(self) -> None:
        if self._queues:
            self._sent |= {name: queue.sent for name, queue in self._queues.items()}
            with contextlib.suppress(TrainingError):  # a full disk is reported by the run's own files
                write_atomically(self._path, json.dumps({"id": self._id, "sent": self._sent}).encode())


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
        self._worker = Worker()
        self._worker.submit(self._send)

    def put(self, step: int, metrics: dict[str, float]) -> None:
        self.rows.append((step, metrics))
        self._worker.submit(self._send)

    def close(self, status: str) -> Future[None]:
        return self._worker.submit(self._send, status)

    def _send(self, status: str | None = None) -> None:
        if not status and self._failed_at and time.monotonic() - self._failed_at < RETRY_SECONDS:
            return
        try:
            if self._tracker is None:
                self._tracker = self._build(self._run)
            try:
                while self.rows:
                    self._tracker.log(*self.rows[0])
                    self.sent = self.rows.popleft()[0]
            finally:
                if status:
                    self._tracker.close(status)
        except BaseException as error:
            if self._failed_at is None:
                reason = f"{type(error).__name__}: {error}"
                log.warning("The tracker %s failed, and training goes on. %.300s", self._name, reason)
            self._failed_at = time.monotonic()
