"""A sweep's numbers: means over seeds with Student's t intervals, and differences paired by seed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd
from scipy import stats

from marl_llm.ablation import tables
from marl_llm.ablation.store import Slot, SweepFolder
from marl_llm.errors import InputError, suggest
from marl_llm.runs.reading import read_metrics

COSTS = {"sampled_tokens": "train/spent_tokens", "seconds": "time/step"}


class Estimate(NamedTuple):
    seeds: int
    mean: float | None
    ci95: list[float] | None


def estimate(values: Sequence[float], least: float, most: float) -> Estimate:
    """One seed says nothing of the spread, so its interval is all that the value can be."""
    if not values:
        return Estimate(0, None, None)
    mean = fmean(values)
    if len(values) == 1:
        return Estimate(1, mean, [least, most])
    half = float(stats.t.ppf(0.975, len(values) - 1) * pd.Series(values).sem())
    return Estimate(len(values), mean, [max(least, mean - half), min(most, mean + half)])


@dataclass(frozen=True)
class Report:
    path: Path
    baseline: str
    variants: dict[str, dict[str, Any]]  # as `--json` prints them
    runs: pd.DataFrame = field(repr=False)  # a row for each run, finished or not

    @property
    def problems(self) -> list[str]:
        """A sentence for each run that has no result."""
        return [
            f"{name}, seed {run['seed']}: {run['status']}: {run['reason']}"
            for name, variant in self.variants.items()
            for run in variant["without_result"]
        ]

    def __str__(self) -> str:
        return tables.markdown(self)

    def _repr_markdown_(self) -> str:
        return str(self)

    def __fspath__(self) -> str:
        return str(self.path)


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
    for name, variant in contents["variants"].items():
        rows[name], metrics[name] = [], []
        for seed in variant["seeds"]:
            slot = Slot(folder.path, name, seed)
            status, reason = slot.status(variant["settings"])
            row = {"variant": name, "seed": seed, "status": status, "reason": reason}
            if status == "finished":
                metrics[name].append(_with_costs(pd.DataFrame(read_metrics(slot.run))))
                row |= _measures(slot.record()["result"], metrics[name][-1])
            rows[name].append(row)
    variants = {
        name: _summary(own, None if name == baseline else rows[baseline]) for name, own in rows.items()
    }
    runs = pd.DataFrame([row for own in rows.values() for row in own])
    return Report(folder.path, baseline, variants, runs), metrics


def _with_costs(metrics: pd.DataFrame) -> pd.DataFrame:
    """What recipes imitate, or sample for a search, costs tokens too."""
    if (so_far := metrics.get("train/tokens_so_far")) is None:
        return metrics
    return metrics.assign(**{COSTS["sampled_tokens"]: so_far - so_far.shift(fill_value=0)})


def _measures(result: dict[str, Any], metrics: pd.DataFrame) -> dict[str, Any]:
    return {
        **{key: result[key] for key in ("success_rate", "episodes", "mean_turns")},
        **dict(zip(("ci95_low", "ci95_high"), result["ci95"], strict=True)),
        **{f"success_rate/{name}": own["success_rate"] for name, own in result.get("problems", {}).items()},
        "steps": len(metrics),
        **{name: float(metrics[tag].sum()) if tag in metrics else 0.0 for name, tag in COSTS.items()},
    }


def _summary(rows: list[dict[str, Any]], baseline: list[dict[str, Any]] | None) -> dict[str, Any]:
    finished, rates = [row for row in rows if row["status"] == "finished"], _rates(rows)
    own, difference = estimate(list(rates.values()), 0.0, 1.0), None
    if baseline is not None:
        paired = [rates[seed] - rate for seed, rate in _rates(baseline).items() if seed in rates]
        difference = estimate(paired, -1.0, 1.0)._asdict()
    return {
        "seeds": own.seeds,
        "success_rate": own.mean,
        "ci95": own.ci95,
        "by_seed": {str(seed): rate for seed, rate in rates.items()},
        "difference": difference,
        **{name: fmean(row[name] for row in finished) if finished else None for name in COSTS},
        "without_result": [
            {key: row[key] for key in ("seed", "status", "reason")}
            for row in rows
            if row["seed"] not in rates
        ],
    }


def _rates(rows: list[dict[str, Any]]) -> dict[int, float]:
    return {row["seed"]: row["success_rate"] for row in rows if row["status"] == "finished"}
