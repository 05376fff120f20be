"""Writes a sweep's tables, and its learning curves against steps, sampled tokens and time."""

import logging
import math
import os
from collections.abc import Mapping
from itertools import cycle, product
from pathlib import Path

import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from marl_llm.ablation import tables
from marl_llm.ablation.results import COSTS, estimate, read_results
from marl_llm.ablation.store import SweepFolder
from marl_llm.ablation.tables import Report, seed_count
from marl_llm.errors import InputError, suggest
from marl_llm.utils.harmless import Harmless

Metrics = Mapping[str, list[pd.DataFrame]]
_VALIDATION, _TRAINING = "eval/success_rate", "train/success_rate"
_TITLES = {_VALIDATION: "validation success", _TRAINING: "training success"}
_AXES = {"step": "training steps", "sampled_tokens": "sampled tokens", "minutes": "minutes of training"}
_LEGEND_ROWS = 16


def choose_metric(metrics: Metrics, wanted: str | None) -> str:
    known = {str(tag) for runs in metrics.values() for run in runs for tag in run} - {"step"}
    if wanted is not None and wanted not in known:
        raise InputError(f"--metric: no finished run logged '{wanted}'. {suggest(wanted, known)}")
    return wanted or (_TRAINING if known and _VALIDATION not in known else _VALIDATION)


def title_of(metrics: Metrics, metric: str) -> str:
    """Release 0.2.0 logged the best of K under `at_grpo`. Its steps are those with no count of crashes."""
    played = [run.dropna(subset=metric) for runs in metrics.values() for run in runs if metric in run]
    is_old = any("train/crashes" not in run or run["train/crashes"].isna().any() for run in played)
    caveat = " (at_grpo: best of K)" if metric == _TRAINING and is_old else ""
    return _TITLES.get(metric, metric) + caveat


def mean_curves(metrics: Metrics, metric: str) -> pd.DataFrame:
    """A row for each step at which all of a variant's finished runs logged `metric`. Costs are means too.

    Runs that end at different steps, as under a budget of tokens, get one more row: the mean of their last.
    """
    bounds = (0.0, 1.0) if metric.endswith("success_rate") else (-math.inf, math.inf)
    rows = []
    for name, runs in metrics.items():
        if not runs or any(metric not in run for run in runs):
            continue
        frames = [
            run.assign(**{cost: run[tag].cumsum() for cost, tag in COSTS.items()})[["step", metric, *COSTS]]
            for run in runs
        ]
        logged = pd.concat(frames, keys=range(len(runs))).dropna()
        points = [seeds for _, seeds in logged.groupby("step")]
        last = logged.groupby(level=0).tail(1)
        if len({run["step"].max() for run in runs}) > 1 and last["step"].nunique() > 1:
            points.append(last)
        for seeds in points:
            if len(seeds) == len(runs):
                count, mean, interval = estimate(list(seeds[metric]), *bounds)
                costs = seeds["step"].mean(), seeds["sampled_tokens"].mean(), seeds["seconds"].mean() / 60
                low, high = interval if interval and count > 1 else (math.nan, math.nan)
                rows.append([name, count, *costs, mean, low, high])
    table = pd.DataFrame(rows, columns=["variant", "seeds", *_AXES, "mean", "ci95_low", "ci95_high"])
    return table.assign(step=pd.to_numeric(table["step"], downcast="integer"))


def draw(report: Report, curves: pd.DataFrame, metric: str, title: str = "") -> Figure:
    columns = math.ceil(len(report.variants) / _LEGEND_ROWS)
    figure = Figure(figsize=(9.5 + 3 * min(columns, 10), 3.8), layout="constrained")
    axes = figure.subplots(1, len(_AXES), sharey=True)
    styles = cycle(product("os^D", colormaps["tab10"](range(10))))
    handles = []
    for (name, variant), (marker, colour) in zip(report.variants.items(), styles, strict=False):
        own = curves[curves["variant"] == name]
        note = ""
        is_level = variant["sampled_tokens"] == 0 and metric in _TITLES
        for ax, x in zip(axes, _AXES, strict=True):
            if is_level:
                line, note = ax.axhline(variant["success_rate"], color=colour, ls="--", lw=1.2), ", test"
            elif own.empty:
                (line,), note = ax.plot([], [], ls=""), ", no curve"
            else:
                (line,) = ax.plot(
                    own[x], own["mean"], color=colour, marker=marker, ms=3.5, markevery=len(own) // 20 + 1
                )
                ax.fill_between(own[x], own["ci95_low"], own["ci95_high"], color=colour, alpha=0.13, lw=0)
        handles.append((line, f"{name} (n = {seed_count(variant)}{note})"))
    for ax, label in zip(axes, _AXES.values(), strict=True):
        ax.set_xlabel(label)
        ax.set_xlim(left=0)
        ax.grid(alpha=0.25)
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes[1].xaxis.set_major_formatter(EngFormatter(sep=""))
    axes[0].set_ylabel(title or _TITLES.get(metric, metric), parse_math=False)
    if metric.endswith("success_rate"):
        axes[0].set_ylim(-0.02, 1.02)
        axes[0].yaxis.set_major_formatter(PercentFormatter(1))
    lines, labels = zip(*handles, strict=True)
    legend = figure.legend(lines, labels, loc="outside right upper", frameon=False, fontsize=9, ncols=columns)
    legend.set_title("mean over n seeds, with its 95% interval", prop="sans:size=9")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


log = logging.getLogger("marl_llm")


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
    folder = SweepFolder(Path(sweep).expanduser())
    found, metrics = read_results(folder, baseline)
    metric = choose_metric(metrics, metric)
    points = mean_curves(metrics, metric)
    texts = {
        "table.md": tables.markdown(found),
        "table.tex": tables.latex(found),
        "table.csv": tables.csv(tables.summary_frame(found)),
        "runs.csv": tables.csv(found.runs),
        "curves.csv": tables.csv(points.assign(metric=metric)),
    }
    target = folder.path / "report" if out is None else Path(out).expanduser()
    try:
        target.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (target / name).write_text(f"{text}\n", encoding="utf-8")
        with Harmless("Drawing the curves", fatal=(OSError,)).attempt():
            figure = draw(found, points, metric, title_of(metrics, metric))
            figure.savefig(target / "curves.png", dpi=130)
            figure.savefig(target / "curves.pdf")
    except OSError as error:
        raise InputError(
            f"Cannot write the report to {target}: {error.strerror}. Give `report` another folder with --out."
        ) from None
    log.info("Tables and curves are in %s", target)
    if found.problems:
        log.warning("%d of %d runs have no result.", len(found.problems), len(found.runs))
    return found
