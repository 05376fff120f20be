"""Writes a sweep's tables and curves."""

import logging
import os
from pathlib import Path

from marl_llm.ablation import curves, tables
from marl_llm.ablation.results import read_results
from marl_llm.ablation.store import SweepFolder
from marl_llm.ablation.tables import Report
from marl_llm.errors import InputError
from marl_llm.utils.harmless import Harmless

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
    metric = curves.choose_metric(metrics, metric)
    points = curves.mean_curves(metrics, metric)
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
            figure = curves.draw(found, points, metric, curves.title_of(metrics, metric))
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
