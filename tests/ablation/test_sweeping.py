"""Order, failures and starting again. Runs train for real, but in this process, which saves their imports."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from marl_llm import InputError, load_run, sweep
from marl_llm.ablation import curves, sweeping, worker
from marl_llm.ablation.store import changes

SWAPPED = {
    "train.steps": 0,
    "roles.first.start_from": "variant:team/second",
    "roles.second.start_from": "variant:team/first",
}


@pytest.fixture
def run(quick, tmp_path, monkeypatch):
    """Gives a sweep's report, and the runs that it started."""
    started = []

    class InProcess:
        def __init__(self, size, uses_gpus):
            self.size, self.errors = size, {}

        def start(self, job):
            started.append(str(job.slot))
            job.prepare()
            worker.work(job.slot)
            self.errors[job] = job.slot.record().get("error")

        def ended(self):
            errors, self.errors = self.errors, {}
            return errors

        def stop(self):
            pass

    monkeypatch.setattr(sweeping, "LocalPool", InProcess)
    monkeypatch.setattr(
        curves, "draw", lambda *_: SimpleNamespace(savefig=lambda *_, **__: None)
    )  # it is slow
    small = {"train.steps": 1, "train.episodes_per_step": 1, "eval.episodes": 2, "env.args.turns": 1}

    def run(variants, *overrides, **more):
        started.clear()
        file = {"base": quick, "seeds": [0], "set": small, "variants": variants, **more}
        return sweep(file, overrides, out=tmp_path), list(started)

    return run


def weights(folder, variant, policy):
    return (folder / variant / "seed-0/adapters" / policy / "adapter_model.safetensors").read_bytes()


@pytest.mark.slow
def test_starting_again_does_what_is_left(run, tmp_path):
    variants = {"swapped": SWAPPED, "team": {}}
    assert run(variants)[1] == ["team, seed 0", "swapped, seed 0"]
    early = weights(tmp_path, "team", "second")
    assert weights(tmp_path, "swapped", "first") == early != weights(tmp_path, "team", "first")
    assert run(variants, "train.checkpoint_every=5")[1] == []
    with pytest.raises(InputError, match=r"'team' has run with other settings.*train.lr was 0.01, now 0.5"):
        run(variants, "train.lr=0.5")
    with pytest.raises(InputError, match="schedule was 'constant'"):
        run(variants, "train.schedule=linear")

    first_step = load_run(tmp_path / "team/seed-0").metrics["time/step"][0]
    report, started = run(variants, "train.steps=2", "test.eval.episodes=3")
    assert started == ["team, seed 0", "swapped, seed 0"]
    assert load_run(tmp_path / "team/seed-0").metrics["time/step"][0] == first_step
    assert weights(tmp_path, "swapped", "first") == weights(tmp_path, "team", "second") != early
    assert report.runs[["steps", "episodes"]].values.tolist() == [[0, 3], [2, 3]]
    with pytest.raises(InputError, match=r"train.steps was 2, now 1"):
        run(variants)


@pytest.mark.slow
def test_added_seeds_and_variants_join_and_dropped_ones_stay(run, tmp_path):
    run({"team": {}})
    assert run({"team": {}, "none": {"train.steps": 0}}, "seeds=[0, 1]")[1] == [
        "none, seed 0",
        "team, seed 1",
        "none, seed 1",
    ]
    report, started = run({"team": {}}, "seeds=[1]", "train.steps=2")
    assert (started, report.variants["none"]["seeds"]) == (["team, seed 1"], 2)
    assert report.problems == ["team, seed 0: outdated: train.steps was 1, now 2"]
    shutil.rmtree(tmp_path / "team")
    assert run({"team": {}}, "train.lr=0.5")[0].problems == []


@pytest.mark.slow
def test_a_role_takes_the_adapter_of_a_single_agent_with_another_name(run, tmp_path):
    variants = {
        "alone": {"env.args.roles": ["solo"]},
        "team": {"roles.second.start_from": "variant:alone", "train.lr": 0},
    }
    run(variants)
    assert weights(tmp_path, "team", "second") == weights(tmp_path, "alone", "solo")
    with pytest.raises(
        InputError, match=r"'team' has run with other settings.*alone: train.steps was 1, now 2"
    ):
        run(variants | {"alone": variants["alone"] | {"train.steps": 2}})


def test_a_failure_stops_only_the_runs_that_need_it(run, tmp_path, tiny):
    broken = shutil.copytree(tiny(), tmp_path.with_name(f"{tmp_path.name}-model"))
    (broken / "model.safetensors").write_bytes(b"torn")
    report, started = run(
        {
            "team": {"model.name": broken},
            "swapped": SWAPPED | {"model.name": broken},
            "other": {"train.steps": 0},
        }
    )
    assert started == ["team, seed 0", "other, seed 0"]
    assert list(report.runs["status"]) == ["failed", "failed", "finished"]
    assert str(broken) in report.problems[0]
    assert report.problems[1] == "swapped, seed 0: failed: it takes adapters from 'team', which failed"


def test_it_writes_only_to_an_empty_folder_or_a_sweep(run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="is not empty"):
        run({"team": {}})
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_variant_imitates_another_and_runs_after_it(run, tmp_path):
    pupil = {"supervised": {"steps": 1, "source": "variant:teacher"}}
    found, started = run({"pupil": pupil, "teacher": {}}, "env.args.flat=true")
    assert not found.problems and started[0].startswith("teacher")
    assert load_run(tmp_path / "pupil/seed-0").metrics["supervised/demonstrations"].tolist() == [8]


