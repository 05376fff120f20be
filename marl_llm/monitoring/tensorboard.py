"""Writes a run's TensorBoard event files. `docs/metrics.md` says what appears where."""

import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams import api_pb2, metadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import custom_scalars, scalar, text

from marl_llm.config.loading import flatten
from marl_llm.config.privacy import public_settings
from marl_llm.runs.best import Leader, leading_measure, measure_label
from marl_llm.runs.folder import RunFolder
from marl_llm.types import Episode
from marl_llm.utils.files import Harmless
from marl_llm.utils.seeding import with_digest

_PREFIX = "events.out.tfevents."
_SAMPLE_EVERY = 10
_SAMPLE_CHARACTERS = 50_000
_BINS = 30
_MOST_UNWRITTEN = 10_000  # events that a file keeps while it cannot be written
# These get a section that comes first, since TensorBoard sorts by name.
_AT_A_GLANCE = ("success_rate", "team_reward", "local_reward", "with_signal")
_COMPARED = (
    "test/success_rate",
    "test/reward",
    "eval/success_rate",
    "eval/reward",
    "test/mean_turns",
    "time/step",
)


class _EventFile:
    """An event file, to which `flush` appends the summaries that were added.

    Readers take a folder's files in the order of their names. `SummaryWriter` names the files of
    one second by host, process and an unpadded count. With it, a quick resume could be read
    before the run that it continues.
    """

    def __init__(self, path: Path, first_step: int | None = None) -> None:
        self._path = path
        self._events = [Event(wall_time=time.time(), file_version="brain.Event:2")]
        if first_step is not None:  # readers drop what earlier files hold from this step on
            start = SessionLog(status=SessionLog.START)
            self._events.append(Event(wall_time=time.time(), step=first_step, session_log=start))

    @classmethod
    def following(cls, folder: Path, first_step: int | None = None) -> "_EventFile":
        """Returns a new file that sorts after all others in `folder`, whatever the clock says."""
        stamp = int(time.time())
        for path in folder.glob(f"{_PREFIX}{'[0-9]' * 10}.*"):
            stamp = max(stamp, int(path.name.split(".")[3]) + 1)
        return cls(folder / f"{_PREFIX}{stamp:010d}.{os.getpid()}", first_step)

    def add(self, summary: Summary, step: int = 0) -> None:
        self._events.append(Event(wall_time=time.time(), step=step, summary=summary))

    def flush(self, mode: str = "ab") -> None:
        """Writes all the new events, or else keeps them all: readers stop at a torn one."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch()
        size = self._path.stat().st_size if mode == "ab" else 0
        try:
            with self._path.open(mode) as stream:
                for event in self._events:
                    RecordWriter(stream).write(event.SerializeToString())
        except OSError:
            del self._events[_MOST_UNWRITTEN:]
            os.truncate(self._path, size)
            raise
        self._events.clear()


class TensorBoardLogger:
    """Logs scalars, histograms, sample episodes and hyperparameters.

    TensorBoard draws one line per folder, so each role has a folder, with the same tags in each.
    Nothing here raises: what fails is left out, with one warning.
    """

    def __init__(self, folder: RunFolder, done: int) -> None:
        """Readers drop what an earlier process logged after step `done`."""
        config = folder.config()
        path = folder.path / "tensorboard"
        self._team_weight = config.algorithm.team_weight
        self._harmless = Harmless("TensorBoard's log")
        with self._harmless.attempt():
            name = "/".join(folder.path.resolve().parts[-3:])
            _write_settings(path, name, flatten(public_settings(config)))
        self._run = _EventFile.following(path, done + 1 if done else 0)
        self._leader = Leader(folder)
        self._measure = ""  # that led the last step
        self._untrained: Mapping[str, float] = {}
        self._run.add(_layout(leading_measure(config.eval.best_by, has_success=True)), done + 1)
        for change in folder.changes():
            if change.step == done:
                self._run.add(text("settings_changed", f"    {change}"), done + 1)
        self._changes = [change.step for change in folder.changes()]
        self._roles: dict[str, _EventFile] = {}
        if config.train.trains:
            for role in folder.policies():
                self._roles[role] = _EventFile.following(path / f"role-{_folder_name(role)}", done + 1)
        self._flush()

    def episodes(self, step: int, episodes: Sequence[Episode]) -> None:
        with self._harmless.attempt():
            self._histograms(step, episodes)
        if step == 1 or step % _SAMPLE_EVERY == 0:
            with self._harmless.attempt():
                self._samples("train", step, episodes)

    def validation(self, step: int, episodes: Sequence[Episode]) -> None:
        with self._harmless.attempt():
            self._samples("validation", step, episodes)

    def metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        with self._harmless.attempt():
            self._scalars(step, metrics)
        self._flush()

    def close(self) -> None:
        self._flush()

    def _flush(self) -> None:
        for file in (self._run, *self._roles.values()):
            with self._harmless.attempt():
                file.flush()

    def _histograms(self, step: int, episodes: Sequence[Episode]) -> None:
        values: dict[tuple[str, str], list[float]] = defaultdict(list)
        for episode in episodes:
            for decision, candidate in episode.moves():
                if candidate.reward is not None:
                    values[decision.role, "reward"].append(candidate.reward.total(self._team_weight))
                if candidate.advantage is not None:
                    values[decision.role, "advantage"].append(float(np.mean(candidate.advantage)))
        for (role, name), numbers in values.items():
            self._roles[role].add(histogram(f"histograms/{name}", numbers), step)

    def _scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        measure = self._leader.after(metrics)
        if not step:
            self._untrained = metrics
        # A run's first success gives it another measure, whose curve must begin at step 0 too.
        rows = {step: metrics} if measure == self._measure else {0: self._untrained, step: metrics}
        self._measure = measure
        for number, row in rows.items():
            for split, name in ("eval", "validation"), ("train", "training"):
                if (value := row.get(f"{split}/{measure}")) is not None:
                    self._run.add(scalar(f"at_a_glance/{name}_{measure_label(measure)}", value), number)
        if self._changes:
            count = sum(changed_after < step for changed_after in self._changes)
            self._run.add(scalar("at_a_glance/settings_changed", count), step)
        for tag, value in metrics.items():
            self._run.add(scalar(tag, value), step)
            # The tag is not split, since a role's name may hold a slash, and so may a metric's.
            for role, file in self._roles.items():
                prefix = f"role/{role}/"
                if tag.startswith(prefix):
                    name = tag.removeprefix(prefix)
                    section = "at_a_glance" if name in _AT_A_GLANCE else "by_role"
                    file.add(scalar(f"{section}/{name}", value), step)

    def _samples(self, split: str, step: int, episodes: Sequence[Episode]) -> None:
        """Logs the transcripts of the first success and the first failure."""
        first: dict[bool, Episode] = {}  # by success
        for episode in episodes:
            if not episode.failure:
                first.setdefault(episode.trajectories[0].success, episode)
        blocks = []
        for success, title in (True, "Success"), (False, "Failure"):
            if success in first:
                lines = _transcript(first[success], self._team_weight).splitlines()
                # An indented block is the one Markdown form that no text can break out of.
                indented = "\n".join(f"    {line}" for line in lines)
                blocks.append(f"**{title}**\n\n{indented}")
        self._run.add(text(f"episodes/{split}", "\n\n".join(blocks)), step)


def _layout(measure: str) -> Summary:
    """The charts of the tab Custom Scalars, each with the patterns of the tags that it draws."""
    measures = dict.fromkeys([measure, "reward"])
    learning = {measure_label(name): f"(train|eval)/{re.escape(name)}" for name in measures}
    health = {name: f"role/.*/{name}" for name in ("entropy", "tied_groups", "reply_length")}
    updates = {"grad_norm": "policy/.*/grad_norm", "logprob_gap": "logprob_gap", "seconds": "time/.*"}
    sections = {"Is it learning?": learning, "Is it exploring?": health, "Updates": updates}
    return custom_scalars(
        {
            section: {title: ["Multiline", [f"^{pattern}$"]] for title, pattern in charts.items()}
            for section, charts in sections.items()
        }
    )


def histogram(tag: str, values: Sequence[float]) -> Summary:
    """Returns the histogram of the finite `values`, even if they are all equal or nearly so."""
    finite = np.array(values)[np.isfinite(values)]
    low, high = finite.min(), finite.max()
    # Where the range is too narrow for all the bins, their edges coincide.
    upper_edges = np.unique(np.linspace(low, high, _BINS + 1)[1:])
    counts = np.bincount(np.searchsorted(upper_edges, finite), minlength=len(upper_edges))
    counted = HistogramProto(
        min=low,
        max=high,
        num=len(finite),
        sum=finite.sum(),
        sum_squares=finite.dot(finite),
        bucket_limit=upper_edges.tolist(),
        bucket=counts.tolist(),
    )
    return Summary(value=[Summary.Value(tag=tag, histo=counted)])


def _folder_name(role: str) -> str:
    quoted = quote(role, safe="")
    return quoted if len(quoted) <= 200 else with_digest(quoted, role)


def add_scalars(folder: RunFolder, step: int, metrics: Mapping[str, float]) -> None:
    """Logs `metrics` for a run that has ended."""
    with Harmless("TensorBoard's log").attempt():
        file = _EventFile.following(folder.path / "tensorboard")
        for tag, value in metrics.items():
            file.add(scalar(tag, value), step)
        file.flush()


def choose_columns(path: Path, settings: Iterable[Mapping[str, Any]]) -> None:
    """Narrows the hyperparameter table to the seed, the `settings` that differ, and results."""
    with Harmless("TensorBoard's table").attempt():
        data = HParamsPluginData(experiment=_columns(list(settings)))
        _write_hparams(path, metadata.EXPERIMENT_TAG, data)


def _columns(runs: Sequence[Mapping[str, Any]]) -> api_pb2.Experiment:
    experiment = api_pb2.Experiment()
    experiment.hparam_infos.add(name="seed", type=api_pb2.DATA_TYPE_FLOAT64)
    for key in dict.fromkeys(key for run in runs for key in run if key != "seed"):
        values = {_cell(None if run.get(key) == [] else run.get(key)) for run in runs}
        if len(values) > 1:
            has_text = any(isinstance(value, str) for value in values)
            kind = api_pb2.DATA_TYPE_STRING if has_text else api_pb2.DATA_TYPE_FLOAT64
            experiment.hparam_infos.add(name=key, type=kind)
    for tag in _COMPARED:
        experiment.metric_infos.add(name=api_pb2.MetricName(tag=tag))
    return experiment


def _write_settings(path: Path, name: str, settings: Mapping[str, Any]) -> None:
    data = HParamsPluginData()
    data.session_start_info.group_name = name
    for key, value in settings.items():
        cell = _cell(value)
        entry = data.session_start_info.hparams[key]
        setattr(entry, "string_value" if isinstance(cell, str) else "number_value", cell)
    _write_hparams(path, metadata.SESSION_START_INFO_TAG, data)


def _cell(value: Any) -> str | float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _write_hparams(path: Path, tag: str, data: HParamsPluginData) -> None:
    """Replaces the file of hyperparameters, since readers keep only a tag's first value."""
    file = _EventFile(path / f"{_PREFIX}0000000000.hparams")
    file.add(Summary(value=[Summary.Value(tag=tag, metadata=metadata.create_summary_metadata(data))]))
    file.flush("wb")


def _transcript(episode: Episode, team_weight: float) -> str:
    trajectory = episode.trajectories[0]
    lines = [f"seed {episode.seed}, {trajectory.ending}"]
    for decision, chosen in trajectory.moves:
        lines += ["", f"== turn {decision.turn}, {decision.agent} ==", decision.prompt.rstrip()]
        for candidate in decision.candidates:
            reward = f"{candidate.reward.total(team_weight):6.2f}" if candidate.reward else "failed"
            mark = "->" if candidate is chosen else "  "
            lines.append(f"{mark} {reward} {candidate.completion.text!r}")
    whole = "\n".join(lines)
    return whole if len(whole) <= _SAMPLE_CHARACTERS else f"{whole[:_SAMPLE_CHARACTERS]}\n[cut off]"
