import json
import re
from pathlib import Path

import pytest
from finished_runs import adapters, timeless
from forcing import force

from marl_llm import InputError, load_config, make_env, train
from marl_llm.env.registry import open_environment
from marl_llm.rollout.runner import role_clients
from marl_llm.training.preflight import preflight
from marl_llm.utils.aio import run_sync

LEVELS = {"easy": {"rungs": 1}, "hard": {"rungs": 3}}


@pytest.fixture
def ladder(quick):
    quick["env"] |= {"id": "toy_envs:Ladder", "levels": LEVELS}
    quick["train"] |= {"steps": 4, "episodes_per_step": 4}
    return quick


@pytest.mark.parametrize(
    ("recipes", "more"),
    [
        (
            {"sec": True, "uft": {"unit": "line", "p_high": 0.4}, "relift": {"batch": 3}, "l2t": True},
            {"algorithm.name": "grpo"},
        ),
        ({"dots": {"pool": 8}, "uft": {"roles": ["first"], "p_high": 0.4}}, {"algorithm.minibatches": 2}),
        ({"dots": {"pool": 8}}, {"env.levels": {}}),
        ({"progsearch": {"problems": 4, "every": 3}, "relift": {"batch": 2}}, {"algorithm.name": "marft"}),
    ],
)
@pytest.mark.slow
def test_combined_recipes_resume_exactly(ladder, tmp_path, recipes, more):
    settings = {"recipes": recipes} | more
    whole = train(ladder, settings, out=tmp_path / "whole")
    train(ladder, settings | {"train.steps": 2}, out=tmp_path / "parts")
    parts = train(ladder, settings, out=tmp_path / "parts", resume=True)
    assert adapters(parts) == adapters(whole) and timeless(parts).equals(timeless(whole))
    assert whole.metrics["logprob_gap"].max() < 1e-4
    assert all(whole.metrics.filter(like=f"{name}/").abs().sum().sum() > 0 for name in recipes)


def test_a_recipe_with_nothing_to_do_leaves_the_run_as_it_was(ladder, tmp_path):
    idle = {"uft": {"p_high": 0, "p_low": 0}, "relift": {"batch": 999}, "sparse": True}
    assert adapters(train(ladder, {"recipes": idle}, out=tmp_path / "a")) == adapters(
        train(ladder, out=tmp_path / "b")
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipes": {"sec": True, "dots": True}}, "sec and dots would each choose"),
        ({"recipes.sec": True, "env.levels": {}}, "two or more in env.levels"),
        ({"recipes.dots": True, "algorithm.name": "marft"}, "cannot be replayed"),
        ({"recipes.l2t": True, "algorithm.name": "magrpo"}, "needs at_grpo"),
        ({"recipes.l2t": True, "env": {"id": "toy_envs:Relay"}}, "reference_answer"),
        ({"recipes.uft.roles": ["frist"]}, "Did you mean 'first'"),
        ({"recipes.uft": {"p_low": 0.9, "p_high": 0.1}}, "hints shrink"),
        ({"recipes.uft.step": 3}, "recipes.uft.step: unknown key"),
        ({"recipes.progsearch": True}, "no problem_row"),
        ({"recipes.chain_of_agents": True}, "env.id=chain_of_agents"),
        ({"recipes.sparse.mask": "x"}, "train.full=true"),
        ({"train.full": True, "sampling.backend": "vllm"}, "sampling.backend=torch"),
        ({"env.levels.hard.rung": 1}, "env.levels.hard: .*Did you mean 'rungs'"),
    ],
)
def test_what_makes_no_sense_is_refused(ladder, settings, message):
    with (
        pytest.raises(InputError, match=message),
        preflight(load_config(ladder, {"env.isolation": "thread"} | settings)),
    ):
        pass


