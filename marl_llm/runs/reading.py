"""A run's records as pandas frames. It works while the run is still training."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.dataset as ds

from marl_llm.errors import InputError, suggest
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.rollouts import SCHEMA
from marl_llm.settings import Config


@dataclass(frozen=True)
class Run:
    path: Path

    @property
    def config(self) -> Config:
        return RunFolder(self.path).config()

    @property
    def metrics(self) -> pd.DataFrame:
        """One row per step."""
        rows = read_metrics(RunFolder(self.path))
        return pd.DataFrame(rows) if rows else pd.DataFrame({"step": []})

    def rollouts(
        self, *, step: int | Iterable[int] | None = None, role: str | None = None, success: bool | None = None
    ) -> pd.DataFrame:
        """One row per candidate reply. Only the files of the steps asked for are read."""
        folder = RunFolder(self.path)
        files = folder.rollouts()
        if step is not None:
            steps = set(step) if isinstance(step, Iterable) else {step}
            files = {number: path for number, path in files.items() if number in steps}
        if role is not None and role not in folder.policies():
            raise InputError(f"The run has no role '{role}'. {suggest(role, folder.policies())}")
        wanted = ds.scalar(True)
        for column, value in (("role", role), ("success", success)):
            if value is not None:
                wanted &= ds.field(column) == value
        return (
            ds.dataset(list(map(str, files.values())), SCHEMA, "parquet").to_table(filter=wanted).to_pandas()
        )

    def __fspath__(self) -> str:
        return str(self.path)


def load_run(path: str | PathLike[str]) -> Run:
    return Run(RunFolder.open(path).path)


def read_metrics(folder: RunFolder) -> list[dict[str, Any]]:
    """Leaves out a last line that is still being written, or was torn by a crash."""
    lines = folder.metrics.read_bytes().splitlines() if folder.metrics.exists() else []
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError:
            if number < len(lines):
                raise InputError(
                    f"{folder.metrics}, line {number}: not JSON. Mend or remove the line."
                ) from None
    return rows
