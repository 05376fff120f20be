import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from marl_llm.cli.terminal import printable


@pytest.fixture
def config(quick, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(yaml.dump(quick))
    return path


def test_train_then_eval(command, config, tmp_path):
    code, out, err = command("train", config, "train.steps=1", "--out", tmp_path / "run", "seed=3")
    assert (code, out) == (0, f"{tmp_path / 'run'}\n")
    assert "lookahead: none" in err and "step 1/1" in err
    assert yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["seed"] == 3

    code, out, _ = command("eval", tmp_path / "run", "--json", "eval.episodes=5")
    result = json.loads(out)
    assert (code, result["episodes"], result["mean_turns"]) == (0, 5, 2)
    assert result["ci95"][0] <= result["success_rate"] <= result["ci95"][1]
    assert "95% interval" in command("eval", tmp_path / "run", "--base")[1]

    before = (tmp_path / "run" / "metrics.jsonl").read_bytes()
    code, _, err = command("train", config, "--out", tmp_path / "run")
    assert code == 2 and "--resume" in err
    assert (tmp_path / "run" / "metrics.jsonl").read_bytes() == before


def test_a_run_with_relative_paths_opens_from_elsewhere(command, config, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])
    assert command("train", config, "env.id=toy_envs.py:Relay", "--out", tmp_path / "run")[0] == 0
    monkeypatch.chdir(tmp_path)
    assert command("eval", "run")[0] == 0


def test_a_dry_run_shows_prompts_and_writes_nothing(command, config, tmp_path):
    code, out, _ = command(
        "train", config, "--dry-run", "--out", tmp_path / "run", "roles.second.system='[red]\x61'"
    )
    assert code == 0 and not (tmp_path / "run").exists()
    for part in ("group_size: 4", "first hears tr", "s:[red]a", "on cpu in float32", "Estimated memory"):
        assert part in out


def test_a_dry_run_counts_the_weights_of_vllm(command, config):
    plan = "train", config, "--dry-run", "model.device=cuda"
    assert "the sampler's weights" in command(*plan, "sampling.backend=vllm")[1]
    assert "the sampler's weights" not in command(*plan)[1]


def test_list(command):
    names = json.loads(command("list", "--json")[1])
    assert list(names) == ["envs", "algorithms", "recipes", "presets", "measured"]
    assert (
        "plan_path" in names["envs"] and "at_grpo" in names["algorithms"] and "quickstart" in names["presets"]
    )


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ("train.step=3", "train.step: unknown key. Did you mean 'steps'?"),
        ("lr=3", "Did you mean 'train.lr'?"),
        ("roles.first.sytem=x", "roles.first.sytem: unknown key. Did you mean 'system'?"),
        ("train.steps=many", "train.steps: should be a valid integer"),
        ("train.steps=true", "train.steps: should be a number"),
        ("train.lr=.nan", "train.lr: should be a finite number"),
        ("train=3", "train: should hold keys"),
        ("train.steps", "Write key=value"),
        ("seed=[1", "The value of seed"),
        ("sampling.temperature=0", "sampling.temperature: should be greater than 0"),
        ("sampling.top_p=0.7", "sampling.top_p: unknown key"),
        ("algorithm.name=atgrpo", "Did you mean 'at_grpo'?"),
        ("algorithm.group_size=1", "algorithm.group_size"),
        ("algorithm.loss=nowhere.py:f", "algorithm.loss: cannot import"),
        ("env.id=planpath", "Did you mean 'plan_path'?"),
        ("env.id=missing.py:Env", "env.id: cannot import"),
        ("env.id=toy_envs:Rely", "Did you mean 'Relay'?"),
        ("env.id=collections:Counter", "must be a PettingZoo"),
        ("env.args.turn=1", "env.args.turn: 'toy_envs:Relay' has no such argument. Did you mean 'turns'?"),
        ("env.id=plan_path env.args.size=1", "size: Input should be greater than or equal to 2"),
        ("env.args.padding=3000", "The first prompt of 'first' has 3023 tokens"),
        (f"roles.second.system={'x' * 3000}", "The first prompt of 'second'"),
        ("roles.frist.system=x", "Did you mean 'first'?"),
        ("roles.first.temperature=0", "roles.first.temperature"),
        ("policies=both", "policies: should be 'shared' or 'per_role'"),
        ("policies.first=a", "the role 'second' is missing"),
        ("policies.first=../a policies.second=b", "policies.first"),
        ("policies.first=frozen policies.second=frozen", "every role is frozen"),
        ("policies=shared roles.first.model=other", "the same model"),
        ("train.start_from=nowhere", "train.start_from"),
        ("model.name=./no/such/model", "model.name: cannot load './no/such/model'"),
        ("model.device=cuda:99", "model.device"),
        ("lora.targets=[query]", "lora.targets"),
        ("lora.targets=[q_proj,vproj]", "v_proj"),
        ("lora.targets='*_proj'", "lora.targets"),
        ("lora.targets=[lm_head]", "lora.targets"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_gets_one_message_and_no_folder(command, config, tmp_path, pairs, message):
    code, out, err = command("train", config, *pairs.split(), "--out", tmp_path / "run")
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert not (tmp_path / "run").exists()


def test_bad_folders(command, config, tmp_path):
    for out in (config, config / "below", tmp_path):
        code, _, err = command("train", config, "--out", out)
        assert code == 2 and "--out" in err
    code, _, err = command("eval", tmp_path)
    assert code == 2 and "not a run folder" in err


def test_control_characters_are_spelled_out():
    assert printable("a\x1b[2J\r\u202eé\n") == "a\\x1b[2J\\r\\u202eé\n"


def test_environments_and_refusals_need_no_torch():
    script = """
import sys, marl_llm, marl_llm.cli, marl_llm.algorithms, marl_llm.grading, marl_llm.rollout.runner
marl_llm.make_env("plan_path").reset(seed=0)
try:
    marl_llm.train("quickstart", ["roles.pilot.system=x"])
except marl_llm.InputError:
    print("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize(
    ("env", "is_game"), [("{id: kuhn_poker}", True), ("{id: plan_path, args: {team: split, size: 4}}", False)]
)
@pytest.mark.slow
def test_eval_prints_wins_only_for_a_game(command, config, tmp_path, env, is_game):
    settings = (f"env={env}", "roles={}", "model.context=512", "train.steps=0", "eval.episodes=4")
    assert command("train", config, *settings, "--out", tmp_path / "run")[0] == 0
    roles = json.loads(command("eval", tmp_path / "run", "--json")[1])["roles"]
    assert {"win_rate" in own for own in roles.values()} == {is_game}
    assert ("wins" in command("eval", tmp_path / "run")[1]) == is_game


def test_version_is_the_installed_one(command):
    assert command("--version") == (0, f"marl-llm {version('marl-llm')}\n", "")


def test_list_says_which_presets_were_measured(command, tmp_path, monkeypatch):
    (tmp_path / "tried.yaml").write_text("# A team that learns.\n# measured: results.md#mazes\nseed: 1")
    (tmp_path / "heir.yaml").write_text("# The same, but longer.\nbase: tried")
    monkeypatch.setattr("marl_llm.config.loading._PRESETS", tmp_path)
    lines = command("list")[1].splitlines()
    assert lines[-2:] == [
        "  heir   The same, but longer. (not measured)",
        "  tried  A team that learns. (measured: docs/results.md#mazes)",
    ]
    listed = json.loads(command("list", "--json")[1])
    assert (listed["presets"], listed["measured"]) == (["heir", "tried"], {"tried": "results.md#mazes"})
    assert "self_play" in listed["recipes"]
