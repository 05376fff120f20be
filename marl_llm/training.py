"""Starts or resumes a training run."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import count
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from marl_llm.config import ConfigSource, Overrides, dump_config, flatten, load_config
from marl_llm.errors import InputError
from marl_llm.plan import Plan, with_absolute_paths
from marl_llm.runs.folder import RunFolder
from marl_llm.settings import Config

if TYPE_CHECKING:
    from marl_llm.runs.reading import Run

log = logging.getLogger("marl_llm")
_MAY_CHANGE = (
    "train.steps",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.token_budget",
    "sampling.cache_tokens",
    "sampling.max_rows",
    "env.step_timeout",
    "eval.",
)


def train(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    on_step: Callable[[int, dict[str, float]], object] = lambda step, metrics: None,
) -> "Run":
    """Trains a team into the folder `out`, by default a new one under `runs/`.

    SIGINT and SIGTERM finish the step, save, and raise `KeyboardInterrupt`; a second one does not wait.
    """
    resolved = with_absolute_paths(load_config(config, overrides))
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the run to go on with.")
    folder = RunFolder(_new_folder(resolved) if out is None else Path(out).expanduser())
    _check_folder(folder, resolved, resume)
    plan = Plan.check(resolved)

    # These import torch, so bad input is refused first.
    from marl_llm.loop import run_steps
    from marl_llm.runs.checkpoints import load_checkpoint
    from marl_llm.runs.reading import Run
    from marl_llm.runs.rollouts import read_openings
    from marl_llm.runs.writer import RunWriter, locked
    from marl_llm.trainer import Trainer

    trainer = Trainer(plan, folder)
    with locked(folder):
        _check_folder(folder, resolved, resume)  # another process may have taken it while the model loaded
        done, state = load_checkpoint(folder)
        if done > resolved.train.steps:
            raise InputError(f"train.steps: the run has reached step {done} already. Give {done} or more.")
        if done:
            trainer.restore(done, state)
        del state
        hardware = trainer.runtime.hardware()
        if not folder.exists:
            adapters = [policy.name for policy in trainer.runtime.policies if policy.has_adapter]
            folder.describe(
                {role: policy.name for role, policy in plan.cast.policies.items()}, adapters, hardware
            )
        folder.write_config(resolved)
        trainer.save_adapters()
        log.info("%s; %s, %s", plan.summary(), hardware["device"], hardware["dtype"])
        log.info("%s %s", f"Resuming after step {done} in" if done else "Writing to", folder.path)
        with contextlib.closing(RunWriter(folder, done)) as writer, _stop_on_signal() as stop:
            trainer.alerts.note_openings(read_openings(folder.rollouts().values()))
            reached = run_steps(trainer, writer, done, stop, on_step)
    if reached < resolved.train.steps:
        raise KeyboardInterrupt(f"Saved at step {reached}. Go on with --out {folder.path} --resume.")
    return Run(folder.path)


def _new_folder(config: Config) -> Path:
    stem = f"{config.algorithm.name}-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (Path("runs", f"{stem}-{number}" if number else stem) for number in count())
    return next(path for path in paths if not path.exists())


def _check_folder(folder: RunFolder, config: Config, resume: bool) -> None:
    if not (resume and folder.exists):
        folder.check_unused()
        return
    if not (RunFolder.open(folder.path).path / "config.yaml").exists():
        return  # it was killed while the folder was being set up
    before, now = (flatten(yaml.safe_load(dump_config(each))) for each in (folder.config(), config))
    changed = [
        key for key in before | now if not key.startswith(_MAY_CHANGE) and before.get(key) != now.get(key)
    ]
    if changed:
        listed = "; ".join(f"{key} was {before.get(key)!r}, now {now.get(key)!r}" for key in changed)
        raise InputError(
            f"--resume cannot change how the run learns, but {listed}. "
            f"Resume with {folder.path / 'config.yaml'} as the configuration."
        )


@contextlib.contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    stop = threading.Event()

    def request_stop(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt("Stopped without saving the last steps.")
        stop.set()
        log.info("Stopping after this step. Interrupt again to stop at once.")

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request_stop) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
