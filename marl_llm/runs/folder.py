"""The layout of a run folder, and its description in `run.json`."""

import json
import os
import platform
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

from marl_llm.config.loading import Overrides, dump_config, load_config, read_yaml
from marl_llm.config.schema import Config
from marl_llm.errors import InputError, suggest
from marl_llm.types import ADAPTER_FILES, FULL_FILES
from marl_llm.utils.files import PARTIAL, write_atomically

Adapters = Mapping[str, Mapping[str, bytes]]  # by policy, the files of a PEFT folder by name
Fingerprints = dict[str, dict[str, str]]  # by configuration key, a digest of each file that it names

FORMAT_VERSION = 1
# Every release writes these late in the file: the first when keys are sorted, the second otherwise.
_ALWAYS_STORED = ("train.weight_decay", "ray.data_parallel")
_PACKAGES = ("marl-llm", "torch", "transformers", "peft", "pettingzoo", "gymnasium", "numpy")


@dataclass(frozen=True)
class RunFolder:
    """The paths in a run folder, and access to its description, configuration and adapters."""

    DESCRIPTION: ClassVar[str] = "run.json"

    path: Path

    @classmethod
    def open(cls, path: str | PathLike[str]) -> Self:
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
        return os.path.isfile(self.path / self.DESCRIPTION)

    @property
    def is_set_up(self) -> bool:
        """False for a run that was killed before `config.yaml`, the last file of its setting up."""
        return self.exists and (self.path / "config.yaml").exists()

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def trained(self) -> Path:
        return self.path / "trained.jsonl"

    def rollout(self, step: int) -> Path:
        return self.path / "rollouts" / f"step-{step:06d}.parquet"

    def rollouts(self) -> dict[int, Path]:
        return numbered(self.path / "rollouts", ".parquet")

    def evaluation(self, name: str) -> Path:
        return self.path / "evals" / f"{name}.parquet"

    def checkpoint(self, step: int, kind: str = "checkpoints") -> Path:
        return self.path / kind / f"step-{step:06d}.safetensors"

    def checkpoints(self) -> dict[int, Path]:
        return numbered(self.path / "checkpoints", ".safetensors")

    def best(self) -> dict[int, Path]:
        """Steps that were the best on validation in their time. The last is the best now."""
        return numbered(self.path / "best", ".safetensors")

    def earlier_best(self) -> dict[int, Path]:
        """Steps that were the best before a resume changed how validation scores."""
        return numbered(self.path / "best" / "earlier", ".safetensors")

    def adapter(self, policy: str) -> Path:
        return self.path / "adapters" / policy

    def files_of(self, policy: str) -> tuple[str, str]:
        return FULL_FILES if policy in self.description().get("full", ()) else ADAPTER_FILES

    def saved_adapter(self, policy: str) -> Path | None:
        """Returns the folder of a policy's adapter; None for a policy that is the bare base model."""
        if policy not in self.description()["adapters"]:
            return None
        if not all((self.adapter(policy) / name).is_file() for name in self.files_of(policy)):
            raise InputError(
                f"The adapter {self.adapter(policy)} is missing. `train --resume` writes it again."
            )
        return self.adapter(policy)

    def read_adapters(self) -> Adapters:
        folders = filter(None, map(self.saved_adapter, self.description()["adapters"]))
        return {path.name: {name: (path / name).read_bytes() for name in files_in(path)} for path in folders}

    def write_adapters(self, adapters: Adapters) -> None:
        for policy, files in adapters.items():
            for name, content in files.items():
                write_atomically(self.adapter(policy) / name, content)

    def config(self, overrides: Overrides = ()) -> Config:
        path = self.path / "config.yaml"
        try:
            stored = load_config(_upgraded(_whole(read_yaml(path), path)))
        except InputError as error:
            hint = " If a newer marl-llm wrote it, upgrade." if "unknown key" in str(error) else ""
            where = "" if str(path) in str(error) else f"{path}: "
            raise InputError(f"{where}{error}{hint}") from None
        return load_config(stored, overrides)

    def policies(self) -> dict[str, str]:
        """The policy of each role."""
        return self.description()["policies"]

    def check_role(self, role: str | None) -> None:
        if role is not None and role not in (roles := self.policies()):
            raise InputError(f"The run has no role '{role}'. {suggest(role, roles)}")

    def description(self) -> dict[str, Any]:
        path = self.path / self.DESCRIPTION
        try:
            found = json.loads(path.read_bytes())
            if found["format_version"] <= FORMAT_VERSION:
                for name in (*found["policies"].values(), *found["adapters"]):
                    if not re.fullmatch(r"[\w-][\w. -]*", name):
                        raise ValueError(f"{name!r:.60} cannot name a policy")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged or not ours: {error}") from None
        return found

    def inputs(self) -> Fingerprints:
        path = self.path / "inputs.json"
        try:
            found = json.loads(path.read_bytes()) if path.exists() else {}
            return {key: dict(files) for key, files in found.items()}
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged: {error}. Remove it to go on without its checks.") from None

    def check_unused(self) -> None:
        if self.exists:
            raise InputError(
                f"--out: {self.path} holds a run already. Choose another folder, or --resume it."
            )
        check_new(self.path, ignoring=(".lock", f".run.json.*{PARTIAL}"))  # of a run killed as it began

    def write_inputs(self, inputs: Fingerprints) -> None:
        write_atomically(self.path / "inputs.json", json.dumps(inputs, indent=2).encode())

    def write_config(self, config: Config, inputs: Fingerprints) -> None:
        self.write_inputs(inputs)
        stored = config.model_copy(update={"accept_changed": []})  # which holds for one command
        write_atomically(self.path / "config.yaml", dump_config(stored).encode())

    def describe(self, policies: Mapping[str, str], adapters: Adapters, hardware: Mapping[str, Any]) -> None:
        description = {
            "format_version": FORMAT_VERSION,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
            "git_commit": _git_commit(),
            "hardware": {"platform": platform.platform(), "cores": os.cpu_count(), **hardware},
            "policies": dict(policies),
            "adapters": list(adapters),
            "full": [policy for policy, files in adapters.items() if FULL_FILES[1] in files],
        }
        write_atomically(self.path / "run.json", json.dumps(description, indent=2).encode())


