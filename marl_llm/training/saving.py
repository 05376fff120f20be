"""Saves a run's last finished step: when a checkpoint is due, after an error, and on a signal."""

import contextlib
import copy
import logging
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from marl_llm.errors import TrainingError
from marl_llm.model.tensors import Snapshot
from marl_llm.runs.checkpoints import Checkpoint, save_checkpoint
from marl_llm.training.trainer import Trainer

log = logging.getLogger("marl_llm")
UNLOGGED = "unlogged"  # the note with a step's metrics, if it was saved during its validation


class Saver:
    """A context manager around the training loop, which tells it how far the run has come.

    An update changes the weights in place, and a learner may die. So each finished step is copied
    to main memory, from which it can be saved whatever the run is doing. Whole models are too large
    for that: a signal that comes during their update takes effect after it.
    """

    def __init__(self, trainer: Trainer, done: int) -> None:
        self.stopping = False  # a signal has come
        self._trainer = trainer
        self._step = done  # the last finished step
        self._unlogged: Mapping[str, float] | None = None
        self._is_saved = True
        self._saved_at = time.monotonic()
        policies = trainer.spec.team_spec.roles.values()
        self._keeps_copy = not any(policy.full and policy.trained for policy in policies)
        self._copy: Checkpoint | None = None  # of `_step`
        self._updating = False
        self._signals_wait = False  # while a checkpoint is being copied or written
        self._pending_signal: int | None = None
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> "Saver":
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                earlier_handler = signal.signal(number, self._on_signal)
                self._resources.callback(signal.signal, number, earlier_handler)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._resources:
            self._signals_wait = True  # the run is ending, so a signal has nothing to add
            try:
                self._save()
            except TrainingError as error:
                if kind is None:
                    raise
                log.warning("Step %d was not saved: %s", self._step, error.__cause__ or error)

    def updating(self) -> None:
        """Notes that the weights are about to change."""
        self._updating = True

    def updated(self, step: int, metrics: Mapping[str, float]) -> None:
        """Notes that `step` is trained and recorded. The loop goes on filling `metrics`."""
        with self._uninterrupted():
            self._step, self._unlogged = step, metrics
            self._updating = self._is_saved = False
            self._copy = None  # first, so that there are never two
            if self._keeps_copy:
                self._copy = _copied(self._trainer.checkpoint(step))

    def logged(self) -> None:
        """Notes that the step is validated and logged, and saves it if that is due."""
        with self._uninterrupted():
            self._unlogged, self._is_saved = None, False
            if self._is_due():
                self._save()

    def interrupt(self) -> KeyboardInterrupt:
        """Returns the exception with which a stopped run ends."""
        saved = f"Saved at step {self._step}." if self._step else "No step had finished."
        return KeyboardInterrupt(f"{saved} Go on with --out {self._trainer.folder.path} --resume.")

    def _is_due(self) -> bool:
        train = self._trainer.config.train
        if train.checkpoint_every and self._step % train.checkpoint_every == 0:
            return True
        minutes = (time.monotonic() - self._saved_at) / 60
        if train.checkpoint_minutes and minutes >= train.checkpoint_minutes:
            return True
        return self._trainer.is_finished(self._step)

    def _save(self) -> None:
        is_overwritten = self._updating and not self._copy
        if self._is_saved or is_overwritten:
            return
        checkpoint = self._copy or self._trainer.checkpoint(self._step)
        if self._unlogged is not None:
            checkpoint = replace(checkpoint, notes={**checkpoint.notes, UNLOGGED: self._unlogged})
        keep = self._trainer.config.train.keep_checkpoints
        save_checkpoint(self._trainer.folder, checkpoint, keep)
        self._is_saved = True
        self._saved_at = time.monotonic()

    @contextlib.contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        self._signals_wait = True
        try:
            yield
        finally:
            self._signals_wait = False
        self._obey_signal()

    def _on_signal(self, number: int, _: object) -> None:
        # A second Ctrl-C stops at once. A second SIGTERM does not, since a scheduler may send one
        # to the process and another to its group.
        if self.stopping and number == signal.SIGINT:
            raise self.interrupt() if self._is_saved else KeyboardInterrupt("Stopped at once.")
        self.stopping = True
        self._pending_signal = number
        self._obey_signal()

    def _obey_signal(self) -> None:
        """Saves within the signal's handler, since a rollout may take long to unwind."""
        if self._pending_signal is None or self._signals_wait:
            return
        if self._updating and not (self._is_saved or self._copy):
            log.info("Stopping after this update. Interrupt to stop now, without the last steps.")
            return
        self._signals_wait = True
        try:
            self._save()
        finally:
            self._signals_wait = False
        number, self._pending_signal = self._pending_signal, None
        if number == signal.SIGTERM:
            raise self.interrupt()
        log.info(
            "Step %d is saved. Stopping after the one under way; interrupt again to stop at once.", self._step
        )


def _copied(checkpoint: Checkpoint) -> Checkpoint:
    """Returns `checkpoint` with nothing in it that later steps change."""
    notes = copy.deepcopy(checkpoint.notes)
    return replace(checkpoint, state=Snapshot(checkpoint.state), notes=notes)
