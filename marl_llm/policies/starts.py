"""Finds the weights that a `start_from` key names."""

import functools
import tempfile
from pathlib import Path

from marl_llm.errors import InputError, suggest
from marl_llm.runs.folder import RunFolder, files_in, run_of_adapter
from marl_llm.runs.steps import Step, adapters_at, default_is_last, unpack
from marl_llm.runs.team_folder import TeamFolder, open_saved

_OPTION = "train.start_step"


def adapter_in(source: str, key: str, role: str, any_role: bool, step: Step) -> Path | None:
    """Returns the folder of the weights of `role`; None if it is the bare base model.

    Args:
        source: a run, an exported team or an adapter's folder.
        key: the configuration key that named it.
        role: the role to take.
        any_role: the weights of a run with one role serve whatever that role is called.
        step: of a run, as `adapters_at` takes it.
    """
    latest = _latest_adapter(Path(source).expanduser(), key, role, any_role)
    run = latest and run_of_adapter(latest)
    if not (latest and run) or step == "last" or (step is None and default_is_last(run)):
        return latest
    kept = (*run.checkpoints().values(), *run.best().values())
    copy = _unpacked(run, step, tuple((path, path.stat().st_mtime_ns) for path in kept))
    return RunFolder(Path(copy.name)).adapter(latest.name)


def _latest_adapter(path: Path, key: str, role: str, any_role: bool) -> Path | None:
    if (path / files_in(path)[0]).is_file():
        return path
    if not (RunFolder(path).exists or TeamFolder(path).exists):
        raise InputError(
            f"{key}: {path} is neither a run folder nor a PEFT adapter folder, nor an exported team."
        )
    run = open_saved(path)
    theirs = run.policies()
    if role not in theirs and not (any_role and len(theirs) == 1):
        raise InputError(f"{key}: the run {path} has no role '{role}'. {suggest(role, theirs)}")
    return run.saved_adapter(theirs.get(role) or next(iter(theirs.values())))


@functools.cache
def _unpacked(run: RunFolder, step: Step, version: object) -> tempfile.TemporaryDirectory[str]:
    """The run's adapters of `step`, read once for each `version` of its files.

    The cache keeps the folder until the process ends, since samplers may load from it late.
    """
    weights = adapters_at(run, step, _OPTION)
    return unpack(weights, prefix=f"{run.path.name[:60]}-step{weights.step}-")
