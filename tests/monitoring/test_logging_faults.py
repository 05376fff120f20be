"""No fault in logging ends a run or holds up its exit, and no log holds a key."""

import errno
import json
import math
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_envs import Relay

from marl_llm import load_config
from marl_llm.cli.terminal import err
from marl_llm.monitoring import logger, tensorboard, trackers
from marl_llm.monitoring.logger import RunLogger
from marl_llm.monitoring.tensorboard import histogram
from marl_llm.runs.folder import RunFolder

KEY = "made0up1key2"
released = threading.Event()


class Hanging:
    def __init__(self, run):
        released.wait()


class Keyed(Relay):
    def __init__(self, access):
        super().__init__()


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path)
    folder.describe({"a/b": "policy"}, {}, {})
    folder.write_config(load_config({}), {})
    return folder


def steps_of(folder, tag, run=""):
    return [
        event.step for event in EventAccumulator(str(folder.path / "tensorboard" / run)).Reload().Scalars(tag)
    ]


@pytest.mark.parametrize("values", [[0.3, 0.1 + 0.2], [0.1] * 3, [1e17, 1e17], [0, 5e-324], [-1, 0, 0, 2]])
def test_a_histogram_counts_every_finite_value(values):
    counted = histogram("tag", [*values, math.nan, math.inf]).value[0].histo
    assert (counted.min, counted.max, sum(counted.bucket)) == (min(values), max(values), len(values))
    assert list(counted.bucket_limit) == sorted(set(counted.bucket_limit))
    assert counted.bucket_limit[-1] == max(values) and counted.bucket[-1] == values.count(max(values))


def test_episodes_that_cannot_be_logged_cost_a_warning(folder, caplog, monkeypatch):
    monkeypatch.setattr(logger, "write_episodes", lambda *_: 1 / 0)
    with RunLogger(folder, 0) as log:
        for step in 1, 2:
            log.episodes(step, [None])
            log.metrics(step, {"role/a/b/reward": 1.0, "critic": math.inf, "ratio": math.nan})
    rows = [json.loads(line) for line in folder.metrics.read_text().splitlines()]
    assert rows == [{"step": 1, "role/a/b/reward": 1.0}, {"step": 2, "role/a/b/reward": 1.0}]
    assert steps_of(folder, "by_role/reward", "role-a%2Fb") == [1, 2]
    assert [message.partition(" failed")[0] for message in caplog.messages] == [
        "Recording a step's episodes",
        "TensorBoard's log",
    ]


def test_events_that_a_full_disk_tore_are_written_later(folder, monkeypatch):
    def torn(writer, data):
        writer._writer.write(data[:5])
        raise OSError(errno.ENOSPC, "No space left on device")

    with RunLogger(folder, 0) as log:
        with monkeypatch.context() as patch:
            patch.setattr(tensorboard.RecordWriter, "write", torn)
            log.metrics(1, {"loss": 1.0})
        log.metrics(2, {"loss": 0.5})
    assert steps_of(folder, "loss") == [1, 2]


def test_a_tracker_that_has_hung_is_not_waited_for(folder, monkeypatch, caplog):
    monkeypatch.setattr(trackers, "PATIENCE", math.inf)
    monkeypatch.setattr(trackers, "HANG_SECONDS", 0.05)
    folder.write_config(load_config({}, {"trackers.own": f"{__name__}:Hanging"}), {})
    with RunLogger(folder, 0) as log:
        log.metrics(1, {"loss": 1.0})
    assert "lacks 1 steps" in caplog.text


def test_a_closed_pipe_takes_no_progress_and_ends_nothing(monkeypatch):
    written = []

    class Closed:
        def write(self, text):
            written.append(text)
            raise BrokenPipeError

        def flush(self):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stderr", Closed())
    err.print("step 1")
    assert written == ["step 1\n"]


def train_with(quick, tmp_path, *overrides):
    """Runs the command, since trackers may read the command line."""
    quick["env"] = {"id": f"{__file__}:Keyed"}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(quick))
    command = [sys.executable, "-m", "marl_llm", "train", "config.yaml", "--out", "run", *overrides]
    return subprocess.run(
        [*command, f"env.args.access={KEY}"], cwd=tmp_path, capture_output=True, text=True, timeout=200
    )


@pytest.fixture
def own_wandb(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    for name in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))


@pytest.mark.slow
def test_only_the_runs_configuration_holds_a_key(quick, tmp_path, own_wandb):
    pytest.importorskip("mlflow")
    done = train_with(
        quick, tmp_path, "trackers.wandb.mode=offline", "trackers.mlflow.uri=sqlite:///mlflow.db"
    )
    assert done.returncode == 0 and KEY not in done.stderr, done.stderr
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert [path for path, content in files.items() if KEY.encode() in content] == [
        tmp_path / "run/config.yaml"
    ]
    told = {path.suffix for path, content in files.items() if b"env.args.access" in content}
    assert told >= {".wandb", ".db", ".hparams"}


@pytest.mark.slow
def test_a_wandb_server_that_never_answers_does_not_keep_the_process(quick, tmp_path, own_wandb, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        done = train_with(quick, tmp_path, "trackers.wandb.mode=online")
    assert done.returncode == 0 and "lacks 2 steps" in done.stderr, done.stderr