def test_hints_are_shared_by_a_group_masked_and_gone_at_evaluation(ladder, tmp_path):
    hints = {"unit": "line", "p_high": 0.5, "p_low": 0.5, "steps": 1, "weight": 1}
    settings = {"recipes.uft": hints, "train": {"steps": 2, "episodes_per_step": 12}, "eval.every": 1}
    run = train(ladder, settings | {"env.levels": {}}, out=tmp_path)
    rows = run.rollouts()
    firsts = (
        rows[rows["decision"] == 0]
        .groupby("step")["prompt"]
        .agg(lambda own: {p.split(", ")[1][0] for p in own})
    )
    assert len(firsts[1]) > 1
    first_step = run.metrics.iloc[0].dropna()  # in which every problem has a hint
    assert "uft/hinted_success_rate" in first_step and "train/success_rate" not in first_step
    assert run.plays(step=1).empty
    hinted = rows[rows["spans"].notna()]
    assert {(spans[0]["source"], spans[0]["text"]) for spans in hinted["spans"]} == {("hint", "1\n")}
    assert set(hinted.groupby(["step", "episode"]).size()) == {4} and set(hinted["decision"]) == {0}
    assert list(run.metrics["policy/first/hint_loss"].notna()) == [True, True]
    checked = run.rollouts("validation")
    assert checked["spans"].isna().all() and all(
        ", 0 of" in p for p in checked[checked["decision"] == 0]["prompt"]
    )


def test_sec_turns_to_the_level_that_gives_a_signal(quick, tmp_path):
    levels = {"flat": {"flat": True}, "varied": {}}
    settings = {
        "env.levels": levels,
        "recipes.sec.temperature": 0.05,
        "train.episodes_per_step": 6,
        "train.steps": 3,
    }
    run = train(quick, settings, out=tmp_path)
    assert set(run.rollouts(step=3)["seed"] % 2) == {1} and run.metrics["sec/probability/varied"].min() > 0.99


@pytest.mark.parametrize("levels", [True, False])
def test_dots_picks_problems_like_those_that_are_solved_half_the_time(start_trainer, quick, levels):
    """Either way, odd and even seeds are two kinds of problem."""
    quick["env"] |= {"id": "toy_envs:Foretold", "levels": {"a": {}, "b": {}} if levels else {}}
    trainer = start_trainer(quick, {"recipes.dots.pool": 16})
    trainer.spec.recipes["dots"].state = {"reference": [[0, 1.0], [2, 1.0], [1, 0.0], [3, 1.0]], "buffer": []}
    assert [episode.seed % 2 for episode in trainer.roll_out(2)[0]] == [1, 1, 1]


def test_dots_replays_whole_groups_in_place_of_fresh_ones(ladder, tmp_path):
    metrics = (run := train(ladder, {"recipes.dots.pool": 8, "train.lr": 0.05}, out=tmp_path)).metrics
    assert list(metrics["dots/replayed"]) == [0, 2, 2, 2]
    assert list(run.outcomes().groupby("step").size()) == [4, 2, 2, 2]
    assert metrics["policy/first/clip_fraction"].iloc[0] == 0 < metrics["policy/first/clip_fraction"].max()


def test_the_token_budget_ends_a_run(ladder, tmp_path):
    spent = train(
        ladder, {"train.max_tokens": 300, "train.steps": 99, "eval.every": 50}, out=tmp_path
    ).metrics
    assert spent["train/tokens_so_far"].iloc[-2] < 300 <= spent["train/sampled_tokens"].sum()
    assert spent["eval/success_rate"].notna().iloc[-1]
    assert len(train(tmp_path / "config.yaml", out=tmp_path, resume=True).metrics) == len(spent)


def test_progsearch_writes_problems_that_load_and_that_the_team_fails(tiny, tmp_path):
    settings = {"model.name": tiny(), "supervised.steps": 0, "train.steps": 0, "sampling.max_new_tokens": 2}
    train("progsearch", settings | {"recipes.progsearch.problems": 5}, out=tmp_path)
    rows = [json.loads(line) for line in (tmp_path / "hardened.jsonl").read_text().splitlines()]
    env = make_env("research_team", problems={"test": tmp_path / "hardened.jsonl"})
    assert {env.question(seed, "test").text for seed in range(5)} == {row["question"] for row in rows}
    assert len(rows) == 5 and not any("whose" in row["question"] for row in rows)


