"""Which step `eval`, `export`, `serve` and `load_team` take."""

import json
from pathlib import Path

import pytest

from marl_llm import InputError, evaluate, load_config, load_team, train
from marl_llm.runs.best import note_new_measure
from marl_llm.runs.checkpoints import Checkpoint, keep_if_best, save_checkpoint
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.steps import adapters_at
from marl_llm.teams.export import export_team, model_card


def files(step):
    return {"a": {"weights": bytes([step])}}


def validate(folder, step, metrics):
    row = {"eval/success_rate": 0.0, "eval/problems_scored": 100} | metrics
    keep_if_best(folder, step, row, lambda: files(step), folder.config().eval.best_by)
    with folder.metrics.open("a") as file:
        file.write(json.dumps({"step": step, **row}) + "\n")


def run_with(path, validations, best_by="success_rate", saved=True):
    folder = RunFolder(path)
    folder.write_config(load_config({"eval": {"best_by": best_by}}), {})
    for step, metrics in enumerate(validations, 1):
        validate(folder, step, metrics)
    if saved:
        save_checkpoint(folder, Checkpoint(len(validations), files(len(validations))), keep=1)
    return folder


def rates(*values, problems=100):
    return [{"eval/success_rate": value, "eval/problems_scored": problems} for value in values]


def means(tag, *values, error):
    return [{f"eval/{tag}": value, f"eval/stderr/{tag}": error} for value in values]


# Between 0.6 and 0.5 on 100 problems the standard error is 0.072, and between 0.6 and 0.3 it is 0.069.
@pytest.mark.parametrize(
    ("validations", "best_by", "expected"),
    [
        (rates(0.2, 0.6, 0.5), "success_rate", 3),
        (rates(0.2, 0.6, 0.3), "success_rate", 2),
        (rates(0.6, 0.1, 0.55), "success_rate", 3),
        (rates(1.0, 0.0, problems=2), "success_rate", 2),
        (rates(1.0, 0.0, problems=8), "success_rate", 1),
        (means("reward", 5, 9, 1, error=1), "success_rate", 2),
        (means("reward", 5, 9, 7, error=1), "success_rate", 3),
        (means("mean_turns", 2, 3, error=0.1), "-mean_turns", 1),
        (means("mean_turns", 3, 2, error=0.1), "-mean_turns", 2),
    ],
)
def test_the_default_is_the_last_step_unless_it_is_worse_beyond_noise(
    tmp_path, caplog, validations, best_by, expected
):
    folder = run_with(tmp_path, validations, best_by)
    assert adapters_at(folder) == (expected, files(expected))
    assert (f"Taking step {expected}" in caplog.text) == (expected != len(validations))
    assert adapters_at(folder, "last").step == len(validations)


def test_before_its_first_checkpoint_a_run_gives_its_best(tmp_path):
    assert adapters_at(run_with(tmp_path, rates(0.5), saved=False)) == (1, files(1))


def test_scores_do_not_compete_once_validation_has_changed(tmp_path):
    folder = run_with(tmp_path, rates(0.9, 0.2))
    note_new_measure(folder)
    folder.write_config(load_config({"eval": {"seed": 1}}), {})
    assert adapters_at(folder).step == 1
    validate(folder, 3, rates(0.1)[0])
    save_checkpoint(folder, Checkpoint(3, files(3)), keep=1)
    assert adapters_at(folder).step == adapters_at(folder, "best").step == 3
    assert adapters_at(folder, 1) == (1, files(1))


def test_the_step_that_is_named_is_the_one_that_was_read(quick, tmp_path):
    run = train(quick, {"train.steps": 1}, out=tmp_path / "run")
    first = evaluate(run)
    saved = Path(first["saved"]).read_bytes()
    train(quick, out=run.path, resume=True)
    second = evaluate(run)
    assert (first["settings"]["step"], second["settings"]["step"]) == (1, 2)
    assert Path(first["saved"]).read_bytes() == saved != Path(second["saved"]).read_bytes()
    assert run.sources == ["train", "validation", "test-trained", "test-trained-step1"]
    assert (
        run.rollouts("test-trained")["logprobs"][0][0] == run.rollouts("test-trained-step2")["logprobs"][0][0]
    )

    # A run that still trains may have replaced these already.
    RunFolder(run.path).write_adapters(adapters_at(RunFolder(run.path), 1).adapters)
    assert Path(evaluate(run)["saved"]).read_bytes() == Path(second["saved"]).read_bytes() != saved
    assert (load_team(run).step, load_team(run, step=1).step) == (2, 1)
    team = export_team(run, tmp_path / "team", 1)
    assert load_team(team, {"model.name": quick["model"]["name"]}).step == 1
    with pytest.raises(InputError, match="holds only the step that it was exported at"):
        load_team(team, {"model.name": quick["model"]["name"]}, step="best")


def test_a_misspelt_metric_is_refused_before_training(quick, tmp_path):
    with pytest.raises(InputError, match="Did you mean 'role/first/reward'"):
        train(quick, {"eval.every": 2, "eval.best_by": "role/frist/reward"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_card_gives_only_figures_that_mean_something_and_the_quantisation(quick, tmp_path):
    poker = {"env": {"id": "kuhn_poker", "isolation": "thread"}, "train.steps": 1, "eval.every": 1}
    team = export_team(train(quick, poker, out=tmp_path / "run"), tmp_path / "team")
    assert "They are those of step 1.\n" in (team / "README.md").read_text()
    description = {"policies": {}, "adapters": [], "full": [], "step": 4, "validation_success_rate": None}
    description |= {"measure": "reward", "validation_measure": 2.5}
    card = model_card(load_config({"model": {"quantize": "nf4"}}), description | {"validation_reward": 2.5})
    assert "step 4, with a mean reward of 2.5 on" in card and "quantised to nf4" in card


def test_a_misspelt_key_of_info_loses_no_step(quick, tmp_path):
    settings = {"train.steps": 3, "eval.every": 2}
    with pytest.raises(InputError, match="Did you mean 'info/heard'"):
        train(quick, settings | {"eval.best_by": "info/haerd"}, out=tmp_path / "run")
    assert list(RunFolder(tmp_path / "run").checkpoints()) == [2]
    steps = []
    settings["eval.best_by"] = "info/heard"
    train(quick, settings, out=tmp_path / "run", resume=True, on_step=lambda step, _: steps.append(step))
    assert steps == [3]


def test_a_validation_that_lacks_an_occasional_metric_is_not_the_best(tmp_path):
    folder = run_with(tmp_path, [{"eval/info/length": 3}, {}], "info/length")
    assert adapters_at(folder, "best").step == 1
