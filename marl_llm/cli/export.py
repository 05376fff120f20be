"""The command `marl-llm export`, which writes a team to publish."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from marl_llm.cli.parameters import StepOption
from marl_llm.cli.terminal import out, printable


def export(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder; it may still be training.")],
    folder: Annotated[Path, Option("--out", metavar="DIR", help="A new or empty folder.")],
    step: StepOption = None,
    accept_changed: Annotated[
        list[str] | None, Option(metavar="KEY", help="Export although the files of this key have changed.")
    ] = None,
) -> None:
    """Write a team to publish: adapters, role map, settings and a model card."""
    from marl_llm.training.export import export_team

    out.print(printable(str(export_team(run, folder, step, accept_changed or ()))))
