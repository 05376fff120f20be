"""The layout of a sweep's folder, and what it records of each run."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from marl_llm.config.loading import flatten
from marl_llm.config.privacy import describe_change
from marl_llm.config.recipes import RecipeSettings
from marl_llm.config.roles import RoleSettings
from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.runs.folder import RunFolder
from marl_llm.training.resume import with_earlier_defaults
from marl_llm.utils.files import write_atomically

Status = Literal["finished", "failed", "unfinished", "outdated", "missing"]
Settings = Mapping[str, Any]  # by dotted key
# What a key was in release 0.2.0 if a record lacks it: that release did not have it, or left out its default.
DEFAULTS = flatten(with_earlier_defaults(Config()).model_dump())
_ROLE_DEFAULTS = RoleSettings().model_dump()
_RECIPE_DEFAULTS = RecipeSettings.model_validate(
    dict.fromkeys(RecipeSettings.model_fields, True)
).model_dump()
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Slot:
    """The files of one run in a sweep. Its log and record lie beside the run folder, which may not exist."""

    root: Path
    variant: str
    seed: int

    def __str__(self) -> str:
        return f"{self.variant}, seed {self.seed}"

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.root / self.variant / f"seed-{self.seed}")

    @property
    def has_trained(self) -> bool:
        """Whether the run may hold trained weights. Without its metrics, any adapters may be such."""
        run = self.run
        logged = run.metrics.stat().st_size if run.metrics.exists() else (run.path / "adapters").exists()
        return bool(logged or run.checkpoints() or run.best() or run.rollouts())

    @property
    def is_of_earlier_release(self) -> bool:
        """Whether it has trained with the defaults of release 0.2.0 or 0.1.0."""
        settings = self.record().get("settings", {})
        return bool(settings and _value(settings, "env.read_as")) and self.has_trained

    def file(self, suffix: Literal[".json", ".log", ".yaml"]) -> Path:
        return self.run.path.with_suffix(suffix)

    def record(self) -> dict[str, Any]:
        """The `settings` that it was started with and, once it has ended, its `result` or `error`."""
        try:
            return dict(json.loads(self.file(".json").read_bytes()))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError) as error:
            return {"error": f"{self.file('.json')} is damaged: {error}"}

    def write(self, record: Mapping[str, Any]) -> None:
        write_atomically(self.file(".json"), json.dumps(record, indent=2).encode())

    def status(self, settings: Settings) -> tuple[Status, str]:
        """How the run stands if its variant has these `settings` now, and why."""
        record = self.record()
        if "error" in record:
            return "failed", record["error"]
        if not record or ("result" in record and not self.run.exists):
            return "missing", "its folder is gone" if record else "not started"
        if changed := changes(record.get("settings", {}), settings):
            return "outdated", "; ".join(changed.values())
        return ("finished", "") if "result" in record else ("unfinished", "running or interrupted")


@dataclass(frozen=True)
class SweepFolder:
    """A sweep's folder, and its description in `sweep.json`."""

    path: Path

    @property
    def exists(self) -> bool:
        return os.path.isfile(self.path / "sweep.json")

    def contents(self) -> dict[str, Any]:
        """The `baseline`, and under `variants` each one's `seeds` and `settings`."""
        if not self.exists:
            raise InputError(f"{self.path} holds no sweep: it has no sweep.json. Name the --out of a sweep.")
        try:
            found = json.loads((self.path / "sweep.json").read_bytes())
            newer = found["format_version"] > _FORMAT_VERSION
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.path / 'sweep.json'} is damaged ({error}). Replace its content with "
                '{"format_version": 1, "variants": {}} and start the sweep again.'
            ) from None
        if newer:
            raise InputError(f"{self.path} was written by a newer marl-llm. Upgrade to open it.")
        return found

    def slots(self) -> list[Slot]:
        """The runs that the sweep has listed so far."""
        variants = self.contents()["variants"] if self.exists else {}
        return [
            Slot(self.path, name, seed) for name, variant in variants.items() for seed in variant["seeds"]
        ]

    def variant_names(self) -> set[str]:
        return {slot.variant for slot in self.slots()}

    @classmethod
    def at(cls, out: str | os.PathLike[str]) -> "SweepFolder":
        """Returns the folder `out`. Raises InputError unless it is new, empty or holds a sweep."""
        folder = cls(Path(out).expanduser().resolve())
        if folder.exists:
            folder.contents()
        elif RunFolder(folder.path).exists:
            raise InputError(f"--out: {folder.path} holds a single run. Choose a new or empty folder.")
        else:
            RunFolder(folder.path).check_unused()
        return folder

    def describe(self, settings: Mapping[str, Settings], seeds: list[int], baseline: str) -> None:
        """Writes `sweep.json`. Started runs stay listed, so a dropped seed cannot hide a failure."""
        variants: dict[str, Any] = {name: {"seeds": seeds, "settings": own} for name, own in settings.items()}
        for name, earlier in (self.contents()["variants"] if self.exists else {}).items():
            slots = (Slot(self.path, name, seed) for seed in earlier["seeds"])
            if started := [slot.seed for slot in slots if slot.run.exists or "error" in slot.record()]:
                now = variants.get(name, earlier | {"seeds": []})
                variants[name] = now | {"seeds": list(dict.fromkeys([*now["seeds"], *started]))}
        contents = {"format_version": _FORMAT_VERSION, "baseline": baseline, "variants": variants}
        write_atomically(self.path / "sweep.json", json.dumps(contents, indent=2).encode())


def changes(before: Settings, now: Settings) -> dict[str, str]:
    """Each changed key, with a sentence. A key that only one version of the package has is at its default."""
    pairs = {key: [_value(side, key) for side in (before, now)] for key in {**before, **now}}
    return {key: describe_change(key, old, new) for key, (old, new) in pairs.items() if old != new}


def _value(settings: Settings, key: str) -> Any:
    """A role's or a recipe's keys have defaults only where that role has settings, or that recipe is on."""
    if key in settings or key in DEFAULTS:
        return settings.get(key, DEFAULTS.get(key))
    section, _, name = key.rpartition(".")
    kind, _, inner = section.rpartition(": ")[2].partition(".")
    if not any(other.startswith(f"{section}.") for other in settings):
        return None
    return (_ROLE_DEFAULTS if kind == "roles" else _RECIPE_DEFAULTS.get(inner, {})).get(name)
