"""A task that is judged by a number and names no success, through every command that shows results."""

import json
import shutil

import pandas as pd
import pytest
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from marl_llm import InputError, contributions, crossplay, evaluate, make_env, report, train


def settings(model, **env):
    return {
        "model": {"name": model, "device": "cpu"},
        "env": {"id": "toy_envs:Graded", "args": env, "isolation": "thread"},
        "sampling": {"max_new_tokens": 2},
        "train": {"steps": 2, "episodes_per_step": 2, "lr": 0.03},
        "eval": {"episodes": 8},
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny):
    home, config = tmp_path_factory.mktemp("graded"), settings(tiny(), measure="info/grade")
    return [train(config, {"seed": seed}, out=home / name / "run") for seed, name in enumerate("ab")]


def grades(run, source="test-trained"):
    rows = run.rollouts(source, role="second")
    return pd.Series([info["grade"] for info in rows["info"]], rows["seed"])


def test_two_plain_runs_are_tested_and_compared_problem_by_problem(runs, command, caplog):
    code, out, _ = command("report", *(run.path for run in runs), "--json")
    printed = json.loads(out)
    assert (code, printed["metric"], list(printed["variants"])) == (0, "info/grade", ["a/run", "b/run"])
    a, b = printed["variants"].values()
    first, second = map(grades, runs)
    assert (a["value"], b["value"]) == pytest.approx((first.mean(), second.mean()))
    assert a["ci95"] == pytest.approx(list(stats.ttest_1samp(first, 0).confidence_interval()))
    assert b["difference"]["ci95"] == pytest.approx(
        list(stats.ttest_rel(second, first).confidence_interval())
    )
    computed = runs[0].metrics.filter(like="_tokens_computed").sum().sum()
    assert a["computed_tokens"] == computed == runs[0].metrics["train/computed_tokens_so_far"].iloc[-1]
    curve = pd.read_csv(runs[0].path / "report/curves.csv").query("variant == 'a/run'")
    assert list(curve["step"]) == [0, 1, 2] and set(curve["metric"]) == {"eval/info/grade"}

    saved = (runs[0].path / "evals/test-trained.json").stat().st_mtime_ns
    rewards = report(runs, metric="reward")
    assert rewards.variants["a/run"]["value"] == pytest.approx(10 * first.mean())
    assert (runs[0].path / "evals/test-trained.json").stat().st_mtime_ns == saved
    assert "success" not in str(rewards) and "| letters |" in str(report(runs[0], metric="info/letters"))
    assert report(runs[0], {"eval.episodes": 3}).runs["episodes"][0] == 3
    with pytest.raises(InputError, match="Did you mean 'info/grade'"):
        report(runs, metric="info/grades")
    with pytest.raises(InputError, match="given twice"):
        report([runs[0], runs[0]])


def test_the_best_step_and_every_result_lead_with_the_measure(runs, command):
    run = runs[0]
    validated = run.metrics.set_index("step")["eval/info/grade"]
    assert validated[evaluate(run, step="best")["settings"]["step"]] == validated.max()
    line = command("eval", run.path)[1]
    value = grades(run).mean()
    assert line.startswith("grade ") and "success" not in line
    assert float(line.split()[1]) == pytest.approx(value, abs=1e-3)
    assert contributions(run)["info/grade"]["trained"]["mean"] == pytest.approx(value)
    assert crossplay([run, "base"])["info/grade"][0][0] == pytest.approx(value)
    for arguments in ("contributions", run.path), ("crossplay", run.path, "base"):
        out = command(*arguments)[1]
        assert "grade" in out[:250] and "success" not in out
    _, out, err = command("show", run.path, "--source", "test-trained")
    assert f"episodes: grade {value:.3f}"[:-1] in err and ": grade 0." in out and "failure" not in out + err


def test_tensorboard_starts_from_the_untrained_team_and_has_a_layout(runs):
    events = EventAccumulator(str(runs[0].path / "tensorboard")).Reload()
    assert [point.step for point in events.Scalars("at_a_glance/validation_grade")] == [0, 1, 2]
    assert "custom_scalars__config__" in events.Tags()["tensors"]


