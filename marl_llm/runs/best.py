"""Compares scores: their intervals, and which validation is the best beyond noise."""

import contextlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.runs import migrate
from marl_llm.runs.folder import RunFolder, read_metrics
from marl_llm.types import is_measure
from marl_llm.utils.files import write_atomically, writing

log = logging.getLogger("marl_llm")
SCORE = "eval/success_rate"
REWARD = "eval/reward"
PROBLEMS = "eval/problems_scored"
_ROUNDING = 1e-9
_FALSE_ALARMS = 0.05  # the chance that noise alone makes the last step look worse than the best
# Scores compete only if they were measured with the same values of these keys of `eval`.
_MEASURE = {"episodes", "samples", "seed", "temperature", "top_p", "top_k", "best_by"}

Row = dict[str, Any]  # of `metrics.jsonl`


class Change(NamedTuple):
    """How the metric that ranks a run's validations went from one of them to another."""

    tag: str
    before: float
    after: float
    direction: int  # 1 for better and -1 for worse, beyond noise; else 0


def mean_with_interval(values: Sequence[float]) -> tuple[float, list[float] | None]:
    """Returns the mean of `values`, with Student's 95% interval if there are several."""
    mean = fmean(values)
    if len(values) < 2:
        return mean, None
    half_width = t_quantile(len(values) - 1, 0.975) * standard_error(values)
    return mean, [mean - half_width, mean + half_width]


def bounded(interval: list[float] | None, is_rate: bool, lowest: float = 0.0) -> list[float] | None:
    """Cuts off the `interval` of a rate at 1 and at `lowest`, which is -1 for a difference of rates."""
    return [max(lowest, interval[0]), min(1.0, interval[1])] if interval and is_rate else interval


def interval_over_problems(result: Mapping[str, Any], measure: str) -> list[float] | None:
    """Returns the 95% interval of `measure` in one test's `result`; None if it has too few values."""
    if measure == "success_rate":
        return result.get("ci95")
    values = [problem[measure] for problem in result["by_problem"].values() if measure in problem]
    return mean_with_interval(values)[1] if values else None


def standard_error(values: Sequence[float]) -> float:
    return stdev(values) / len(values) ** 0.5


def t_quantile(degrees_of_freedom: int, probability: float) -> float:
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(degrees_of_freedom, probability))


def ranking(best_by: str) -> tuple[str, int]:
    """Returns the tag that `eval.best_by` names, and its sign: -1 if lower is better."""
    name = best_by.removeprefix("-").removeprefix("eval/")
    return SCORE if name == "auto" else f"eval/{name}", -1 if best_by.startswith("-") else 1


def error_tag(tag: str) -> str:
    """Returns the tag of the standard error of the validation metric `tag`."""
    return tag.replace("eval/", "eval/stderr/", 1)


def reports_success(metrics: Sequence[Mapping[str, Any]]) -> bool:
    """Whether a run has had any success. Some environments only pay rewards."""
    return any(row.get(SCORE) or row.get("train/success_rate") for row in metrics)


def has_succeeded(folder: RunFolder) -> bool:
    """`reports_success` for all that a run has stored, or for what an exported team says of it."""
    rows = [read_untrained(folder) or {}]
    with contextlib.suppress(InputError):  # whoever needs the metrics will name the damage
        rows += read_metrics(folder)
    return reports_success(rows) or folder.description().get("validation_success_rate") is not None


def leading_measure(best_by: str, has_success: bool) -> str:
    """Returns the measure that comes first wherever a run's results are shown."""
    name = ranking(best_by)[0].removeprefix("eval/")
    if is_measure(name) and name != "success_rate":
        return name
    return "success_rate" if has_success else "reward"


class Leader:
    """Tells a run's leading measure while it trains: the reward, until the run has had a success."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._succeeded = False

    def after(self, metrics: Mapping[str, float]) -> str:
        """Returns the measure, given the latest step's `metrics`."""
        best_by, succeeded_before = self._stored
        self._succeeded = self._succeeded or succeeded_before or reports_success([metrics])
        return leading_measure(best_by, self._succeeded)

    @cached_property
    def _stored(self) -> tuple[str, bool]:
        """Read late, since the folder need not exist before the first step."""
        return self._folder.config().eval.best_by, has_succeeded(self._folder)


def measure_label(measure: str) -> str:
    return "success" if measure == "success_rate" else measure.removeprefix("info/")


def measure_value(measure: str, value: float) -> str:
    return format(value, ".1%" if measure == "success_rate" else "z.3f")


def measure_text(measure: str, value: float) -> str:
    """Returns a value of `measure` as in "success 43.0%" or "f1 0.431"."""
    return f"{measure_label(measure)} {measure_value(measure, value)}"


