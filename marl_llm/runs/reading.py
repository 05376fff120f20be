"""A run's records as pandas frames. It works while the run is still training."""

import json
import logging
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.runs.best import has_succeeded, leading_measure
from marl_llm.runs.folder import RunFolder, SettingChange, numbered, read_metrics
from marl_llm.runs.rollouts import read_picture, read_rows, saved_tests

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger("marl_llm")
Numbers = int | Iterable[int] | None


@dataclass(frozen=True)
class RunRecords:
    """Reads the configuration, metrics and episodes of the run folder at `path`."""

    path: Path

    @property
    def config(self) -> Config:
        """The configuration that the run trained with."""
        return RunFolder(self.path).config()

    @property
    def is_game(self) -> bool:
        """Whether the run trained its agents as opponents."""
        return RunFolder(self.path).is_game()

    @property
    def measure(self) -> str:
        """The metric by which its task is judged: `success_rate`, `reward` or `info/KEY`."""
        return leading_measure(self.config.eval.best_by, has_succeeded(RunFolder(self.path)))

    @property
    def changes(self) -> pd.DataFrame:
        """What resumes have changed: each `key`, its `old` and `new` value, and the `step` after which."""
        return pd.DataFrame(RunFolder(self.path).changes(), columns=list(SettingChange._fields))

    @property
    def metrics(self) -> pd.DataFrame:
        """The logged metrics, with one row per step."""
        folder = RunFolder(self.path)
        if not folder.metrics.exists() and folder.is_set_up:
            log.warning("%s is missing, so the run shows no metrics.", folder.metrics)
        rows = read_metrics(folder)
        return pd.DataFrame(rows) if rows else pd.DataFrame({"step": []})

    @property
    def sources(self) -> list[str]:
        """Where episodes come from: `train`, `validation`, and saved tests such as `test-base`."""
        return ["train", "validation", *saved_tests(RunFolder(self.path), distinct=True)]

    def files(self, source: str = "train", step: Numbers = None) -> dict[int, Path]:
        """Returns the Parquet files of one of `sources`, by ascending step: all, or those of `step`."""
        folder = RunFolder(self.path)
        if source == "train":
            files = folder.rollouts()
        elif source == "validation":
            files = numbered(self.path / "evals", "-validation.parquet")
        elif source in saved_tests(folder, distinct=False):
            files = {0: folder.evaluation(source)}
        else:
            known = ", ".join(self.sources)
            raise InputError(f"The run has no source '{source}'. Choose from: {known}.")
        steps = whole_numbers("step", step)
        if steps is None:
            return files
        return {number: files[number] for number in sorted(files.keys() & set(steps))}

    def rollouts(
        self,
        source: str = "train",
        *,
        step: Numbers = None,
        episode: Numbers = None,
        seed: Numbers = None,
        role: str | None = None,
        success: bool | None = None,
        columns: Sequence[str] | None = None,
    ) -> pd.DataFrame:
        """Returns one row per candidate reply. Only the steps and columns asked for are read.

        Args:
            source: one of `sources`.
            step: only this step, or these steps.
            episode: only the episodes with these numbers within a step.
            seed: only the problems with these seeds.
            role: only this role's replies.
            success: only the rows with this outcome.
            columns: the columns to read; by default all.
        """
        RunFolder(self.path).check_role(role)
        wanted = _wanted(episode, seed, success) | {"role": None if role is None else [role]}
        frame = read_rows(self.files(source, step).values(), columns, wanted).to_pandas()
        for column in {"info", "measures"}.intersection(frame):
            decoded = map(json.loads, frame[column].fillna("{}"))
            frame[column] = pd.Series(decoded, frame.index, object)
        return frame

    def outcomes(
        self,
        source: str = "train",
        *,
        step: Numbers = None,
        episode: Numbers = None,
        seed: Numbers = None,
        success: bool | None = None,
    ) -> pd.DataFrame:
        """Returns one row per trajectory, with its success, ending and turns. No text is read.

        A training trajectory may be the best of K, or hinted. For rates, use `plays`.
        The arguments are those of `rollouts`.
        """
        wanted = _wanted(episode, seed, success) | {"last": [True]}
        return _ends(self.files(source, step).values(), wanted)

    def plays(self, source: str = "train", *, step: Numbers = None) -> pd.DataFrame:
        """Returns `outcomes` for the plays of the policy on its own, which `success_rate` counts.

        Release 0.2.0 did not mark them, so its steps give no rows.
        """
        return _ends(self.files(source, step).values(), {"own_last": [True]})

    def picture(self, digest: str) -> "Image":
        """Returns the Pillow image for a `digest` in the rollouts' column `pictures`."""
        return read_picture(self.path, digest).open()

    def __fspath__(self) -> str:
        return str(self.path)


def _ends(paths: Iterable[Path], wanted: Mapping[str, list[Any] | None]) -> pd.DataFrame:
    """Returns how the trajectories ended whose last rows are `wanted`."""
    columns = ["step", "episode", "seed", "success", "ending", "turn"]
    frame = read_rows(paths, columns, wanted).to_pandas()
    return frame.assign(turns=frame.pop("turn") + 1)


def _wanted(episode: Numbers, seed: Numbers, success: bool | None) -> dict[str, list[Any] | None]:
    if success not in (None, True, False):
        raise InputError(f"success must be True, False or None, not {success!r}.")
    return {
        "episode": whole_numbers("episode", episode),
        "seed": whole_numbers("seed", seed),
        "success": None if success is None else [bool(success)],
    }


def whole_numbers(name: str, given: Numbers) -> list[int] | None:
    """Returns the number or numbers of the argument `name` as a list."""
    if given is None:
        return None
    items = given if isinstance(given, Iterable) else [given]
    try:
        numbers = [operator.index(item) for item in items]
    except TypeError:
        raise InputError(f"{name} must be a whole number or several, not {given!r}.") from None
    for number in numbers:
        if not 0 <= number < 2**63:
            raise InputError(f"{name} must be from 0 to 2**63 - 1, not {number}.")
    return numbers
