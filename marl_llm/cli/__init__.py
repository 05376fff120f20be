"""The `marl-llm` command."""

import logging
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from marl_llm.cli import commands, environments, runs
from marl_llm.cli.terminal import LogHandler, err, printable
from marl_llm.errors import InputError, TrainingError
from marl_llm.utils.files import NO_SPACE
from marl_llm.utils.process import collect_less_often

app = typer.Typer(
    help="Train teams of language-model agents with reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("train")(commands.train)
app.command("eval")(commands.evaluate)
app.command("crossplay")(runs.crossplay)
app.command("contributions")(runs.contributions)
app.command("list")(commands.list_names)
app.command("check-env")(environments.check_env)
app.command("play")(environments.play)
app.command("show")(runs.show)
app.command("export")(runs.export)
app.command("serve")(runs.serve)
app.command("audit")(runs.audit)
app.command("sparsity")(runs.sparsity)
app.command("sweep")(commands.sweep)
app.command("report")(commands.report)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"marl-llm {version('marl-llm')}")
        raise typer.Exit


_VERSION = typer.Option("--version", help="Print the version.", callback=_print_version)


@app.callback()
def _options(_: Annotated[bool, _VERSION] = False) -> None:
    pass


def main(args: list[str] | None = None) -> None:
    # Torch's idle threads would spin so long that other work makes a step many times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    collect_less_often()
    log = logging.getLogger("marl_llm")
    handler = LogHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        app(args, prog_name="marl-llm")
    except (InputError, TrainingError) as error:
        err.print(f"Error: {printable(str(error))}", style="red")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise
        target = error.filename or "the output"
        err.print(printable(f"Error: Cannot write {target}: {error.strerror}."), style="red")
        sys.exit(1)
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        log.propagate = True
