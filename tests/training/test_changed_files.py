"""A stored team is not used with other models, problems, pictures or code than it was trained with."""

import json
import shutil
from pathlib import Path

import pytest

from marl_llm import InputError, Recipe, evaluate, load_config, load_team, sweep, train
from marl_llm.ablation.sweeping import preview
from marl_llm.runs.team_folder import TeamFolder
from marl_llm.teams.export import export_team
from marl_llm.training.changed_files import changed_models, refuse_changes
from marl_llm.training.fingerprints import code_digest

ENV = '''
from toy_envs import Quiz
import marl_llm

PAY = {"right": 1}

def make(**args):
    """Builds it."""
    assert PAY["right"]
    return Quiz(problems=args.get("problems") or args["data"])

if __name__ == "__main__":
    marl_llm.train({}, {"train.steps": 1})
'''
LOGGING_ENV = """
from toy_envs import Relay

class Logging(Relay):
    def __init__(self, words, log):
        super().__init__()
        self.log = log

    def start(self, seed, split):
        with open(self.log, "a") as file:
            print(seed, file=file)
        return super().start(seed, split)
"""


def write_rows(path, word="old"):
    rows = [{"question": f"{word} {number}", "photo": f"{number % 2}.png"} for number in range(12)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def settings(quick, tmp_path):
    shutil.copytree(quick["model"]["name"], tmp_path / "model")
    write_rows(tmp_path / "rows.jsonl")
    for number in range(2):
        (tmp_path / f"{number}.png").write_bytes(b"picture")
    (tmp_path / "env.py").write_text(ENV)
    env = {"id": f"{tmp_path}/env.py:make", "args": {"problems": str(tmp_path / "rows.jsonl")}}
    env |= {"isolation": "thread", "check_problems": False}  # no prompt shows the pictures
    changes = {"model.name": str(tmp_path / "model"), "train.steps": 1, "env": env}
    return load_config(quick, changes).model_dump()


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("model.name", "model/model.safetensors"),
        ("env.args.problems", "rows.jsonl"),
        ("env.args.problems", "1.png"),
        ("env.args.data", "rows.jsonl"),
    ],
)
def test_every_use_refuses_a_changed_file_unless_it_is_accepted(settings, tmp_path, key, name):
    if key == "env.args.data":
        settings["env"]["args"] = {"data": settings["env"]["args"]["problems"]}
    run = train(settings, out=tmp_path / "run")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-1] + b" ")
    for use in (
        lambda: evaluate(run),
        lambda: load_team(run),
        lambda: export_team(run, tmp_path / "team"),
        lambda: train(settings, {"train.steps": 2}, out=run.path, resume=True),
    ):
        with pytest.raises(InputError, match=f"{key}: {tmp_path / name} has changed"):
            use()
    assert evaluate(run, {"accept_changed": [key]})["settings"]["changed_files"] == [key]
    with pytest.raises(InputError, match=r"'env\.args\.other' names no file"):
        evaluate(run, {"accept_changed": ["env.args.other"]})


def test_a_team_needs_its_weights_and_not_its_problems(settings, tmp_path):
    run = train(settings, out=tmp_path / "run")
    (tmp_path / "rows.jsonl").unlink()
    team = export_team(run, tmp_path / "team")
    moved = shutil.copytree(tmp_path / "model", tmp_path / "moved")
    assert load_team(run).reply("pupil", "hi") == load_team(team, {"model.name": str(moved)}).reply(
        "pupil", "hi"
    )
    weights = moved / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b" ")
    with pytest.raises(InputError, match=r"model\.name: model\.safetensors has changed"):
        load_team(team, {"model.name": str(moved)})


