"""A sweep's numbers: means over seeds with Student's t intervals, and differences paired by seed."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd
from scipy import stats

from marl_llm.ablation.store import Settings, Slot, SweepFolder
from marl_llm.ablation.tables import Report
from marl_llm.errors import InputError, suggest
from marl_llm.runs.reading import read_metrics

log = logging.getLogger("marl_llm")
Result = Mapping[str, Any]  # of one run's test, as `evaluate` gives it
COSTS = {"sampled_tokens": "train/spent_tokens", "seconds": "time/step"}
LEFT_OUT = ("failures", "unscored")  # episodes that a success rate does not count


class Estimate(NamedTuple):
    """A mean over seeds, with its 95% interval."""

    seeds: int
    mean: float | None
    ci95: list[float] | None


def estimate(values: Sequence[float], least: float, most: float) -> Estimate:
    """Returns the mean of `values` with Student's t interval. With one value, that is `least` to `most`."""
    if not values:
        return Estimate(0, None, None)
    mean = fmean(values)
    if len(values) == 1:
        return Estimate(1, mean, [least, most])
    half = float(stats.t.ppf(0.975, len(values) - 1) * pd.Series(values).sem())
    return Estimate(len(values), mean, [max(least, mean - half), min(most, mean + half)])


def read_results(folder: SweepFolder, baseline: str | None) -> tuple[Report, dict[str, list[pd.DataFrame]]]:
    """The report, and the metrics of each variant's finished runs."""
    contents = folder.contents()
    baseline = contents["baseline"] if baseline is None else baseline
    if baseline not in contents["variants"]:
        raise InputError(
            f"--baseline: there is no variant '{baseline}'. {suggest(baseline, contents['variants'])}"
        )
    rows: dict[str, list[dict[str, Any]]] = {}
    metrics: dict[str, list[pd.DataFrame]] = {}
    results: dict[str, dict[int, Result]] = defaultdict(dict)
    for name, variant in contents["variants"].items():
        rows[name] = []
        metrics[name] = []
        for seed in variant["seeds"]:
            slot = Slot(folder.path, name, seed)
            status, reason = slot.status(variant["settings"])
            row = {"variant": name, "seed": seed, "status": status, "reason": reason}
            if status == "finished":
                metrics[name].append(_with_costs(_whole_metrics(slot, variant["settings"])))
                results[name][seed] = slot.record()["result"]
                row |= _measures(results[name][seed], metrics[name][-1], variant["settings"])
            rows[name].append(row)
    variants = {
        name: _summary(own, results[name], None if name == baseline else results[baseline])
        for name, own in rows.items()
    }
    runs = pd.DataFrame([row for own in rows.values() for row in own])
    return Report(folder.path, baseline, variants, runs), metrics


def _whole_metrics(slot: Slot, settings: Settings) -> pd.DataFrame:
    """Returns a finished run's metrics, or none if some are lost: its costs would look too low."""
    try:
        rows = read_metrics(slot.run)
    except InputError as error:
        log.warning("%s", error)
        rows = []
    tested = slot.record()["result"].get("settings", {}).get("step") or 0
    last = max(tested, *slot.run.checkpoints(), len(rows), min(settings.get("train.steps", 0), 1))
    if [row["step"] for row in rows] == list(range(1, last + 1)):
        return pd.DataFrame(rows)
    log.warning(
        "%s is missing or lacks steps, so its variant has no tokens, minutes or curve.", slot.run.metrics
    )
    return pd.DataFrame()


def _with_costs(metrics: pd.DataFrame) -> pd.DataFrame:
    """Adds each step's tokens, including those that recipes imitate or sample for a search."""
    if (so_far := metrics.get("train/tokens_so_far")) is None:
        return metrics
    return metrics.assign(**{COSTS["sampled_tokens"]: so_far - so_far.shift(fill_value=0)})


