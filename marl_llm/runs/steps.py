"""Chooses the step whose adapters are played or exported, and reads them."""

import logging
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from marl_llm.errors import InputError, TrainingError
from marl_llm.runs.best import decline
from marl_llm.runs.folder import Adapters, RunFolder, read_metrics

log = logging.getLogger("marl_llm")

Step = int | str | None  # a number, "last", "best", or None for the default


class Weights(NamedTuple):
    """All of a run's adapters at one step."""

    step: int | None  # None if the run has no checkpoint to tell it by
    adapters: Adapters


def step_name(step: int | None) -> str:
    """Names the step of some `Weights`, for messages."""
    return "the adapters of a run that has no checkpoint" if step is None else f"step {step}"


def checked_step(step: Step, option: str = "--step") -> Step:
    """Returns `step` as a number, "last", "best" or None."""
    if step is None:
        return None
    text = str(step).strip().lower()
    if text in ("last", "best"):
        return text
    if not (text.isdecimal() and len(text) < 20):
        raise InputError(f"{option}: give 'last', 'best' or the number of a step, not {text!r:.60}.")
    return int(text)


def adapters_at(folder: RunFolder, step: Step = None, option: str = "--step") -> Weights:
    """Reads the adapters of `step` from one file, so they are of one step while the run trains.

    By default that is the last step, unless validation shows it worse than the best beyond noise.
    Messages name the `option` that chooses the step.
    """
    step = checked_step(step)
    if step is None:
        return _default(folder, option)
    if step == "last":
        return _read(folder.checkpoints) or _without_checkpoint(folder)
    if step == "best":
        return _best(folder, option)
    return _numbered(folder, int(step), option)


def default_is_last(folder: RunFolder) -> bool:
    """Whether the default step is the last, as far as one can tell without reading weights."""
    return _why_best(folder, max(folder.checkpoints(), default=None)) is None


def unpack(weights: Weights, prefix: str | None = None) -> tempfile.TemporaryDirectory[str]:
    """Writes `weights` to a new temporary folder, which is laid out as a run's."""
    try:
        copy = tempfile.TemporaryDirectory(prefix=prefix)
        RunFolder(Path(copy.name)).write_adapters(weights.adapters)
    except (OSError, TrainingError) as error:
        raise TrainingError(
            f"Cannot unpack the adapters in the temporary folder: {error.__cause__ or error}. "
            "Set TMPDIR to one with more room."
        ) from error
    return copy


def _default(folder: RunFolder, option: str) -> Weights:
    last = _read(folder.checkpoints)
    reason = _why_best(folder, last.step if last else None)
    if reason and (best := _read(folder.best)):
        log.warning(
            "Taking step %d of %s, the best on validation, since %s. Set %s to last to overrule that.",
            *(best.step, folder.path, reason, option),
        )
        return best
    return last or _without_checkpoint(folder)


def _why_best(folder: RunFolder, last_checkpoint: int | None) -> str | None:
    """The reason to take the best step and not the last; None if there is none."""
    best_step = max(folder.best(), default=None)
    if best_step is None:
        return None
    metrics = read_metrics(folder)
    last_step = last_checkpoint or max((row["step"] for row in metrics), default=0)
    if (
        last_checkpoint is None
        and folder.config().train.share_done(last_step, metrics[-1] if metrics else {}) < 1
    ):
        return "the run has no checkpoint yet"
    return decline(folder, metrics, best_step, last_step)


def _best(folder: RunFolder, option: str) -> Weights:
    if best := _read(folder.best):
        return best
    raise InputError(
        f"{option} best: {folder.path} has no adapters from a validation. "
        f"Leave {option} out, or train with eval.every above 0."
    )


def _numbered(folder: RunFolder, step: int, option: str) -> Weights:
    def kept() -> dict[int, Path]:
        return folder.earlier_best() | folder.best() | folder.checkpoints()

    weights = _read(lambda: {number: path for number, path in kept().items() if number == step})
    if weights:
        return weights
    others = sorted(kept().keys() - {step})
    advice = f"Choose from: {', '.join(map(str, others))}." if others else f"Leave {option} out."
    raise InputError(f"{option} {step}: {folder.path} keeps no sound checkpoint of that step. {advice}")


def _read(listing: Callable[[], Mapping[int, Path]]) -> Weights | None:
    if not listing():
        return None
    from marl_llm.runs.checkpoints import newest_sound  # imports torch

    checkpoint = newest_sound(listing, with_state=False)
    return Weights(checkpoint.step, checkpoint.adapters) if checkpoint else None


def _without_checkpoint(folder: RunFolder) -> Weights:
    """The run's `adapters/`: those it began with, or its last if its checkpoints were removed."""
    adapters = folder.read_adapters()
    if saved_meanwhile := _read(folder.checkpoints):
        return saved_meanwhile
    if folder.config().train.trains:
        log.warning("%s has no checkpoint, so its adapters may be as they were before training.", folder.path)
    return Weights(None, adapters)