def measure_of(config: Config) -> dict[str, Any]:
    """Returns the settings that decide what a validation scores."""
    return config.eval.model_dump(include=_MEASURE)


def note_new_measure(folder: RunFolder, changed_code: bool = False) -> None:
    """Notes, before a resume changes it, how the best adapters so far were scored.

    They stay the best until the next validation, which calls `retire_outdated`.
    """
    measure = _scored_with(folder) | ({"changed_code": True} if changed_code else {})
    write_atomically(_note(folder), json.dumps(measure).encode())
    if changed_code and (untrained := read_untrained(folder)):
        write_untrained(folder, untrained, measure)


def write_untrained(folder: RunFolder, metrics: Mapping[str, float], measure: Mapping[str, Any]) -> None:
    """Stores the `metrics` of the validation before the first step, and how it was scored."""
    finite = {tag: value for tag, value in metrics.items() if math.isfinite(value)}
    record = {"measure": measure, "metrics": {"step": 0, **finite}}
    write_atomically(folder.untrained, json.dumps(record, indent=2).encode())


def read_untrained(folder: RunFolder, measure: Mapping[str, Any] | None = None) -> Row | None:
    """Returns the validation before the first step, as a row of step 0.

    It is None if the run has none, or if a `measure` is given and it was scored with another.
    """
    try:
        record = json.loads(folder.untrained.read_bytes())
        return dict(record["metrics"]) if measure in (None, record["measure"]) else None
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        log.warning("%s is damaged (%s), and is passed over.", folder.untrained, error)
        return None


def retire_outdated(folder: RunFolder) -> None:
    """Takes the best adapters out of the contest if validation now scores in another way."""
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
    """Says how validation fell from `best_step` to `last_step`; None if noise explains it."""
    validations = {row["step"]: row for row in metrics if SCORE in row and row["step"] <= last_step}
    if best_step not in validations or best_step == max(validations):
        return None
    best, latest = validations[best_step], validations[max(validations)]
    best_by = ranked_by(_scored_with(folder)["best_by"], metrics)
    fall = change(folder, best_by, best, latest, len(validations))
    if not fall or fall.direction >= 0:
        return None
    return f"{fall.tag} went from {fall.before:.3g} there to {fall.after:.3g} at step {latest['step']}"


def ranked_by(best_by: str, metrics: Sequence[Row]) -> str:
    """Returns `eval.best_by`, with the reward in place of a success that a run has never had."""
    tag, _ = ranking(best_by)
    if tag == SCORE and not reports_success(metrics):
        return best_by.replace("success_rate", "reward")
    return best_by


def change(folder: RunFolder, best_by: str, before: Row, after: Row, tries: int) -> Change | None:
    """Compares two validations, as one of `tries` comparisons. None if either lacks the metric."""
    tag, sign = ranking(best_by)
    if before.get(tag) is None or after.get(tag) is None:
        return None
    gain = sign * (after[tag] - before[tag])
    is_noise = abs(gain) <= _noise(folder, tag, before, after, tries)
    return Change(tag, before[tag], after[tag], 0 if is_noise else int(math.copysign(1, gain)))


def _noise(folder: RunFolder, tag: str, before: Row, after: Row, tries: int) -> float:
    """The largest difference in `tag` that Student's t test puts down to chance."""
    rows = [migrate.validation_row(row, partial(_problems_played, folder, row)) for row in (before, after)]
    counts = [row[PROBLEMS] for row in rows]
    if min(counts) < 2:
        return math.inf
    variance = sum(_variance(row, tag) for row in rows)
    # The best is the luckiest of all validations, so the bar rises with the number of tries.
    bar = t_quantile(sum(counts) - 2, 1 - _FALSE_ALARMS / tries)
    return bar * math.sqrt(variance) + _ROUNDING


def _variance(row: Row, tag: str) -> float:
    """The variance of a validation's mean of `tag`."""
    variance = row.get(error_tag(tag), math.inf) ** 2
    if tag.endswith("_rate"):  # even 0% and 100% are uncertain by about one problem
        variance += 1 / row[PROBLEMS] ** 2
    return variance


def _problems_played(folder: RunFolder, row: Row) -> int:
    from marl_llm.runs.rollouts import read_rows  # imports pyarrow

    episodes = folder.evaluation(f"step-{row['step']:06d}-validation")
    return len(read_rows([episodes], ["seed"], {})["seed"].unique())


def _note(folder: RunFolder) -> Path:
    return folder.path / "best" / "scored_with.json"


def _scored_with(folder: RunFolder) -> dict[str, Any]:
    """The `measure_of` the best adapters' validation."""
    note = _note(folder)
    return json.loads(note.read_bytes()) if note.exists() else measure_of(folder.config())
