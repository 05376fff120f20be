"""A progress bar with the time left; where there is no terminal, a line per step."""

import math
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from marl_llm.cli.terminal import err, printable
from marl_llm.config.schema import TrainSettings
from marl_llm.monitoring.failures import left_out
from marl_llm.utils.harmless import Harmless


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
