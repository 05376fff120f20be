"""The commands `train`, `eval`, `sweep`, `report` and `list`.

Each imports late, so that help and errors come at once.
"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from marl_llm.cli.runs import runs_and_overrides, with_interval
from marl_llm.cli.terminal import (
    AsJson,
    Pairs,
    StepOption,
    TrainingProgress,
    err,
    out,
    printable,
    progress_bar,
)
from marl_llm.config.algorithm import AUTO
from marl_llm.config.loading import describe_preset, load_config, preset_names
from marl_llm.config.recipes import BUILT_IN
from marl_llm.monitoring.alerts import left_out
from marl_llm.runs.best import interval_over_problems, measure_text, measure_value

_RATES = {"win_rate": "wins", "draw_rate": "draws", "forfeit_rate": "forfeits"}


def train(
    config: Annotated[str, Argument(metavar="CONFIG", help="A YAML file, or a preset such as quickstart.")],
    overrides: Pairs = None,
    folder: Annotated[
        Path | None, Option("--out", metavar="DIR", help="The run folder; by default a new one in runs/.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint in --out.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print settings, first prompts, placement and memory, then stop.")
    ] = False,
) -> None:
    """Train a team, and print the run folder. It never overwrites a run."""
    from marl_llm.training.idle_settings import refuse_idle_settings
    from marl_llm.training.preflight import preflight
    from marl_llm.training.train import train as run_training

    settings = load_config(config, overrides or ())
    if dry_run:
        if not resume:
            refuse_idle_settings(settings)
        with preflight(settings, for_here=False) as spec:
            from marl_llm.training.dry_run import describe

            out.print(printable(describe(spec)))
        return
    try:
        with progress_bar() as bar:
            on_step = TrainingProgress(bar, settings.train)
            run = run_training(settings, out=folder, resume=resume, on_step=on_step, on_start=on_step.follow)
    except KeyboardInterrupt as interrupt:
        err.print(printable(str(interrupt) or "Stopped."))
        raise Exit(130) from None
    err.print(printable(f"Done. Score it on unseen problems with: marl-llm eval {run.path}"))
    out.print(printable(str(run.path)))


def evaluate(
    run: Annotated[str, Argument(metavar="RUN_OR_TEAM", help="A run's folder, or an exported team.")],
    overrides: Pairs = None,
    base: Annotated[bool, Option("--base", help="Play the trained roles untrained.")] = False,
    swap_roles: Annotated[bool, Option("--swap-roles", help="Rotate the adapters by one role.")] = False,
    step: StepOption = None,
    validation: Annotated[bool, Option("--validation", help="Score validation problems, not test.")] = False,
    trust_code: Annotated[bool, Option("--trust-code", help="Run an exported team's environment.")] = False,
    as_json: AsJson = False,
) -> None:
    """Score a run on test problems, with one reply per decision."""
    from marl_llm.runs.steps import step_name
    from marl_llm.teams import evaluation

    with progress_bar() as bar:
        task = bar.add_task("evaluating", total=None)
        result = evaluation.evaluate(
            run,
            overrides or (),
            base=base,
            swap_roles=swap_roles,
            step=step,
            split="validation" if validation else "test",
            trust_code=trust_code,
            on_episode=lambda total: bar.update(task, total=total, advance=1),
        )
    if as_json:
        print(json.dumps(result))
        return
    for name, benchmark in result.get("problems", {}).items():
        out.print(printable(f"{name}: {_score(benchmark)}"))
    out.print(printable(_score(result)), style="bold")
    if not base:
        out.print(f"Scored {step_name(result['settings']['step'])}.")
    if reuse := result.get("kvcomm"):
        out.print(
            f"KVCOMM reused {reuse['share_of_tokens']:.1%} of the prompts' tokens, "
            f"in {reuse['reused_calls']} of {reuse['calls']} calls"
        )
    for role, figures in result["roles"].items():
        parts = [f"mean reward {figures['reward']:.3f}"]
        if result["game"]:  # local rewards make a team's returns differ too, but there nobody wins
            parts += [f"{word} {figures[key]:.1%}" for key, word in _RATES.items() if key in figures]
        out.print(printable(f"{role}: {', '.join(parts)}"))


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
        results = sweeping.sweep(file, overrides or (), out=folder, jobs=jobs, ray=ray)
    except KeyboardInterrupt:
        err.print("Stopped. The same command goes on from here.")
        raise Exit(130) from None
    out.print(printable(str(results)))
    if results.problems:
        raise Exit(1)


def report(
    folders: Annotated[
        list[str], Argument(metavar="DIR...", help="A sweep; or runs, then any KEY=VALUE for their tests.")
    ],
    baseline: Annotated[str | None, Option(metavar="VARIANT", help="What the differences are from.")] = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="success_rate, reward, info/KEY, or a tag for the curves.")
    ] = None,
    target: Annotated[
        Path | None, Option("--out", metavar="DIR", help="Where to write, if not the first folder's report/.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print the table of a sweep or of runs, and write it as Markdown, LaTeX and CSV, with curves."""
    from marl_llm.ablation import reporting

    names, overrides = runs_and_overrides(folders)
    results = reporting.report(names, overrides, baseline=baseline, metric=metric, out=target)
    if as_json:
        printed = {"baseline": results.baseline, "metric": results.metric, "variants": results.variants}
        print(json.dumps(printed, allow_nan=False))
    else:
        out.print(printable(str(results)))


