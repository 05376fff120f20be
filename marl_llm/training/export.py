"""Turns a run into a team to publish. It reads files only: no model and no environment is loaded."""

import glob
import json
import logging
import os
import shutil
from collections.abc import Mapping
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import psutil

from marl_llm.config.loading import dump_config
from marl_llm.errors import TrainingError
from marl_llm.policies.policy import model_of
from marl_llm.runs.folder import FORMAT_VERSION, RunFolder, check_new
from marl_llm.runs.model_card import model_card
from marl_llm.runs.redaction import is_path, redact, withheld_keys
from marl_llm.runs.steps import adapters_at
from marl_llm.runs.team_folder import TeamFolder
from marl_llm.training.fingerprints import revisions
from marl_llm.utils.files import sync
from marl_llm.utils.process import if_killed

log = logging.getLogger("marl_llm")


def export_team(run: str | PathLike[str], out: str | PathLike[str], step: int | str | None = None) -> Path:
    """Writes a run's adapters, configuration and model card to a folder that `load_team` opens.

    Args:
        run: the run's folder.
        out: a new or empty folder.
        step: the step of a kept checkpoint, or "best"; by default the latest.
    """
    folder = RunFolder.open(run)
    target = Path(out).expanduser()
    check_new(target)
    config = redact(folder.config())
    chosen, adapters, score = adapters_at(folder, step)
    description = {
        "format_version": FORMAT_VERSION,
        "policies": folder.policies(),
        "adapters": folder.description()["adapters"],
        "full": folder.description().get("full", []),
        "marl_llm": version("marl-llm"),
        "revisions": revisions(folder.inputs()),
        "step": chosen,
        "validation_success_rate": score,
    }
    models = {role: model_of(config, role) for role in folder.policies()}
    files = {
        TeamFolder.DESCRIPTION: json.dumps(description, indent=2).encode(),
        "config.yaml": dump_config(config).encode(),
        "README.md": model_card(config, models, description).encode(),
    }
    for policy in description["adapters"]:
        settings, weights = folder.files_of(policy)
        cleaned = _without_paths(json.loads(adapters[policy][settings]))
        files[f"adapters/{policy}/{settings}"] = json.dumps(cleaned, indent=2).encode()
        files[f"adapters/{policy}/{weights}"] = adapters[policy][weights]
    _write_folder(target, files)
    log.info("Exported %s.", "the adapters" if chosen is None else f"step {chosen}")
    if withheld := withheld_keys(config):
        log.info("Withheld, for whoever loads the team to supply: %s.", ", ".join(withheld))
    return target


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
