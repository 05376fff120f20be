"""The commands that look into a run or use its team."""

import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from rich.table import Table
from rich.text import Text
from typer import Argument, Exit, Option

from marl_llm.cli.terminal import AsJson, Pairs, RunPath, StepOption, err, out, printable
from marl_llm.errors import InputError
from marl_llm.runs.best import measure_label, measure_value
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.steps import step_name
from marl_llm.utils.files import write_atomically
from marl_llm.utils.importing import require

_LIMIT = 3
_PLAYERS = "Runs, RUN@STEP, base, scripted or random; then any KEY=VALUE for the first run."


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
    from marl_llm.runs.viewer.selection import select, total_tally
    from marl_llm.runs.viewer.trees import in_run_order, outline, read_trees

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
        counts = total_tally(selection.outcomes, selection.own_outcomes) if selection.reports_success else ""
        figures = "; ".join(filter(None, [selection.mean_score, counts]))
        err.print(printable(f"Over all {total:,} episodes: {figures}."))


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


def crossplay(
    players: Annotated[list[str], Argument(metavar="RUN...", help=_PLAYERS)],
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw a heat map in this PNG file.")] = None,
    step: StepOption = None,
    as_json: AsJson = False,
) -> None:
    """Play every player against, or with, every other, from every seat."""
    from marl_llm.teams import lineups

    if plot:
        require("matplotlib", "report")  # now, and not after the games
    names, overrides = runs_and_overrides(players)
    result = lineups.crossplay(names, overrides, step=step)
    if as_json:
        print(json.dumps(result))
    else:
        _show_crossplay(result)
    if plot:
        write_atomically(plot, heat_map(result))
        err.print(printable(f"The heat map is in {plot}."))


def runs_and_overrides(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Tells runs from KEY=VALUE, although a sweep's grid may have named a folder with a `=`."""
    overrides = [text for text in arguments if "=" in text and not os.path.exists(text.partition("@")[0])]
    return [text for text in arguments if text not in overrides], overrides


def contributions(
    run: RunPath, overrides: Pairs = None, step: StepOption = None, as_json: AsJson = False
) -> None:
    """Measure what each role's training adds, by playing it untrained."""
    from marl_llm.teams import lineups

    result = lineups.contributions(run, overrides or (), step=step)
    if as_json:
        print(json.dumps(result))
        return
    for measure in dict.fromkeys((result["measure"], "team_reward")):
        shares = result[measure]
        table = Table("role", "lost without its training", "Shapley value", box=None)
        for role, figures in shares["roles"].items():
            cells = [with_interval(**estimate) for estimate in figures.values()]
            table.add_row(Text(printable(role)), *cells)
        trained = with_interval(**shares["trained"])
        untrained = with_interval(**shares["untrained"])
        out.print(f"{measure}: trained {trained}, untrained {untrained}", style="bold")
        out.print(table)
    scored, problems = result["problems_scored"], result["problems"]
    out.print(f"With 95% intervals, over {scored} of {problems} problems.")
    out.print(f"Scored {step_name(result['step'])}.")
    _show_trained(result)


def heat_map(result: dict[str, Any]) -> bytes:
    """Draws the rewards of a cross-play `result` as a PNG file."""
    from matplotlib.figure import Figure

    names, rewards = [name[-30:] for name in result["players"]], result["reward"]
    figure = Figure(figsize=(3.5 + 0.7 * len(names), 2.5 + 0.7 * len(names)), layout="constrained")
    axes, places = figure.subplots(), range(len(names))
    largest = max(abs(value) for row in rewards for value in row) or 1
    end = 1.6 * largest  # so that the colours are pale behind the text
    image = axes.imshow(rewards, cmap="RdBu", vmin=-end, vmax=end)
    axes.set_xticks(places, names, rotation=30, ha="right", parse_math=False)
    axes.set_yticks(places, names, parse_math=False)
    for row in places:
        for column in places:
            axes.text(column, row, f"{rewards[row][column]:z.2f}", ha="center", va="center")
    figure.colorbar(image, label="the row's mean return")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    return buffer.getvalue()


def _show_crossplay(result: dict[str, Any]) -> None:
    names = [Text(printable(name)) for name in result["players"]]
    measure = result["measure"]
    own_measure = [] if measure == "reward" else [printable(measure_label(measure))]
    headings = ("row's return (95% interval)", "wins", "draws", "forfeits")
    table = Table("row", "column", *own_measure, *headings, box=None)
    for row, name in enumerate(names):
        for column, other in enumerate(names):
            reward = with_interval(result["reward"][row][column], result["ci95"][row][column])
            rates = (result[key][row][column] for key in ("win_rate", "draw_rate", "forfeit_rate"))
            value = result[measure][row][column]
            lead = ["n/a" if value is None else measure_value(measure, value)] if own_measure else []
            table.add_row(name, other, *lead, reward, *(f"{rate:.1%}" for rate in rates))
    out.print(table)
    temperature = result["settings"]["temperature"]
    out.print(f"Over all seats, on {result['problems']} problems at eval.temperature={temperature:g}.")
    for name, step in result["steps"].items():
        out.print(printable(f"{name} played with {step_name(step)}."))
    _show_trained(result)
    if gain := round(result.get("own_partner_gain", 0), 3):
        out.print(f"A run earns {gain:+} more with itself than with the other runs.")


def _show_trained(result: dict[str, Any]) -> None:
    if trained := result["trained_problems"]:
        out.print(f"{trained} problems were trained on or imitated, and are left out.")


def with_interval(mean: float, ci95: list[float] | None) -> str:
    """Returns a mean as text, with its interval if it has one."""
    return f"{mean:z.3f}" + (f" ({ci95[0]:z.3f} to {ci95[1]:z.3f})" if ci95 else "")


def export(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder; it may still be training.")],
    folder: Annotated[Path, Option("--out", metavar="DIR", help="A new or empty folder.")],
    step: StepOption = None,
    accept_changed: Annotated[
        list[str] | None, Option(metavar="KEY", help="Export although the files of this key have changed.")
    ] = None,
    with_code: Annotated[bool, Option("--with-code", help="Add the environment's code and prompts.")] = False,
    with_problems: Annotated[
        bool, Option("--with-problems", help="Add those, and its problem files.")
    ] = False,
) -> None:
    """Write a team to publish: adapters, role map, settings and a model card."""
    from marl_llm.teams.export import export_team

    target = export_team(run, folder, step, accept_changed or (), with_code, with_problems)
    out.print(printable(str(target)))


def serve(
    source: Annotated[str, Argument(metavar="RUN_OR_TEAM", help="A run's folder, or an exported team.")],
    overrides: Pairs = None,
    step: StepOption = None,
    host: Annotated[
        str, Option(help="The address to listen on. Any but loopback needs a key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="MARL_LLM_SERVE_KEY", help="The key that clients must send.")
    ] = None,
    max_tokens: Annotated[int, Option(min=1, help="The longest reply that a request may ask for.")] = 4096,
    max_queue: Annotated[int, Option(min=1, help="Replies that may wait or be in progress.")] = 256,
) -> None:
    """Serve a team to OpenAI clients, with each role as a model, and print the base URL."""
    from marl_llm.teams import serving

    def on_ready(server: Any, roles: Sequence[str]) -> None:
        err.print(printable(f"Serving the models {', '.join(roles)}. Ctrl-C stops."))
        print(server.url, flush=True)

    serving.serve(
        source,
        overrides or (),
        step=step,
        host=host,
        port=port,
        key=api_key,
        max_tokens=max_tokens,
        max_queue=max_queue,
        on_ready=on_ready,
    )
