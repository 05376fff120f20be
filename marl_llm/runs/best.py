"""How validations are compared: which metric ranks them, and whether a difference is beyond noise."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from marl_llm.config.schema import Config
from marl_llm.runs.folder import RunFolder
from marl_llm.utils.files import write_atomically, writing

SCORE = "eval/success_rate"
REWARD = "eval/reward"
PROBLEMS = "eval/problems_scored"
_ROUNDING = 1e-9
_FALSE_ALARMS = 0.05  # the chance that noise alone makes the last step look worse than the best
# Scores compete only if they were measured with the same values of these keys of `eval`.
_MEASURE = {"episodes", "samples", "seed", "temperature", "top_p", "top_k", "best_by"}

Row = Mapping[str, Any]  # of `metrics.jsonl`


def ranking(best_by: str) -> tuple[str, int]:
    """Returns the tag of the metric that `eval.best_by` names, with -1 if lower is better and else 1."""
    name = best_by.removeprefix("-").removeprefix("eval/")
    return f"eval/{name}", -1 if best_by.startswith("-") else 1


def error_tag(tag: str) -> str:
    """Returns the tag under which the standard error of the validation metric `tag` is logged."""
    return tag.replace("eval/", "eval/stderr/", 1)


def reports_success(metrics: Sequence[Row]) -> bool:
    """Whether a run with these `metrics` has had any success. Some environments only pay rewards."""
    return any(row.get(SCORE) or row.get("train/success_rate") for row in metrics)


def measure_of(config: Config) -> dict[str, Any]:
    """Returns the settings that decide what a validation scores."""
    return config.eval.model_dump(include=_MEASURE)


def note_new_measure(folder: RunFolder, changed_code: bool = False) -> None:
    """Notes, before a resume changes it, how the best adapters so far were scored.

    They stay the best until the next validation, which calls `retire_outdated`.
    """
    measure = _scored_with(folder) | ({"changed_code": True} if changed_code else {})
    write_atomically(_note(folder), json.dumps(measure).encode())


def retire_outdated(folder: RunFolder) -> None:
    """Takes the best adapters out of the contest if they were scored otherwise than validation now scores."""
    if _note(folder).exists():
        if _scored_with(folder) != measure_of(folder.config()):
            retire(folder)
        _note(folder).unlink()


def retire(folder: RunFolder) -> None:
    """Moves the best adapters to where only `--step N` finds them."""
    for step, path in folder.best().items():
        target = folder.checkpoint(step, "best/earlier")
        with writing(target):
            target.parent.mkdir(exist_ok=True)
            path.rename(target)


def decline(folder: RunFolder, metrics: Sequence[Row], best_step: int, last_step: int) -> str | None:
    """Describes how validation fell from `best_step` to `last_step`; None if noise can explain it."""
    validations = {row["step"]: row for row in metrics if SCORE in row and row["step"] <= last_step}
    if best_step not in validations or best_step == max(validations):
        return None
    best, latest = validations[best_step], validations[max(validations)]
    tag, sign = ranking(_scored_with(folder)["best_by"])
    if tag == SCORE and not reports_success(metrics):
        tag = REWARD
    if best.get(tag) is None or latest.get(tag) is None:
        return None
    fall = sign * (best[tag] - latest[tag])
    if fall <= _noise(folder, tag, best, latest, len(validations)):
        return None
    return f"{tag} went from {best[tag]:.3g} there to {latest[tag]:.3g} at step {latest['step']}"


def _noise(folder: RunFolder, tag: str, best: Row, latest: Row, validations: int) -> float:
    """The largest difference in `tag` that Student's t test puts down to chance."""
    from scipy.special import stdtrit

    counts = [_problems_scored(folder, row) for row in (best, latest)]
    if min(counts) < 2:
        return math.inf
    variance = _variance(best, tag, counts[0]) + _variance(latest, tag, counts[1])
    # The best is the luckiest of all validations, so the bar rises with their number.
    bar = stdtrit(sum(counts) - 2, 1 - _FALSE_ALARMS / validations)
    return bar * math.sqrt(variance) + _ROUNDING


def _variance(row: Row, tag: str, problems: int) -> float:
    """Of a validation's mean. Runs of 0.2.0 logged no standard error, but that of a rate follows from it."""
    error = row.get(error_tag(tag))
    if not tag.endswith("_rate"):
        return math.inf if error is None else error**2
    variance = row[tag] * (1 - row[tag]) / (problems - 1) if error is None else error**2
    return variance + 1 / problems**2  # even 0% and 100% are uncertain by about one problem


def _problems_scored(folder: RunFolder, row: Row) -> int:
    if PROBLEMS in row:
        return row[PROBLEMS]
    from marl_llm.runs.rollouts import read_rows  # imports pyarrow

    episodes = folder.evaluation(f"step-{row['step']:06d}-validation")
    return len(read_rows([episodes], ["seed"], {})["seed"].unique())


def _note(folder: RunFolder) -> Path:
    return folder.path / "best" / "scored_with.json"


def _scored_with(folder: RunFolder) -> dict[str, Any]:
    """The `measure_of` the best adapters' validation."""
    note = _note(folder)
    return json.loads(note.read_bytes()) if note.exists() else measure_of(folder.config())
