"""Trackers: the real Weights & Biases offline, the real MLflow on a local database, and a user's own."""

import json
import struct
import sys
import threading
from pathlib import Path

import pytest

from marl_llm import InputError, load_config, sweep, train
from marl_llm.monitoring import trackers
from marl_llm.runs.team_folder import redact

calls, gate = [], threading.Event()


class Recording:
    def __init__(self, run):
        calls.append(run)

    def log(self, step, metrics):
        calls.append((step, metrics["train/sampled_tokens"]))

    def close(self, status):
        calls.append(status)


class Failing(Recording):
    def log(self, step, metrics):
        if not gate.is_set():
            raise OSError("no route")
        super().log(step, metrics)


class Hanging(Recording):
    def log(self, step, metrics):
        gate.wait(30)


@pytest.fixture(autouse=True)
def fresh():
    calls.clear()
    gate.clear()
    yield
    gate.set()


def own(kind):
    return {"trackers.own": f"{__name__}:{kind.__name__}"}


def test_a_users_tracker_gets_earlier_steps_and_goes_on_after_a_resume(quick, tmp_path):
    train(quick, {"train.steps": 1}, out=tmp_path)
    for steps in 2, 3:
        run = train(quick, own(Recording) | {"train.steps": steps}, out=tmp_path, resume=True)
    first, one, two, ended, second, three, _ = calls
    assert [one, two, three] == list(
        enumerate(run.metrics["train/sampled_tokens"], 1)
    ) and ended == "finished"
    assert first.id == second.id and (second.name, second.config["train.steps"]) == (tmp_path.name, 3)


def test_a_failing_tracker_warns_once_and_loses_nothing(quick, tmp_path, caplog):
    assert len(train(quick, own(Failing), out=tmp_path).metrics) == 2
    assert caplog.text.count("OSError: no route") == 1 and "lacks 2 steps" in caplog.text
    gate.set()
    train(quick, own(Failing), out=tmp_path, resume=True)
    assert [call[0] for call in calls if isinstance(call, tuple)] == [1, 2]


def test_a_hanging_tracker_holds_up_no_step(quick, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(trackers, "PATIENCE", 0.1)
    assert len(train(quick, own(Hanging), out=tmp_path).metrics) == 2 and "lacks 2 steps" in caplog.text


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, "stopped"), (ValueError, "failed")])
def test_a_tracker_hears_how_the_run_ended(quick, tmp_path, error, status):
    def end(step, metrics):
        raise error

    with pytest.raises(error):
        train(quick, own(Recording), out=tmp_path, on_step=end)
    assert calls[-1] == status


def test_bad_settings_are_refused_before_training(quick, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    for override, message in [
        ("trackers.wandb=true", "extra 'wandb'"),
        ("trackers.mlflow.url=x", "trackers.mlflow.url: unknown key"),
        ("trackers.own=mine.py", "file.py:Class"),
        ("trackers.own=gone.py:Mine", "cannot import"),
    ]:
        with pytest.raises(InputError, match=message):
            train(quick, [override], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_published_team_names_no_tracker():
    private = load_config({"trackers": {"mlflow": {"uri": "http://me:secret@host"}, "own": "a.py:B"}})
    assert redact(private).trackers == load_config({}).trackers


def wandb_records(path):
    """Reads W&B's log, which has LevelDB's format after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, parts = path.read_bytes(), 7, b""
    while (place := place + (room if (room := -place % 32768) < 7 else 0)) + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, place)
        parts, place = parts + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


@pytest.mark.slow
def test_wandb_offline(quick, tmp_path, monkeypatch, caplog):
    pytest.importorskip("wandb")
    for name in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    for steps in 2, 3:
        settings = {"trackers.wandb": {"mode": "offline", "project": "tests"}, "train.steps": steps}
        run = train(quick, settings, out=tmp_path / "run", resume=True)
    records = [
        each for path in sorted(run.path.glob("wandb/offline-*/*.wandb")) for each in wandb_records(path)
    ]
    assert len({(each.run.run_id, each.run.project) for each in records if each.run.run_id}) == 1
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for each in records
        if each.history.item
    ]
    assert [(row["step"], row["train/sampled_tokens"]) for row in rows] == list(
        enumerate(run.metrics["train/sampled_tokens"], 1)
    )
    assert "The tracker" not in caplog.text


@pytest.mark.slow
def test_mlflow_with_a_sweep_that_is_extended(quick, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    quick["env"]["id"] = f"{Path(__file__).parents[1]}/toy_envs.py:Relay"
    design = {"base": quick, "seeds": [0, 1], "variants": {"only": {"trackers.mlflow.uri": uri}}}
    for steps in 2, 3:
        assert not sweep(design, {"train.steps": steps}, out=tmp_path / "sweep", jobs=2).problems
    client = mlflow.MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("marl-llm").experiment_id])
    assert sorted(run.info.run_name for run in runs) == ["only/seed-0", "only/seed-1"]
    for run in runs:
        assert [point.step for point in client.get_metric_history(run.info.run_id, "time/step")] == [1, 2, 3]
        assert (run.info.status, run.data.tags["group"]) == ("FINISHED", "sweep/only")
        assert (run.data.params["train.steps"], run.data.tags["resumed.train.steps"]) == ("2", "3")
        assert "test/success_rate" in run.data.metrics
