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
    from marl_llm.runs.folder import RunFolder
    from marl_llm.runs.run import load_run
    from marl_llm.runs.viewer.outline import outline
    from marl_llm.runs.viewer.selection import select, total_tally
    from marl_llm.runs.viewer.trees import in_run_order, read_trees

    if megabytes is not None and page is None:
        raise InputError("--megabytes is the size of a page. Add --html FILE, or leave it out.")
    run = load_run(folder)
    RunFolder(run.path).check_role(role)
    sources = run.sources if source is None else [source]
    recorded = sorted({number for name in sources for number in run.files(name)})
    if missing := set(step or ()) - set(recorded):
        known = f"Choose from {recorded[0]} to {recorded[-1]}." if recorded else "It has none yet."
        if 1 < len(recorded) <= recorded[-1] - recorded[0]:
            known = f"The nearest is {min(recorded, key=lambda number: abs(number - min(missing)))}."
        raise InputError(f"--step: the run has no such episodes at step {min(missing)}. {known}")
    filters: dict[str, Any] = {"step": step, "episode": episode, "seed": seed, "success": success}
    if page is not None:
        if page.suffix.lower() not in (".html", ".htm") and page.is_file():
            raise InputError(f"--html: {page} exists and is not a page. Name a file that ends in .html.")
        filters |= {"limit": limit} if limit else {}
        filters |= {} if megabytes is None else {"megabytes": megabytes}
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
    more = " For more: --limit, --step, --failed, or --html FILE." if len(trees) < selection.matching else ""
    err.print(f"{len(trees):,} of {selection.matching:,} matching episodes.{more}")
    if len(trees) < (total := sum(row["episodes"] for row in selection.totals)):
        counts = total_tally(selection.outcomes, selection.own_outcomes)
        err.print(printable(f"Over all {total:,} episodes: {counts}."))


def audit(run: RunPath) -> None:
    """Check a run's recorded tool calls and delegations. Exits 1 on a violation."""
    from marl_llm.runs import audit as auditing
    from marl_llm.runs.run import load_run

    found = auditing.audit(load_run(run))
    if not found.episodes:
        out.print("The run has recorded no tool calls or delegations.")
        return
    for episode, broken in found.broken.items():
        for name, message in broken:
            out.print(printable(f"{episode}: {name}: {message}".replace("\n", "\\n")), style="red")
    if found.unfinished:
        out.print(f"{found.unfinished} trajectories were cut short, so their open tasks are undecided.")
    verdict = f"{len(found.broken)} break a property" if found.broken else "no violations"
    out.print(f"{found.tasks} calls and delegations in {found.episodes} episodes: {verdict}.")
    if found.broken:
        raise Exit(1)


def sparsity(
    run: RunPath,
    tolerance: Annotated[float, Option(min=0, help="A smaller change counts as none.")] = 1e-5,
    ranks: Annotated[bool, Option(help="With --json, also each change's rank. Slow.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show which share of the weights a run left unchanged, and how far its policies' changes overlap."""
    folder = RunFolder.open(run)
    from marl_llm.recipes.sparse import sparsity_report

    report = sparsity_report(folder, tolerance, ranks)
    if as_json:
        print(json.dumps(report))
        return
    for name, policy in report["policies"].items():
        title = f"{name} ({', '.join(policy['roles'])}): {policy['unchanged']:.1%} unchanged"
        out.print(
            printable(f"{title} within {tolerance:g} in float32; weights: {policy['weights']}"), style="bold"
        )
        for layer, share in policy["layers"].items():
            out.print(printable(f"  {layer}: {share:.1%}"))
    for pair in report["overlaps"]:
        if pair["overlap"] is not None:
            made = f"{pair['overlap']:.1%} of the changes of {pair['of']} are in {pair['with']} too"
            out.print(printable(f"{made}; by chance {pair['chance']:.1%}"))
