"""The commands `marl-llm sweep` and `marl-llm report`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from marl_llm.cli.terminal import AsJson, Pairs, err, out, printable


def sweep(
    file: Annotated[Path, Argument(metavar="FILE", help="A sweep file: base, seeds, set, variants.")],
    folder: Annotated[Path, Option("--out", metavar="DIR", help="A new folder, or the sweep to go on with.")],
    overrides: Pairs = None,
    jobs: Annotated[
        int | None, Option("--jobs", "-j", metavar="N", help="Runs side by side; they divide cores and GPUs.")
    ] = None,
    ray: Annotated[
        str | None, Option("--ray", metavar="ADDRESS", help="Run on Ray: auto, HOST:PORT or local.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check everything, list the runs, then stop.")] = False,
) -> None:
    """Train and test every variant with every seed. Started again, it does what is left."""
    from marl_llm.ablation import sweeping

    if dry_run:
        out.print(printable(sweeping.preview(file, overrides or (), folder)))
        return
    try:
        found = sweeping.sweep(file, overrides or (), out=folder, jobs=jobs, ray=ray)
    except KeyboardInterrupt:
        err.print("Stopped. The same command goes on from here.")
        raise Exit(130) from None
    out.print(printable(str(found)))
    if found.problems:
        raise Exit(1)


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out of a sweep, finished or not.")],
    baseline: Annotated[str | None, Option(metavar="VARIANT", help="What the differences are from.")] = None,
    metric: Annotated[
        str | None, Option(metavar="TAG", help="What the curves show, if not eval/success_rate.")
    ] = None,
    target: Annotated[
        Path | None, Option("--out", metavar="DIR", help="Where to write, if not the sweep's report/.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a sweep's table, and write it as Markdown, LaTeX and CSV, with learning curves."""
    from marl_llm.ablation import reporting

    found = reporting.report(folder, baseline=baseline, metric=metric, out=target)
    if as_json:
        print(json.dumps({"baseline": found.baseline, "variants": found.variants}, allow_nan=False))
    else:
        out.print(printable(str(found)))
