"""The commands `train`, `eval` and `list`. Each imports late, so that help and errors come at once."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from marl_llm.cli.teams import with_interval
from marl_llm.cli.terminal import (
    AsJson,
    Pairs,
    RunPath,
    StepOption,
    TrainingProgress,
    err,
    out,
    printable,
    progress_bar,
)
from marl_llm.config.loading import load_config, preset_names
from marl_llm.monitoring.alerts import left_out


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
            run = run_training(settings, out=folder, resume=resume, on_step=on_step)
    except KeyboardInterrupt as interrupt:
        err.print(printable(str(interrupt) or "Stopped."))
        raise Exit(130) from None
    err.print(printable(f"Done. Score it on unseen problems with: marl-llm eval {run.path}"))
    out.print(printable(str(run.path)))


def evaluate(
    run: RunPath,
    overrides: Pairs = None,
    base: Annotated[bool, Option("--base", help="Play the trained roles untrained.")] = False,
    swap_roles: Annotated[bool, Option("--swap-roles", help="Rotate the adapters by one role.")] = False,
    step: StepOption = None,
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
            on_episode=lambda total: bar.update(task, total=total, advance=1),
        )
    if as_json:
        print(json.dumps(result))
        return
    for name, own in result.get("problems", {}).items():
        out.print(printable(f"{name}: {_score(own)}"))
    out.print(_score(result), style="bold")
    if not base:
        out.print(f"Scored {step_name(result['settings']['step'])}.")
    if reuse := result.get("kvcomm"):
        out.print(
            f"KVCOMM reused {reuse['share_of_tokens']:.1%} of the prompts' tokens, "
            f"in {reuse['reused_calls']} of {reuse['calls']} calls"
        )
    # Local rewards make a team's returns differ too, but there nobody wins.
    rates = {"wins": "win_rate", "draws": "draw_rate", "forfeits": "forfeit_rate"} if result["game"] else {}
    for role, own in result["roles"].items():
        wins = "".join(f", {word} {own[key]:.1%}" for word, key in rates.items() if key in own)
        out.print(printable(f"{role}: mean reward {own['reward']:.3f}{wins}"))


def list_names(as_json: AsJson = False) -> None:
    """List the environments, algorithms and presets."""
    from marl_llm.env.registry import env_names
    from marl_llm.methods import ALGORITHMS

    names = {"envs": env_names(), "algorithms": list(ALGORITHMS), "presets": preset_names()}
    if as_json:
        print(json.dumps(names))
        return
    for kind, own in names.items():
        out.print(kind, style="bold")
        out.print("".join(f"  {printable(name)}\n" for name in own), end="")


def _score(result: dict[str, Any]) -> str:
    trained = result["trained_problems"]
    if not result["episodes"]:
        return f"no result: all {trained} problems were trained on or imitated"
    low, high = result["ci95"]
    samples, scored, available = (result[key] for key in ("samples", "problems_scored", "problems_available"))
    parts = [
        f"success {result['success_rate']:.1%} (95% interval {low:.1%} to {high:.1%}) "
        f"on {result['episodes']} episodes"
    ]
    if samples > 1:
        parts.append(f"pass@{samples} {result['pass_at'][str(samples)]:.1%}")
    if "majority_success_rate" in result:
        parts.append(f"majority of {samples} {result['majority_success_rate']:.1%}")
    parts += [left_out(result), f"{result['mean_turns']:.2f} turns on average"]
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
