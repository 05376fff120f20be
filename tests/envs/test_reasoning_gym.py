"""Reasoning Gym's tasks whose generators or scorers are unlike the others'."""

import pytest

from marl_llm import InputError, make_env
from marl_llm.config.schema import EnvSettings
from marl_llm.env.problem_check import check_problems
from marl_llm.env.registry import open_environment
from marl_llm_envs.outside.reasoning_gym import ReasoningGym, is_data


def reward(env, state, answer):
    return env.advance(state, "solver", f"<answer>{answer}</answer>").team


@pytest.mark.parametrize("task", ["gsm_symbolic", "list_functions", "game_of_life_halting"])
def test_the_gold_answer_wins_and_junk_does_not(task):
    env = make_env("reasoning_gym", task=task)
    states = [env.start(seed, "train") for seed in range(2)]
    assert states[0]["question"] != states[1]["question"]
    assert [(reward(env, state, state["answer"]), reward(env, state, "a hat")) for state in states] == [
        (1, 0)
    ] * 2


def test_json_reaches_a_scorer_that_evaluates():
    assert is_data('{"a":true,"b":null}', '{"a": true, "b": null}')


def test_a_task_whose_scorer_pays_for_nothing_is_refused(monkeypatch):
    monkeypatch.setattr(ReasoningGym, "_score", lambda *_: 0.0)
    with pytest.raises(InputError, match="the gold answer loses"):
        check_problems(open_environment("reasoning_gym", {}), EnvSettings(id="reasoning_gym"), ["train"])
