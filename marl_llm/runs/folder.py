"""The layout of a run folder, and its description in `run.json`."""

import json
import os
import platform
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from marl_llm.config import Overrides, dump_config, load_config
from marl_llm.errors import InputError
from marl_llm.runs.files import write_atomically
from marl_llm.settings import Config

FORMAT_VERSION = 1
_PACKAGES = ("marl-llm", "torch", "transformers", "peft", "pettingzoo", "gymnasium", "numpy")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def open(cls, path: str | PathLike[str]) -> "RunFolder":
        folder = cls(Path(path).expanduser())
        if not folder.exists:
            raise InputError(
                f"{path} is not a run folder: it has no run.json. Name the --out of a training run."
            )
        if folder.description()["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer marl-llm. Upgrade to open it.")
        return folder

    @property
    def exists(self) -> bool:
        return os.path.isfile(self.path / "run.json")

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    def rollout(self, step: int) -> Path:
        return self.path / "rollouts" / f"step-{step:06d}.parquet"

    def rollouts(self) -> dict[int, Path]:
        return numbered(self.path / "rollouts", ".parquet")

    def evaluation(self, name: str) -> Path:
        return self.path / "evals" / f"{name}.parquet"

    def adapter(self, policy: str) -> Path:
        return self.path / "adapters" / policy

    def saved_adapter(self, policy: str) -> Path | None:
        """None for a policy that is the bare base model."""
        if policy not in self.description()["adapters"]:
            return None
        if not (self.adapter(policy) / "adapter_config.json").is_file():
            raise InputError(
                f"The adapter {self.adapter(policy)} is missing. `train --resume` writes it again."
            )
        return self.adapter(policy)

    def config(self, overrides: Overrides = ()) -> Config:
        return load_config(self.path / "config.yaml", overrides)

    def policies(self) -> dict[str, str]:
        """The policy of each role."""
        return self.description()["policies"]

    def description(self) -> dict[str, Any]:
        path = self.path / "run.json"
        try:
            found = json.loads(path.read_bytes())
            int(found["format_version"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged or not ours: {error}") from None
        return found

    def check_unused(self) -> None:
        try:
            if self.exists:
                raise InputError(
                    f"--out: {self.path} holds a run already. Choose another folder, or --resume it."
                )
            if self.path.is_dir() and any(entry.name != ".lock" for entry in self.path.iterdir()):
                raise InputError(f"--out: {self.path} is not empty. Choose a new or empty folder.")
            nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        except OSError as error:
            raise InputError(
                f"--out: cannot use {self.path}: {error.strerror}. Choose another folder."
            ) from None
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"--out: {nearest} is not a folder that you can write to. Choose another.")

    def write_config(self, config: Config) -> None:
        write_atomically(self.path / "config.yaml", dump_config(config).encode())

    def describe(self, policies: Mapping[str, str], adapters: list[str], hardware: Mapping[str, Any]) -> None:
        description = {
            "format_version": FORMAT_VERSION,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
            "git_commit": _git_commit(),
            "hardware": {"platform": platform.platform(), "cores": os.cpu_count(), **hardware},
            "policies": dict(policies),
            "adapters": adapters,
        }
        write_atomically(self.path / "run.json", json.dumps(description, indent=2).encode())


def numbered(folder: Path, suffix: str = "") -> dict[int, Path]:
    """The entries named `step-N`, by ascending step."""
    names = {
        path.name.removeprefix("step-").removesuffix(suffix): path for path in folder.glob(f"step-*{suffix}")
    }
    return dict(sorted((int(name), path) for name, path in names.items() if name.isdecimal()))


def _git_commit() -> str | None:
    """Of the working folder, where the experiment's own code lives."""
    try:
        found = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return found.stdout.strip() if found.returncode == 0 else None
