"""`start_from` takes the step that `eval` would, and remembers what that step was trained on."""

import json
import shutil

import pytest

from marl_llm import InputError, evaluate, train
from marl_llm.runs.checkpoints import keep_if_best
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.steps import adapters_at
from marl_llm.teams.export import export_team

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def collapsed(quick, tmp_path):
    """A run whose validation fell from 90% at step 1 to 10% at step 2."""
    folder = RunFolder(train(quick, {"train.checkpoint_every": 1}, out=tmp_path / "collapsed").path)
    rows = [
        {"step": step, "eval/success_rate": rate, "eval/problems_scored": 100}
        for step, rate in ((1, 0.9), (2, 0.1))
    ]
    folder.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
    keep_if_best(folder, 1, rows[0], lambda: adapters_at(folder, 1).adapters)
    return folder


def test_a_run_starts_from_the_best_step_of_one_that_collapsed(quick, collapsed, tmp_path, caplog):
    def start(name, **overrides):
        settings = {"train.steps": 0, "train.start_from": str(collapsed.path)} | overrides
        run = train(quick, settings, out=tmp_path / name)
        return (run.path / "adapters/first" / WEIGHTS).read_bytes()

    best, last = (adapters_at(collapsed, step).adapters["first"][WEIGHTS] for step in (1, 2))
    assert start("default") == best != last
    assert "Taking step 1" in caplog.text and "train.start_step" in caplog.text
    assert start("last", **{"train.start_step": "last"}) == last
    assert start("role", **{"roles.first.start_from": str(collapsed.adapter("first"))}) == best
    with pytest.raises(InputError, match=r"train\.start_step 7: .* Choose from: 1, 2"):
        start("gone", **{"train.start_step": 7})
    with pytest.raises(InputError, match=r"train\.start_step has no effect"):
        train(quick, {"train.start_step": "best"}, out=tmp_path / "idle")


def test_a_resume_finds_what_the_run_began_from(quick, collapsed, tmp_path):
    def resume(steps, **overrides):
        settings = {"train.steps": steps, "train.start_from": str(collapsed.path)} | overrides
        return train(quick, settings, out=tmp_path / "heir", resume=True)

    resume(1)
    resume(2)
    shutil.rmtree(collapsed.path / "best")  # so that the default is now the last step
    with pytest.raises(InputError, match="as in RUN@20"):
        resume(3)
    assert list(resume(3, **{"train.start_step": 1}).metrics["step"]) == [1, 2, 3]


def test_an_exported_team_remembers_what_it_trained_on(quick, tmp_path):
    own = tmp_path / "own.jsonl"
    own.write_text("".join(json.dumps({"question": f"Riddle {n}"}) + "\n" for n in range(10)))
    quiz = quick | {"env": {"id": "toy_envs:Quiz", "isolation": "thread", "args": {"problems": str(own)}}}
    team = export_team(train(quiz, out=tmp_path / "run"), tmp_path / "team")
    shutil.rmtree(tmp_path / "run")
    assert "riddle" not in (team / "trained.jsonl").read_text().lower()
    heir = train(quiz, {"train.steps": 0, "train.start_from": str(team)}, out=tmp_path / "heir")
    shutil.rmtree(team)
    result = evaluate(heir, {"eval.problems.own": str(own)})
    assert (result["episodes"], result["trained_problems"]) == (4, 6)
