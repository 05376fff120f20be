"""A report as Markdown, LaTeX and CSV. Names and error messages stay text in each."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "[": "{[}",  # or it would be read as an argument of the line break before it
    "]": "{]}",
}
_NONE = "n/a"


def seed_count(variant: dict[str, Any]) -> str:
    lacking = len(variant["without_result"])
    return f"{variant['seeds']} of {variant['seeds'] + lacking}" if lacking else str(variant["seeds"])


@dataclass(frozen=True)
class Report:
    """The results of a sweep. It prints as a Markdown table.

    Attributes:
        path: the sweep's folder.
        baseline: the variant that differences are from.
        variants: each variant's figures, as `marl-llm report --json` prints them.
        runs: a row for each run, finished or not.
    """

    path: Path
    baseline: str
    variants: dict[str, dict[str, Any]]
    runs: pd.DataFrame = field(repr=False)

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
        lines += [f"- {_markdown_text(each)}" for each in report.problems]
    return "\n".join(lines)


def _markdown_table(cells: list[list[str]]) -> list[str]:
    rows = [[_markdown_text(cell) for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "| " + " | ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) + " |"
        for row in rows
    ]
    lines.insert(1, f"|{'-' * (widths[0] + 2)}|" + "".join(f"{'-' * (width + 1)}:|" for width in widths[1:]))
    return lines


def latex(report: Report) -> str:
    lacking = f" Runs without a result: {len(report.problems)}." if report.problems else ""
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{(_caption(report) + lacking).translate(str.maketrans(_LATEX))}}}",
        *_latex_table(_cells(report)),
        *([r"\par\medskip", *_latex_table(by_role)] if (by_role := _role_cells(report)) else []),
        r"\end{table}",
    ]
    return "\n".join(lines)


def _latex_table(cells: list[list[str]]) -> list[str]:
    head, *rows = map(_latex_row, cells)
    opening = rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}"
    return [opening, r"\toprule", head, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]


def _latex_row(row: list[str]) -> str:
    figures = [cell.translate(str.maketrans(_LATEX | {"-": "$-$", "+": "$+$"})) for cell in row[1:]]
    return " & ".join([row[0].translate(str.maketrans(_LATEX)), *figures]) + r" \\"


def summary_frame(report: Report) -> pd.DataFrame:
    rows = []
    for name, variant in report.variants.items():
        difference = variant["difference"] or {"seeds": 0, "mean": None}
        row = {"variant": name, "seeds": variant["seeds"], "without_result": len(variant["without_result"])}
        for prefix, own, mean in (("", variant, "success_rate"), ("difference_", difference, "mean")):
            low, high = own["ci95"] if own["seeds"] > 1 else (None, None)
            row |= {f"{prefix}{mean}": own[mean], f"{prefix}ci95_low": low, f"{prefix}ci95_high": high}
        row |= {"difference_seeds": difference["seeds"], "baseline": report.baseline}
        row |= {key: variant[key] for key in ("sampled_tokens", "seconds", "failures", "unscored")}
        for benchmark, own in variant["benchmarks"].items():
            figures = (own["success_rate"], *(own["ci95"] if own["seeds"] > 1 else (None, None)))
            keys = (f"{key}/{benchmark}" for key in ("success_rate", "ci95_low", "ci95_high"))
            row |= dict(zip(keys, figures, strict=True))
        row |= {
            f"{key}/{role}": value for role, own in _players(variant).items() for key, value in own.items()
        }
        rows.append(row)
    return pd.DataFrame(rows)


def csv(frame: pd.DataFrame) -> str:
    """Returns `frame` as CSV. Text that begins like a formula is escaped, or a spreadsheet would run it."""
    return frame.replace(r"^([=+\-@\t\r])", r"'\1", regex=True).to_csv(index=False).removesuffix("\n")


def _cells(report: Report) -> list[list[str]]:
    benchmarks = _benchmarks(report)
    overall = ["success %", "95% interval", "difference", "95% interval", "failed", "unscored"]
    rows = [["variant", "seeds", *(f"{name} %" for name in benchmarks), *overall, "tokens", "minutes"]]
    for name, variant in report.variants.items():
        difference = variant["difference"]
        compared = ["baseline", ""]
        if difference:
            compared = _percent(difference["mean"], difference, "+z.1f")
            if 0 < difference["seeds"] < variant["seeds"]:
                compared[0] += f" ({difference['seeds']} paired)"
        counts = [_NONE] * 4
        if variant["seeds"]:
            counts[:2] = [f"{variant[key]:,.0f}" for key in ("failures", "unscored")]
        if variant["seconds"] is not None:
            counts[2:] = f"{variant['sampled_tokens']:,.0f}", f"{variant['seconds'] / 60:.1f}"
        each = [_benchmark_cell(variant["benchmarks"].get(benchmark)) for benchmark in benchmarks]
        success = _percent(variant["success_rate"], variant, ".1f")
        rows.append([name, seed_count(variant), *each, *success, *compared, *counts])
    return rows


def _players(variant: dict[str, Any]) -> dict[str, dict[str, float]]:
    return (
        {role: own for role, own in variant.get("roles", {}).items() if "win_rate" in own}
        if variant.get("game")
        else {}
    )


def _role_cells(report: Report) -> list[list[str]]:
    """A row for each role of each variant that is a game; none at all if there is no game."""
    rates = ("win_rate", "draw_rate", "forfeit_rate")
    rows = [
        [f"{name}: {role}", f"{own['reward']:z.3f}", *(f"{100 * own.get(key, 0):.1f}" for key in rates)]
        for name, variant in report.variants.items()
        for role, own in _players(variant).items()
    ]
    return rows and [["role", "return", "wins %", "draws %", "forfeits %"], *rows]


def _benchmarks(report: Report) -> list[str]:
    return list(dict.fromkeys(name for variant in report.variants.values() for name in variant["benchmarks"]))


def _benchmark_cell(own: dict[str, Any] | None) -> str:
    if own is None:
        return _NONE
    mean, interval = _percent(own["success_rate"], own, ".1f")
    return mean if interval == _NONE else f"{mean} ({interval})"


def _partly_scored(report: Report) -> list[str]:
    """A sentence for each file of which some run scored only a part."""
    shares: dict[str, tuple[int, int]] = {}
    for variant in report.variants.values():
        for name, own in (variant["benchmarks"] or {"the test split": variant}).items():
            share = own["problems_scored"], own["problems_available"]
            if share[1] and share[0] < share[1]:
                shares[name] = min(share, shares.get(name, share))
    return [
        f"Of {name}, {part:,} of {whole:,} problems were scored." for name, (part, whole) in shares.items()
    ]


def _notes_on_tests(report: Report) -> list[str]:
    """A sentence for each run that was not tested at its last step, and for trained test problems."""
    notes = []
    for name, variant in report.variants.items():
        for seed, step in variant["earlier_steps"].items():
            notes.append(f"Seed {seed} of {name} was tested at step {step}, not at its last.")
        if trained := variant["trained_problems"]:
            notes.append(f"A run of {name} leaves out up to {trained:,} test problems that it trained on.")
    return notes


def _percent(mean: float | None, own: dict[str, Any], form: str) -> list[str]:
    interval = " to ".join(format(100 * end, form) for end in own["ci95"]) if own["seeds"] > 1 else _NONE
    return [_NONE if mean is None else format(100 * mean, form), interval]


def _caption(report: Report) -> str:
    sentences = [
        "Success on test problems: the mean over seeds, with Student's t interval, which needs two seeds.",
        *(["The column 'success' pools the problems of all benchmarks."] if _benchmarks(report)[1:] else []),
        *_partly_scored(report),
        *_notes_on_tests(report),
        f"Differences are from {report.baseline}, in points, paired by seed.",
        "Failed and unscored episodes, summed over seeds, count in no rate.",
        "Tokens, sampled or imitated, and minutes are those of a run's own training.",
        *(
            f"Those of {name} are unknown, since a run's metrics.jsonl is missing or lacks steps."
            for name, variant in report.variants.items()
            if variant["seeds"] and variant["seconds"] is None
        ),
    ]
    return " ".join(sentences)


def _markdown_text(text: str) -> str:
    line = "".join(char if char.isprintable() else " " for char in text)
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
