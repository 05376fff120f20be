"""A report's learning curves: each variant's mean over seeds, against steps, tokens and minutes."""

import math
from collections.abc import Sequence
from itertools import cycle, product
from typing import TYPE_CHECKING, Any

import pandas as pd

from marl_llm.ablation.results import COSTS, Entries, Entry
from marl_llm.ablation.tables import Report, seed_count
from marl_llm.errors import InputError, suggest
from marl_llm.runs import migrate
from marl_llm.runs.best import bounded, mean_with_interval, measure_label
from marl_llm.types import is_measure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AXES = {
    "step": "training steps",
    "sampled_tokens": "sampled tokens",
    "computed_tokens": "computed tokens",
    "minutes": "minutes of training",
}
_SPLITS = {"eval": "validation", "train": "training"}
_LEGEND_ROWS = 16


def choose_tag(entries: Entries, measure: str, wanted: str | None) -> str:
    """Returns the tag that the curves show: by default `measure` on validation, if any run has it."""
    known = {str(tag) for log in _logs(entries) for tag in log} - {"step", *COSTS}
    if wanted is None or wanted == measure:
        only_trained = f"train/{measure}" in known and f"eval/{measure}" not in known
        return f"train/{measure}" if only_trained else f"eval/{measure}"
    if wanted not in known:
        choices = {*known, *(tag.removeprefix("eval/") for tag in known if _measure_in(tag))}
        raise InputError(f"--metric: no finished run logged '{wanted}'. {suggest(wanted, choices)}")
    return wanted


def mean_curves(entries: Entries, tag: str) -> pd.DataFrame:
    """Returns each variant's curve of `tag`, with the mean costs up to each of its points."""
    rows = []
    for name, runs in entries.items():
        logs = [run.log for run in runs if run.result]
        frames = [log[["step", *COSTS, tag]].dropna() for log in logs if log is not None and tag in log]
        if not frames or len(frames) < len(logs):
            continue
        for point in _points(frames):
            mean, interval = mean_with_interval(list(point[tag]))
            band = bounded(interval, tag.endswith("success_rate")) or [math.nan] * 2
            rows.append([name, len(point), *_place(point.mean()), mean, *band])
    table = pd.DataFrame(rows, columns=["variant", "seeds", *_AXES, "mean", "ci95_low", "ci95_high"])
    return table.assign(step=pd.to_numeric(table["step"], downcast="integer"))


def _points(frames: Sequence[pd.DataFrame]) -> list[pd.DataFrame]:
    """Groups the rows of several runs' `frames` into points that have one row of each.

    Under a budget of tokens, runs validate and end at different steps. So equally many rows are
    matched in order. Otherwise it takes the steps that all have, and then each one's last.
    """
    rows = pd.concat([frame.reset_index(drop=True) for frame in frames], keys=range(len(frames)))
    if len(set(map(len, frames))) == 1:
        return [point for _, point in rows.groupby(level=1)]
    points = [point for _, point in rows.groupby("step")]
    last = rows.groupby(level=0).tail(1)
    if last["step"].nunique() > 1:
        points.append(last)
    return [point for point in points if len(point) == len(frames)]


def _place(row: "pd.Series[Any]") -> list[float]:
    """Returns where a `row` of a log lies on each of the axes."""
    return [row["step"], row["sampled_tokens"], row["computed_tokens"], row["seconds"] / 60]


def _logs(entries: Entries) -> list[pd.DataFrame]:
    return [run.log for runs in entries.values() for run in runs if run.log is not None]


def _measure_in(tag: str) -> str | None:
    """Returns the measure that `tag` logs for training or validation."""
    split, _, name = tag.partition("/")
    return name if split in _SPLITS and is_measure(name) else None


def title_of(entries: Entries, tag: str) -> str:
    """Returns the label of the curves' vertical axis."""
    measure = _measure_in(tag)
    title = f"{_SPLITS[tag.partition('/')[0]]} {measure_label(measure)}" if measure else tag
    steps = (step.dropna() for log in _logs(entries) for _, step in log.iterrows())
    if tag == "train/success_rate" and any(map(migrate.logs_best_of_k, steps)):
        return f"{title} (at_grpo: best of K)"
    return title


def draw(report: Report, entries: Entries, curves: pd.DataFrame, tag: str) -> "Figure":
    """Draws `curves` once for each axis of cost."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    columns = math.ceil(len(report.variants) / _LEGEND_ROWS)
    figure = Figure(figsize=(8 + 3 * min(columns, 10), 6), layout="constrained")
    axes = figure.subplots(2, 2, sharey=True).flatten()
    styles = cycle(product("os^D", colormaps["tab10"](range(10))))
    lines, labels = [], []
    for (name, variant), (marker, colour) in zip(report.variants.items(), styles, strict=False):
        is_untrained = variant["sampled_tokens"] == 0 and _measure_in(tag) == report.metric
        level = variant["value"] if is_untrained else None
        line, note = _draw_variant(axes, curves[curves["variant"] == name], level, marker, colour)
        if _draw_changes(axes, entries[name], colour):
            note += ", dotted: settings changed"
        lines.append(line)
        labels.append(f"{name} (n = {seed_count(variant)}{note})")
    _label_axes(axes, tag, title_of(entries, tag))
    legend = figure.legend(lines, labels, loc="outside right upper", frameon=False, fontsize=9, ncols=columns)
    if any(variant["seeds"] > 1 for variant in report.variants.values()):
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


def _draw_changes(axes: Any, runs: Sequence[Entry], colour: Any) -> bool:
    """Marks where a resume changed the settings of `runs`, and returns whether any did."""
    places = [
        _place(run.log.iloc[change.step])
        for run in runs
        for change in run.changes
        if run.log is not None and change.step < len(run.log)
    ]
    for place in places:
        for ax, position in zip(axes, place, strict=True):
            ax.axvline(position, color=colour, ls=":", lw=1.2)
    return bool(places)


def _label_axes(axes: Any, tag: str, title: str) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

    for ax, (column, label) in zip(axes, _AXES.items(), strict=True):
        ax.set_xlabel(label)
        ax.set_xlim(left=0)
        ax.grid(alpha=0.25)
        ax.spines[["top", "right"]].set_visible(False)
        if column.endswith("tokens"):
            ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes[0].xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    for ax in axes[::2]:
        ax.set_ylabel(title, parse_math=False)
    if tag.endswith("success_rate"):
        axes[0].set_ylim(-0.02, 1.02)
        axes[0].yaxis.set_major_formatter(PercentFormatter(1))
