"""The layout of a run folder, and its description in `run.json`."""

import json
import logging
import operator
import os
import platform
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from marl_llm.config.loading import Overrides, dump_config, load_config, read_yaml
from marl_llm.config.schema import Config
from marl_llm.errors import InputError, suggest
from marl_llm.runs import migrate
from marl_llm.types import ADAPTER_FILES, FULL_FILES
from marl_llm.utils.files import PARTIAL, write_atomically

log = logging.getLogger("marl_llm")
Adapters = Mapping[str, Mapping[str, bytes]]  # by policy, the files of a PEFT folder by name
Fingerprints = dict[str, dict[str, str]]  # by configuration key, a digest of each of its files

FORMAT_VERSION = 2  # of runs, checkpoints and exported teams; `migrate.py` reads the first
# One of these stands late in every `config.yaml`, whether or not its keys are sorted.
_ALWAYS_STORED = ("train.weight_decay", "ray.data_parallel")
_PACKAGES = ("marl-llm", "torch", "transformers", "peft", "pettingzoo", "gymnasium", "numpy")


class SettingChange(NamedTuple):
    """A setting that a resume changed."""

    step: int  # the last that had the old value
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key} went from {self.old} to {self.new} after step {self.step}"


@dataclass(frozen=True)
class RunFolder:
    """The paths in a run folder, and access to its description, configuration and adapters."""

    DESCRIPTION: ClassVar[str] = "run.json"

    path: Path

    @classmethod
    def open(cls, path: str | PathLike[str]) -> Self:
        folder = cls(Path(path).expanduser())
        if not folder.exists:
            advice = "Name the --out of a training run."
            raise InputError(f"{path} is not a run folder: it has no run.json. {advice}")
        check_version(path, folder.description()["format_version"])
        return folder

    @property
    def exists(self) -> bool:
        return os.path.isfile(self.path / self.DESCRIPTION)

    @property
    def is_set_up(self) -> bool:
        """False for a run that was killed before it wrote `config.yaml`, which comes last."""
        return self.exists and (self.path / "config.yaml").exists()

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def trained(self) -> Path:
        return self.path / "trained.jsonl"

    @property
    def untrained(self) -> Path:
        """The validation before the first step."""
        return self.path / "evals" / "untrained.json"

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
        return FULL_FILES if policy in self.description()["full"] else ADAPTER_FILES

    def saved_adapter(self, policy: str) -> Path | None:
        """Returns the folder of a policy's adapter; None if it is the bare base model."""
        if policy not in self.description()["adapters"]:
            return None
        path = self.adapter(policy)
        if not all((path / name).is_file() for name in self.files_of(policy)):
            raise InputError(f"The adapter {path} is missing. `train --resume` writes it again.")
        return path

    def read_adapters(self) -> Adapters:
        adapters = {}
        for policy in self.description()["adapters"]:
            path = self.saved_adapter(policy)
            assert path is not None
            adapters[policy] = {name: (path / name).read_bytes() for name in files_in(path)}
        return adapters

    def write_adapters(self, adapters: Adapters) -> None:
        for policy, files in adapters.items():
            for name, content in files.items():
                write_atomically(self.adapter(policy) / name, content)

    def config(self, overrides: Overrides = ()) -> Config:
        path = self.path / "config.yaml"
        try:
            values = read_yaml(path)
            _check_whole(values, path)
            stored = load_config(migrate.config_values(values))
        except InputError as error:
            hint = " If a newer marl-llm wrote it, upgrade." if "unknown key" in str(error) else ""
            where = "" if str(path) in str(error) else f"{path}: "
            raise InputError(f"{where}{error}{hint}") from None
        return load_config(stored, overrides)

    def policies(self) -> dict[str, str]:
        """The policy of each role."""
        return self.description()["policies"]

    def check_role(self, role: str | None) -> None:
        if role is not None and role not in self.policies():
            raise InputError(f"The run has no role '{role}'. {suggest(role, self.policies())}")

    def is_game(self) -> bool:
        """Whether the run trains its agents as opponents."""
        description = self.description()
        if "game" in description:
            return description["game"]
        try:
            metrics = read_metrics(self)
        except InputError as error:
            log.warning("%s Meanwhile, a game's episodes show as successes and failures.", error)
            metrics = []
        return migrate.was_game(self.config(), metrics)

    def note_game(self, is_game: bool) -> None:
        """Stores whether the run is a game, which it may find out only in play."""
        description = self.description()
        if description.get("game") != is_game:
            self._write_description(description | {"game": is_game})

    def changes(self) -> list[SettingChange]:
        """Returns what resumes have changed in how the run learns, in order."""
        return [SettingChange(**change) for change in self.description()["changes"]]

    def note_changes(self, changes: Sequence[SettingChange]) -> None:
        """Stores all of the run's `changes`."""
        if changes != self.changes():
            self._write_description(self.description() | {"changes": [one._asdict() for one in changes]})

    def description(self) -> dict[str, Any]:
        path = self.path / self.DESCRIPTION
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] <= FORMAT_VERSION:
                for name in (*stored["policies"].values(), *stored["adapters"]):
                    if not re.fullmatch(r"[\w-][\w. -]*", name):
                        raise ValueError(f"{name!r:.60} cannot name a policy")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged or not ours: {error}") from None
        return migrate.description(stored)

    def inputs(self) -> Fingerprints:
        path = self.path / "inputs.json"
        try:
            stored = json.loads(path.read_bytes()) if path.exists() else {}
            return {key: dict(files) for key, files in stored.items()}
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged: {error}. Remove it to go on without its checks.") from None

    def check_unused(self) -> None:
        if self.exists:
            advice = "Choose another folder, or --resume it."
            raise InputError(f"--out: {self.path} holds a run already. {advice}")
        left_by_a_killed_start = (".lock", f".run.json.*{PARTIAL}")
        check_new(self.path, ignoring=left_by_a_killed_start)

    def write_inputs(self, inputs: Fingerprints) -> None:
        write_atomically(self.path / "inputs.json", json.dumps(inputs, indent=2).encode())

    def write_config(self, config: Config, inputs: Fingerprints) -> None:
        self.write_inputs(inputs)
        stored = config.model_copy(update={"accept_changed": []})  # which holds for one command
        write_atomically(self.path / "config.yaml", dump_config(stored).encode())

    def describe(self, policies: Mapping[str, str], adapters: Adapters, hardware: Mapping[str, Any]) -> None:
        """Writes the `run.json` of a new run."""
        versions = {name: version(name) for name in _PACKAGES}
        description = {
            "format_version": FORMAT_VERSION,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "versions": {"python": platform.python_version(), **versions},
            "git_commit": _git_commit(),
            "hardware": {"platform": platform.platform(), "cores": os.cpu_count(), **hardware},
            "policies": dict(policies),
            "adapters": list(adapters),
            "full": [policy for policy, files in adapters.items() if FULL_FILES[1] in files],
        }
        self._write_description(description)

    def _write_description(self, description: Mapping[str, Any]) -> None:
        write_atomically(self.path / self.DESCRIPTION, json.dumps(description, indent=2).encode())


