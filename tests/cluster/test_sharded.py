"""A learner sharded over real processes, against one learner."""

import json

import pandas as pd
import psutil
import pytest
from finished_runs import assert_same_gradients
from safetensors.torch import load_file

from marl_llm import TrainingError, evaluate, train

# Three prompts of unequal lengths in small packs leave the two ranks with unequal numbers of them.
SETTINGS = {"train.steps": 1, "train.full": ["first"], "train.token_budget": 16, "algorithm.kl": 0.1}


def ranks():
    children = psutil.Process().children()
    return [child for child in children if "marl_llm.cluster.rank" in " ".join(child.cmdline())]


@pytest.mark.slow
def test_two_ranks_give_one_learners_gradient_with_half_of_the_weights_each(quick, tmp_path):
    one = train(quick, SETTINGS, out=tmp_path / "one")
    two = train(quick, SETTINGS | {"train.shards": 2}, out=tmp_path / "two")
    assert_same_gradients(two, one)
    columns = ["policy/first/grad_norm", "policy/second/grad_norm", "policy/first/loss"]
    pd.testing.assert_frame_equal(two.metrics[columns], one.metrics[columns], rtol=1e-4, atol=1e-6)
    hardware = json.loads((two.path / "run.json").read_text())["hardware"]
    assert 0.5 <= hardware["share_of_weights"] < 0.56  # the adapters are whole
    assert evaluate(two)["episodes"] == 6 and not ranks()


@pytest.mark.slow
def test_a_run_resumes_under_any_number_of_ranks(quick, tmp_path):
    """Three ranks do not divide the rows evenly. The critic and the warm start need all ranks too."""
    settings = SETTINGS | {"algorithm.name": "marft", "train.lr": 1e-4, "algorithm.epochs": 2}
    settings |= {"env.id": "toy_envs:Ladder", "supervised.steps": 1}
    one = train(quick, settings | {"train.steps": 4}, out=tmp_path / "one")
    for steps, shards in (2, 2), (3, 3), (4, None):
        more = {"train.steps": steps, "train.shards": shards}
        run = train(quick, settings | more, out=tmp_path / "run", resume=True)
    assert_same_gradients(run, one, step=4, tolerance=1e-3)
    assert run.metrics["logprob_gap"].max() < 1e-4
    pd.testing.assert_series_equal(run.metrics["critic/loss"], one.metrics["critic/loss"], rtol=1e-3)


@pytest.mark.slow
def test_trained_weights_are_a_start_and_a_dead_rank_ends_the_run(quick, tmp_path):
    start = train(quick, SETTINGS, out=tmp_path / "start").path / "adapters/first"
    settings = SETTINGS | {"roles.first.start_from": str(start), "train.shards": 2, "train.steps": 2}
    settings |= {"train.lr": 0, "train.checkpoint_every": 1}
    with pytest.raises(TrainingError, match="learner"):
        train(quick, settings, out=tmp_path / "run", on_step=lambda *_: ranks()[0].kill())
    before, after = (
        load_file(f"{own}/model.safetensors") for own in (start, tmp_path / "run/adapters/first")
    )
    assert before.keys() == after.keys() and all(after[name].equal(before[name]) for name in before)
    assert not ranks()
