"""The checks before a resume: which settings and files may differ from those at the run's start."""

import logging
from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from marl_llm.config.fields import MAY_CHANGE, setting_at
from marl_llm.config.loading import ConfigSource, dump_config, flatten
from marl_llm.config.privacy import describe_change
from marl_llm.config.schema import Config, RoleSettings
from marl_llm.errors import InputError
from marl_llm.runs import migrate
from marl_llm.runs.best import measure_of, note_new_measure
from marl_llm.runs.folder import Adapters, Fingerprints, RunFolder, SettingChange, read_metrics
from marl_llm.training.changed_files import (
    Changes,
    acceptance,
    changed_data,
    changed_rules,
    check_accepted,
    compare,
    describe,
    not_accepted,
)

log = logging.getLogger("marl_llm")


def migrated_source(source: ConfigSource, out: str | PathLike[str]) -> ConfigSource:
    """Reads `source` as a stored file if it is the `config.yaml` of the run in `out`."""
    folder = RunFolder(Path(out).expanduser())
    if not (isinstance(source, str | PathLike) and folder.is_set_up):
        return source
    is_stored = Path(source).expanduser().resolve() == (folder.path / "config.yaml").resolve()
    return RunFolder.open(folder.path).config() if is_stored else source


def checked_config(folder: RunFolder, config: Config) -> Config:
    """Returns the configuration to resume with, and refuses changed settings.

    The keys that name files are left to `check_inputs`, since a file may have moved.
    """
    stored = folder.config() if folder.is_set_up else None
    config = migrate.config_as_begun(config, stored, folder.policies())
    if stored:
        _refuse_changes(folder, config, excused=folder.inputs())
    elif folder.checkpoints() or folder.best() or (folder.path / "adapters").exists():
        raise InputError(
            f"--resume: {folder.path} has weights, but no config.yaml to compare the settings "
            "with. Restore it, or begin a new run from its adapters with "
            f"train.start_from={folder.path}."
        )
    return config


def check_inputs(folder: RunFolder, config: Config, inputs: Fingerprints) -> None:
    """Compares `inputs` with the run's files, and refuses changed weights, data and pictures.

    Once the run has trained, it also refuses code that does something else, and other files that
    it reads, unless that is accepted.
    """
    if not folder.is_set_up:
        return
    check_accepted(config)
    before, now = migrate.inputs(folder.inputs(), inputs, config)
    differing = compare(before, now)
    _refuse_changes(folder, config, excused=before.keys() - differing.keys())
    if data := changed_data(config, differing):
        advice = "Put them back,"
        if any(key.endswith(".start_from") for key in data):
            advice += " name the step that it began from, as in RUN@20,"
        raise InputError(
            f"--resume needs the files that the run began with, but {describe(data)}. {advice} "
            f"or begin a new run from this one's adapters with train.start_from={folder.path}."
        )
    if folder.checkpoints():
        _check_rules(folder, config, changed_rules(differing))
    if differing:
        log.warning("%s. The run goes on with what is there now.", describe(differing))


def check_step(folder: RunFolder, config: Config, done: int) -> None:
    """Checks `train.steps` against the saved step `done`, and notes a new schedule or `eval`."""
    if config.train.steps is not None and done > config.train.steps:
        raise InputError(f"train.steps: the run has reached step {done} already. Give {done} or more.")
    if not (done and folder.is_set_up):
        return
    before = folder.config()
    if config.train.schedule != "constant" and config.train.length() != before.train.length():
        log.warning(
            "The %s schedule now ends at %s, not at %s. The learning rate jumps to that "
            "schedule's, so the result is not that of a run that was this long from the start.",
            *(config.train.schedule, config.train.length(), before.train.length()),
        )
    has_other_lengths = any(key.endswith(".max_new_tokens") for key in _differences(folder, config))
    if folder.best() and (measure_of(before) != measure_of(config) or has_other_lengths):
        note_new_measure(folder, changed_code=has_other_lengths)
        log.info(
            "Validation has changed, so the contest for the best adapters begins anew at the next validation."
        )


