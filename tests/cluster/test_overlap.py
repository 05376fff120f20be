"""Rollouts that go on while the learner updates."""

import math
import threading

import pytest
import torch
from finished_runs import learned
from tiny_models import load_runtime
from toy_envs import Relay

from marl_llm import TrainingError, train
from marl_llm.learning.learner import LocalLearnerGroup
from marl_llm.learning.losses import importance_weights


@pytest.mark.parametrize(("bound", "packed"), [(1, True), (2, False)])
def test_rollouts_run_during_an_update_and_none_is_older_than_the_bound(
    quick, tmp_path, monkeypatch, bound, packed
):
    """The first update waits for all that may be sampled before it, so a run in turn would hang."""
    ahead, ended, advance, update = threading.Event(), set(), Relay.advance, LocalLearnerGroup.update

    def counting(self, state, agent, reply):
        ended.add(state)
        if len(ended) == 3 * (bound + 1):
            ahead.set()
        return advance(self, state, agent, reply)

    def waiting(self, *arguments):
        assert ahead.wait(30)
        return update(self, *arguments)

    monkeypatch.setattr(Relay, "advance", counting)
    monkeypatch.setattr(LocalLearnerGroup, "update", waiting)
    settings = {"train.max_staleness": bound, "train.steps": 6, "model.packed": packed, "eval.every": 3}
    run = train(quick, settings | {"env.args": {"roles": ["first"], "turns": 1}}, out=tmp_path)

    rows, metrics = run.rollouts(), run.metrics
    lags = (rows["step"] - 1 - rows["policy_version"]).groupby(rows["step"])
    assert list(lags.max()) == list(metrics["train/max_staleness"])
    assert (lags.min().min(), lags.max().max()) == (0, bound)
    assert list(rows.groupby("step").size()) == [12] * 6 and rows["seed"].nunique() == 18
    assert set(run.rollouts("validation", step=3)["policy_version"]) == {3}
    gaps = metrics.groupby(metrics["train/max_staleness"] > 0)["logprob_gap"]
    assert gaps.max()[False] < 1e-4 < 1e-2 < gaps.max()[True]
    assert learned(run) == {"first"}


def test_a_failure_ahead_stops_the_run_at_its_own_step_and_leaves_no_thread(quick, tmp_path, monkeypatch):
    started, start = [], Relay.start

    def failing_later(self, seed, split):
        started.append(seed)
        if seed >= started[0] + 6:
            raise KeyError("late")
        return start(self, seed, split)

    monkeypatch.setattr(Relay, "start", failing_later)
    settings = ["train.max_staleness=2", "train.steps=5", "env.max_failures=0"]
    with pytest.raises(TrainingError, match="KeyError"):
        train(quick, settings, out=tmp_path)
    assert "rollouts" not in [thread.name for thread in threading.enumerate()]
    assert [path.stem for path in tmp_path.glob("checkpoints/*")] == ["step-000002"]
    monkeypatch.undo()
    run = train(quick, settings, out=tmp_path, resume=True)
    assert list(run.metrics["step"]) == [1, 2, 3, 4, 5]
    assert set(run.rollouts(step=3)["policy_version"]) == {2}


def test_the_samplers_twin_holds_no_second_copy_of_the_base(tiny):
    backbone = load_runtime(tiny(), packed=False).pool.scorers["a"].backbone
    pairs = zip(backbone.model.named_parameters(), backbone.twin().model.parameters(), strict=True)
    shared = {("lora_" in name, ours.data_ptr() == theirs.data_ptr()) for (name, ours), theirs in pairs}
    assert shared == {(False, True), (True, False)}


def test_importance_weights_are_truncated():
    learner, sampler = torch.tensor([0.3, 0.1, 0.9]).log(), torch.tensor([0.2, 0.4, 0.1]).log()
    assert importance_weights(learner, sampler, 2.0).tolist() == pytest.approx([1.5, 0.25, 2.0])
    assert importance_weights(torch.tensor([0.0]), torch.tensor([-math.inf]), 2.0).item() == 2.0
