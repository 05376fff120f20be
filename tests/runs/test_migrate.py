"""Files as earlier releases stored them. `test_released.py` trains on from the releases' own."""

import json
from pathlib import Path
from zipfile import ZipFile

import pytest
import yaml
from safetensors import safe_open

from marl_llm import InputError, load_config, load_run, train
from marl_llm.ablation.store import Slot, changes
from marl_llm.runs import migrate
from marl_llm.runs.checkpoints import newest_sound
from marl_llm.runs.folder import RunFolder

RATIOS = {"token": "sequence_mean", "sum": "sequence_sum", "word": "sequence_word_mean"}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with ZipFile(Path(__file__).parents[1] / "released" / "0.2.0.zip") as archive:
        archive.extractall(folder)
    return folder


def test_a_run_with_an_old_ratio_resumes_under_the_new_name(quick, tmp_path):
    def resume(ratio, steps):
        return train(quick, {"algorithm.ratio": ratio, "train.steps": steps}, out=tmp_path, resume=True)

    resume("sequence_mean", 1)
    stored = yaml.safe_load((tmp_path / "config.yaml").read_text())
    stored["algorithm"]["ratio"] = "token"
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    with pytest.raises(InputError, match=r"algorithm\.ratio was 'sequence_mean'"):
        resume("per_token", 2)
    assert list(resume("sequence_mean", 2).metrics["step"]) == [1, 2]

    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    run = train(tmp_path / "config.yaml", ["train.steps=3"], out=tmp_path, resume=True)
    assert list(run.metrics["step"]) == [1, 2, 3]


@pytest.mark.parametrize(("old", "new"), RATIOS.items())
def test_a_sweep_with_an_old_ratio_stays_finished(tmp_path, old, new):
    slot = Slot(tmp_path, "heir", 0)
    slot.run.path.mkdir(parents=True)
    (slot.run.path / "run.json").touch()
    keys = ("algorithm.ratio", "first: algorithm.ratio")
    slot.write({"settings": dict.fromkeys(keys, old), "result": {}})
    assert slot.status(dict.fromkeys(keys, new)) == ("finished", "")
    assert slot.status(dict.fromkeys(keys, "per_token"))[0] == "outdated"


def test_a_key_that_a_record_lacks_had_its_default():
    before = {"roles.a.system": "Hi.", "recipes.uft.steps": 60}
    defaults = {"algorithm.rollout": None, "roles.a.stop": [], "recipes.uft.cuts": 5}
    assert not changes(before, before | defaults | {"sampling.max_new_tokens": 16})
    others = {"algorithm.args.width": 3, "recipes.uft.cuts": 4, "recipes.sec.rate": 0.5}
    assert changes(before, before | others).keys() == others.keys()


def test_spirals_baselines_become_the_estimators_state(released):
    folder = RunFolder(released / "runs" / "game")
    checkpoint = newest_sound(folder.checkpoints)
    with safe_open(folder.checkpoint(checkpoint.step), "pt") as file:
        stored = {agent: file.get_tensor(f"baseline/{agent}").item() for agent in folder.policies()}
    assert checkpoint.notes["estimator"] == stored and any(stored.values())
    other = newest_sound(RunFolder(released / "runs" / "pictures").checkpoints)
    assert other.notes["estimator"] is None


def test_an_old_run_shows_in_its_metrics_whether_it_was_a_game(released):
    assert "game" not in json.loads((released / "runs/game/run.json").read_text())
    assert [load_run(released / "runs" / name).is_game for name in ("game", "pictures")] == [True, False]


@pytest.mark.parametrize(("env", "is_game"), [("toy_games:FirstMove", True), ("toy_envs:Relay", False)])
def test_a_new_run_stores_whether_it_is_a_game(quick, tmp_path, env, is_game):
    run = train(quick, {"env.id": env, "train.steps": 0}, out=tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["game"] is run.is_game is is_game


def test_similar_roles_keep_the_adapter_that_they_shared():
    config = load_config({})
    shared = {"a/b": "a_b", "a:b": "a_b"}
    assert migrate.config_as_begun(config, config, shared).policies == shared
    assert migrate.config_as_begun(config, config, {"a": "a", "b": "b"}) == config


def test_an_old_validation_gets_the_error_of_its_rate():
    row = migrate.validation_row({"step": 2, "eval/success_rate": 0.2}, lambda: 17)
    assert (row["eval/problems_scored"], row["eval/stderr/success_rate"]) == (17, pytest.approx(0.1))
    assert migrate.validation_row(row, pytest.fail) == row


def test_what_is_up_to_date_passes_unchanged():
    values = load_config({"eval": {"samples": 4}, "algorithm": {"ratio": "sequence_sum"}}).model_dump()
    assert migrate.config_values(values) == values
    notes = {"tokens": 5, "refilled": 2, "game": True, "estimator": {"mean": 0.5}, "share_before": 0.1}
    assert migrate.checkpoint_notes(notes, {}) == notes
