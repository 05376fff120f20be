"""Gathers a report's runs, from a sweep or from plain run folders, each with its test and its log."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from marl_llm.ablation.store import SweepFolder
from marl_llm.config.loading import Overrides
from marl_llm.errors import InputError
from marl_llm.runs.best import read_untrained
from marl_llm.runs.folder import RunFolder, SettingChange, computed_tokens, read_metrics

log = logging.getLogger("marl_llm")
Result = Mapping[str, Any]  # of one run's test, as `evaluate` gives it
COSTS = ("sampled_tokens", "computed_tokens", "seconds")  # columns of a log, summed up to each step


@dataclass(frozen=True)
class Entry:
    """One run of a report.

    Attributes:
        result: of its test; None if it has none, for the `reason` that goes with its `status`.
        log: its metrics and `COSTS` at each step from 0. None if some are lost.
        changes: what resumes changed in how it learns.
    """

    seed: int
    status: str
    reason: str = ""
    result: Result | None = None
    log: pd.DataFrame | None = None
    changes: Sequence[SettingChange] = field(default_factory=list)


Entries = dict[str, list[Entry]]  # by variant


def of_sweep(folder: SweepFolder) -> Entries:
    """Returns every run that a sweep has listed."""
    listed = folder.contents()["variants"]
    entries: Entries = {name: [] for name in listed}
    for slot in folder.slots():
        settings = listed[slot.variant]["settings"]
        status, reason = slot.status(settings)
        entry = Entry(slot.seed, status, reason)
        if status == "finished":
            result = slot.record()["result"]
            trains = settings.get("train.steps", 0) != 0
            entry = Entry(slot.seed, status, reason, result, _log(slot.run, trains, result))
        entries[slot.variant].append(entry)
    return entries


def of_runs(paths: Sequence[Path], overrides: Overrides) -> Entries:
    """Returns a variant for each plain run, and tests those that have no result with `overrides`."""
    from marl_llm.teams.evaluation import latest_result

    folders = [RunFolder.open(path) for path in paths]
    entries = {}
    for name, folder in zip(_names([folder.path for folder in folders]), folders, strict=True):
        config = folder.config()
        result = latest_result(folder, overrides)
        if not result["episodes"]:
            raise InputError(f"{folder.path} was trained on every test problem. Test it on others.")
        whole_log = _log(folder, config.train.trains, result)
        entries[name] = [Entry(config.seed, "finished", "", result, whole_log, folder.changes())]
    return entries


def _names(paths: Sequence[Path]) -> list[str]:
    """Returns as much of the end of each of `paths` as tells them all apart."""
    resolved = [path.resolve() for path in paths]
    path, count = Counter(resolved).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path} is given twice. Give each run once.")
    length = 1
    while len({path.parts[-length:] for path in resolved}) < len(resolved):
        length += 1
    return [str(Path(*path.parts[-length:])) for path in resolved]


def _log(run: RunFolder, trains: bool, result: Result) -> pd.DataFrame | None:
    """Returns a run's metrics, or None if some are lost: its costs would look too low."""
    try:
        rows = read_metrics(run)
    except InputError as error:
        log.warning("%s", error)
        rows = []
    # A budget of tokens may end a run before `train.steps`, but not before its first step.
    last = max(int(trains), len(rows), result["settings"]["step"] or 0, *run.checkpoints())
    if [row["step"] for row in rows] != list(range(1, last + 1)):
        consequence = "its variant has no tokens, minutes or curve"
        log.warning("%s is missing or lacks steps, so %s.", run.metrics, consequence)
        return None
    rows = [read_untrained(run) or {"step": 0}, *rows]
    return pd.DataFrame(rows).assign(
        sampled_tokens=[row.get("train/tokens_so_far", 0) for row in rows],
        computed_tokens=pd.Series(map(computed_tokens, rows)).cumsum(),
        seconds=pd.Series(row.get("time/step", 0.0) for row in rows).cumsum(),
    )
