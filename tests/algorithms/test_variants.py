"""Dynamic sampling, GRPO's named variants, and a learning rate and rank for each role."""

import pytest
import torch
import yaml
from finished_runs import adapters
from safetensors.torch import load_file

from marl_llm import InputError, load_config, train
from marl_llm.ablation.store import changes
from marl_llm.algorithms.groups import normalize, refill_size
from marl_llm.config.loading import dump_config
from marl_llm.methods import choose_algorithm
from marl_llm.runs import migrate
from marl_llm.training.resume import comparable_settings

DAPO = {"env.id": "toy_envs:HalfTied", "algorithm.name": "dapo", "train.episodes_per_step": 4}


@pytest.mark.parametrize(
    ("found", "played", "size"), [(8, 8, 0), (9, 16, 0), (0, 8, 8), (6, 8, 3), (7, 14, 2), (1, 8, 8)]
)
def test_a_refill_is_as_large_as_the_rate_so_far_asks(found, played, size):
    assert refill_size(8, found, played) == size


@pytest.mark.parametrize("staleness", [0, 1])
def test_ties_are_replaced_by_new_problems(quick, tmp_path, staleness):
    run = train(quick, DAPO | {"train.max_staleness": staleness}, out=tmp_path)
    rows = run.rollouts()
    signal = rows[rows["advantage"] != 0]
    assert list(signal.groupby("step")["seed"].nunique()) == [4, 4]
    assert list(run.metrics["train/episodes_with_signal"]) == list(run.metrics["train/refilled"]) == [4, 4]
    assert rows["seed"].nunique() == 16
    # The tied groups have no share in the mean over tokens.
    first = signal[signal["step"] == 1]
    lengths = first["reply_ids"].map(len)
    loss = -(first["advantage"] * lengths).sum() / lengths.sum()
    tokens = (first["prompt_ids"].map(len) + lengths - 1).sum()
    assert run.metrics["policy/a/loss"][0] == pytest.approx(loss, abs=1e-5)
    assert run.metrics["policy/a/learner_tokens_represented"][0] == tokens


def test_refills_are_bounded_and_resume_exactly(quick, tmp_path):
    flat = {"env.args.flat": True, "algorithm.dynamic_sampling": True, "algorithm.max_refills": 2}
    assert list(train(quick, flat, out=tmp_path / "flat").metrics["train/refilled"]) == [6, 6]
    whole = train(quick, DAPO, out=tmp_path / "whole")
    train(quick, DAPO | {"train.steps": 1}, out=tmp_path / "parts")
    assert adapters(train(quick, DAPO, out=tmp_path / "parts", resume=True)) == adapters(whole)


def test_a_name_brings_its_clip_range_unless_one_is_given():
    def clips(source, *overrides):
        settings = choose_algorithm(load_config(source, overrides).algorithm).settings
        return settings.clip_low, settings.clip_high

    assert clips("quickstart", "algorithm.name=gspo") == (3e-4, 4e-4)
    assert clips(load_config("quickstart"), "algorithm.name=dapo") == (0.2, 0.28)
    assert clips(load_config({"algorithm": {"name": "cispo"}}), "algorithm.name=grpo") == (0.2, 0.2)
    assert clips(load_config({"algorithm": {"name": "dapo", "clip_high": 0.2}})) == (0.2, 0.2)
    stored = yaml.safe_load(dump_config(load_config({"algorithm": {"name": "cispo"}})))
    assert clips(stored, "algorithm.name=grpo") == (0.2, 0.2)


def test_a_clip_that_a_release_filled_in_is_no_change():
    given = load_config({"algorithm": {"name": "dapo"}})
    stored = load_config(given, {"algorithm.clip_low": 0.1, "algorithm.clip_high": 0.28})
    resumed = migrate.config_as_begun(given, stored, {}).algorithm
    assert (resumed.clip_low, resumed.clip_high) == (None, 0.28)  # the user had chosen the 0.1
    assert list(changes(comparable_settings(stored), comparable_settings(given))) == ["algorithm.clip_low"]


def test_dividing_by_the_mean_gives_rare_successes_more_weight():
    assert normalize([1, 0, 0, 0], False, True) == [3, -1, -1, -1]
    assert normalize([1, 1, 1, 0], False, True) == pytest.approx([1 / 3, 1 / 3, 1 / 3, -1])
    assert normalize([1, -1, -1, -1], False, True) == [3, -1, -1, -1]
    assert normalize([0, 0], False, True) == [0, 0]


def test_each_role_has_its_own_rate_and_rank(quick, tmp_path):
    own = {"roles.second": {"lr": 0.002, "rank": 2}, "train.steps": 1}
    run = train(quick, own, out=tmp_path)
    for role, lr, rank in (("first", 0.01, 8), ("second", 0.002, 2)):
        weights = load_file(run.path / "adapters" / role / "adapter_model.safetensors")
        ups = [weight for name, weight in weights.items() if "lora_B" in name]
        assert {up.shape[1] for up in ups} == {rank}
        # These start at zero, and Adam's first step is the rate times the gradient's sign.
        assert torch.cat([up.flatten() for up in ups]).abs().max() == pytest.approx(lr, rel=1e-3)
        assert run.metrics[f"policy/{role}/lr"][0] == lr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["policies=shared", "roles.first.lr=1"], "the same model, start_from, lr and rank"),
        (["policies={first: a, second: frozen}", "roles.second.lr=1"], "this role is frozen"),
        (["train.full=true", "roles.first.rank=2"], "trains all its weights"),
        (["algorithm.name=marft", "algorithm.dynamic_sampling=true"], "has a critic"),
        (["algorithm.name=dapo", "recipes.uft=true", "env.id=toy_envs:Ladder"], "dynamic_sampling=false"),
        (["algorithm.divide_by_mean=true", "algorithm.divide_by_std=true"], "Set only one"),
        (["algorithm.loss=cisp"], "give clipped, cispo or file.py:function"),
    ],
)
def test_settings_that_cannot_apply_are_refused(quick, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        train(quick, overrides, out=tmp_path)
