"""The checks before a resume: which settings and files may differ from those that the run began with."""

import logging
from collections.abc import Mapping
from typing import Any

import yaml

from marl_llm.config.loading import dump_config, flatten, load_config
from marl_llm.config.placement import PLACEMENT
from marl_llm.config.schema import Config, old_ratio_name
from marl_llm.errors import InputError
from marl_llm.policies.policy import folder_name
from marl_llm.runs.folder import Adapters, Fingerprints, RunFolder
from marl_llm.training.fingerprints import decides_learning

log = logging.getLogger("marl_llm")
MAY_CHANGE = (
    *PLACEMENT,
    "train.steps",
    "train.max_tokens",
    "train.max_staleness",
    "sampling.backend",
    "train.checkpoint_every",
    "train.checkpoint_minutes",
    "train.keep_checkpoints",
    "env.step_timeout",
    "eval",
)


def check_keys(folder: RunFolder, config: Config) -> None:
    """Refuses changed settings. Keys that name files are left to `check_inputs`: a file may have moved."""
    if folder.is_set_up:
        changes = _changes(folder, config)
        files = folder.inputs()
        _refuse(folder, [text for key, text in changes.items() if key not in files])
    elif folder.checkpoints() or folder.best() or (folder.path / "adapters").exists():
        raise InputError(
            f"--resume: {folder.path} has weights, but no config.yaml to compare the settings with. Restore "
            f"it, or begin a new run from its adapters with train.start_from={folder.path}."
        )


def with_stored_policies(folder: RunFolder, config: Config) -> Config:
    """Returns `config` with the run's policies, if 0.1.0 gave roles with similar names one adapter."""
    stored = folder.policies()
    share = len(set(stored.values())) < len(stored) and stored == {role: folder_name(role) for role in stored}
    return load_config(config, {"policies": stored}) if share and config.policies == "per_role" else config


def check_inputs(folder: RunFolder, config: Config, inputs: Fingerprints) -> None:
    """Compares `inputs` with the run's files. Changed weights or data are refused; changed code warns."""
    if not folder.is_set_up:
        return
    before = folder.inputs()
    changes = _changes(folder, config)
    differing = {
        key: _difference(files, inputs.get(key, {}))
        for key, files in before.items()
        if list(files.values()) != list(inputs.get(key, {}).values())
    }
    _refuse(folder, [text for key, text in changes.items() if key in differing or key not in before])
    if listed := "; ".join(f"{key}: {text}" for key, text in differing.items() if decides_learning(key)):
        raise InputError(
            f"--resume needs the files that the run began with, but {listed}. Put them back, or begin a new "
            f"run from this one's adapters with train.start_from={folder.path}."
        )
    for key, text in differing.items():
        log.warning("%s: %s. The run goes on with what is there now.", key, text)


def check_step(folder: RunFolder, config: Config, done: int) -> None:
    """Checks `train.steps` against the saved step `done`, and warns of a changed schedule or `eval`."""
    if done > config.train.steps:
        raise InputError(f"train.steps: the run has reached step {done} already. Give {done} or more.")
    if not (done and folder.is_set_up):
        return
    before = folder.config()
    if config.train.schedule != "constant" and config.train.steps != before.train.steps:
        log.warning(
            "The %s schedule now ends at step %d, not %d. The learning rate jumps to that schedule's, so the "
            "result is not that of a run that was this long from the start.",
            *(config.train.schedule, config.train.steps, before.train.steps),
        )
    measure = {"episodes", "samples", "seed", "temperature", "top_p", "top_k"}
    if folder.best() and before.eval.model_dump(include=measure) != config.eval.model_dump(include=measure):
        log.warning(
            "eval has changed, so the best adapters are chosen among scores that were measured differently."
        )


def check_metrics(folder: RunFolder, done: int, unlogged: Any) -> dict[str, float] | None:
    """Refuses a damaged `metrics.jsonl`, and warns if it lacks steps up to `done`.

    Returns the checkpoint's `unlogged` metrics, unless they have been logged since.
    """
    from marl_llm.runs.reading import read_metrics  # imports pandas

    lacking = set(range(1, done + 1)) - {row["step"] for row in read_metrics(folder)}
    if lost := lacking - ({done} if unlogged else set()):
        log.warning(
            "%s lacks %d of the first %d steps, and goes on without them.", folder.metrics, len(lost), done
        )
    return unlogged if done in lacking else None


def check_untrained(folder: RunFolder, starting: Adapters) -> None:
    """Refuses to start over, as a resume without a checkpoint does, if that would lose trained adapters."""
    for policy, files in starting.items():
        weights = folder.adapter(policy) / folder.files_of(policy)[1]
        if weights.is_file() and _differ(weights.read_bytes(), files[weights.name]):
            raise InputError(
                f"--resume: {folder.path} has trained adapters, but no sound checkpoint. Begin a new run "
                f"from them with train.start_from={folder.path}, or remove its adapters/ to start over."
            )


def _differ(stored: bytes, fresh: bytes) -> bool:
    """Whether two safetensors files differ by more than rounding to bfloat16."""
    from safetensors import SafetensorError
    from safetensors.torch import load  # imports torch

    try:
        theirs, ours = load(stored), load(fresh)
    except SafetensorError:  # damaged weights may be trained ones
        return True
    return any(
        name not in ours or not own.bfloat16().equal(ours[name].bfloat16()) for name, own in theirs.items()
    )


def _changes(folder: RunFolder, config: Config) -> dict[str, str]:
    """Returns a sentence for each changed key that a resume may not change."""
    before, now = _stored(with_stored_policies(folder, folder.config())), _stored(config)
    if before["model.dtype"] == "auto" and config.model.dtype == folder.description()["hardware"]["dtype"]:
        before["model.dtype"] = config.model.dtype
    free = tuple(f"{key}." for key in MAY_CHANGE)
    return {
        key: f"{key} was {before.get(key)!r}, now {now.get(key)!r}"
        for key in before | now
        if not f"{key}.".startswith(free) and before.get(key) != now.get(key)
    }


def level_order(config: Config) -> dict[str, Any]:
    """Returns what a comparison of two configurations needs beyond their dotted keys.

    That is the order of the levels, which seeds depend on, and one spelling of `algorithm.ratio`.
    """
    levels = {"env.levels": list(config.env.levels)} if config.env.levels else {}
    return levels | {"algorithm.ratio": old_ratio_name(config.algorithm.ratio)}


def _stored(config: Config) -> dict[str, Any]:
    return flatten(yaml.safe_load(dump_config(config))) | level_order(config)


def _refuse(folder: RunFolder, changes: list[str]) -> None:
    if changes:
        raise InputError(
            f"--resume cannot change how the run learns, but {'; '.join(changes)}. "
            f"Resume with {folder.path / 'config.yaml'} as the configuration."
        )


def _difference(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    found = [f"{path} is gone" for path in before if path not in now]
    for path, digest in now.items():
        if path not in before:
            found.append(f"{path} is new")
        elif digest != before[path]:
            on_hub = digest.startswith("revision ")
            found.append(f"{path} was at {before[path]}, now {digest}" if on_hub else f"{path} has changed")
    return ", ".join(found[:5]) + (f" and {len(found) - 5} more" if found[5:] else "")
