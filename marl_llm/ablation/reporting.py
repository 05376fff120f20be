"""A sweep's report: means over seeds, differences paired by seed, and learning curves."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle, product
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from marl_llm.ablation import tables
from marl_llm.ablation.store import Settings, Slot, SweepFolder
from marl_llm.ablation.tables import Report, seed_count
from marl_llm.errors import InputError, suggest
from marl_llm.runs import migrate
from marl_llm.runs.best import mean_with_interval
from marl_llm.runs.folder import read_metrics
from marl_llm.utils.files import Harmless
from marl_llm.utils.importing import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
_VALIDATION = "eval/success_rate"
_TRAINING = "train/success_rate"
_TITLES = {_VALIDATION: "validation success", _TRAINING: "training success"}
_AXES = {"step": "training steps", "sampled_tokens": "sampled tokens", "minutes": "minutes of training"}
_LEGEND_ROWS = 16


class Estimate(NamedTuple):
    """A mean over seeds, with its 95% interval."""

    seeds: int
    mean: float | None
    ci95: list[float] | None


def report(
    sweep: str | os.PathLike[str],
    *,
    baseline: str | None = None,
    metric: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Report:
    """Writes the tables and curves of a sweep, finished or not, and returns its `Report`.

    Args:
        sweep: the sweep's folder.
        baseline: the variant that differences are from; by default the sweep's own.
        metric: the tag that the curves show; by default validation success.
        out: the folder to write to; by default the sweep's `report/`.
    """
    require("matplotlib", "report")
    folder = SweepFolder(Path(sweep).expanduser())
    results, metrics = read_results(folder, baseline)
    metric = choose_metric(metrics, metric)
    points = mean_curves(metrics, metric)
    texts = {
        "table.md": tables.markdown(results),
        "table.tex": tables.latex(results),
        "table.csv": tables.csv(tables.summary_frame(results)),
        "runs.csv": tables.csv(results.runs),
        "curves.csv": tables.csv(points.assign(metric=metric)),
    }
    target = folder.path / "report" if out is None else Path(out).expanduser()
    try:
        target.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (target / name).write_text(f"{text}\n", encoding="utf-8")
        with Harmless("Drawing the curves", fatal=(OSError,)).attempt():
            figure = draw(results, points, metric, title_of(metrics, metric))
            figure.savefig(target / "curves.png", dpi=130)
            figure.savefig(target / "curves.pdf")
    except OSError as error:
        raise InputError(
            f"Cannot write the report to {target}: {error.strerror}. Give `report` another folder with --out."
        ) from None
    log.info("Tables and curves are in %s", target)
    if results.problems:
        log.warning("%d of %d runs have no result.", len(results.problems), len(results.runs))
    return results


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


def choose_metric(metrics: Metrics, wanted: str | None) -> str:
    """Returns the tag that the curves show: by default validation success, if any run has it."""
    known = {str(tag) for runs in metrics.values() for run in runs for tag in run} - {"step"}
    if wanted is None:
        return _TRAINING if known and _VALIDATION not in known else _VALIDATION
    if wanted not in known:
        raise InputError(f"--metric: no finished run logged '{wanted}'. {suggest(wanted, known)}")
    return wanted


def title_of(metrics: Metrics, metric: str) -> str:
    title = _TITLES.get(metric, metric)
    runs = [run for variant in metrics.values() for run in variant]
    steps = (step.dropna() for run in runs for _, step in run.iterrows())
    if metric == _TRAINING and any(map(migrate.logs_best_of_k, steps)):
        return f"{title} (at_grpo: best of K)"
    return title


def mean_curves(metrics: Metrics, metric: str) -> pd.DataFrame:
    """Returns each variant's curve of `metric`, with the mean costs up to each of its points."""
    bounds = (0.0, 1.0) if metric.endswith("success_rate") else (-math.inf, math.inf)
    rows = []
    for name, runs in metrics.items():
        if not runs or any(metric not in run for run in runs):
            continue
        for point in _points(runs, metric):
            seeds, mean, interval = estimate(list(point[metric]), *bounds)
            low, high = interval if interval and seeds > 1 else (math.nan, math.nan)
            step, tokens, seconds = point[["step", *COSTS]].mean()
            rows.append([name, seeds, step, tokens, seconds / 60, mean, low, high])
    columns = ["variant", "seeds", *_AXES, "mean", "ci95_low", "ci95_high"]
    table = pd.DataFrame(rows, columns=columns)
    return table.assign(step=pd.to_numeric(table["step"], downcast="integer"))