def _measures(result: Result, metrics: pd.DataFrame, settings: Settings) -> dict[str, Any]:
    costs = {name: float(metrics[tag].sum()) if tag in metrics else 0.0 for name, tag in COSTS.items()}
    costs = {"steps": len(metrics), **costs}
    return {
        **{key: result[key] for key in ("success_rate", "episodes", "mean_turns")},
        **dict(zip(("ci95_low", "ci95_high"), result["ci95"], strict=True)),
        **_rates(result),
        "tested_step": result.get("settings", {}).get("step"),
        "trained_problems": result.get("trained_problems", 0),
        **{key: result.get(key, 0) for key in LEFT_OUT},
        **{
            f"{key}/{name}": value
            for name, own in result.get("problems", {}).items()
            for key, value in _rates(own).items()
        },
        **{
            f"{key}/{role}": value
            for role, own in result.get("roles", {}).items()
            for key, value in own.items()
            if result.get("game")
        },
        **(dict.fromkeys(costs) if metrics.empty and settings.get("train.steps") else costs),
    }


def _rates(result: Result) -> dict[str, float]:
    """Success, and with several samples of each problem also pass@k and the majority's success."""
    return {
        **{key: result[key] for key in ("success_rate", "majority_success_rate") if key in result},
        **{f"pass_at_{k}": rate for k, rate in result.get("pass_at", {}).items() if k != "1"},
    }


def _summary(
    rows: list[dict[str, Any]], results: Mapping[int, Result], baseline: Mapping[int, Result] | None
) -> dict[str, Any]:
    finished = [row for row in rows if row["seed"] in results]
    costs = {name: [row[name] for row in finished] for name in COSTS}
    difference = None
    if baseline is not None:
        paired = [
            results[seed]["success_rate"] - theirs["success_rate"]
            for seed, theirs in baseline.items()
            if seed in results
        ]
        difference = estimate(paired, -1.0, 1.0)._asdict()
    benchmarks: dict[str, dict[int, Result]] = defaultdict(dict)
    for seed, result in results.items():
        for name, own in result.get("problems", {}).items():
            benchmarks[name][seed] = own
    return {
        **_over_seeds(results),
        "difference": difference,
        **{name: fmean(own) if own and None not in own else None for name, own in costs.items()},
        "game": any(result.get("game") for result in results.values()),
        "roles": _roles(list(results.values())),
        "benchmarks": {name: _over_seeds(own) for name, own in benchmarks.items()},
        "earlier_steps": {
            str(row["seed"]): row["tested_step"]
            for row in finished
            if row["tested_step"] and row["steps"] and row["tested_step"] < row["steps"]
        },
        "trained_problems": max((row["trained_problems"] for row in finished), default=0),
        "without_result": [
            {key: row[key] for key in ("seed", "status", "reason")}
            for row in rows
            if row["seed"] not in results
        ],
    }


def _roles(results: Sequence[Result]) -> dict[str, dict[str, float]]:
    """Each role's figures as means over seeds. A seed without rates is one in which all games were drawn."""
    by_role: dict[str, list[Mapping[str, float]]] = defaultdict(list)
    for result in results:
        for role, own in result.get("roles", {}).items():
            by_role[role].append(own)
    drawn = {"reward": 0.0, "win_rate": 0.0, "draw_rate": 1.0, "forfeit_rate": 0.0}
    return {
        role: {
            key: fmean(own.get(key, drawn[key]) for own in seeds)
            for key in drawn
            if any(key in own for own in seeds)
        }
        for role, seeds in by_role.items()
    }


def _over_seeds(results: Mapping[int, Result]) -> dict[str, Any]:
    own = estimate([result["success_rate"] for result in results.values()], 0.0, 1.0)
    sized = [result for result in results.values() if result.get("problems_available")]
    fewest = min(sized, key=lambda result: result["problems_scored"], default={})
    return {
        "seeds": own.seeds,
        "success_rate": own.mean,
        "ci95": own.ci95,
        "by_seed": {str(seed): result["success_rate"] for seed, result in results.items()},
        **{key: sum(result.get(key, 0) for result in results.values()) for key in LEFT_OUT},
        **{key: fewest.get(key) for key in ("problems_scored", "problems_available")},
    }
