"""A report as Markdown, LaTeX and CSV. Names and error messages stay text in each."""

import re
from typing import TYPE_CHECKING, Any

import pandas as pd

if TYPE_CHECKING:
    from marl_llm.ablation.results import Report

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


def markdown(report: "Report") -> str:
    rows = [[_markdown_text(cell) for cell in row] for row in _cells(report)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "| " + " | ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) + " |"
        for row in rows
    ]
    lines.insert(1, f"|{'-' * (widths[0] + 2)}|" + "".join(f"{'-' * (width + 1)}:|" for width in widths[1:]))
    lines += ["", _markdown_text(_caption(report))]
    if report.problems:
        lines += [
            "",
            "Runs without a result:",
            "",
            *(f"- {_markdown_text(each)}" for each in report.problems),
        ]
    return "\n".join(lines)


def latex(report: "Report") -> str:
    head, *rows = [
        " & ".join(
            [row[0].translate(str.maketrans(_LATEX))]
            + [cell.translate(str.maketrans(_LATEX | {"-": "$-$", "+": "$+$"})) for cell in row[1:]]
        )
        + r" \\"
        for row in _cells(report)
    ]
    lacking = f" Runs without a result: {len(report.problems)}." if report.problems else ""
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{(_caption(report) + lacking).translate(str.maketrans(_LATEX))}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(_cells(report)[0]) - 1)}}}",
        *(r"\toprule", head, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def summary_frame(report: "Report") -> pd.DataFrame:
    rows = []
    for name, variant in report.variants.items():
        difference = variant["difference"] or {"seeds": 0, "mean": None}
        row = {"variant": name, "seeds": variant["seeds"], "without_result": len(variant["without_result"])}
        for prefix, own, mean in (("", variant, "success_rate"), ("difference_", difference, "mean")):
            low, high = own["ci95"] if own["seeds"] > 1 else (None, None)
            row |= {f"{prefix}{mean}": own[mean], f"{prefix}ci95_low": low, f"{prefix}ci95_high": high}
        costs = {key: variant[key] for key in ("sampled_tokens", "seconds")}
        rows.append(row | {"difference_seeds": difference["seeds"], "baseline": report.baseline} | costs)
    return pd.DataFrame(rows)


def csv(frame: pd.DataFrame) -> str:
    """A spreadsheet would run text that begins like a formula."""
    return frame.replace(r"^([=+\-@\t\r])", r"'\1", regex=True).to_csv(index=False).removesuffix("\n")


def _cells(report: "Report") -> list[list[str]]:
    rows = [
        ["variant", "seeds", "success %", "95% interval", "difference", "95% interval", "tokens", "minutes"]
    ]
    for name, variant in report.variants.items():
        difference, compared = variant["difference"], ["baseline", ""]
        if difference:
            compared = _percent(difference["mean"], difference, "+z.1f")
            if 0 < difference["seeds"] < variant["seeds"]:
                compared[0] += f" ({difference['seeds']} paired)"
        costs = [_NONE] * 2
        if variant["seeds"]:
            costs = [f"{variant['sampled_tokens']:,.0f}", f"{variant['seconds'] / 60:.1f}"]
        rows.append(
            [name, seed_count(variant), *_percent(variant["success_rate"], variant, ".1f"), *compared, *costs]
        )
    return rows


def _percent(mean: float | None, own: dict[str, Any], form: str) -> list[str]:
    interval = " to ".join(format(100 * end, form) for end in own["ci95"]) if own["seeds"] > 1 else _NONE
    return [_NONE if mean is None else format(100 * mean, form), interval]


def _caption(report: "Report") -> str:
    return (
        "Success on test problems: the mean over seeds, with Student's t interval, which needs two seeds. "
        f"Differences are from {report.baseline}, in points, paired by seed. "
        "Tokens, sampled or imitated, and minutes are those of a run's own training."
    )


def _markdown_text(text: str) -> str:
    line = "".join(char if char.isprintable() else " " for char in text)
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
