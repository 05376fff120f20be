"""A recipe from the user's own file."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from finished_runs import adapters, timeless
from safetensors.torch import load_file

from marl_llm import InputError, Recipe, RecipeResult, SftBatch, load_config, load_run, sweep, train
from marl_llm.policies.policy import Policy
from marl_llm.training.preflight import preflight

RETRY = f"{Path(__file__).with_name('retry.py')}:Retry"


@pytest.fixture
def retrying(quick):
    """A task that is never solved, so the first problems stay for good."""
    quick["env"]["id"] = "toy_envs:Ladder"
    quick["env"]["args"] = {"rungs": 12}
    quick["env"]["max_turns"] = 1
    quick["train"] |= {"steps": 3, "episodes_per_step": 3}
    return quick | {"recipes": {"retry": {"id": RETRY}}}


def repeats(run):
    """The number of steps in which each problem was played, the most first."""
    played = run.rollouts()[["step", "seed"]].drop_duplicates()
    return sorted(Counter(played["seed"]).values(), reverse=True)


def test_it_trains_with_its_settings_and_resumes_exactly(retrying, tmp_path):
    settings = {"recipes.retry.args.most": 1}
    whole = train(retrying, settings, out=tmp_path / "whole")
    assert repeats(whole) == [3] + [1] * 6 and list(whole.metrics["retry/waiting"]) == [1, 1, 1]
    train(retrying, settings | {"train.steps": 1}, out=tmp_path / "parts")
    with pytest.raises(InputError, match=r"recipes\.retry\.args\.most"):
        train(retrying, {"recipes.retry.args.most": 2}, out=tmp_path / "parts", resume=True)
    parts = train(retrying, settings, out=tmp_path / "parts", resume=True)
    assert adapters(parts) == adapters(whole) and timeless(parts).equals(timeless(whole))


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
@pytest.mark.parametrize(
    ("placement", "most_repeats"),
    [
        ({"train.max_staleness": 1}, 2),  # step 2 is chosen before step 1 has ended
        ({"ray": {"rollout_workers": 1, "learners": 1}}, 3),
    ],
)
def test_it_works_with_overlap_and_on_ray(retrying, tmp_path, placement, most_repeats):
    assert repeats(train(retrying, placement, out=tmp_path))[:3] == [most_repeats, most_repeats, 1]


@pytest.mark.slow
def test_a_sweep_varies_its_settings(retrying, tmp_path):
    variants = {"two": {}, "one": {"recipes.retry.args.most": 1}, "off": {"recipes.retry": False}}
    sweep({"base": retrying, "seeds": [0], "variants": variants}, out=tmp_path)
    found = [repeats(load_run(tmp_path / name / "seed-0"))[:2] for name in variants]
    assert found == [[3, 3], [3, 1], [1, 1]]


class OnlyTheNorm(Recipe):
    state = []  # noqa: RUF012

    def gradient_mask(self, policy):
        return {"model.norm.weight": torch.arange(32) < 5}

    def after_update(self, step, episodes):
        self.state.append(step.number)


def test_train_takes_the_class_and_applies_its_mask(quick, tmp_path):
    settings = {"recipes.norm.id": OnlyTheNorm, "train.full": True, "policies": "shared"}
    run = train(quick, settings, out=tmp_path)
    before = load_file(f"{quick['model']['name']}/model.safetensors")
    after = load_file(run.path / "adapters/shared/model.safetensors")
    changed = {name: (after[name] != before[name]).nonzero().flatten().tolist() for name in after}
    assert {name: places for name, places in changed.items() if places} == {
        "model.norm.weight": [0, 1, 2, 3, 4]
    }
    assert OnlyTheNorm.state == []


class TakesARolesName(Recipe):
    @classmethod
    def extra_policies(cls, config, settings, roles):
        return [Policy("first", config.model.name, trained=False)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipes.retry.args.mots": 1}, r"recipes\.retry\.args\.mots: unknown key.*Did you mean 'most'"),
        ({"recipes.retry.args.most": "many"}, r"recipes\.retry\.args\.most: .*valid integer"),
        ({"recipes.retry.most": 1}, r"recipes\.retry\.most: unknown key"),
        ({"recipes.retry.id": "toy_envs:Relay"}, r"must be a subclass of marl_llm\.Recipe"),
        (
            {"recipes.retry.id": "test_own_recipe:TakesARolesName"},
            "'first' must not be trained, and needs a name",
        ),
        ({"recipes.secc": True}, "Did you mean 'sec'"),
        ({"recipes.rerty": False}, "'rerty' is an unknown key"),
        ({"recipes.supervised.id": RETRY}, "cannot name a recipe"),
        ({"recipes.dots": True}, "dots and retry would each choose"),
        ({"algorithm.name": "dapo"}, r"recipes\.retry decides how"),
    ],
)
def test_bad_settings_are_refused_before_weights_load(retrying, settings, message):
    with pytest.raises(InputError, match=message), preflight(load_config(retrying, settings)):
        pass


class Faulty(Recipe):
    class Settings(Recipe.Settings):
        fault: str

    def after_update(self, step, episodes):
        assert self.settings.fault != "raises", "oh no"
        states = {"number_key": {3: 1}, "tuple": [(1, 2)], "counter": Counter("ab")}
        self.state = states.get(self.settings.fault)
        return {"dict": {"x": 1.0}, "late_sft": RecipeResult(sft=SftBatch())}.get(self.settings.fault)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("number_key", "state has the key 3"),
        ("tuple", "state holds a tuple"),
        ("counter", "state holds a Counter"),
        ("raises", r"(?s)recipes\.faulty: after_update raised AssertionError: oh no.*test_own_recipe\.py"),
        ("dict", "after_update returned a dict"),
        ("late_sft", "`sft` has no effect in after_update"),
    ],
)
def test_what_would_be_lost_is_refused_in_the_first_step(quick, fault, message):
    recipe = {"id": "test_own_recipe:Faulty", "args": {"fault": fault}}
    with (
        preflight(load_config(quick, {"recipes.faulty": recipe})) as spec,
        pytest.raises(InputError, match=message),
    ):
        spec.recipes.call("faulty", "after_update", None, [])
        spec.recipes.call("faulty", "after_publish", None, [])


@pytest.mark.slow
def test_loading_a_configuration_imports_nothing_heavy_and_none_of_the_users_code():
    program = """
import sys, marl_llm
from marl_llm.config.recipes import BUILT_IN
marl_llm.load_config("quickstart")
assert "marl_llm.recipes" not in sys.modules
marl_llm.load_config({"recipes": dict.fromkeys(BUILT_IN, True) | {"mine": {"id": "absent.py:Mine"}}})
assert not {"torch", "scipy", "pandas", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
