"""A sweep's numbers: means over seeds with Student's intervals, and differences paired by seed."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd

from marl_llm.ablation.store import Settings, Slot, SweepFolder
from marl_llm.ablation.tables import Report
from marl_llm.errors import InputError, suggest
from marl_llm.runs.best import mean_with_interval
from marl_llm.runs.folder import read_metrics

log = logging.getLogger("marl_llm")
Result = Mapping[str, Any]  # of one run's test, as `evaluate` gives it
BySeed = Mapping[int, Result]
Row = dict[str, Any]  # of `runs.csv`
Metrics = dict[str, list[pd.DataFrame]]  # by variant, those of each finished run

COSTS = {"sampled_tokens": "train/spent_tokens", "seconds": "time/step"}
LEFT_OUT = ("failures", "unscored")  # episodes that a success rate does not count
_STANDING = ("seed", "status", "reason")
# The figures of a role in a seed that has no rates.
_ALL_DRAWN = {"reward": 0.0, "win_rate": 0.0, "draw_rate": 1.0, "forfeit_rate": 0.0}


class Estimate(NamedTuple):
    """A mean over seeds, with its 95% interval."""

    seeds: int
    mean: float | None
    ci95: list[float] | None


def estimate(values: Sequence[float], least: float, most: float) -> Estimate:
    """Returns the mean of `values` with its interval, which one value leaves `least` to `most`."""
    if not values:
        return Estimate(0, None, None)
    mean, interval = mean_with_interval(values)
    low, high = interval or (least, most)
    return Estimate(len(values), mean, [max(least, low), min(most, high)])


def read_results(folder: SweepFolder, baseline: str | None) -> tuple[Report, Metrics]:
    """Returns the report, and the metrics of each variant's finished runs."""
    contents = folder.contents()
    listed = contents["variants"]
    baseline = contents["baseline"] if baseline is None else baseline
    if baseline not in listed:
        raise InputError(f"--baseline: there is no variant '{baseline}'. {suggest(baseline, listed)}")
    rows: dict[str, list[Row]] = {name: [] for name in listed}
    metrics: Metrics = {name: [] for name in listed}
    results: dict[str, dict[int, Result]] = {name: {} for name in listed}
    for slot in folder.slots():
        name, settings = slot.variant, listed[slot.variant]["settings"]
        status, reason = slot.status(settings)
        row = {"variant": name, "seed": slot.seed, "status": status, "reason": reason}
        if status == "finished":
            result = slot.record()["result"]
            logged = _with_costs(_whole_metrics(slot, settings, result))
            results[name][slot.seed] = result
            metrics[name].append(logged)
            row |= _measures(result) | _costs(logged, settings)
        rows[name].append(row)
    variants = {
        name: _summary(rows[name], results[name], None if name == baseline else results[baseline])
        for name in listed
    }
    runs = pd.DataFrame([row for name in listed for row in rows[name]])
    return Report(folder.path, baseline, variants, runs), metrics


def _whole_metrics(slot: Slot, settings: Settings, result: Result) -> pd.DataFrame:
    """Returns a finished run's metrics, or none if some are lost: its costs would look too low."""
    try:
        rows = read_metrics(slot.run)
    except InputError as error:
        log.warning("%s", error)
        rows = []
    # A budget of tokens may end a run before `train.steps`, but not before its first step.
    fewest = min(settings.get("train.steps", 0), 1)
    last = max(fewest, len(rows), result["settings"]["step"] or 0, *slot.run.checkpoints())
    if [row["step"] for row in rows] == list(range(1, last + 1)):
        return pd.DataFrame(rows)
    consequence = "its variant has no tokens, minutes or curve"
    log.warning("%s is missing or lacks steps, so %s.", slot.run.metrics, consequence)
    return pd.DataFrame()


def _with_costs(metrics: pd.DataFrame) -> pd.DataFrame:
    """Adds each step's tokens, including those that recipes imitate or sample for a search."""
    so_far = metrics.get("train/tokens_so_far")
    if so_far is None:
        return metrics
    return metrics.assign(**{COSTS["sampled_tokens"]: so_far - so_far.shift(fill_value=0)})


