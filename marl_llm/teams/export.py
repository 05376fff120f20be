"""Turns a run into a team to publish. It reads files only: no model and no environment is loaded."""

import glob
import json
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import psutil

from marl_llm.config.loading import dump_config
from marl_llm.config.schema import Config
from marl_llm.errors import TrainingError
from marl_llm.policies.policy import is_frozen, model_of
from marl_llm.runs.best import REWARD, SCORE, reports_success
from marl_llm.runs.folder import FORMAT_VERSION, RunFolder, check_new
from marl_llm.runs.redaction import for_publishing, is_path, withheld_keys
from marl_llm.runs.steps import Step, adapters_at, checked_step, step_name
from marl_llm.runs.team_folder import TeamFolder, model_card
from marl_llm.training.changed_files import changed_models, changed_problems, check_accepted, refuse_changes
from marl_llm.training.fingerprints import model_key, revisions, weight_digests
from marl_llm.utils.files import sync
from marl_llm.utils.process import if_killed

log = logging.getLogger("marl_llm")


def export_team(
    run: str | PathLike[str], out: str | PathLike[str], step: Step = None, accept_changed: Sequence[str] = ()
) -> Path:
    """Writes a run's adapters, configuration and model card to a folder that `load_team` opens.

    Args:
        run: the run's folder.
        out: a new or empty folder.
        step: "last", "best" or the step of a kept checkpoint. By default the last, unless validation shows
            it worse than the best beyond noise.
        accept_changed: the keys whose files may differ from those in training.
    """
    folder = RunFolder.open(run)
    target = Path(out).expanduser()
    check_new(target)
    step = checked_step(step)
    stored = folder.config({"accept_changed": list(accept_changed)})
    check_accepted(stored)
    changes = changed_models(folder, stored) | changed_problems(folder, stored, with_code=False)
    refuse_changes(folder, stored, changes, option="--accept-changed")
    config = for_publishing(folder.config())
    chosen, adapters = adapters_at(folder, step)
    inputs = folder.inputs()
    model_keys = dict.fromkeys(model_key(stored, role) for role in folder.policies())
    description = {
        "format_version": FORMAT_VERSION,
        "policies": folder.policies(),
        "adapters": folder.description()["adapters"],
        "full": folder.description().get("full", []),
        "marl_llm": version("marl-llm"),
        "revisions": revisions(inputs),
        "weights": {key: weight_digests(inputs.get(key, {})) for key in model_keys},
        "step": chosen,
        **_validation(folder, stored, chosen),
    }
    models = {role: model_of(config, role) for role in folder.policies()}
    files = {
        TeamFolder.DESCRIPTION: json.dumps(description, indent=2).encode(),
        "config.yaml": dump_config(config).encode(),
        "README.md": model_card(config, models, description).encode(),
        folder.trained.name: _trained_hashes(folder, chosen),
    }
    for policy in description["adapters"]:
        settings, weights = folder.files_of(policy)
        cleaned = _without_paths(json.loads(adapters[policy][settings]))
        files[f"adapters/{policy}/{settings}"] = json.dumps(cleaned, indent=2).encode()
        files[f"adapters/{policy}/{weights}"] = adapters[policy][weights]
    _write_folder(target, files)
    log.info("Exported %s.", step_name(chosen))
    if withheld := withheld_keys(config):
        log.info("Withheld, for whoever loads the team to supply: %s.", ", ".join(withheld))
    return target


def _validation(folder: RunFolder, config: Config, step: int | None) -> dict[str, float | None]:
    """The figures of `step` on validation. A run that never reported a success has no success rate."""
    # These import pandas.
    from marl_llm.runs.reading import RunRecords, read_metrics
    from marl_llm.runs.viewer.outcomes import is_game

    metrics = read_metrics(folder)
    row = next((row for row in metrics if row["step"] == step), {})
    has_frozen = any(is_frozen(config, role) for role in folder.policies())
    plays_itself = is_game(RunRecords(folder.path)) and not has_frozen
    return {
        "validation_success_rate": row.get(SCORE) if reports_success(metrics) else None,
        # Where trained roles play each other, their mean return says nothing of how well.
        "validation_reward": None if plays_itself else row.get(REWARD),
    }


def _trained_hashes(folder: RunFolder, step: int | None) -> bytes:
    """What the run trained on, without any text, so that no test of the team counts it."""
    from marl_llm.runs.trained import TrainedProblems  # imports torch

    trained = TrainedProblems()
    trained.add_run(folder, until=step)
    return trained.as_file(with_text=False)


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    return None if is_path(value) else value


def _write_folder(target: Path, files: Mapping[str, bytes]) -> None:
    """Writes all of `files` to `target`, or none of them."""
    target = target.resolve()
    stem = f".{target.name[:60]}"
    partial = target.with_name(f"{stem}.{os.getpid()}.exporting")
    for left in target.parent.glob(f"{glob.escape(stem)}.*.exporting"):  # after a power cut, say
        if (owner := left.name.split(".")[-2]).isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(left, ignore_errors=True)
    try:
        with if_killed("rm", "-rf", "--", partial):
            for name, content in files.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                (partial / name).write_bytes(content)
                sync(partial / name)
            partial.rename(target)  # which fails unless the target is absent or empty
    except OSError as error:
        raise TrainingError(
            f"Cannot write {target}: {error.strerror or error}. Nothing was exported."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
