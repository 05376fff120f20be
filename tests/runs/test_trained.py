"""No trained problem counts as a test problem."""

import json
from types import SimpleNamespace

import pandas as pd
import pytest

from marl_llm import evaluate, load_config, train
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.trained import TrainingRecord
from marl_llm.training.validation import team_reward
from marl_llm.types import Episode, Origin, Reward, Trajectory


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def episode(seed, prompt, question=None):
    origin = question and Origin(str(seed), "here", question)
    return Episode(seed, "test", [SimpleNamespace(prompt=prompt)], [], origin=origin)


def opening_with(*prompts):
    return [episode(seed, prompt) for seed, prompt in enumerate(prompts)]


@pytest.fixture
def record(tmp_path):
    return TrainingRecord(RunFolder(tmp_path), load_config({}), done=0)


def test_a_row_is_known_by_its_question_and_not_by_its_prompt(record):
    record.add_step(1, [episode(0, "Begin.", "What is 2 + 2?")], [], [])
    held_out = record.held_out([episode(5, "Other.", "what is 2+2"), episode(6, "Begin.", "3 + 3?")], True)
    assert ([one.seed for one in held_out.episodes], *held_out[1:]) == ([6], 1, 1)


def test_a_question_is_found_in_an_imitated_chat_as_whole_words(record):
    record.add_step(1, [], [], ["<|user|>Solve this: What is 11 + 12? Be brief.<|end|>"])
    questions = ["what is 11+12?", "What is 11 + 1?", "1 + 12"]
    assert record.seeds_among([episode(n, str(n), text) for n, text in enumerate(questions)], True) == {0}


def test_prompts_count_only_where_they_tell_listed_problems_apart(record):
    record.add_step(1, opening_with("a", "b"), [], [])
    assert record.seeds_among(opening_with("a", "c"), is_listed=True) == {0}
    assert record.seeds_among(opening_with("a", "a", "c"), is_listed=True) == set()
    generated = record.held_out(opening_with("a", "c"), is_listed=False)
    assert (len(generated.episodes), generated.trained_problems, generated.seen_prompts) == (2, 0, 1)


def test_an_environment_without_a_test_set_is_scored_and_labelled(record):
    episodes = [episode(seed, "p", "the only question") for seed in range(2)]
    record.add_step(1, episodes, [], [])
    assert record.held_out(episodes, is_listed=False)[1:] == (0, 2)
    assert record.held_out(episodes, is_listed=True) == ([], 2, 0)


def test_a_benchmark_is_scored_whole_though_its_environment_does_not_count_it(quick, tmp_path, monkeypatch):
    monkeypatch.delattr("toy_envs.Quiz.problem_count")
    own = write(tmp_path / "own.jsonl", [{"question": f"Sum {n}"} for n in range(9)])
    benchmark = write(tmp_path / "new.jsonl", [{"question": f"New {n}"} for n in range(11)])
    env = {"id": "toy_envs:Quiz", "isolation": "thread", "args": {"problems": own}}
    run = train(quick, {"env": env, "train.steps": 0}, out=tmp_path / "run")
    rows = pd.read_parquet(evaluate(run, {"eval.problems.new": benchmark})["problems"]["new"]["saved"])
    assert len(rows) == rows["problem_id"].nunique() == 11


def test_a_resume_forgets_the_steps_that_it_drops(record, tmp_path):
    for step in (1, 2):
        record.add_step(step, [episode(0, "p", f"q{step}")], [], [])
    resumed = TrainingRecord(RunFolder(tmp_path), load_config({}), done=1)
    assert resumed.seeds_among([episode(1, "x", "q1"), episode(2, "y", "q2")], True) == {1}


def test_a_benchmark_is_scored_without_the_rows_of_the_run_and_of_its_start(quick, tmp_path, command):
    own = write(tmp_path / "own.jsonl", [{"question": f"Sum {n}"} for n in range(10)])
    benchmark = write(tmp_path / "all.jsonl", [{"question": f"SUM  {n}?", "set": "b"} for n in range(12)])
    quiz = quick | {"env": {"id": "toy_envs:Quiz", "isolation": "thread", "args": {"problems": own}}}
    run = train(quiz, out=tmp_path / "run")
    trained = {name.replace("own", "all") for name in run.rollouts()["problem_id"]}
    heir = train(quiz, {"train.steps": 0, "train.start_from": str(run.path)}, out=tmp_path / "heir")
    for scored in (run, heir):
        result = evaluate(scored, {"eval.problems.all": benchmark})
        assert (result["episodes"], result["trained_problems"], result["problems_available"]) == (6, 6, 12)
        assert not trained & set(pd.read_parquet(result["problems"]["all"]["saved"])["problem_id"])

    (run.path / "trained.jsonl").unlink()  # as release 0.2.0 left a run
    out = " ".join(command("eval", run.path, f"eval.problems.own={own}")[1].split())
    assert (
        "6 trained problems left out" in out and "scored 4 of 10 problems" in out and "Scored step 2" in out
    )


def test_the_teams_reward_is_a_mean_over_problems():
    def played(first, second):
        rewards = {"a": Reward(first, 1.0), "b": Reward(second)}
        frozen = SimpleNamespace(agent="b", frozen=True)
        return Episode(0, "test", [frozen], [Trajectory([], "terminated", False, {}, rewards)])

    episodes = [played(*own) for own in ((0, 1), (2, 3), (3, 4), (3, 4))]  # 1 and 3, then 4 and 4
    result = team_reward(episodes, 2, "ab", game=False)
    assert result == {"reward": 3, "reward_ci95": pytest.approx([3 - 12.7062, 3 + 12.7062], abs=1e-4)}
    episodes = [played(2, -2), played(4, -4)]
    assert team_reward(episodes, 1, "ab", game=True)["reward"] == 4


SUMS = """
import random
from marl_llm import TextEnv, Transition

class Sums(TextEnv):
    possible_agents = ["pupil"]

    def __init__(self, count):
        self.count = count

    def start(self, seed, split):
        return random.Random(seed).randrange(self.count)

    def prompt(self, state, agent):
        return f"What is {state} + 1?"

    def advance(self, state, agent, reply):
        return Transition(state, len(reply), done=True)
"""


@pytest.mark.parametrize(("count", "has_test_set"), [(60, True), (3, False)])
def test_generated_problems_that_were_trained_on_are_replaced(quick, tmp_path, count, has_test_set):
    (tmp_path / "sums.py").write_text(SUMS)
    env = {"id": f"{tmp_path}/sums.py:Sums", "isolation": "thread", "args": {"count": count}}
    run = train(quick, {"env": env, "train.steps": 1, "train.episodes_per_step": 30}, out=tmp_path / "run")
    result = evaluate(run, {"eval.episodes": 12})
    tested = pd.read_parquet(result["saved"])["prompt"]
    seen = tested.isin(run.rollouts()["prompt"]).sum()
    assert (result["episodes"], result["seen_prompts"], seen) == (12, *[0 if has_test_set else 12] * 2)
    assert bool(result["trained_problems"]) == has_test_set