def _measures(result: Result) -> Row:
    """Returns the columns of `runs.csv` that come from a run's test."""
    row = {key: result[key] for key in ("success_rate", "episodes", "mean_turns")}
    row["ci95_low"], row["ci95_high"] = result["ci95"]
    row |= _rates(result)
    row["tested_step"] = result["settings"]["step"]
    row |= {key: result[key] for key in ("trained_problems", *LEFT_OUT)}
    for name, benchmark in result.get("problems", {}).items():
        row |= {f"{key}/{name}": rate for key, rate in _rates(benchmark).items()}
    if result["game"]:
        for role, figures in result["roles"].items():
            row |= {f"{key}/{role}": value for key, value in figures.items()}
    return row


def _costs(metrics: pd.DataFrame, settings: Settings) -> Row:
    """Returns a run's steps, tokens and seconds, which are None if its metrics are lost."""
    costs: Row = {"steps": len(metrics)}
    for name, tag in COSTS.items():
        costs[name] = float(metrics[tag].sum()) if tag in metrics else 0.0
    is_lost = metrics.empty and settings.get("train.steps")
    return dict.fromkeys(costs) if is_lost else costs


def _rates(result: Result) -> dict[str, float]:
    """Returns success, and with several samples also pass@k and the majority's success."""
    rates = {key: result[key] for key in ("success_rate", "majority_success_rate") if key in result}
    pass_at = result.get("pass_at", {})
    return rates | {f"pass_at_{k}": rate for k, rate in pass_at.items() if k != "1"}


def _summary(rows: list[Row], results: BySeed, baseline: BySeed | None) -> dict[str, Any]:
    finished = [row for row in rows if row["seed"] in results]
    unfinished = [row for row in rows if row["seed"] not in results]
    mean_costs = {}
    for name in COSTS:
        costs = [row[name] for row in finished]
        mean_costs[name] = fmean(costs) if costs and None not in costs else None
    benchmarks: dict[str, dict[int, Result]] = defaultdict(dict)
    for seed, result in results.items():
        for name, benchmark in result.get("problems", {}).items():
            benchmarks[name][seed] = benchmark
    return {
        **_over_seeds(results),
        "difference": None if baseline is None else _difference(results, baseline)._asdict(),
        **mean_costs,
        "game": any(result["game"] for result in results.values()),
        "roles": _roles(list(results.values())),
        "benchmarks": {name: _over_seeds(by_seed) for name, by_seed in benchmarks.items()},
        "earlier_steps": {
            str(row["seed"]): row["tested_step"]
            for row in finished
            if row["tested_step"] and row["steps"] and row["tested_step"] < row["steps"]
        },
        "trained_problems": max((row["trained_problems"] for row in finished), default=0),
        "without_result": [{key: row[key] for key in _STANDING} for row in unfinished],
    }


def _difference(results: BySeed, baseline: BySeed) -> Estimate:
    """Returns the gain in success over `baseline`, paired by seed."""
    seeds = [seed for seed in baseline if seed in results]
    gains = [results[seed]["success_rate"] - baseline[seed]["success_rate"] for seed in seeds]
    return estimate(gains, -1.0, 1.0)


def _roles(results: Sequence[Result]) -> dict[str, dict[str, float]]:
    by_role: dict[str, list[Mapping[str, float]]] = defaultdict(list)
    for result in results:
        for role, figures in result["roles"].items():
            by_role[role].append(figures)
    means = {}
    for role, by_seed in by_role.items():
        keys = [key for key in _ALL_DRAWN if any(key in figures for figures in by_seed)]
        filled = [{**_ALL_DRAWN, **figures} for figures in by_seed]
        means[role] = {key: fmean(figures[key] for figures in filled) for key in keys}
    return means


def _over_seeds(results: BySeed) -> dict[str, Any]:
    success = estimate([result["success_rate"] for result in results.values()], 0.0, 1.0)
    sized = [result for result in results.values() if result.get("problems_available")]
    fewest = min(sized, key=lambda result: result["problems_scored"], default={})
    return {
        "seeds": success.seeds,
        "success_rate": success.mean,
        "ci95": success.ci95,
        "by_seed": {str(seed): result["success_rate"] for seed, result in results.items()},
        **{key: sum(result[key] for result in results.values()) for key in LEFT_OUT},
        **{key: fewest.get(key) for key in ("problems_scored", "problems_available")},
    }
