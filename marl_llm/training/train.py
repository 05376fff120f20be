"""Starts or resumes a training run."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import count
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from marl_llm.config.loading import ConfigSource, Overrides, load_config
from marl_llm.config.schema import Config
from marl_llm.config.tagged import with_absolute_paths
from marl_llm.env.splits import reading_as
from marl_llm.errors import InputError
from marl_llm.runs.folder import Adapters, Fingerprints, RunFolder
from marl_llm.training import resume as resuming
from marl_llm.training.changed_files import note_reads, with_known_reads
from marl_llm.training.fingerprints import fingerprints
from marl_llm.training.idle_settings import refuse_idle_settings
from marl_llm.training.preflight import RunSpec, preflight
from marl_llm.utils.files import naming_a_full_disk

if TYPE_CHECKING:
    from marl_llm.runs.run import Run
    from marl_llm.training.loop import OnStep
    from marl_llm.training.trainer import Trainer

log = logging.getLogger("marl_llm")


def train(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    on_step: Callable[[int, dict[str, float]], object] = lambda step, metrics: None,
    on_start: Callable[[Path], object] = lambda folder: None,
) -> "Run":
    """Trains a team, and writes its adapters, checkpoints, metrics and rollouts to a run folder.

    Args:
        config: a preset's name, the path of a YAML file, a nested mapping, or a `Config`.
        overrides: changes to it, as `{"train.steps": 10}` or `["train.steps=10"]`.
        out: the run's folder; by default a new one under `runs/`.
        resume: go on from the newest checkpoint in `out`, or start there if it holds no run yet.
        on_step: is called after each step with the step's number and its metrics.
        on_start: is called with the run's folder, once the settings are checked.

    Returns:
        The finished run, as `load_run` gives it.

    Raises:
        InputError: the configuration, or something that it names, is wrong.
        TrainingError: the run cannot go on, for example after a loss that is not finite.
        KeyboardInterrupt: after SIGTERM, with the last finished step saved, or after SIGINT,
            which also lets the step under way finish. A second SIGINT does not wait.
    """
    if resume and out is not None:
        config = resuming.migrated_source(config, out)
    given = load_config(config, overrides)
    resolved = with_absolute_paths(given)
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the run to go on with.")
    folder = RunFolder(_new_folder(resolved) if out is None else Path(out).expanduser())
    resume = resume and folder.exists
    if resume:
        resolved = resuming.checked_config(RunFolder.open(folder.path), resolved)
    else:
        folder.check_unused()
        refuse_idle_settings(given)
    with (
        naming_a_full_disk(folder.path),
        reading_as(resolved.env.read_as),  # for `supervised.source` too
        preflight(resolved, resumed=resume) as spec,
    ):
        on_start(folder.path)
        return _train(spec, folder, resume, on_step)


def _train(spec: RunSpec, folder: RunFolder, resume: bool, on_step: "OnStep") -> "Run":
    """Loads the models and any checkpoint, sets up `folder`, and runs the loop."""
    config = spec.config
    inputs = fingerprints(config, spec.team_spec)

    # These import torch, so bad input is refused first.
    from marl_llm.monitoring.logger import RunLogger, locked
    from marl_llm.runs.checkpoints import rewind
    from marl_llm.runs.run import Run
    from marl_llm.training.loop import run_steps
    from marl_llm.training.trainer import Trainer

    with contextlib.ExitStack() as resources:
        if resume:
            resources.enter_context(locked(folder))
            resuming.check_inputs(folder, config, inputs)
            trainer, done, unlogged = _restored_trainer(spec, folder, resources)
        else:
            trainer, done, unlogged = Trainer(spec, folder, resources), 0, None
            # Only now, so that a refused model leaves no folder.
            resources.enter_context(locked(folder))
            folder.check_unused()
        adapters = trainer.learners.adapter_files()
        if resume and not done:
            resuming.check_untrained(folder, adapters)
        _set_up(folder, trainer, adapters, inputs, done)
        rewind(folder, done, adapters, config.train.keep_checkpoints)
        with RunLogger(folder, done) as logger:
            folder.write_adapters(adapters)
            del adapters  # they may be whole models
            # The files that the environment reads are noted early too, since a run may be killed.
            note_files = partial(note_reads, folder, config, inputs)
            last = run_steps(trainer, logger, done, unlogged, on_step, note_files)
            trainer.finish(last)
            if last > done:  # only now, since a recipe may write its report to such a file
                note_files()
    return Run(folder.path)


def _restored_trainer(
    spec: RunSpec, folder: RunFolder, resources: contextlib.ExitStack
) -> tuple["Trainer", int, dict[str, float] | None]:
    """Returns a trainer at the newest checkpoint, its step, and that step's metrics if unlogged."""
    from marl_llm.runs.checkpoints import newest_sound
    from marl_llm.training.saving import UNLOGGED
    from marl_llm.training.trainer import Trainer

    checkpoint = newest_sound(folder.checkpoints)
    done = checkpoint.step if checkpoint else 0
    resuming.check_step(folder, spec.config, done)
    unlogged = resuming.check_metrics(folder, done, checkpoint and checkpoint.notes.get(UNLOGGED))
    if not checkpoint:
        return Trainer(spec, folder, resources), done, unlogged
    spec = replace(spec, team_spec=spec.team_spec.resumed(checkpoint.adapters))
    trainer = Trainer(spec, folder, resources)
    trainer.restore(checkpoint)
    return trainer, done, unlogged


def _set_up(
    folder: RunFolder, trainer: "Trainer", adapters: Adapters, inputs: Fingerprints, done: int
) -> None:
    """Writes what describes a run that goes on after step `done`, and announces it."""
    from marl_llm.runs.trained import inherit_trained

    spec = trainer.spec
    hardware = trainer.learners.hardware()
    if not folder.is_set_up:
        roles = {role: policy.name for role, policy in spec.team_spec.roles.items()}
        folder.describe(roles, adapters, hardware)
    else:
        resuming.note_changes(folder, spec.config, done)
    folder.note_game(trainer.is_game)
    folder.write_config(spec.config, with_known_reads(folder, inputs))
    if not done:
        inherit_trained(folder, spec.config)
    log.info("%s; %s, %s", spec.summary(), hardware["device"], hardware["dtype"])
    doing = f"Resuming after step {done} in" if done else "Writing to"
    log.info("%s %s, up to %s", doing, folder.path, spec.config.train.length())


def _new_folder(config: Config) -> Path:
    stem = f"{config.algorithm.name}-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (Path("runs", f"{stem}-{number}" if number else stem) for number in count())
    return next(path for path in paths if not path.exists())
