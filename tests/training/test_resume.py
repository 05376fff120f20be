"""Resuming: what it notices, what it keeps, and what it survives."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from finished_runs import adapters
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from marl_llm import InputError, TrainingError, evaluate, load_config, load_run, train
from marl_llm.config.tagged import standalone
from marl_llm.policies.policy import assign_policies
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.runs.checkpoints import SCORE, Checkpoint, keep_if_best, newest_sound, rewind, save_checkpoint
from marl_llm.runs.folder import RunFolder
from marl_llm.training import fingerprints as fingerprinting

TESTS = Path(__file__).parents[1]
ENV = """
from toy_envs import Relay

def make(problems=None, notes=None, tools=()):
    return Relay(turns=1)
"""


def assert_same_run(one, other):
    def files(run):
        kinds = ("adapters", "best", "checkpoints", "rollouts", "evals")
        found = (path for kind in kinds for path in (run / kind).rglob("*") if path.is_file())
        return {str(path.relative_to(run)): path.read_bytes() for path in found}

    def metrics(run):
        return load_run(run).metrics.filter(regex="^(?!time/)")

    def board(run):
        events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("policy/first/loss")
        return [(event.step, event.value) for event in events]

    ours, theirs = files(one), files(other)
    assert [name for name in ours | theirs if ours.get(name) != theirs.get(name)] == []
    assert metrics(one).equals(metrics(other))
    assert board(one) == board(other)


def fingerprints(**overrides):
    config = load_config({}, {key.replace("__", "."): value for key, value in overrides.items()})
    return fingerprinting.fingerprints(config, TeamSpec(config, assign_policies(config, ["a"]), {}))


def test_resume_names_changed_files_and_accepts_moved_ones(quick, tiny, tmp_path, caplog):
    here, there, run = tmp_path / "here", tmp_path / "there", tmp_path / "run"
    shutil.copytree(tiny(), here / "model")
    (here / "env.py").write_text(ENV)
    (here / "problems.jsonl").write_text('{"question": 1}\n')
    train(quick, ["train.steps=0"], out=here / "start")

    def resume(place):
        overrides = {
            "model.name": f"{place}/model",
            "env": {"id": f"{place}/env.py:make", "args": {"problems": {"train": f"{place}/problems.jsonl"}}},
            "train.start_from": f"{place}/start",
            "train.steps": 0,
        }
        return train(quick, overrides, out=run, resume=True)

    resume(here)
    for key, name in {
        "model.name": "model/model.safetensors",
        "train.start_from": "start/adapters/second/adapter_model.safetensors",
        "env.args.problems.train": "problems.jsonl",
    }.items():
        content = (here / name).read_bytes()
        (here / name).write_bytes(content[:-1] + b" ")
        with pytest.raises(InputError, match=f"{key}: {here / name} has changed"):
            resume(here)
        (here / name).write_bytes(content)

    shutil.copytree(here, there, copy_function=shutil.copy)
    (there / "model" / "README.md").write_text("Notes.")
    assert resume(there).config.model.name == f"{there}/model"
    assert "goes on with" not in caplog.text
    (there / "env.py").write_text(ENV + "# mended\n")
    resume(there)
    assert f"env.id: {there}/env.py has changed" in caplog.text


def test_resume_notices_a_changed_tool(quick, tmp_path, caplog):
    tool = tmp_path / "tool.py"
    tool.write_text("def lookup(query): return 'this'\n")
    (tmp_path / "env.py").write_text(ENV)
    env = {"id": f"{tmp_path}/env.py:make", "args": {"tools": [f"{tool}:lookup"]}, "isolation": "thread"}

    def resume():
        train(quick, {"env": env, "train.steps": 0}, out=tmp_path / "run", resume=True)
        return caplog.text

    resume()
    assert "has changed" not in resume()
    tool.write_text("def lookup(query): return 'that'\n")
    assert f"env.args.tools: {tool} has changed" in resume()


def test_a_large_model_is_sampled_and_each_tensor_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprinting, "WHOLE_BYTES", 2**20)
    tensors = {"a": torch.zeros(2_001_000), "norm": torch.zeros(8), "z": torch.zeros(2_000_000)}

    def digest():
        save_file(tensors, tmp_path / "model.safetensors")
        return fingerprints(model__name=str(tmp_path))["model.name"]

    first = digest()
    tensors["a"][2000] = 1  # between the samples, which is the stated limit
    assert digest() == first
    tensors["norm"][3] = 1
    assert digest() != first


def test_a_hub_model_is_known_by_its_revision(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repo, commit = tmp_path / "models--some--model", "a" * 40
    for name, text in {"refs/main": commit, f"snapshots/{commit}/config.json": "{}"}.items():
        (repo / name).parent.mkdir(parents=True)
        (repo / name).write_text(text)
    for name in ("some/model", f"{repo}/snapshots/{commit}"):
        assert fingerprints(model__name=name)["model.name"] == {name: f"revision {commit}"}


def test_a_folder_of_problems_may_hold_the_run(tmp_path):
    for name in ("a.txt", "more/b.txt", ".DS_Store", "runs/first/run.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    found = fingerprints(env__args__problems=str(tmp_path))["env.args.problems"]
    assert list(found) == [f"{tmp_path}/a.txt", f"{tmp_path}/more/b.txt"]


def test_a_file_with_options_is_fingerprinted(tmp_path):
    (path := tmp_path / "sums.csv").write_text("question;answer")
    source = {"path": str(path), "delimiter": ";"}
    assert list(fingerprints(env__args__problems=[source])["env.args.problems"]) == [str(path)]
    assert list(fingerprints(env__args__problems=source)["env.args.problems.path"]) == [str(path)]


def test_the_best_follows_a_resume_to_any_kept_checkpoint(tmp_path):
    folder = RunFolder(tmp_path)
    folder.metrics.touch()
    for step, score in enumerate([0.2, 0.5, 0.5, 0.1, 0.3, 0.4, 0.6, 0.2, 0.9], 1):
        files = {"a": {"weights": bytes([step])}}
        keep_if_best(folder, step, {SCORE: score}, files.copy)
        if step % 2 == 0:
            save_checkpoint(folder, Checkpoint(step, files), keep=2)
    assert (list(folder.checkpoints()), list(folder.best())) == ([6, 8], [3, 7, 9])
    for done, best, score in ((8, 7, 0.6), (6, 3, 0.5)):
        rewind(folder, done, {}, keep=2)
        assert newest_sound(folder.best) == Checkpoint(best, {"a": {"weights": bytes([best])}}, score=score)
    rewind(folder, 0, {}, keep=2)
    assert newest_sound(folder.best) is None


def test_a_run_of_no_steps_goes_on_elsewhere_like_an_unbroken_one(quick, tmp_path):
    quick["eval"]["every"] = quick["train"]["checkpoint_every"] = 1
    whole, run = train(quick, out=tmp_path / "whole").path, tmp_path / "run"
    run.mkdir()
    (run / ".run.json.123.partial").write_text("{")
    assert train(quick, ["train.steps=0", "env.max_failures=0"], out=run, resume=True).metrics.empty
    assert set(RunFolder(run).read_adapters()) == {"first", "second"}
    train(quick, ["train.steps=1", "env.isolation=thread", "sampling.max_episodes=99"], out=run, resume=True)
    train(quick, out=run, resume=True)
    assert_same_run(whole, run)


def test_extending_a_decaying_schedule_stretches_it_and_says_so(quick, tmp_path, caplog):
    train(quick, ["train.schedule=linear", "train.steps=1"], out=tmp_path)
    run = train(quick, ["train.schedule=linear"], out=tmp_path, resume=True)
    assert list(run.metrics["train/lr"]) == [0.01, 0.005]
    assert "now ends at 2 steps, not at 1 step." in caplog.text
    with pytest.raises(InputError, match="reached step 2 already"):
        train(quick, ["train.schedule=linear", "train.steps=0"], out=tmp_path, resume=True)


def test_a_standalone_configuration_needs_no_cluster_or_server():
    local = load_config({"sampling": {"backend": "vllm", "devices": [1]}})
    assert standalone(load_config(local, ["ray.rollout_workers=2"])) == local
    assert standalone(load_config(local, ["sampling.server=http://127.0.0.1:1"])) == load_config({})


def test_a_write_that_the_system_refuses_midway_loses_nothing(quick, tmp_path):
    quick["train"] |= {"checkpoint_every": 1, "keep_checkpoints": 1}
    whole, run = train(quick, out=tmp_path / "whole").path, tmp_path / "run"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_up(step, metrics):
        size = RunFolder(run).checkpoint(step).stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, limits[1]))

    try:
        with pytest.raises(TrainingError, match=r"step-000002.safetensors: File too large.*--resume"):
            train(quick, out=run, on_step=fill_up)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(run / "checkpoints") == ["step-000001.safetensors"]
    assert newest_sound(RunFolder(run).checkpoints).step == 1
    assert_same_run(whole, train(quick, out=run, resume=True).path)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "name"), [(0, "at_grpo"), (1, "marft")])
def test_a_run_killed_ten_times_equals_one_never_killed(quick, tmp_path, seed, name):
    quick["algorithm"] = {"name": name}
    quick["env"]["args"] = {"turns": 1}
    quick["train"] |= {"steps": 26, "checkpoint_every": 2, "warmup_steps": 3, "schedule": "cosine"}
    quick["eval"]["every"] = 3
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(quick))
    script = [
        sys.executable,
        TESTS / "training" / "killed_runs.py",
        tmp_path / "config.yaml",
        tmp_path,
        str(seed),
    ]
    done = subprocess.run(script, cwd=TESTS, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    kills = [json.loads(line) for line in done.stdout.splitlines()]
    assert [kill["code"] for kill in kills] == [-signal.SIGKILL] * 10
    unfinished = [path for kill in kills for path in kill["unfinished"]]
    assert any(path.startswith("checkpoints/") for path in unfinished)
    assert any(path.startswith(".run.json") for path in unfinished)
    assert RunFolder(tmp_path / "killed").best()
    assert not list(tmp_path.rglob("*.partial"))
    assert_same_run(tmp_path / "whole", tmp_path / "killed")


def test_a_resume_never_replaces_what_it_cannot_go_on_from(quick, tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("marl_llm.runs.checkpoints.FORMAT_VERSION", 99)
        run = train(quick, out=tmp_path)
    trained = adapters(run)
    with pytest.raises(InputError, match="written by a newer marl-llm"):
        train(quick, out=tmp_path, resume=True)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(InputError, match="trained adapters, but no sound checkpoint"):
        train(quick, out=tmp_path, resume=True)
    assert adapters(run) == trained and len(run.metrics) == len(run.files()) == 2
    shutil.rmtree(tmp_path / "adapters")
    assert adapters(train(quick, out=tmp_path, resume=True)) == trained


def test_a_resume_may_name_the_number_format_that_auto_chose(quick, tmp_path):
    run = train(quick, ["train.steps=0", "model.dtype=auto"], out=tmp_path)
    chosen = RunFolder(run.path).description()["hardware"]["dtype"]
    other = "float32" if chosen == "bfloat16" else "bfloat16"
    with pytest.raises(InputError, match=f"model.dtype was 'auto', now '{other}'"):
        train(quick, {"train.steps": 0, "model.dtype": other}, out=tmp_path, resume=True)
    assert train(quick, {"train.steps": 0, "model.dtype": chosen}, out=tmp_path, resume=True).metrics.empty
    with pytest.raises(InputError, match="now 'auto'"):
        train(quick, {"train.steps": 0, "model.dtype": "auto"}, out=tmp_path, resume=True)


def test_a_run_with_no_checkpoint_yet_starts_over_in_another_number_format(quick, tmp_path, monkeypatch):
    for steps, dtype in enumerate((torch.bfloat16, torch.float32)):
        monkeypatch.setattr("marl_llm.model.hardware.choose_dtype", lambda *_, dtype=dtype: dtype)
        run = train(quick, {"train.steps": steps, "model.dtype": "auto"}, out=tmp_path, resume=True)
    assert list(run.metrics["step"]) == [1]


def test_eval_needs_no_server_that_the_run_sampled_from(quick, tmp_path):
    run = train(quick, ["train.steps=0"], out=tmp_path)
    expected, served = evaluate(run), {"sampling.backend": "vllm", "sampling.server": "http://127.0.0.1:1"}
    RunFolder(run.path).write_config(load_config(run.config, served), {})
    assert evaluate(run) == expected


def test_a_start_that_would_reach_no_role_is_refused(tmp_path):
    for name in "adapter_config.json", "adapter_model.safetensors":
        (tmp_path / name).touch()
    config = load_config({}, {"train.start_from": "team", "roles.a.start_from": str(tmp_path)})
    with pytest.raises(InputError, match=r"roles.a.start_from=null"):
        assign_policies(config, ["a"])