def run_of_adapter(adapter: Path) -> RunFolder | None:
    """Returns the run in whose `adapters/` the folder `adapter` is, if any."""
    run = RunFolder(adapter.parent.parent)
    return run if adapter.parent.name == "adapters" and run.is_set_up else None


def files_in(adapter: Path) -> tuple[str, str]:
    """Returns the names of the settings and the weights in a policy's folder."""
    is_lora = (adapter / ADAPTER_FILES[0]).is_file() or not (adapter / FULL_FILES[1]).is_file()
    return ADAPTER_FILES if is_lora else FULL_FILES


def read_metrics(folder: RunFolder) -> list[dict[str, Any]]:
    """Reads `metrics.jsonl`, without a last line that is half written."""
    lines = folder.metrics.read_bytes().splitlines() if folder.metrics.exists() else []
    rows = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            operator.index(row["step"])
            rows.append(row)
        except (ValueError, TypeError, KeyError):
            if number < len(lines):
                problem = "not JSON with a step. Mend or remove the line."
                raise InputError(f"{folder.metrics}, line {number}: {problem}") from None
    return rows


def computed_tokens(metrics: Mapping[str, float]) -> int:
    """Returns the tokens that went through a model, by the `metrics` of one step."""
    return int(sum(count for tag, count in metrics.items() if tag.endswith("_tokens_computed")))


def check_version(path: str | PathLike[str], stored: int, known: int = FORMAT_VERSION) -> None:
    """Refuses what is stored in a later format than the one that is `known`."""
    if stored > known:
        raise InputError(f"{path} was written by a newer marl-llm. Upgrade to open it.")


def check_new(out: Path, ignoring: tuple[str, ...] = ()) -> None:
    """Refuses a folder that cannot be written, or has entries but those that match `ignoring`."""
    try:
        entries = list(out.iterdir()) if out.is_dir() else []
        nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    except OSError as error:
        raise InputError(f"--out: cannot use {out}: {error.strerror}. Choose another folder.") from None
    for entry in entries:
        if not any(entry.match(pattern) for pattern in ignoring):
            raise InputError(f"--out: {out} is not empty. Choose a new or empty folder.")
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"--out: {nearest} is not a folder that you can write to. Choose another.")


def numbered(folder: Path, suffix: str = "") -> dict[int, Path]:
    """Returns the entries named `step-N`, by ascending step."""
    by_step = {}
    for path in folder.glob(f"step-*{suffix}"):
        number = path.name.removeprefix("step-").removesuffix(suffix)
        if number.isdecimal():
            by_step[int(number)] = path
    return dict(sorted(by_step.items()))


def _check_whole(values: Any, path: Path) -> None:
    """Refuses a stored configuration that was cut off, since defaults would replace the rest."""
    for key in _ALWAYS_STORED:
        section_name, _, name = key.partition(".")
        section = values.get(section_name) if isinstance(values, dict) else None
        if not isinstance(section, dict) or section.get(name) is None:
            raise InputError(f"{path} is empty or cut off: it lacks {key}. Restore it.")


def _git_commit() -> str | None:
    """Returns the commit of the working folder, where the experiment's own code lives."""
    command = ["git", "rev-parse", "HEAD"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None