def _whole(values: Any, path: Path) -> dict[str, Any]:
    """Refuses a stored configuration that was cut off, since defaults would stand in for the rest."""
    for key in _ALWAYS_STORED:
        section, _, name = key.partition(".")
        own = values.get(section) if isinstance(values, dict) else None
        if not isinstance(own, dict) or own.get(name) is None:
            raise InputError(f"{path} is empty or cut off: it lacks {key}. Restore it.")
    return values


def _upgraded(values: dict[str, Any]) -> dict[str, Any]:
    """Returns a configuration that release 0.2.0 or 0.1.0 stored with the meaning that it had then."""
    env, evaluation = values.get("env"), values.get("eval")
    if isinstance(env, dict) and "read_as" not in env:
        env["read_as"] = "0.2.0"
        if isinstance(evaluation, dict) and not evaluation.get("temperature"):
            evaluation["samples"] = 1  # all were the same play
    return values


def run_of_adapter(adapter: Path) -> RunFolder | None:
    """Returns the run in whose `adapters/` the folder `adapter` is, if any."""
    run = RunFolder(adapter.parent.parent)
    return run if adapter.parent.name == "adapters" and run.is_set_up else None


def files_in(adapter: Path) -> tuple[str, str]:
    is_lora = (adapter / ADAPTER_FILES[0]).is_file() or not (adapter / FULL_FILES[1]).is_file()
    return ADAPTER_FILES if is_lora else FULL_FILES


def check_new(out: Path, ignoring: tuple[str, ...] = ()) -> None:
    """`out` must be new or hold only names that match `ignoring`, and be in a place that can be written."""
    try:
        if out.is_dir() and any(not any(map(entry.match, ignoring)) for entry in out.iterdir()):
            raise InputError(f"--out: {out} is not empty. Choose a new or empty folder.")
        nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    except OSError as error:
        raise InputError(f"--out: cannot use {out}: {error.strerror}. Choose another folder.") from None
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"--out: {nearest} is not a folder that you can write to. Choose another.")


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
