"""Saves a run's last finished step: when a checkpoint is due, after an error, and at once on a signal."""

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
UNLOGGED = "unlogged"  # a note with the step's metrics, if it was saved before its validation ended


class Saver:
    """A context manager around the training loop, which tells it how far the run has come.

    An update changes the weights in place, and a learner may die. So each finished step is copied to main
    memory, from which it can be saved whatever the run is doing. Whole models are too large for that: a
    signal that comes during their update takes effect after it.

    Args:
        trainer: gives the checkpoints.
        done: the step that is saved already.
    """

    def __init__(self, trainer: Trainer, done: int) -> None:
        self.stopping = False  # a signal has come
        self._trainer = trainer
        self._step = done
        self._unlogged: Mapping[str, float] | None = None
        self._is_saved = True
        self._saved_at = time.monotonic()
        self._copies = not any(
            policy.full and policy.trained for policy in trainer.spec.team_spec.roles.values()
        )
        self._copy: Checkpoint | None = None  # of `_step`
        self._updating = False
        self._writing = False
        self._signal: int | None = None  # one that has yet to take effect
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> "Saver":
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                self._resources.callback(signal.signal, number, signal.signal(number, self._on_signal))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._resources:
            self._writing = True  # the run is ending, so a signal has nothing to add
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
        """Notes that `step` is trained and recorded, with `metrics` that the loop goes on filling."""
        with self._uninterrupted():
            self._step, self._unlogged = step, metrics
            self._updating = self._is_saved = False
            self._copy = None  # first, so that there are never two
            if self._copies:
                self._copy = _copied(self._trainer.checkpoint(step))

    def logged(self) -> None:
        """Notes that the step is validated and logged, and saves it if that is due."""
        settings = self._trainer.config.train
        with self._uninterrupted():
            self._unlogged, self._is_saved = None, False
            minutes = (time.monotonic() - self._saved_at) / 60
            if (
                self._trainer.is_finished(self._step)
                or (settings.checkpoint_every and self._step % settings.checkpoint_every == 0)
                or (settings.checkpoint_minutes and minutes >= settings.checkpoint_minutes)
            ):
                self._save()

    def interrupt(self) -> KeyboardInterrupt:
        """Returns the exception with which a stopped run ends."""
        saved = f"Saved at step {self._step}." if self._step else "No step had finished."
        return KeyboardInterrupt(f"{saved} Go on with --out {self._trainer.folder.path} --resume.")

    def _save(self) -> None:
        if self._is_saved or (self._updating and not self._copy):
            return
        checkpoint = self._copy or self._trainer.checkpoint(self._step)
        if self._unlogged is not None:
            checkpoint = replace(checkpoint, notes={**checkpoint.notes, UNLOGGED: self._unlogged})
        save_checkpoint(self._trainer.folder, checkpoint, self._trainer.config.train.keep_checkpoints)
        self._is_saved = True
        self._saved_at = time.monotonic()

    @contextlib.contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        self._writing = True
        try:
            yield
        finally:
            self._writing = False
        self._obey_signal()

    def _on_signal(self, number: int, _: object) -> None:
        # Only Ctrl-C insists: a scheduler may send SIGTERM to the process and then to its group.
        if self.stopping and number == signal.SIGINT:
            raise self.interrupt() if self._is_saved else KeyboardInterrupt("Stopped at once.")
        self.stopping = True
        self._signal = number
        self._obey_signal()

    def _obey_signal(self) -> None:
        """Saves within the signal's handler, since a rollout may take long to unwind."""
        if self._signal is None or self._writing:
            return
        if self._updating and not (self._is_saved or self._copy):
            log.info("Stopping after this update. Interrupt to stop at once, without the last steps.")
            return
        self._writing = True
        try:
            self._save()
        finally:
            self._writing = False
        number, self._signal = self._signal, None
        if number == signal.SIGTERM:
            raise self.interrupt()
        log.info(
            "Step %d is saved. Stopping after the one under way; interrupt again to stop at once.", self._step
        )


def _copied(checkpoint: Checkpoint) -> Checkpoint:
    """Returns `checkpoint` with nothing in it that later steps change."""
    return replace(checkpoint, state=Snapshot(checkpoint.state), notes=copy.deepcopy(checkpoint.notes))
