"""The layout of a sweep's folder, and what it records of each run."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from marl_llm.config.privacy import describe_change
from marl_llm.errors import InputError
from marl_llm.runs import migrate
from marl_llm.runs.folder import RunFolder, check_version
from marl_llm.utils.files import write_atomically

Status = Literal["finished", "failed", "unfinished", "outdated", "missing"]
Settings = dict[str, Any]  # by dotted key
_FORMAT_VERSION = 2  # `runs/migrate.py` reads the first


@dataclass(frozen=True)
class Slot:
    """The files of one run in a sweep. Its log and record lie beside the run's folder."""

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
        """Whether the run may hold trained weights."""
        run = self.run
        if run.checkpoints() or run.best() or run.rollouts():
            return True
        if run.metrics.exists():
            return run.metrics.stat().st_size > 0
        return (run.path / "adapters").exists()  # without metrics, any adapters may be trained

    def file(self, suffix: Literal[".json", ".log", ".yaml"]) -> Path:
        return self.run.path.with_suffix(suffix)

    def record(self) -> dict[str, Any]:
        """Returns the `settings` that it began with and, at its end, its `result` or `error`."""
        try:
            return migrate.sweep_record(json.loads(self.file(".json").read_bytes()))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError, AttributeError) as error:
            return {"error": f"{self.file('.json')} is damaged: {error}"}

    def write(self, record: Mapping[str, Any]) -> None:
        write_atomically(self.file(".json"), json.dumps(record, indent=2).encode())

    def status(self, settings: Settings) -> tuple[Status, str]:
        """How the run stands if its variant has these `settings` now, and why."""
        record = self.record()
        if "error" in record:
            return "failed", record["error"]
        if not record:
            return "missing", "not started"
        if "result" in record and not self.run.exists:
            return "missing", "its folder is gone"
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
            stored = json.loads((self.path / "sweep.json").read_bytes())
            check_version(self.path, stored["format_version"], _FORMAT_VERSION)
            variants = stored["variants"].items()
            return stored | {"variants": {name: migrate.sweep_record(entry) for name, entry in variants}}
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{self.path / 'sweep.json'} is damaged ({error}). Replace its content with "
                '{"format_version": 1, "variants": {}} and start the sweep again.'
            ) from None

    def variants(self) -> dict[str, Any]:
        """The `seeds` and `settings` of each variant that the sweep has listed so far."""
        return self.contents()["variants"] if self.exists else {}

    def slots(self) -> list[Slot]:
        """The runs that the sweep has listed so far."""
        variants = self.variants().items()
        return [Slot(self.path, name, seed) for name, entry in variants for seed in entry["seeds"]]

    @classmethod
    def at(cls, out: str | os.PathLike[str]) -> "SweepFolder":
        """Returns the folder `out`, which must be new or empty, or hold a sweep."""
        folder = cls(Path(out).expanduser().resolve())
        if folder.exists:
            folder.contents()
        elif RunFolder(folder.path).exists:
            raise InputError(f"--out: {folder.path} holds a single run. Choose a new or empty folder.")
        else:
            RunFolder(folder.path).check_unused()
        return folder

    def describe(
        self, settings: Mapping[str, Settings], seeds: list[int], baseline: str, notes: Sequence[str] = ()
    ) -> None:
        """Writes `sweep.json`. Started runs stay listed, so a dropped seed hides no failure."""
        variants: dict[str, Any] = {name: {"seeds": seeds, "settings": settings[name]} for name in settings}
        for name, earlier in self.variants().items():
            slots = [Slot(self.path, name, seed) for seed in earlier["seeds"]]
            started = [slot.seed for slot in slots if slot.run.exists or "error" in slot.record()]
            if started:
                now = variants.get(name, earlier | {"seeds": []})
                variants[name] = now | {"seeds": list(dict.fromkeys([*now["seeds"], *started]))}
        contents = {
            "format_version": _FORMAT_VERSION,
            "baseline": baseline,
            "notes": notes,
            "variants": variants,
        }
        write_atomically(self.path / "sweep.json", json.dumps(contents, indent=2).encode())


def changes(before: Settings, now: Settings) -> dict[str, str]:
    """Returns a sentence for each key that differs."""
    sentences = {}
    for key in before | now:
        old, new = migrate.recorded_value(before, key), migrate.recorded_value(now, key)
        if old != new:
            sentences[key] = describe_change(key, old, new)
    return sentences
