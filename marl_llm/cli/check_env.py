"""The command `marl-llm check-env`, which finds faults in an environment."""

from typing import Annotated

from typer import Exit, Option

from marl_llm.cli.parameters import EnvArguments, EnvName
from marl_llm.cli.terminal import out, printable
from marl_llm.config.loading import parse_overrides


def check_env(
    env: EnvName,
    pairs: EnvArguments = None,
    episodes: Annotated[int, Option(min=1, help="Problems to play from each split.")] = 3,
    timeout: Annotated[float, Option(min=0.01, max=86_400, help="Seconds that one step may take.")] = 30,
    max_replies: Annotated[int, Option(min=1, help="An episode longer than this never ends.")] = 500,
) -> None:
    """Check an environment without a model. Exits 1 on a finding."""
    from marl_llm.env.checker import check_environment

    args = parse_overrides(pairs or [])
    report = check_environment(env, args, episodes=episodes, timeout=timeout, max_replies=max_replies)
    for example in report.examples:
        out.print(printable(example))
    for player, count in report.episodes.items():
        mean = report.returns[player] / count
        out.print(f"{player:<8} replies: {report.wins[player]} of {count} succeed, mean return {mean:.2f}")
    for note in report.notes:
        out.print(printable(f"Note: {note}"))
    for kind, message in report.findings:
        out.print(printable(f"Finding ({kind}): {message}"), style="red")
    if report.findings:
        raise Exit(1)
    out.print("No findings.")
