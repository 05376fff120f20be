"""A report as Markdown, LaTeX and CSV. Names and error messages stay text in each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from marl_llm.ablation.results import COSTS
from marl_llm.runs.best import measure_label

_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "[": "{[}",  # or it would be read as an argument of the line break before it
    "]": "{]}",
}
_NONE = "n/a"
Figures = dict[str, Any]  # of a variant, or of one of its benchmarks or differences
Cells = list[list[str]]  # by row, with the headings first


def seed_count(variant: Figures) -> str:
    seeds, lacking = variant["seeds"], len(variant["without_result"])
    return f"{seeds} of {seeds + lacking}" if lacking else str(seeds)


@dataclass(frozen=True)
class Report:
    """The results of a sweep, or of some runs. It prints as a Markdown table.

    Attributes:
        path: the sweep's folder, or the first run's.
        baseline: the variant that differences are from.
        metric: the measure that each variant's `value` is of.
        split: the problems that were scored: those of the test, or in tuning those of validation.
        variants: each variant's figures, as `marl-llm report --json` prints them.
        runs: a row for each run, finished or not.
        notes: sentences for the caption, on what was tuned or changed.
    """

    path: Path
    baseline: str
    metric: str
    split: str
    variants: dict[str, dict[str, Any]]
    runs: pd.DataFrame = field(repr=False)
    notes: list[str]

    @property
    def problems(self) -> list[str]:
        """A sentence for each run that has no result."""
        return [
            f"{name}, seed {run['seed']}: {run['status']}: {run['reason']}"
            for name, variant in self.variants.items()
            for run in variant["without_result"]
        ]

    def __str__(self) -> str:
        return markdown(self)

    def _repr_markdown_(self) -> str:
        return str(self)

    def __fspath__(self) -> str:
        return str(self.path)


def markdown(report: Report) -> str:
    lines = _markdown_table(_cells(report))
    if by_role := _role_cells(report):
        lines += ["", *_markdown_table(by_role)]
    lines += ["", _markdown_text(_caption(report))]
    if report.problems:
        lines += ["", "Runs without a result:", ""]
        lines += [f"- {_markdown_text(problem)}" for problem in report.problems]
    return "\n".join(lines)


def latex(report: Report) -> str:
    caption = _caption(report)
    if report.problems:
        caption += f" Runs without a result: {len(report.problems)}."
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{caption.translate(str.maketrans(_LATEX))}}}",
        *_latex_table(_cells(report)),
    ]
    if by_role := _role_cells(report):
        lines += [r"\par\medskip", *_latex_table(by_role)]
    return "\n".join([*lines, r"\end{table}"])


def csv(frame: pd.DataFrame) -> str:
    """Returns `frame` as CSV, with text escaped that a spreadsheet would run as a formula."""
    escaped = frame.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    return escaped.to_csv(index=False).removesuffix("\n")


def summary_frame(report: Report) -> pd.DataFrame:
    """Returns a row of numbers for each variant."""
    rows = []
    for name, variant in report.variants.items():
        difference = variant["difference"] or {"seeds": 0, "mean": None, "ci95": None}
        row = {"variant": name, "seeds": variant["seeds"]}
        row["without_result"] = len(variant["without_result"])
        row |= _with_interval(report.metric, variant["value"], variant)
        columns = _with_interval("mean", difference["mean"], difference)
        row |= {f"difference_{key}": value for key, value in columns.items()}
        row |= {"difference_seeds": difference["seeds"], "baseline": report.baseline}
        row |= {key: variant[key] for key in (*COSTS, "failures", "unscored")}
        for benchmark, figures in variant["benchmarks"].items():
            columns = _with_interval(report.metric, figures["value"], figures)
            row |= {f"{key}/{benchmark}": value for key, value in columns.items()}
        for role, figures in _players(variant).items():
            row |= {f"{key}/{role}": value for key, value in figures.items()}
        rows.append(row)
    return pd.DataFrame(rows)


def _with_interval(column: str, mean: float | None, figures: Figures) -> dict[str, float | None]:
    low, high = figures["ci95"] or (None, None)
    return {column: mean, "ci95_low": low, "ci95_high": high}


def _markdown_table(cells: Cells) -> list[str]:
    """Aligns the first column to the left, and the figures to the right."""
    rows = [[_markdown_text(cell) for cell in row] for row in cells]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for name, *figures in rows:
        padded = [name.ljust(name_width), *map(str.rjust, figures, widths)]
        lines.append(f"| {' | '.join(padded)} |")
    rules = ["-" * (name_width + 2), *("-" * (width + 1) + ":" for width in widths)]
    lines.insert(1, f"|{'|'.join(rules)}|")
    return lines


def _markdown_text(text: str) -> str:
    line = "".join(char if char.isprintable() else " " for char in text)
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def _latex_table(cells: Cells) -> list[str]:
    head, *rows = map(_latex_row, cells)
    opening = rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}"
    return [opening, r"\toprule", head, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]


def _latex_row(row: list[str]) -> str:
    figures = [cell.translate(str.maketrans(_LATEX | {"-": "$-$", "+": "$+$"})) for cell in row[1:]]
    return " & ".join([row[0].translate(str.maketrans(_LATEX)), *figures]) + r" \\"


def _cells(report: Report) -> Cells:
    benchmarks = _benchmarks(report)
    measure = report.metric
    unit = " %" if measure == "success_rate" else ""
    headings = ["variant", "seeds", *(f"{name}{unit}" for name in benchmarks)]
    headings += [f"{measure_label(measure)}{unit}", "95% interval", "difference", "95% interval"]
    rows = [[*headings, "failed", "unscored", "sampled tokens", "computed tokens", "minutes"]]
    for name, variant in report.variants.items():
        row = [name, seed_count(variant)]
        row += [_benchmark_cell(variant["benchmarks"].get(benchmark), measure) for benchmark in benchmarks]
        row += _figure_cells(variant["value"], variant, measure)
        row += _difference_cells(variant, measure)
        if variant["seeds"]:
            row += [f"{variant['failures']:,.0f}", f"{variant['unscored']:,.0f}"]
        else:
            row += [_NONE, _NONE]
        if variant["seconds"] is not None:
            row += [f"{variant[key]:,.0f}" for key in ("sampled_tokens", "computed_tokens")]
            row.append(f"{variant['seconds'] / 60:.1f}")
        else:
            row += [_NONE] * 3
        rows.append(row)
    return rows


def _benchmarks(report: Report) -> list[str]:
    names = (name for variant in report.variants.values() for name in variant["benchmarks"])
    return list(dict.fromkeys(names))


def _benchmark_cell(figures: Figures | None, measure: str) -> str:
    if figures is None:
        return _NONE
    mean, interval = _figure_cells(figures["value"], figures, measure)
    return mean if interval == _NONE else f"{mean} ({interval})"


def _difference_cells(variant: Figures, measure: str) -> list[str]:
    difference = variant["difference"]
    if not difference:
        return ["baseline", ""]
    mean, interval = _figure_cells(difference["mean"], difference, measure, sign="+")
    if 0 < difference["seeds"] < variant["seeds"]:
        mean += f" ({difference['seeds']} paired)"
    return [mean, interval]


def _figure_cells(mean: float | None, figures: Figures, measure: str, sign: str = "") -> list[str]:
    """Returns `mean` and the interval of `figures`. Success is in percent."""
    scale, form = (100, f"{sign}z.1f") if measure == "success_rate" else (1, f"{sign}z.3f")
    ends = [format(scale * end, form) for end in figures["ci95"] or ()]
    return [_NONE if mean is None else format(scale * mean, form), " to ".join(ends) or _NONE]


def _players(variant: Figures) -> dict[str, Figures]:
    """Returns the figures of each role of a game, and none for any other variant."""
    if not variant["game"]:
        return {}
    return {role: figures for role, figures in variant["roles"].items() if "win_rate" in figures}


def _role_cells(report: Report) -> Cells:
    """Returns a row for each role of each variant that is a game; nothing if there is no game."""
    rows = []
    for name, variant in report.variants.items():
        for role, figures in _players(variant).items():
            rates = [figures.get(key, 0) for key in ("win_rate", "draw_rate", "forfeit_rate")]
            percents = [f"{100 * rate:.1f}" for rate in rates]
            rows.append([f"{name}: {role}", f"{figures['reward']:z.3f}", *percents])
    return [["role", "return", "wins %", "draws %", "forfeits %"], *rows] if rows else []


def _caption(report: Report) -> str:
    label = measure_label(report.metric)
    sentences = [
        f"The column '{label}' is the mean over seeds, on {report.split} problems.",
        "Intervals are over seeds, or over problems where no seeds differ.",
    ]
    if len(_benchmarks(report)) > 1:
        sentences.append("It pools the problems of all benchmarks.")
    sentences += [
        *_partly_scored(report),
        *_notes_on_tests(report),
        *report.notes,
        f"Differences are from {report.baseline}, paired by seed, or there by problem.",
        "Failed and unscored episodes, summed over seeds, count in no mean.",
        "Tokens and minutes are those of a run's own training. Sampled tokens include imitated ones,",
        "and computed tokens are all that went through a model, in prompts, replies and updates.",
    ]
    for name, variant in report.variants.items():
        if variant["seeds"] and variant["seconds"] is None:
            reason = "a run's metrics.jsonl is missing or lacks steps"
            sentences.append(f"Those of {name} are unknown, since {reason}.")
    return " ".join(sentences)


def _partly_scored(report: Report) -> Iterator[str]:
    """Yields a sentence for each file of which some run scored only a part."""
    fewest: dict[str, tuple[int, int]] = {}  # by file, the problems scored and available
    for variant in report.variants.values():
        for name, figures in (variant["benchmarks"] or {f"the {report.split} split": variant}).items():
            scored, available = figures["problems_scored"], figures["problems_available"]
            if available and scored < available:
                fewest[name] = min((scored, available), fewest.get(name, (scored, available)))
    for name, (scored, available) in fewest.items():
        yield f"Of {name}, {scored:,} of {available:,} problems were scored."


def _notes_on_tests(report: Report) -> Iterator[str]:
    """Yields a sentence for each run not tested at its last step, and for trained test problems."""
    for name, variant in report.variants.items():
        for seed, step in variant["earlier_steps"].items():
            yield f"Seed {seed} of {name} was tested at step {step}, not at its last."
        if trained := variant["trained_problems"]:
            yield f"A run of {name} leaves out up to {trained:,} test problems that it trained on."