def test_the_runs_warnings_are_repeated_once(run, caplog):
    run({"a": {}, "b": {}}, "env.args.turns=2", "env.max_turns=1")
    repeated = [line for line in caplog.messages if ", seed 0: " in line and "reached env.max_turns" in line]
    assert len(repeated) == 1


def test_a_key_that_a_later_release_adds_does_not_outdate_a_run():
    before = {"roles.a.system": "Hi.", "recipes.uft.steps": 60}
    assert not changes(before, before | {"roles.a.stop": [], "recipes.uft.cuts": 5, "train.lr": 5e-4})
    assert list(changes(before, before | {"recipes.uft.cuts": 3})) == ["recipes.uft.cuts"]
    assert changes({"recipes.uft": None}, {"recipes.uft.steps": 60})


OWN_METHOD = """
from marl_llm import Recipe, RecipeResult

async def strategy(tree, settings):
    assert settings.args["table"].endswith("table.txt")
    return await tree.gather(tree.play_out(root) for root in await tree.begin(settings.args["width"]))

class Counting(Recipe):
    class Settings(Recipe.Settings):
        by: int = 1

    def after_update(self, step, episodes):
        return RecipeResult({"counted": self.settings.by * 10})
"""


@pytest.mark.slow
def test_a_users_strategy_and_recipe_are_varied_and_their_code_is_held(run, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("code"))
    code, table = Path("method.py"), Path("table.txt")
    code.write_text(OWN_METHOD)
    table.write_text("1")
    method = {"algorithm.name": "grpo", "algorithm.rollout": "method.py:strategy"}
    method |= {"algorithm.args.table": "table.txt", "recipes.count": {"id": "method.py:Counting"}}
    variants = {"own": method | {"grid": {"algorithm.args.width": [2, 3], "recipes.count.args.by": [5]}}}
    report, _ = run(variants)
    assert not report.problems
    for width in 2, 3:
        trained = load_run(report.path / f"own,width={width},by=5" / "seed-0")
        assert len(trained.outcomes()) == width and list(trained.metrics["counted"]) == [50]
        assert trained.config.algorithm.rollout == f"{code.resolve()}:strategy"

    code.write_text(f"# A comment changes nothing.\n{OWN_METHOD}")
    assert run(variants)[1] == []
    for key, path, old, new in [
        ("algorithm.rollout", code, '["width"]', '["width"] + 1'),
        ("recipes.count.id", code, "* 10", "* 20"),
        ("algorithm.args.table", table, "1", "2"),
    ]:
        text = path.read_text()
        path.write_text(text.replace(old, new))
        with pytest.raises(InputError, match=rf"accept_changed=\[{key}]"):
            run(variants)
        assert run(variants, f"accept_changed=[{key}]")[1] == []
        path.write_text(text)


def test_each_variant_takes_the_setting_that_is_best_on_validation(run, tmp_path):
    variants = {
        "high": {"eval.best_by": "reward"},
        "low": {"eval.best_by": "-reward"},
        "none": {"train.steps": 0},
    }
    tune = {"grid": {"env.args.scale": [1, 5, -3]}, "set": {"eval.episodes": 12}}
    report, started = run(variants, tune=tune)
    trials = [f"{name},scale={scale}, seed 1000" for name in ("high", "low") for scale in (1, 5, -3)]
    assert started == [*trials, "high, seed 0", "low, seed 0", "none, seed 0"]
    configs = [load_run(tmp_path / name / "seed-0").config for name in variants]
    assert [config.env.args.get("scale") for config in configs] == [5, -3, None]
    assert {config.eval.episodes for config in configs} == {2}
    assert "high took scale=5; low took scale=-3" in str(report)
    trial = load_run(tmp_path / "tuning/high,scale=5/seed-1000")
    assert {split for source in trial.sources[2:] for split in trial.rollouts(source)["split"]} == {
        "validation"
    }
    assert "on validation problems" in (tmp_path / "tuning/report/table.md").read_text()
    assert run(variants, tune=tune)[1] == []


@pytest.mark.parametrize(
    ("tune", "message"),
    [
        ({"train.lr": [0.1]}, "tune.train.lr: there is no such key"),
        ({"grid": {}}, "tune.grid: give 1 to"),
        ({"grid": {"train.lr": [0.1, -1]}}, "train.lr"),
        ({"grid": {"lora.rank": [2]}}, "is set for 'team' too"),
    ],
)
def test_a_search_is_checked_before_anything_is_written(run, tmp_path, tune, message):
    with pytest.raises(InputError, match=message):
        run({"team": {"lora.rank": 4}}, tune=tune)
    assert not list(tmp_path.iterdir())


def test_a_variant_can_be_anothers_teacher_or_start_at_its_best(run, tmp_path):
    variants = {
        "team": {"eval.every": 1},
        "student": {"roles.first.teacher": "variant:team"},
        "heir": {"train.start_from": "variant:team@best"},
    }
    report, _ = run(variants)
    assert not report.problems
    assert "policy/first/teacher_kl" in load_run(tmp_path / "student/seed-0").metrics
    assert load_run(tmp_path / "heir/seed-0").config.roles["first"].start_from.endswith("first@best")


def test_a_budget_of_tokens_can_grow(run, tmp_path):
    run({"team": {}}, "train.steps=null", "train.max_tokens=20")
    report, started = run({"team": {}}, "train.steps=null", "train.max_tokens=60")
    tokens = list(load_run(tmp_path / "team/seed-0").metrics["train/tokens_so_far"])
    assert (
        started == ["team, seed 0"]
        and tokens[-2] < 60 <= tokens[-1] == report.variants["team"]["sampled_tokens"]
    )
