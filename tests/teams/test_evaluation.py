"""`marl-llm eval` and `load_team`: which adapters play, which overrides apply, and what is recorded."""

import json
from pathlib import Path

import pandas as pd
import pytest
from toy_envs import starts_low

from marl_llm import InputError, evaluate, load_team, train
from marl_llm.rollout.expansion import without_unfinished_number
from marl_llm.teams.export import export_team


def replies(result, role=None):
    """The tokens and their log-probs, which tell any two adapters apart."""
    rows = pd.read_parquet(result["saved"]).query("turn == 0")
    rows = rows if role is None else rows[rows["role"] == role]
    return [
        (list(ids), list(own.round(4))) for ids, own in zip(rows["reply_ids"], rows["logprobs"], strict=True)
    ]


def questions(path, count, long=(), prefix="q"):
    rows = [{"question": f"{prefix}{line}" + " x" * 300 * (line in long)} for line in range(1, count + 1)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def quiz(quick, tmp_path):
    files = {split: questions(tmp_path / f"{split}.jsonl", 12, prefix=split) for split in ("train", "test")}
    return quick | {"env": {"id": "toy_envs:Quiz", "isolation": "thread", "args": {"problems": files}}}


def test_a_step_is_scored_as_a_run_that_ended_there(quick, tmp_path, command):
    short = train(quick, {"train.steps": 1}, out=tmp_path / "short")
    run = train(quick, {"train.checkpoint_every": 1, "eval.every": 1}, out=tmp_path / "long")
    first, last = evaluate(run, step=1), evaluate(run)
    assert replies(first) == replies(evaluate(short)) != replies(last)
    assert (first["settings"]["step"], last["settings"]["step"]) == (1, 2)
    assert first["saved"] != last["saved"]
    best = json.loads(command("eval", run.path, "--step", "best", "--json")[1])
    exported = json.loads((export_team(run, tmp_path / "team", "best") / "team.json").read_text())
    assert best["settings"]["step"] == exported["step"]
    assert replies(best) == replies(first if exported["step"] == 1 else last)
    for arguments, message in (
        (["--step", "7"], "Choose from: 1, 2"),
        (["--step", "latest"], "give 'last', 'best' or the number"),
        (["--step", "1", "--base"], "Give one of the two"),
    ):
        code, _, err = command("eval", run.path, *arguments)
        assert code == 2 and message in " ".join(err.split())


def test_samples_are_other_plays_of_the_same_problems(quiz, tmp_path, command):
    run = train(quiz, {"eval.every": 2, "eval.samples": 3, "eval.temperature": 1}, out=tmp_path / "run")
    assert {"eval/pass_at_3", "eval/majority_success_rate"} <= set(run.metrics)
    result = evaluate(run, {"eval.samples": 5, "eval.episodes": "all"})
    rows = pd.read_parquet(result["saved"])
    right = rows["reply"].map(starts_low).groupby(rows["problem_id"])
    assert dict(right.size()) == {f"test.jsonl:{line}": 5 for line in range(1, 13)}
    assert 0 < result["success_rate"] == pytest.approx(right.mean().mean())
    assert result["pass_at"] == pytest.approx({"1": right.mean().mean(), "5": right.max().mean()})
    assert result["pass_at"]["5"] > result["pass_at"]["1"]
    assert result["majority_success_rate"] == pytest.approx((right.sum() >= 3).mean())
    assert result["roles"] == {"pupil": {"reward": pytest.approx(result["success_rate"])}}
    once = evaluate(run, {"eval.samples": 1, "eval.episodes": "all"})
    assert list(pd.read_parquet(once["saved"])["reply"]) == list(rows["reply"][::5])

    record = json.loads(Path(result["saved"]).with_suffix(".json").read_text())
    assert record["settings"]["overrides"] == {"eval.samples": 5, "eval.episodes": "all"}
    assert (record["config"]["eval"]["temperature"], record["pass_at"]) == (1, result["pass_at"])
    out = " ".join(command("eval", run.path)[1].split())
    assert "pass@3" in out and "0 failed, 0 unscored" in out and "scored 6 of 12 problems" in out


def test_a_benchmark_and_a_level_may_be_files_with_options(quiz, tmp_path):
    (path := tmp_path / "bare.csv").write_text("one;1\ntwo;2\nthree;3\n")
    source = {"path": str(path), "delimiter": ";", "columns": ["question", "answer"]}
    held_out = {
        "validation": questions(tmp_path / "v.jsonl", 2),
        "test": quiz["env"]["args"]["problems"]["test"],
    }
    levels = {"env.args.problems": held_out, "env.levels": {"only": {"problems": source}}}
    run = train(quiz, levels, out=tmp_path / "run")
    assert set(run.rollouts()["problem_id"]) == {"bare.csv:1", "bare.csv:2", "bare.csv:3"}
    result = evaluate(run, {"eval.problems": {"bare": source, "other": held_out["test"]}})
    counts = {name: (own["episodes"], own["problems_available"]) for name, own in result["problems"].items()}
    assert counts == {"bare": (0, 3), "other": (12, 12)} and result["problems_available"] == 15
    assert (result["trained_problems"], result["problems"]["bare"]["success_rate"]) == (3, None)
    assert evaluate(run, {"eval.problems.other": held_out["test"], "eval.episodes": 6})["episodes"] == 6


def test_all_needs_a_file_and_samples_a_temperature(quick, tmp_path):
    run = train(quick, {"train.steps": 0}, out=tmp_path)
    with pytest.raises(InputError, match="'all' has no end"):
        evaluate(run, ["eval.episodes=all"])
    with pytest.raises(InputError, match="all 2 plays of a problem are the same"):
        evaluate(run, ["eval.samples=2"])


def test_top_k_and_top_p_shape_evaluation_and_not_training(quick, tmp_path):
    narrow = {"eval.temperature": 1, "eval.top_k": 1}
    run = train(quick, narrow | {"algorithm.name": "grpo"}, out=tmp_path)
    assert run.metrics["role/first/distinct_replies"].min() > 3

    def texts(**changes):
        overrides = {f"eval.{key}": value for key, value in changes.items()}
        return list(pd.read_parquet(evaluate(run, overrides)["saved"])["reply"])

    assert texts() == texts(temperature=0, top_k=None) == texts(top_k=None, top_p=1e-6) != texts(top_k=None)
    team = load_team(run)
    assert team.reply("first", "hello", temperature=1) == team.reply("first", "hello")


def test_a_role_is_played_from_where_an_override_says(quick, tmp_path):
    other = train(quick, {"seed": 1}, out=tmp_path / "other")
    run = train(quick, {"policies": "shared"}, out=tmp_path / "run")
    start = {"roles.first.start_from": str(other.path)}
    assert replies(evaluate(run, start), "first") == replies(evaluate(other), "first")
    assert replies(evaluate(run, start), "first") != replies(evaluate(run), "first")
    assert replies(evaluate(run, {"train.start_from": str(other.path)})) == replies(evaluate(other))

    def said(team, role):
        return [team.reply(role, "hello", temperature=1, seed=seed) for seed in range(8)]

    mixed = load_team(run, start)
    assert said(mixed, "first") == said(load_team(other), "first") != said(load_team(run), "first")
    assert said(mixed, "second") == said(load_team(run), "second")
    for use in (evaluate, load_team):
        with pytest.raises(InputError, match=r"roles.first.start_from: .* is neither a run"):
            use(run, {"roles.first.start_from": str(tmp_path / "nowhere")})


def test_base_keeps_a_frozen_partner_and_a_stored_start_is_not_played_again(quick, tmp_path):
    partner = train(quick, out=tmp_path / "partner")
    settings = {"policies": {"first": "frozen", "second": "second"}, "train.start_from": str(partner.path)}
    run = train(quick, settings, out=tmp_path / "run")
    base, trained, theirs = evaluate(run, base=True), evaluate(run), evaluate(partner)
    assert (
        replies(base, "first") == replies(theirs, "first") != replies(evaluate(partner, base=True), "first")
    )
    assert replies(base, "second") != replies(theirs, "second") != replies(trained, "second")
    assert replies(evaluate(run, {"train.start_from": str(partner.path)})) == replies(theirs)
    with pytest.raises(InputError, match="cannot be taken away"):
        evaluate(run, ["train.start_from=null"])


def test_an_override_that_would_do_nothing_is_refused(quick, tmp_path):
    lengths = {f"roles.{role}.max_new_tokens": 2 for role in ("first", "second")}
    run = train(quick, lengths | {"train.steps": 0}, out=tmp_path)
    everywhere = [
        *("seed=1", "lora.rank=2", "policies=shared", "algorithm.name=gspo", "train.lr=1", "eval.every=3"),
        *("sampling.temperature=0.5", "roles.first.temperature=0.5", "roles.first.lr=1", "ray.samplers=2"),
        *("sampling.max_new_tokens=9", "supervised.steps=1", "train.max_staleness=1"),
    ]
    for use, own in ((evaluate, []), (load_team, ["eval.temperature=1", "eval.samples=2"])):
        for override in everywhere + own:
            with pytest.raises(InputError, match=f"^{override.partition('=')[0]} would have no effect"):
                use(run, [override])
    with pytest.raises(InputError, match=r"eval\.problems takes its place"):
        evaluate(run, ["eval.problems.a=a.jsonl", "env.args.problems=b.jsonl"])
    with pytest.raises(InputError, match="is for vLLM"):
        evaluate(run, ["sampling.engine_args.seed=1"])
    assert evaluate(run, ["train.lr=0.01", "train.token_budget=64"])["episodes"] == 6  # the run's own rate


def received(row):
    return without_unfinished_number(row.reply) if row.stop_reason == "length" else row.reply


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_rollouts_name_the_row_and_keep_each_replys_info(quiz, tmp_path, isolation):
    run = train(quiz, {"env.isolation": isolation}, out=tmp_path / "run")
    rows = run.rollouts()
    for row in rows.itertuples():
        assert f"train{row.problem_id.removeprefix('train.jsonl:')}" in row.prompt
        said = received(row)
        assert row.info == {"said": said, "right": bool(starts_low(said)), "length": len(said)}
    assert rows["problem_id"].nunique() == 6


def test_each_reply_of_a_joint_action_gets_its_own_info(quick, tmp_path):
    env = {"id": "toy_envs:AtOnce", "isolation": "thread"}
    rows = train(quick, {"env": env, "algorithm.name": "grpo"}, out=tmp_path).rollouts()
    assert rows["problem_id"].isna().all()
    assert [info["said"] for info in rows["info"]] == list(map(received, rows.itertuples()))


def test_a_few_questions_past_the_context_are_left_out_and_many_are_refused(quiz, tmp_path, caplog):
    def settings(long):
        files = {
            split: questions(tmp_path / f"{split}.jsonl", 12, long, split) for split in ("train", "test")
        }
        files["validation"] = questions(tmp_path / "validation.jsonl", 2)
        return {"env.args.problems": files, "model.context": 128, "train.episodes_per_step": 6}

    run = train(quiz, settings(long=[7]), out=tmp_path / "run")
    assert "left out 1 of 12 rows" in caplog.text and "train.jsonl, line 7" in caplog.text
    assert run.metrics["train/failures"].sum() == 1 and run.rollouts()["problem_id"].nunique() == 11
    result = evaluate(run, {"eval.episodes": "all"})
    assert (result["episodes"], result["failures"], result["problems_available"]) == (11, 1, 12)
    with pytest.raises(InputError, match=r"line 2: .* leaves no room .* 3 of 12 rows"):
        train(quiz, settings(long=[2, 7, 9]), out=tmp_path / "refused")
    with pytest.raises(InputError, match=r"line 7: .* set env.max_failures above 0"):
        train(quiz, settings(long=[7]) | {"env.max_failures": 0}, out=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()
