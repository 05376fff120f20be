"""The checks before a resume: which settings and files may differ from those that the run began with."""

import logging
from typing import Any

import yaml

from marl_llm.config.algorithm import old_ratio_name
from marl_llm.config.loading import dump_config, flatten, load_config
from marl_llm.config.placement import PLACEMENT
from marl_llm.config.privacy import describe_change, is_built_in
from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.policies.policy import folder_name
from marl_llm.runs.best import measure_of, note_new_measure
from marl_llm.runs.folder import Adapters, Fingerprints, RunFolder
from marl_llm.training.changed_files import (
    Changes,
    acceptance,
    check_accepted,
    compare,
    describe,
    holds_problems,
    is_accepted,
)
from marl_llm.training.fingerprints import CODE, READ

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
    "accept_changed",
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
    """Returns `config` with what an earlier release decided for the run, and its user never wrote.

    Release 0.1.0 gave roles with similar names one adapter. See also `with_earlier_defaults`.
    """
    stored = folder.policies()
    share = len(set(stored.values())) < len(stored) and stored == {role: folder_name(role) for role in stored}
    if share and config.policies == "per_role":
        config = load_config(config, {"policies": stored})
    is_earlier = folder.is_set_up and folder.config().env.read_as
    return with_earlier_defaults(config) if is_earlier else config


def with_earlier_defaults(config: Config) -> Config:
    """Returns `config` as releases up to 0.2.0 understood it, for the runs and sweeps that they began."""
    earlier = {
        "env.read_as": "0.2.0",
        "train.start_step": config.train.start_step or "last",
        "sampling.max_new_tokens": config.sampling.max_new_tokens or 16,
        "eval.samples": config.eval.samples if config.eval.temperature else 1,  # all were the same play
    }
    return load_config(config, earlier)


def check_inputs(folder: RunFolder, config: Config, inputs: Fingerprints) -> None:
    """Compares `inputs` with the run's files, and refuses changed weights, data and pictures.

    Once the run has trained, it also refuses code that does something else, and other files that the
    environment reads, unless that is accepted.
    """
    if not folder.is_set_up:
        return
    check_accepted(config)
    before = folder.inputs()
    if is_built_in(config.env.id):  # earlier releases compared its code, which an upgrade changes
        before.pop("env.id", None)
    # A file may have gained options for reading it, and with them the key `path`.
    now = {key.replace(".path", ""): files for key, files in inputs.items()} | inputs
    differing = compare(before, now)
    changes = _changes(folder, config)
    _refuse(folder, [text for key, text in changes.items() if key in differing or key not in before])
    if data := {key: text for key, text in differing.items() if _is_data(key)}:
        is_start = any(key.endswith(".start_from") for key in data)
        name_step = " name the step that it began from in train.start_step," if is_start else ""
        raise InputError(
            f"--resume needs the files that the run began with, but {describe(data)}. Put them back,"
            f"{name_step} or begin a new run from this one's adapters with train.start_from={folder.path}."
        )
    if folder.checkpoints():
        _check_rules(folder, config, differing)
    if differing:
        log.warning("%s. The run goes on with what is there now.", describe(differing))


def _check_rules(folder: RunFolder, config: Config, differing: Changes) -> None:
    """Refuses changed code, and changed files that the environment reads, unless they are accepted."""
    rules = {key: text for key, text in differing.items() if key.endswith((CODE, READ))}
    if refused := {key: text for key, text in rules.items() if not is_accepted(config, key)}:
        raise InputError(
            f"--resume: the run has trained with other code or files. {describe(refused)}. Put them back, or "
            f"go on with the new ones by adding {acceptance(refused)}."
        )
    if folder.best() and any(key.startswith("env.") for key in rules):
        note_new_measure(folder, changed_code=True)


def _is_data(key: str) -> bool:
    is_weights_or_chats = key.startswith(("model.", "roles.", "train.", "supervised.", "recipes."))
    return is_weights_or_chats or holds_problems(key)


def check_step(folder: RunFolder, config: Config, done: int) -> None:
    """Checks `train.steps` against the saved step `done`, and notes a changed schedule or `eval`."""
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
    if folder.best() and measure_of(before) != measure_of(config):
        note_new_measure(folder)
        log.info("eval has changed, so the contest for the best adapters begins anew at the next validation.")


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
    stored = with_stored_policies(folder, folder.config())
    if stored.env.read_as:  # its release guessed how to read files that now need options
        config = load_config(
            config, {"env": _without_new_options(stored.env.model_dump(), config.env.model_dump())}
        )
    before, now = _stored(stored), _stored(config)
    if before["model.dtype"] == "auto" and config.model.dtype == folder.description()["hardware"]["dtype"]:
        before["model.dtype"] = config.model.dtype
    free = tuple(f"{key}." for key in (*MAY_CHANGE, "train.start_step"))  # its weights are compared
    return {
        key: describe_change(key, before.get(key), now.get(key))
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


def _without_new_options(before: Any, now: Any) -> Any:
    """Returns `now` with a plain file name wherever `before` has one and `now` has `{path: ..., options}`."""
    if isinstance(before, str) and isinstance(now, dict) and "path" in now:
        return now["path"]
    if isinstance(before, dict) and isinstance(now, dict):
        return {key: _without_new_options(before.get(key), value) for key, value in now.items()}
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        return list(map(_without_new_options, before, now))
    return now