def list_names(as_json: AsJson = False) -> None:
    """List the environments, algorithms, recipes and presets."""
    from marl_llm.env.registry import env_names
    from marl_llm.methods import ALGORITHMS

    names = {"envs": env_names(), "algorithms": [AUTO, *ALGORITHMS], "recipes": list(BUILT_IN)}
    presets = {name: describe_preset(name) for name in preset_names()}
    if as_json:
        measured = {name: preset.measured for name, preset in presets.items() if preset.measured}
        print(json.dumps(names | {"presets": list(presets), "measured": measured}))
        return
    for kind in names:
        out.print(kind, style="bold")
        for name in names[kind]:
            out.print(f"  {printable(name)}")
    out.print("presets", style="bold")
    width = max(map(len, presets))
    for name, preset in presets.items():
        status = f"measured: docs/{preset.measured}" if preset.measured else "not measured"
        out.print(f"  {name:<{width}}  {preset.description} ({status})")


def _score(result: dict[str, Any]) -> str:
    trained = result["trained_problems"]
    if not result["episodes"]:
        return f"no result: all {trained} problems were trained on or imitated"
    measure = result["measure"]
    lead = measure_text(measure, result[measure])
    if interval := interval_over_problems(result, measure):
        ends = (measure_value(measure, end) for end in interval)
        lead += f" (95% interval {' to '.join(ends)})"
    samples = result["samples"]
    scored, available = result["problems_scored"], result["problems_available"]
    parts = [f"{lead} on {result['episodes']} episodes"]
    has_success = measure == "success_rate" or result["success_rate"]
    if has_success and measure != "success_rate":
        parts.append(measure_text("success_rate", result["success_rate"]))
    if has_success and samples > 1:
        parts.append(f"pass@{samples} {result['pass_at'][str(samples)]:.1%}")
    if has_success and "majority_success_rate" in result:
        parts.append(f"majority of {samples} {result['majority_success_rate']:.1%}")
    parts += [left_out(result), f"{result['mean_turns']:.2f} turns on average"]
    if measure != "reward":
        parts.append(f"team reward {with_interval(result['reward'], result['reward_ci95'])}")
    if trained:
        parts.append(f"{trained} trained problems left out")
    if seen := result["seen_prompts"]:
        parts.append(f"{seen} episodes open with a prompt that was trained on")
    if available:
        whole = result["settings"]["eval"]["episodes"] == "all" or scored + trained == available
        advice = "" if whole else " (eval.episodes=all plays every one)"
        parts.append(f"scored {scored} of {available} problems{advice}")
    return ", ".join(parts)
