"""The commands that look into a run: `show`, `audit` and `sparsity`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from marl_llm.cli.terminal import AsJson, RunPath, err, out, printable
from marl_llm.errors import InputError
from marl_llm.runs.folder import RunFolder

_LIMIT = 3


def show(
    folder: RunPath,
    page: Annotated[
        Path | None, Option("--html", metavar="FILE", help="Write one page to open in a browser.")
    ] = None,
    source: Annotated[
        str | None, Option(help="train, validation, or a saved test such as test-base.")
    ] = None,
    step: Annotated[list[int] | None, Option(help="Only this step; may be repeated.")] = None,
    episode: Annotated[list[int] | None, Option(help="Only this number within a step.")] = None,
    seed: Annotated[list[int] | None, Option(help="Only this problem, at every step.")] = None,
    success: Annotated[
        bool | None, Option("--succeeded/--failed", help="Only episodes with such a trajectory.")
    ] = None,
    role: Annotated[str | None, Option(help="Hide what the other roles read and said.")] = None,
    limit: Annotated[
        int | None, Option(min=1, help="Episodes at most; by default 3, or 300 on a page.")
    ] = None,
    megabytes: Annotated[
        float | None, Option(help="With --html, the most that the episodes may take; by default 8.")
    ] = None,
    prompts: Annotated[bool, Option(help="Show the prompts.")] = True,
) -> None:
    """Read episodes with every branch: some of each outcome, from the first step to the last."""
    from marl_llm.runs.run import load_run
    from marl_llm.runs.viewer.outline import outline
    from marl_llm.runs.viewer.selection import select, total_tally
    from marl_llm.runs.viewer.trees import in_run_order, read_trees

    if megabytes is not None and page is None:
        raise InputError("--megabytes is the size of a page. Add --html FILE, or leave it out.")
    run = load_run(folder)
    RunFolder(run.path).check_role(role)
    sources = run.sources if source is None else [source]
    _check_steps(step or [], sorted({number for name in sources for number in run.files(name)}))
    filters: dict[str, Any] = {"step": step, "episode": episode, "seed": seed, "success": success}
    if page is not None:
        if page.suffix.lower() not in (".html", ".htm") and page.is_file():
            raise InputError(f"--html: {page} exists and is not a page. Name a file that ends in .html.")
        if limit:
            filters["limit"] = limit
        if megabytes is not None:
            filters["megabytes"] = megabytes
        viewer = run.show(source, role=role, prompts=prompts, **filters)
        out.print(printable(str(viewer.save(page))))
        err.print(viewer.summary)
        return
    selection = select(run, source, limit or _LIMIT, **filters)
    trees = sorted(read_trees(run, selection), key=in_run_order)
    for tree in trees:
        for text, style in outline(tree, role, prompts):
            out.print(printable(text), style=style or None)
        out.print()
    summary = f"{len(trees):,} of {selection.matching:,} matching episodes."
    if len(trees) < selection.matching:
        summary += " For more: --limit, --step, --failed, or --html FILE."
    err.print(summary)
    total = sum(row["episodes"] for row in selection.totals)
    if len(trees) < total:
        counts = total_tally(selection.outcomes, selection.own_outcomes)
        err.print(printable(f"Over all {total:,} episodes: {counts}."))


def _check_steps(wanted: list[int], recorded: list[int]) -> None:
    missing = min(set(wanted) - set(recorded), default=None)
    if missing is None:
        return
    if not recorded:
        advice = "It has none yet."
    elif recorded == list(range(recorded[0], recorded[-1] + 1)):
        advice = f"Choose from {recorded[0]} to {recorded[-1]}."
    else:
        advice = f"The nearest is {min(recorded, key=lambda number: abs(number - missing))}."
    raise InputError(f"--step: the run has no such episodes at step {missing}. {advice}")


def audit(run: RunPath) -> None:
    """Check a run's recorded tool calls and delegations. Exits 1 on a violation."""
    from marl_llm.runs import audit as auditing
    from marl_llm.runs.run import load_run

    findings = auditing.audit(load_run(run))
    if not findings.episodes:
        out.print("The run has recorded no tool calls or delegations.")
        return
    for episode, broken in findings.broken.items():
        for name, message in broken:
            out.print(printable(f"{episode}: {name}: {message}".replace("\n", "\\n")), style="red")
    if findings.unfinished:
        out.print(f"{findings.unfinished} trajectories were cut short, so their open tasks are undecided.")
    verdict = f"{len(findings.broken)} break a property" if findings.broken else "no violations"
    out.print(f"{findings.tasks} calls and delegations in {findings.episodes} episodes: {verdict}.")
    if findings.broken:
        raise Exit(1)


def sparsity(
    run: RunPath,
    tolerance: Annotated[float, Option(min=0, help="A smaller change counts as none.")] = 1e-5,
    ranks: Annotated[bool, Option(help="With --json, also each change's rank. Slow.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the share of weights that a run left unchanged, and how its policies' changes overlap."""
    folder = RunFolder.open(run)
    from marl_llm.recipes.sparse import sparsity_report

    report = sparsity_report(folder, tolerance, ranks)
    if as_json:
        print(json.dumps(report))
        return
    for name, policy in report["policies"].items():
        title = f"{name} ({', '.join(policy['roles'])}): {policy['unchanged']:.1%} unchanged"
        title += f" within {tolerance:g} in float32; weights: {policy['weights']}"
        out.print(printable(title), style="bold")
        for layer, share in policy["layers"].items():
            out.print(printable(f"  {layer}: {share:.1%}"))
    for pair in report["overlaps"]:
        if pair["overlap"] is not None:
            made = f"{pair['overlap']:.1%} of the changes of {pair['of']} are in {pair['with']} too"
            out.print(printable(f"{made}; by chance {pair['chance']:.1%}"))