def test_a_teams_episodes_become_one_models_traces(ladder, tmp_path, monkeypatch):
    ladder["env"]["levels"] = {}
    force(monkeypatch, lambda text, seed: "12"[seed % 2])
    team = train(ladder, ["eval.every=4"], out=tmp_path / "team")
    chain = {
        "env": {"id": "chain_of_agents", "args": {"team": "toy_envs:Ladder"}, "isolation": "thread"},
        "supervised": {"steps": 1, "source": str(team.path)},
        "recipes.chain_of_agents.min_steps": 4,
        "sampling.max_new_tokens": 99,
        "train.steps": 2,
    }
    with preflight(load_config(ladder, chain)) as spec:
        example = spec.recipes["chain_of_agents"]._demonstration(0)[0].example
    decode = role_clients(spec.team_spec)["chain"].tokenizer.decode
    trace = decode([example.ids[place] for place in example.loss_positions])
    assert trace.replace("2", "1") == "<first>1</first><second>1</second>" * 2
    assert decode(example.ids).count("</second><observation>first ") == 1

    def playing(text, seed):
        return f"<second>{'1z'[seed % 2]}</second>" if text.endswith("</first>") else "<first>1</first>"

    force(monkeypatch, playing)
    metrics = train(ladder, chain, out=tmp_path / "chain").metrics.iloc[-1]
    assert metrics["logprob_gap"] < 1e-4 and metrics["chain_of_agents/team_success_rate"] == 1
    assert (
        metrics["chain_of_agents/team_tokens_per_problem"] == team.metrics["eval/tokens_per_problem"].iloc[-1]
    )
    with pytest.raises(InputError, match="worth imitating"):
        train(ladder, chain | {"recipes.chain_of_agents.min_steps": 5}, out=tmp_path / "refused")


def test_a_resume_notices_levels_that_moved_or_were_added(ladder, tmp_path):
    train(ladder, {"train.steps": 0}, out=tmp_path)
    for levels in dict(reversed(LEVELS.items())), LEVELS | {"plain": {}}:
        with pytest.raises(InputError, match=r"env.levels was \['easy', 'hard'\]"):
            train(ladder, {"env.levels": levels}, out=tmp_path, resume=True)


def test_a_levels_file_never_trains_on_held_out_problems(tmp_path):
    files = {}
    for name, numbers in {"validation": [0], "test": [1], "easy": range(4)}.items():
        files[name] = str(tmp_path / f"{name}.csv")
        Path(files[name]).write_text("question,answer\n" + "".join(f"q{n},{n}\n" for n in numbers))
    levels, plain = {"easy": {"problems": files.pop("easy")}}, {"solo": "reasoner"}
    environment = open_environment("math", plain | {"problems": files}, levels)
    prompts = (run_sync(environment.begin(seed, "train")).view.prompts for seed in range(8))
    assert {re.search(r"q\d", str(each))[0] for each in prompts} == {"q2", "q3"}
    with pytest.raises(InputError, match=r"env.levels.easy: .*validation: FILE"):
        open_environment("math", plain | {"problems": files["test"]}, levels)


def test_l2t_under_flow_grpo_pays_every_turn_its_trajectorys_outcome(ladder, tmp_path):
    settings = {"algorithm.name": "flow_grpo", "recipes.l2t.weight": 0, "train.steps": 1}
    settings |= {"env.levels": {}, "env.args.rungs": 1, "train.episodes_per_step": 16}
    rows = train(ladder, settings, out=tmp_path).rollouts().query("role == 'first'")
    mixed = rows[rows.groupby("episode")["success"].transform("nunique") > 1]
    assert len(mixed) and ((mixed["advantage"] > 0) == mixed["success"]).all()


def test_switching_on_a_recipe_that_is_on_keeps_its_keys():
    assert load_config("uft", ["recipes.uft=true"]) == load_config("uft")
