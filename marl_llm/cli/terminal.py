"""What the commands share: their options, their output and the progress bar."""

import contextlib
import logging
import sys
import unicodedata
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import IO, Annotated, Any, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from typer import Argument, Option

from marl_llm.config.schema import TrainSettings
from marl_llm.monitoring.alerts import left_out
from marl_llm.runs.best import Leader, measure_text
from marl_llm.runs.folder import RunFolder
from marl_llm.utils.files import Harmless

Metrics = dict[str, float]


class _Stderr:
    """Standard error, which drops what it cannot write, so that a closed pipe ends no run."""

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


_plain_console = partial(Console, markup=False, highlight=False, emoji=False, soft_wrap=True)
out = _plain_console()
err = _plain_console(file=cast(IO[str], _Stderr()))
_BIDI_CONTROLS = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str) -> str:
    """Spells out control characters, which could move the cursor or recolour the screen."""
    return "".join(ascii(char)[1:-1] if _is_control(char) else char for char in text)


def _is_control(char: str) -> bool:
    if char in "\n\t":
        return False
    return char in _BIDI_CONTROLS or unicodedata.category(char) in ("Cc", "Cs")


class LogHandler(logging.Handler):
    """Prints log records to standard error, with warnings in yellow."""

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        if record.levelno >= logging.WARNING:
            err.print(f"Warning: {message}", style="yellow")
        else:
            err.print(message)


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

    def follow(self, folder: Path) -> None:
        """Takes the run's folder, which knows the task's measure."""
        self._leader = Leader(RunFolder(folder))

    def __call__(self, step: int, metrics: Metrics) -> None:
        with self._harmless.attempt():
            self._show(step, metrics)

    def _show(self, step: int, metrics: Metrics) -> None:
        if not self._seconds:
            self._bar.reset(self._task, completed=step - 1)  # a resumed run has a head start
        self._seconds = [*self._seconds[-19:], metrics["time/step"]]
        done = self._train.share_done(step, metrics)
        last = max(step, round(step / done)) if done else step + 1
        about = "" if last == self._train.steps or done >= 1 else "~"
        self._bar.update(self._task, completed=step, total=last, description="training")
        measure = self._leader.after(metrics)
        line = f"step {step}/{about}{last}{_training_figures(metrics, measure)}"
        if self._bar.disable:
            seconds_left = (last - step) * fmean(self._seconds)
            line += f"  {timedelta(seconds=round(seconds_left))} left"
        err.print(printable(line))
        if "eval/success_rate" in metrics:
            line = f"step {step}: validation {_validation_figures(metrics, measure)}"
            err.print(printable(line), style="bold green")


def _training_figures(metrics: Metrics, measure: str) -> str:
    players = _players(metrics, "train/")
    rewards = [
        f"{role} {reward + metrics[f'role/{role}/local_reward']:.2f}"
        for role, reward in _by_name(metrics, "role/", "/team_reward").items()
    ]
    losses = [
        f"{tag.split('/')[1]} {loss:.2f}" for tag, loss in metrics.items() if tag.endswith("/supervised_loss")
    ]
    text = ""
    if f"train/{measure}" in metrics and not players:
        text += f"  {measure_text(measure, metrics[f'train/{measure}'])}"
    elif "uft/hinted_success_rate" in metrics:
        text += f"  success with hints {metrics['uft/hinted_success_rate']:.0%}"
    if players or rewards:
        text += f"  reward: {', '.join(players or rewards)}"
    if losses:
        text += f"  supervised loss: {', '.join(losses)}"
    if "train/success_rate" in metrics or "uft/hinted_success_rate" in metrics:
        text += f"  ({left_out(metrics, 'train/')})"
    return text


def _validation_figures(metrics: Metrics, measure: str) -> str:
    is_game = bool(_players(metrics, "train/"))
    players = _players(metrics, "eval/") if is_game else []
    measure = measure if f"eval/{measure}" in metrics else "reward"  # no play has reported it
    scores = ", ".join(players) or measure_text(measure, metrics[f"eval/{measure}"])
    return f"{scores} ({left_out(metrics, 'eval/')})"


def _players(metrics: Metrics, prefix: str) -> list[str]:
    """Returns each role's return and share of wins. Training has those only in a game."""
    return [
        f"{role} {metrics[f'{prefix}role/{role}/reward']:.2f} (wins {rate:.0%})"
        for role, rate in _by_name(metrics, f"{prefix}role/", "/win_rate").items()
    ]


def _by_name(metrics: Metrics, start: str, end: str) -> Metrics:
    """Returns the metrics whose tags have this `start` and `end`, by the name between the two."""
    tags = [tag for tag in metrics if tag.startswith(start) and tag.endswith(end)]
    return {tag.removeprefix(start).removesuffix(end): metrics[tag] for tag in tags}
