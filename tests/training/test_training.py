"""Whole runs through the Python API."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest
import torch
from finished_runs import adapters, learned, timeless
from peft import LoraConfig, PeftModel
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_models import random_tree
from toy_envs import Relay
from transformers import AutoModelForCausalLM

import marl_llm
from marl_llm import InputError, TrainingError, evaluate, load_config, load_team, train
from marl_llm.methods import ALGORITHMS
from marl_llm.monitoring.logger import locked
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.rollouts import SCHEMA
from marl_llm.training.preflight import preflight
from marl_llm.training.trainer import Trainer

DOCS = Path(__file__).parents[2] / "docs"


def test_a_team_learns_on_unseen_problems_and_swapping_undoes_it(quick, tmp_path):
    overrides = {"env": {"id": "toy_envs:Opposites"}, "sampling.max_new_tokens": 1}
    run = train(
        quick, overrides | {"train.steps": 30, "algorithm.group_size": 16, "train.lr": 0.02}, out=tmp_path
    )
    trained, base, swapped = (
        evaluate(run, ["eval.episodes=100"], **how)["success_rate"]
        for how in ({}, {"base": True}, {"swap_roles": True})
    )
    assert max(base, swapped) < 0.2 < 0.7 < trained


def test_the_run_folder(quick, tmp_path):
    run = train(quick, ["eval.every=2", "algorithm.kl=0.1"], out=tmp_path / "run")
    assert run.config == marl_llm.load_config(
        quick, ["eval.every=2", "algorithm.kl=0.1", "algorithm.name=at_grpo", "eval.best_by=success_rate"]
    )
    description = json.loads((run.path / "run.json").read_text())
    assert description["versions"]["torch"] == torch.__version__
    assert list(run.metrics["step"]) == [1, 2]

    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert {tag for tag in board.Tags()["scalars"] if "at_a_glance" not in tag} == set(run.metrics) - {"step"}
    assert [event.step for event in board.Scalars("at_a_glance/validation_success")] == [0, 2]
    logged = [event.value for event in board.Scalars("role/first/local_reward")]
    assert logged == pytest.approx(list(run.metrics["role/first/local_reward"]))
    assert board.Tags()["tensors"][1:] == ["episodes/train/text_summary", "episodes/validation/text_summary"]

    rows = run.rollouts(step=2, role="second").query("not lookahead")
    assert len(rows) == 3 * 2 * 4
    assert set(rows["policy_version"]) == {1}
    assert set(rows.groupby(["episode", "decision"])["chosen"].sum()) == {1}
    assert (rows["advantage"] != 0).mean() == pytest.approx(run.metrics["role/second/with_signal"][1])
    assert set(run.rollouts(success=True)["success"]) == {True}
    assert run.rollouts(step=9).empty

    assert all(f"`{column}`" in (DOCS / "rollouts.md").read_text() for column in SCHEMA.names)
    names = {tag.split("/")[-1] for tag in run.metrics if "/info/" not in tag}
    assert {name for name in names if f"{name}`" not in (DOCS / "metrics.md").read_text()} == set()


@pytest.mark.slow
def test_one_seed_gives_one_run_even_in_another_process(quick, tmp_path):
    first = train(quick, out=tmp_path / "first")
    again = [
        sys.executable,
        "-m",
        "marl_llm",
        "train",
        first.path / "config.yaml",
        "--out",
        tmp_path / "again",
    ]
    subprocess.run(again, check=True, cwd=Path(__file__).parents[1], capture_output=True)
    assert learned(first) == {"first", "second"}
    assert adapters(first) == adapters(tmp_path / "again")
    assert adapters(first) == adapters(train(quick, ["eval.every=1"], out=tmp_path / "watched"))
    assert adapters(first) != adapters(train(quick, ["seed=1"], out=tmp_path / "other"))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_plain_peft_reproduces_each_roles_logprobs(quick, tiny, tmp_path, family):
    quick["model"]["name"] = tiny(family)
    shorter, longer = (train(quick, [f"train.steps={steps}"], out=tmp_path / str(steps)) for steps in (2, 3))
    for role in ("first", "second"):
        base = AutoModelForCausalLM.from_pretrained(tiny(family))
        model, row = (
            PeftModel.from_pretrained(base, shorter.path / "adapters" / role),
            longer.rollouts(step=3, role=role).iloc[0],
        )
        ids = torch.tensor([*row.prompt_ids, *row.reply_ids])
        logprobs = (
            model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[-len(row.reply_ids) :, 0]
        )
        assert logprobs.tolist() == pytest.approx(list(row.logprobs), abs=1e-5)
        assert model.peft_config["default"].lora_alpha == 16


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize(
    ("env", "policies", "expected"),
    [
        ("LateReward", "per_role", {"speaker", "listener"}),
        ("AtOnce", {"left": "frozen", "right": "train"}, {"train"}),
        ("Relay", "shared", {"shared"}),
    ],
)
@pytest.mark.slow
def test_every_algorithm_trains_on_every_kind_of_environment(quick, tmp_path, name, env, policies, expected):
    run = train(
        quick, {"algorithm.name": name, "env.id": f"toy_envs:{env}", "policies": policies}, out=tmp_path
    )
    assert learned(run) == set(adapters(run)) == expected
    assert run.metrics["logprob_gap"].max() < 1e-4


def test_a_recurrent_model_trains_on_the_plain_path(quick, tiny, tmp_path, caplog):
    model = {"model.name": tiny("mamba"), "lora.targets": ["in_proj"]}
    run = train(quick, model | {"train.steps": 2, "env.args.turns": 1}, out=tmp_path)
    assert "plain path" in caplog.text
    assert learned(run) == {"first", "second"}
    assert run.metrics["logprob_gap"].max() < 1e-3


def test_role_settings_apply_to_their_role_only(quick, tmp_path):
    own = {"system": "Be brief.", "max_new_tokens": 1, "temperature": 0.3}
    run = train(quick, {"roles.first": own, "sampling.ignore_eos": True}, out=tmp_path)
    first, second = run.rollouts(role="first"), run.rollouts(role="second")
    assert all("Be brief." in prompt for prompt in first["prompt"])
    assert not any("Be brief." in prompt for prompt in second["prompt"])
    assert (set(first["reply_ids"].map(len)), set(second["reply_ids"].map(len))) == ({1}, {3})
    assert run.metrics["logprob_gap"].max() < 1e-4


def test_roles_on_different_models_keep_one_copy_of_each(quick, tiny, tmp_path):
    overrides = {"env.args.roles": list("abc"), "roles.b.model": tiny("gpt2"), "algorithm.name": "marft"}
    run = train(quick, overrides, out=tmp_path)
    assert learned(run) == set("abc")
    assert run.metrics["logprob_gap"].max() < 1e-4
    scorers = load_team(run)._runtime.pool.scorers
    assert scorers["a"].backbone is scorers["c"].backbone is not scorers["b"].backbone
    assert evaluate(run, swap_roles=True)["episodes"] == 6


def test_roles_trained_alone_combine_and_kl_holds_to_where_they_began(quick, tmp_path):
    alone = {
        role: train(quick, {"env.args.roles": [role]}, out=tmp_path / role) for role in ("first", "other")
    }
    overrides = {
        "roles.first.start_from": str(alone["first"].path / "adapters" / "first"),
        "roles.second.start_from": str(alone["other"].path),
        "policies": {"first": "first", "second": "frozen"},
        "algorithm.kl": 0.1,
    }
    run = train(quick, overrides, out=tmp_path / "both")
    assert adapters(run)["frozen-second"] == adapters(alone["other"])["other"]
    assert run.metrics["policy/first/kl"][0] < 1e-8 < 1e-4 < run.metrics["policy/first/kl"][1]
    unmoved = train(quick, {"train.start_from": str(run.path), "train.lr": 0}, out=tmp_path / "copy")
    assert adapters(unmoved)["first"] == adapters(run)["first"] != adapters(alone["first"])["first"]


def test_an_adapter_of_another_model_is_refused(quick, tiny, tmp_path):
    other = train(quick, {"model.name": tiny(num_hidden_layers=3)}, out=tmp_path / "other")
    with pytest.raises(InputError, match="named for other layers"):
        train(quick, {"train.start_from": str(other.path)}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_loaded_team_replies_as_in_evaluation(quick, tmp_path):

    run = train(quick, out=tmp_path)
    saved = pd.read_parquet(evaluate(run)["saved"])
    assert set(saved["split"]) == {"test"} and set(saved["candidate"]) == {0}
    assert not set(saved["seed"]) & set(run.rollouts()["seed"])
    team, seed = load_team(run), int(saved["seed"][0])
    assert [move.candidate.completion.text for move in team.play(seed).moves()] == list(saved["reply"][:4])
    assert team.reply("first", f"first hears te{seed % 1000}") == saved["reply"][0]
    with pytest.raises(InputError, match="Did you mean 'first'"):
        team.reply("frist", "hello")


def test_the_api_works_inside_a_running_event_loop(quick, tmp_path):

    async def cell():
        return evaluate(train(quick, ["train.steps=1"], out=tmp_path))

    assert asyncio.run(cell())["episodes"] == 6


def test_warnings(quick, tmp_path, caplog):
    train(quick, {"env.id": "toy_envs:Foretold", "train.steps": 10, "eval.every": 10}, out=tmp_path / "bad")
    assert caplog.text.count("of the replies of 'seer' were cut off") == 1
    assert "In 100% of the groups of 'seer' all replies earn the same" in caplog.text
    assert "6 of 6 evaluation episodes open with a prompt that the run trained on" in caplog.text
    assert evaluate(tmp_path / "bad")["seen_prompts"] == 6
    caplog.clear()
    train(quick, {"train.steps": 10, "eval.every": 10, "sampling.ignore_eos": True}, out=tmp_path / "good")
    assert caplog.text == ""


@pytest.mark.parametrize("name", ["at_grpo", "marft"])
@pytest.mark.slow
def test_a_resumed_run_equals_one_that_never_stopped(quick, tmp_path, name):
    overrides = {
        "algorithm.name": name,
        "train.steps": 5,
        "train.warmup_steps": 3,
        "train.checkpoint_every": 1,
    }
    whole, broken = train(quick, overrides, out=tmp_path / "whole"), tmp_path / "broken"

    def interrupt(step, metrics):
        if step == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt, match="Saved at step 3"):
        train(quick, overrides, out=broken, on_step=interrupt)
    newest = broken / "checkpoints" / "step-000003.safetensors"
    newest.write_bytes(newest.read_bytes()[:-4] + b"oops")
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "tor')
    steps = []
    train(quick, overrides, out=broken, resume=True, on_step=lambda step, _: steps.append(step))
    assert steps == [3, 4, 5]
    assert adapters(broken) == adapters(whole)
    assert timeless(broken).equals(timeless(whole))
    assert len(list((broken / "checkpoints").iterdir())) == 2


def test_resume_extends_the_steps_and_names_other_changes(quick, tmp_path):
    train(quick, out=tmp_path, resume=True)
    with pytest.raises(InputError, match=r"train.weight_decay was 0.01, now 0.5"):
        train(quick, ["train.weight_decay=0.5"], out=tmp_path, resume=True)
    with locked(RunFolder(tmp_path)), pytest.raises(InputError, match="another process"):
        train(quick, out=tmp_path, resume=True)
    assert list(train(quick, ["train.steps=3"], out=tmp_path, resume=True).metrics["step"]) == [1, 2, 3]


def test_a_failed_save_leaves_the_last_checkpoint(quick, tmp_path, monkeypatch):
    overrides, replace = ["train.checkpoint_every=1", "train.keep_checkpoints=1"], Path.replace

    def full_disk(path, target):
        if target.name == "step-000002.safetensors":
            raise OSError(28, "No space left on device")
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="No space left"):
        patch.setattr(Path, "replace", full_disk)
        train(quick, overrides, out=tmp_path)
    assert os.listdir(tmp_path / "checkpoints") == ["step-000001.safetensors"]
    train(quick, overrides, out=tmp_path, resume=True)
    assert os.listdir(tmp_path / "checkpoints") == ["step-000002.safetensors"]


def test_an_environment_that_fails_costs_no_training(quick, tmp_path, monkeypatch):
    whole, start = train(quick, out=tmp_path / "whole"), Relay.start

    def no_more_validation(self, seed, split):
        if split == "validation" and (tmp_path / "broken").exists():
            raise KeyError(split)
        return start(self, seed, split)

    monkeypatch.setattr(Relay, "start", no_more_validation)
    with pytest.raises(TrainingError, match="KeyError"):
        train(quick, ["eval.every=1", "env.max_failures=0", "env.isolation=thread"], out=tmp_path / "broken")
    assert learned(tmp_path / "broken") == {"first", "second"}
    resumed = train(quick, out=tmp_path / "broken", resume=True)
    assert (adapters(resumed), list(resumed.metrics["step"])) == (adapters(whole), [1, 2])
    with pytest.raises(TrainingError, match="KeyError"):
        train(quick, ["eval.every=1"], out=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize("change", [{"lora_bias": True}, {"init_lora_weights": "pissa"}, {"use_dora": True}])
def test_an_adapter_that_is_not_plain_lora_is_refused(quick, tiny, tmp_path, change):
    LoraConfig(target_modules=["q_proj"], **change).save_pretrained(tmp_path / "odd")
    save_file({}, tmp_path / "odd" / "adapter_model.safetensors")
    with pytest.raises(InputError, match="plain LoRA"):
        train(quick, {"train.start_from": str(tmp_path / "odd")}, out=tmp_path / "run")


def test_the_reference_stays_the_starting_adapter_while_the_role_learns(quick, tmp_path):
    start = train(quick, out=tmp_path / "start")
    config = load_config(quick, {"train.start_from": str(start.path), "algorithm.kl": 0.1})
    with ExitStack() as held:
        trainer = Trainer(held.enter_context(preflight(config)), None, held)

        def scores():
            scorer, names = trainer.learners.pool.scorers["first"], ("first", "first/start", None)
            return [scorer.score(name, random_tree(0)).logprobs.tolist() for name in names]

        own, reference, base = scores()
        for step in 1, 2, 3:
            episodes, _ = trainer.roll_out(step)
            trainer.compute_advantages(episodes, step)
            trainer.update(episodes, step)
        assert own == reference != base
        assert scores()[0] != own and scores()[1:] == [reference, base]


def test_a_run_that_stopped_as_its_file_ran_out_goes_on_with_the_next_pass(quick, tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\n" + "".join(f"q{n},{n}\n" for n in range(8)))
    quick["env"] |= {"id": "workflow", "args": {"grader": "exact", "problems": str(tmp_path / "a.csv")}}
    whole = train(quick, ["train.steps=4"], out=tmp_path / "whole").rollouts()
    train(quick, out=tmp_path / "parts")  # six training problems, three to a step
    assert train(quick, ["train.steps=4"], out=tmp_path / "parts", resume=True).rollouts().equals(whole)
    asked = whole.query("decision == 0 and candidate == 0")["prompt"]
    assert set(asked[:6]) == set(asked[6:]) and asked.nunique() == 6