def test_a_team_refuses_a_hub_model_that_has_moved_on(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repo, now, earlier = tmp_path / "models--some--model", "b" * 40, "a" * 40
    for name, text in {"refs/main": now, f"snapshots/{now}/config.json": "{}"}.items():
        (repo / name).parent.mkdir(parents=True)
        (repo / name).write_text(text)
    team, config = TeamFolder(tmp_path), load_config({"model": {"name": "some/model"}})
    team.write_config(config, {})

    def check(trained_on):
        description = {"format_version": 1, "policies": {"a": "a"}, "adapters": []}
        (tmp_path / "team.json").write_text(
            json.dumps(description | {"revisions": {"some/model": trained_on}})
        )
        return refuse_changes(team, config, changed_models(team, config))

    assert check(now) == []
    with pytest.raises(InputError, match=f"was at revision {earlier}, now revision {now}.*hf download"):
        check(earlier)


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("Builds it.", "Makes it.", True),
        ("PAY = {", "# a comment\nPAY  = {", True),
        ('"train.steps": 1', '"train.steps": 9', True),
        ("import Quiz", "import Quiz, Relay", True),
        ('"right": 1', '"right": 2', False),
        ("def make", "PAY.update(right=0)\ndef make", False),
        ("toy_envs", "other_envs", False),
        (" or args", " and args", False),
    ],
)
def test_code_has_changed_only_if_it_does_something_else(old, new, is_same):
    assert old in ENV
    assert (
        code_digest(ENV.encode(), "make") == code_digest(ENV.replace(old, new).encode(), "make")
    ) == is_same


def test_a_resume_takes_new_code_only_when_told_to(settings, tmp_path):
    def resume(steps, *accepted):
        overrides = {"train.steps": steps, "eval.every": 1, "accept_changed": list(accepted)}
        return train(settings, overrides, out=tmp_path / "run", resume=True)

    resume(1)
    (tmp_path / "env.py").write_text(ENV.replace('"right": 1', '"right": 2'))
    with pytest.raises(InputError, match=r"other code.*accept_changed=\[env.id\]"):
        resume(2)
    run = resume(2, "env.id")
    assert run.config.accept_changed == [] and list(run.metrics["step"]) == [1, 2]
    assert [path.name for path in run.path.glob("best/earlier/*")] == ["step-000001.safetensors"]


@pytest.mark.slow
def test_a_sweep_mixes_no_results_from_different_files(settings, tmp_path):
    write_rows(benchmark := tmp_path / "benchmark.jsonl", "other")
    del settings["seed"]
    design = {"base": settings, "seeds": [0], "variants": {"one": {}}}
    design["test"] = {"step": "last", "eval.problems.other": str(benchmark)}
    out = tmp_path / "sweep"
    assert sweep(design, out=out).variants["one"]["problems_scored"] == 12
    assert preview(design, (), out) == "one, seed 0: finished"
    write_rows(benchmark, "new")
    assert preview(design, (), out) == "one, seed 0: resume up to 1 step, test"
    write_rows(tmp_path / "rows.jsonl", "new")
    for changed in ({"seeds": [0, 1]}, {"variants": {"two": {}}}):
        with pytest.raises(InputError, match=r"one, seed 0 ran with other files.*rows\.jsonl has changed"):
            sweep(design | changed, out=out)


def test_a_file_that_the_environment_reads_may_not_change_and_one_that_it_writes_may(quick, tmp_path):
    (tmp_path / "env.py").write_text(LOGGING_ENV)
    for name in ("words.txt", "log.txt"):
        (tmp_path / name).write_text("one")
    args = {"words": str(tmp_path / "words.txt"), "log": str(tmp_path / "log.txt")}
    settings = quick | {"env": {"id": f"{tmp_path}/env.py:Logging", "isolation": "thread", "args": args}}

    def resume(steps, *accepted):
        overrides = {"train.steps": steps, "accept_changed": list(accepted)}
        return train(settings, overrides, out=tmp_path / "run", resume=True)

    resume(1)
    run = resume(1)
    evaluate(run)
    assert evaluate(run)["settings"]["changed_files"] == ["env.args.log"]
    (tmp_path / "words.txt").write_text("two")
    for use in (lambda: resume(2), lambda: evaluate(run), lambda: load_team(run)):
        with pytest.raises(InputError, match=r"accept_changed=\[env.args.words\]"):
            use()
    evaluate(resume(2, "env.args.words"))


class Reporting(Recipe):
    class Settings(Recipe.Settings):
        report: str

    def on_train_end(self, step, folder):
        Path(self.settings.report).write_text(f"{step.number} steps")


def test_a_report_that_a_recipe_writes_at_the_end_is_no_changed_input(quick, tmp_path):
    report = tmp_path / "report.txt"
    report.write_text("of another run")
    recipe = {"recipes.reporting": {"id": Reporting, "args": {"report": str(report)}}}
    for steps in (1, 2):
        train(quick, recipe | {"train.steps": steps}, out=tmp_path / "run", resume=True)
    assert report.read_text() == "2 steps"
