"""Turns a run into a team to publish. It reads files only: no model and no environment is loaded."""

import json
import logging
import os
import shutil
from collections.abc import Mapping
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from marl_llm.config import dump_config
from marl_llm.errors import InputError, TrainingError
from marl_llm.policies import model_of
from marl_llm.runs.files import sync
from marl_llm.runs.fingerprints import revisions
from marl_llm.runs.folder import FORMAT_VERSION, Adapters, RunFolder, check_new
from marl_llm.runs.model_card import model_card
from marl_llm.runs.team_folder import TeamFolder
from marl_llm.runs.withholding import is_path, publishable, withheld_keys

log = logging.getLogger("marl_llm")


def export_team(run: str | PathLike[str], out: str | PathLike[str], step: int | str | None = None) -> Path:
    """`step` is that of a kept checkpoint, or "best"; by default the latest."""
    folder, target = RunFolder.open(run), Path(out).expanduser()
    check_new(target)
    config = publishable(folder.config())
    chosen, adapters, score = _choose(folder, None if step is None else str(step).strip().lower())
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


def _choose(folder: RunFolder, step: str | None) -> tuple[int | None, Adapters, float | None]:
    """The step, its adapters, and its score on validation."""
    if not (step in (None, "best") or (str(step).isdecimal() and len(str(step)) < 20)):
        raise InputError(f"--step: give 'best' or the number of a step, not {step!r:.60}.")

    # These import torch and pandas, so bad input is refused first.
    from marl_llm.runs.checkpoints import SCORE, newest_sound
    from marl_llm.runs.reading import read_metrics

    def listing() -> dict[int, Path]:
        if step is None or step == "best":
            return folder.best() if step else folder.checkpoints()
        kept = folder.best() | folder.checkpoints()
        return {number: path for number, path in kept.items() if number == int(step)}

    # A checkpoint comes first: it holds all policies at one step, even while the run saves the next.
    if found := newest_sound(listing):
        scores = {row["step"]: row.get(SCORE) for row in read_metrics(folder)}
        return found.step, found.adapters, scores.get(found.step, found.score)
    if step == "best":
        raise InputError(
            f"--step best: {folder.path} has no adapters from a validation. Leave --step out, or train with "
            "eval.every above 0."
        )
    if step is not None:
        kept = sorted((folder.best() | folder.checkpoints()).keys() - {int(step)})
        advice = f"Choose from: {', '.join(map(str, kept))}." if kept else "Leave --step out."
        raise InputError(f"--step {step}: {folder.path} keeps no sound checkpoint of that step. {advice}")
    adapters = folder.read_adapters()
    if found := newest_sound(listing):  # the first was saved meanwhile
        return found.step, found.adapters, None
    log.warning("%s has no checkpoint, so its adapters may be as they were before training.", folder.path)
    return None, adapters, None


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    return None if is_path(value) else value


def _write_folder(target: Path, files: Mapping[str, bytes]) -> None:
    target = target.resolve()
    partial = target.with_name(f".{target.name[:100]}.{os.getpid()}.exporting")
    try:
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