def test_without_a_measure_or_a_success_the_progress_line_has_the_reward(tiny, tmp_path, command):
    (tmp_path / "config.yaml").write_text(json.dumps(settings(tiny())))
    code, _, err = command("train", tmp_path / "config.yaml", "--out", tmp_path / "run")
    assert code == 0 and "success" not in err and " 0%" not in err
    assert "step 2/2  reward " in err and "step 2: validation reward " in err


def test_a_measure_must_be_one(tiny, tmp_path):
    with pytest.raises(InputError, match="success_rate, reward or info/KEY, not 'grade'"):
        train(settings(tiny(), measure="grade"), out=tmp_path)


@pytest.mark.parametrize(
    ("key", "tag", "budget"),
    [("max_tokens", "tokens_so_far", 3400), ("max_computed_tokens", "computed_tokens_so_far", 2000)],
)
def test_a_budget_of_tokens_sets_the_length_the_schedule_and_the_validations(
    tiny, tmp_path, key, tag, budget
):
    config = settings(tiny())
    config["train"] = {key: budget, "episodes_per_step": 2, "schedule": "linear", "lr": 0.01}
    metrics = train(config, out=tmp_path).metrics
    spent = metrics[f"train/{tag}"]
    assert spent.iloc[-2] < budget <= spent.iloc[-1]
    assert len(metrics) > 100 or key == "max_computed_tokens"
    assert list(metrics["train/lr"]) == pytest.approx(list(0.01 * (1 - spent.shift(fill_value=0) / budget)))
    fifths = [(spent >= budget * part / 5).idxmax() for part in range(1, 6)]
    assert list(metrics["eval/reward"].dropna().index) == fifths


def test_a_resume_may_change_how_the_run_learns(runs, tmp_path):
    path = shutil.copytree(runs[0].path, tmp_path / "run")
    changed = {"train.lr": 0.001, "algorithm.kl": 0.1, "algorithm.entropy_bonus": 0.01}
    changed |= {"sampling.temperature": 0.5, "train.episodes_per_step": 3, "sampling.max_new_tokens": 4}
    run = train(path / "config.yaml", changed | {"train.steps": 4}, out=path, resume=True)
    assert dict(run.changes[["key", "new"]].values) == changed and set(run.changes["step"]) == {2}
    assert list(run.metrics["train/lr"]) == [0.03, 0.03, 0.001, 0.001]
    assert list(run.metrics["policy/first/kl"].notna()) == [False, False, True, True]
    problems = run.outcomes().drop_duplicates(["step", "episode"])
    assert list(problems.groupby("step").size()) == [2, 2, 3, 3] and problems["seed"].is_unique
    assert run.rollouts(step=4)["reply_ids"].map(len).max() == 4
    assert "train.lr went from 0.03 to 0.001 after step 2" in str(report(run))
    events = EventAccumulator(str(path / "tensorboard")).Reload()
    assert [point.step for point in events.Scalars("at_a_glance/settings_changed")] == [3, 4]


@pytest.mark.parametrize("step", ["best", "2"])
def test_a_start_may_name_a_step(runs, tiny, tmp_path, step):
    start = {"train.start_from": f"{runs[0].path}@{step}", "train.steps": 0}
    heir = train(settings(tiny(), measure="info/grade"), start, out=tmp_path)
    assert evaluate(heir)["by_problem"] == evaluate(runs[0], step=step)["by_problem"]


def test_a_workflow_grades_squads_layout_by_f1(tmp_path):
    asked = [
        {"id": str(n), "question": f"Who won race {n}?", "answers": [{"answer_start": 0, "text": "Ada King"}]}
        for n in range(30)
    ]
    paragraphs = [{"context": "Ada King won them all.", "qas": asked}]
    (tmp_path / "squad.json").write_text(json.dumps({"data": [{"title": "T", "paragraphs": paragraphs}]}))
    env = make_env("workflow", roles={"a": ""}, grader="f1", problems=str(tmp_path / "squad.json"))
    assert sum(map(env.problem_count, ["train", "validation", "test"])) == 30
    state = env.start(0, "train")
    assert env.prompt(state, "a")[-1]["content"].startswith("Ada King won them all.\n\nWho won race")
    partly, exactly = (env.advance(state, "a", reply) for reply in ("It was the king", "ada king."))
    assert (partly.team, partly.info, partly.success) == (0.4, {"f1": 0.4}, False)  # 2 * 1 / (3 + 2)
    assert exactly.success and env.metadata["measure"] == "info/f1"
