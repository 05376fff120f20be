"""Writes a sweep's tables, and its learning curves against steps, sampled tokens and time."""

import logging
import math
import os
from itertools import cycle, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from marl_llm.ablation import tables
from marl_llm.ablation.results import COSTS, Metrics, estimate, read_results
from marl_llm.ablation.store import SweepFolder
from marl_llm.ablation.tables import Report, seed_count
from marl_llm.errors import InputError, suggest
from marl_llm.runs import migrate
from marl_llm.utils.harmless import Harmless
from marl_llm.utils.importing import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger("marl_llm")
_VALIDATION = "eval/success_rate"
_TRAINING = "train/success_rate"
_TITLES = {_VALIDATION: "validation success", _TRAINING: "training success"}
_AXES = {"step": "training steps", "sampled_tokens": "sampled tokens", "minutes": "minutes of training"}
_LEGEND_ROWS = 16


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


def draw(report: Report, curves: pd.DataFrame, metric: str, title: str = "") -> "Figure":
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
    _label_axes(axes, metric, title or _TITLES.get(metric, metric))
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
