"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

RunPath = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Pairs = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Overrides with dotted keys and YAML values: train.steps=10"),
]
EnvName = Annotated[str, Argument(help="A registered name, module:callable or file.py:callable.")]
EnvArguments = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="The environment's arguments.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
StepOption = Annotated[
    str | None,
    Option(
        "--step",
        metavar="last|best|N",
        help="Whose adapters to take. By default the last, unless validation shows it worse than the best.",
    ),
]
