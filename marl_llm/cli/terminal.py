"""What the commands share: their options, their output and the progress bar."""

import contextlib
import logging
import math
import sys
import unicodedata
from datetime import timedelta
from pathlib import Path
from typing import IO, Annotated, Any, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from typer import Argument, Option

from marl_llm.config.schema import TrainSettings
from marl_llm.monitoring.alerts import left_out
from marl_llm.utils.harmless import Harmless


class _Stderr:
    """Standard error, which drops what it cannot write: a closed pipe or a full log file ends no run."""

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._stream().write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream().flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream(), name)

    def _stream(self) -> IO[str]:
        # While a progress bar shows, Rich puts a proxy there that prints through this console.
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)


out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(file=cast(IO[str], _Stderr()), markup=False, highlight=False, emoji=False, soft_wrap=True)
_BIDI_CONTROLS = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str) -> str:
    """Spells out control characters, which could otherwise move the cursor or recolour the screen."""
    return "".join(
        ascii(char)[1:-1]
        if char in _BIDI_CONTROLS or (unicodedata.category(char) in ("Cc", "Cs") and char not in "\n\t")
        else char
        for char in text
    )


class LogHandler(logging.Handler):
    """Prints log records to standard error, with warnings in yellow."""

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        message = printable(record.getMessage())
        err.print(f"Warning: {message}" if warning else message, style="yellow" if warning else None)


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


def progress_bar() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=err,
        disable=not err.is_terminal,
        transient=True,
        speed_estimate_period=600,
        refresh_per_second=2,
    )


class TrainingProgress:
    """The `on_step` callback that advances the bar, and prints a line for each step."""

    def __init__(self, bar: Progress, train: TrainSettings) -> None:
        self._bar = bar
        self._train = train
        self._task = bar.add_task("starting", total=train.steps)
        self._seconds: list[float] = []
        self._harmless = Harmless("The progress line")

    def __call__(self, step: int, metrics: dict[str, float]) -> None:
        with self._harmless.attempt():
            self._show(step, metrics)

    def _show(self, step: int, metrics: dict[str, float]) -> None:
        if not self._seconds:
            self._bar.reset(self._task, completed=step - 1)  # a resumed run has a head start
        self._seconds = [*self._seconds[-19:], metrics["time/step"]]
        last = self._train.steps
        if self._train.max_tokens and (tokens := metrics["train/tokens_so_far"]):
            last = min(last, max(step, math.ceil(step * self._train.max_tokens / tokens)))
        self._bar.update(self._task, completed=step, total=last, description="training")
        rewards = [
            f"{tag.split('/')[1]} {value + metrics[tag.removesuffix('team_reward') + 'local_reward']:.2f}"
            for tag, value in metrics.items()
            if tag.startswith("role/") and tag.endswith("/team_reward")
        ]
        losses = [
            f"{tag.split('/')[1]} {value:.2f}"
            for tag, value in metrics.items()
            if tag.endswith("/supervised_loss")
        ]
        players = _players(metrics, "train/")
        parts = {"reward": players or rewards, "supervised loss": losses}
        line = f"step {step}/{self._train.steps}" + "".join(
            f"  {name}: {', '.join(own)}" for name, own in parts.items() if own
        )
        if "train/success_rate" in metrics:
            success = "" if players else f" success {metrics['train/success_rate']:.0%}"
            line += f" {success} ({left_out(metrics, 'train/')})"
        elif "uft/hinted_success_rate" in metrics:
            success = f"success with hints {metrics['uft/hinted_success_rate']:.0%}"
            line += f"  {success} ({left_out(metrics, 'train/')})"
        if self._bar.disable:
            left = (last - step) * sum(self._seconds) / len(self._seconds)
            line += f"  {timedelta(seconds=round(left))} left"
        err.print(printable(line))
        if "eval/success_rate" in metrics:
            scores = ", ".join(players and _players(metrics, "eval/"))
            scores = scores or f"success {metrics['eval/success_rate']:.1%}"
            line = f"step {step}: validation {scores} ({left_out(metrics, 'eval/')})"
            err.print(printable(line), style="bold green")


def _players(metrics: dict[str, float], prefix: str) -> list[str]:
    """Each role's return and share of wins. Training has those only in a game."""
    return [
        f"{tag.split('/')[2]} {metrics[tag.removesuffix('win_rate') + 'reward']:.2f} (wins {rate:.0%})"
        for tag, rate in metrics.items()
        if tag.startswith(f"{prefix}role/") and tag.endswith("/win_rate")
    ]