def _points(runs: list[pd.DataFrame], metric: str) -> list[pd.DataFrame]:
    """Returns the rows of all `runs` at each step where all of them logged `metric`.

    Runs that end at different steps, as under a budget of tokens, get one more point: their last.
    """
    frames = []
    for run in runs:
        costs_so_far = {cost: run[tag].cumsum() for cost, tag in COSTS.items()}
        frames.append(run.assign(**costs_so_far)[["step", metric, *COSTS]])
    logged = pd.concat(frames, keys=range(len(runs))).dropna()
    points = [rows for _, rows in logged.groupby("step")]
    last = logged.groupby(level=0).tail(1)
    if len({run["step"].max() for run in runs}) > 1 and last["step"].nunique() > 1:
        points.append(last)
    return [point for point in points if len(point) == len(runs)]


def draw(report: Report, curves: pd.DataFrame, metric: str, title: str) -> "Figure":
    """Draws `curves` three times, against steps, tokens and minutes."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    columns = math.ceil(len(report.variants) / _LEGEND_ROWS)
    figure = Figure(figsize=(9.5 + 3 * min(columns, 10), 3.8), layout="constrained")
    axes = figure.subplots(1, len(_AXES), sharey=True)
    styles = cycle(product("os^D", colormaps["tab10"](range(10))))
    lines, labels = [], []
    for name, variant in report.variants.items():
        is_untrained = variant["sampled_tokens"] == 0 and metric in _TITLES
        level = variant["success_rate"] if is_untrained else None
        line, note = _draw_variant(axes, curves[curves["variant"] == name], level, *next(styles))
        lines.append(line)
        labels.append(f"{name} (n = {seed_count(variant)}{note})")
    _label_axes(axes, metric, title)
    legend = figure.legend(lines, labels, loc="outside right upper", frameon=False, fontsize=9, ncols=columns)
    legend.set_title("mean over n seeds, with its 95% interval", prop="sans:size=9")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _draw_variant(
    axes: Any, curve: pd.DataFrame, level: float | None, marker: str, colour: Any
) -> tuple[Any, str]:
    """Draws a curve, or the `level` of an untrained test. Returns the legend's line and note."""
    note = ""
    for ax, column in zip(axes, _AXES, strict=True):
        if level is not None:
            line = ax.axhline(level, color=colour, ls="--", lw=1.2)
            note = ", test"
        elif curve.empty:
            (line,) = ax.plot([], [], ls="")
            note = ", no curve"
        else:
            markers = {"marker": marker, "ms": 3.5, "markevery": len(curve) // 20 + 1}
            (line,) = ax.plot(curve[column], curve["mean"], color=colour, **markers)
            band = curve["ci95_low"], curve["ci95_high"]
            ax.fill_between(curve[column], *band, color=colour, alpha=0.13, lw=0)
    return line, note


def _label_axes(axes: Any, metric: str, title: str) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

    for ax, label in zip(axes, _AXES.values(), strict=True):
        ax.set_xlabel(label)
        ax.set_xlim(left=0)
        ax.grid(alpha=0.25)
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes[1].xaxis.set_major_formatter(EngFormatter(sep=""))
    axes[0].set_ylabel(title, parse_math=False)
    if metric.endswith("success_rate"):
        axes[0].set_ylim(-0.02, 1.02)
        axes[0].yaxis.set_major_formatter(PercentFormatter(1))
