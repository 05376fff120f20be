"""Saves the episodes and the result of a test in a run's `evals/`."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from marl_llm.runs.folder import RunFolder
from marl_llm.runs.rollouts import write_episodes
from marl_llm.types import Episode
from marl_llm.utils.files import write_atomically

_COPY_OF = "copy_of"  # in the record of a test's short name


def save_test(folder: RunFolder, name: str, episodes: Sequence[Episode], record: Mapping[str, Any]) -> Path:
    """Writes `episodes` to a Parquet file, whose path it returns, and `record` to a JSON file beside it."""
    path = folder.evaluation(name)
    write_episodes(path, episodes, step=0)
    _write_record(path, record)
    return path


def copy_as_latest(folder: RunFolder, name: str, name_at: Callable[[int | None], str]) -> None:
    """Copies the saved test `name` to its name without a step, such as `test-trained`.

    Args:
        folder: the run.
        name: the test, with its step.
        name_at: gives the name of such a test at a step, or without one.
    """
    saved, latest = folder.evaluation(name), folder.evaluation(name_at(None))
    earlier = _read_record(latest)
    step = earlier.get("settings", {}).get("step")
    if step is not None and _COPY_OF not in earlier and latest.exists():
        kept = folder.evaluation(name_at(step))  # release 0.2.0 wrote only the name without a step
        if not kept.exists():
            _copy(latest, kept, earlier)
    _copy(saved, latest, _read_record(saved) | {_COPY_OF: name})


def saved_tests(folder: RunFolder, distinct: bool) -> list[str]:
    """Returns the names of a run's saved tests. If `distinct`, one with two names has only the short one."""
    paths = sorted((folder.path / "evals").glob("test-*.parquet"))
    copied = {_read_record(path).get(_COPY_OF) for path in paths} if distinct else set()
    return sorted(path.stem for path in paths if path.stem not in copied)


def _copy(source: Path, target: Path, record: Mapping[str, Any]) -> None:
    write_atomically(target, source.read_bytes())
    _write_record(target, record)


def _write_record(path: Path, record: Mapping[str, Any]) -> None:
    write_atomically(path.with_suffix(".json"), json.dumps(record, indent=2, default=str).encode())


def _read_record(path: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged: the episodes can be read without it."""
    try:
        return dict(json.loads(path.with_suffix(".json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