def note_changes(folder: RunFolder, config: Config, done: int) -> None:
    """Records how `config` changes the way that the run learns after step `done`."""
    # A run that goes back to an earlier checkpoint has its later changes from there on.
    changes = [change._replace(step=min(change.step, done)) for change in folder.changes()]
    for key, (old, new) in _differences(folder, config).items():
        if setting_at(_with_all_roles(config, folder.policies()), key).has(MAY_CHANGE):
            change = SettingChange(done, key, old, new)
            if change not in changes:  # as after a kill before `config.yaml` was written
                changes.append(change)
                log.info("%s.", change)
    folder.note_changes([change for change in changes if change.step])


def check_metrics(folder: RunFolder, done: int, unlogged: Any) -> dict[str, float] | None:
    """Refuses a damaged `metrics.jsonl`, and warns if it lacks steps up to `done`.

    Returns the checkpoint's `unlogged` metrics, unless they have been logged since.
    """
    lacking = set(range(1, done + 1)) - {row["step"] for row in read_metrics(folder)}
    lost = lacking - {done} if unlogged else lacking
    if lost:
        log.warning(
            "%s lacks %d of the first %d steps, and goes on without them.", folder.metrics, len(lost), done
        )
    return unlogged if done in lacking else None


def check_untrained(folder: RunFolder, starting: Adapters) -> None:
    """Refuses to start over, for lack of a checkpoint, if that would lose trained adapters."""
    for policy, files in starting.items():
        weights = folder.adapter(policy) / folder.files_of(policy)[1]
        if weights.is_file() and _differ(weights.read_bytes(), files[weights.name]):
            raise InputError(
                f"--resume: {folder.path} has trained adapters, but no sound checkpoint. "
                f"Begin a new run from them with train.start_from={folder.path}, "
                "or remove its adapters/ to start over."
            )


def comparable_settings(config: Config) -> dict[str, Any]:
    """Returns `config` by dotted key, as a file holds it, for comparison with another."""
    settings = flatten(yaml.safe_load(dump_config(config)))
    if config.env.levels:
        settings["env.levels"] = list(config.env.levels)  # seeds depend on their order
    return settings


def _check_rules(folder: RunFolder, config: Config, rules: Changes) -> None:
    if refused := not_accepted(config, rules):
        raise InputError(
            f"--resume: the run has trained with other code or files. {describe(refused)}. "
            f"Put them back, or go on with the new ones by adding {acceptance(refused)}."
        )
    if folder.best() and any(key.startswith("env.") for key in rules):
        note_new_measure(folder, changed_code=True)


def _differ(stored: bytes, fresh: bytes) -> bool:
    """Whether two safetensors files differ by more than rounding to bfloat16."""
    from safetensors import SafetensorError
    from safetensors.torch import load  # imports torch

    try:
        stored_tensors, fresh_tensors = load(stored), load(fresh)
    except SafetensorError:  # damaged weights may be trained ones
        return True
    return any(
        name not in fresh_tensors or not tensor.bfloat16().equal(fresh_tensors[name].bfloat16())
        for name, tensor in stored_tensors.items()
    )


def _with_all_roles(config: Config, roles: Collection[str]) -> Config:
    return config.model_copy(update={"roles": dict.fromkeys(roles, RoleSettings()) | config.roles})


def _differences(folder: RunFolder, config: Config) -> dict[str, tuple[Any, Any]]:
    """Returns the stored and the new value of each key that `config` changes."""
    stored, roles = folder.config(), folder.policies()
    stored = migrate.config_as_begun(stored, stored, roles)
    before = comparable_settings(_with_all_roles(stored, roles))
    now = comparable_settings(_with_all_roles(migrate.without_new_options(stored, config), roles))
    chosen_dtype = folder.description()["hardware"]["dtype"]
    if stored.model.dtype == "auto" and config.model.dtype == chosen_dtype:
        before["model.dtype"] = chosen_dtype
    pairs = {key: (before.get(key), now.get(key)) for key in before | now}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


def _refuse_changes(folder: RunFolder, config: Config, excused: Collection[str]) -> None:
    tagged = _with_all_roles(config, folder.policies())
    changes = [
        describe_change(key, old, new)
        for key, (old, new) in _differences(folder, config).items()
        if key not in excused and not setting_at(tagged, key).may_change
    ]
    if changes:
        raise InputError(
            f"--resume cannot change how the run learns, but {'; '.join(changes)}. "
            f"Resume with {folder.path / 'config.yaml'} as the configuration."
        )
