"""The worked examples of each method, through real rollouts."""

import pickle
from statistics import fmean, pstdev

import numpy as np
import pytest
from scripted import ScriptedSampler, by_trajectory, in_order, play, rollout
from toy_envs import AtOnce, LateReward, Told

from marl_llm.algorithms.groups import as_list, normalize, standardize
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.learning.batch import rows_by_policy, token_weights
from marl_llm.methods import ALGORITHMS, choose_algorithm, idle_keys
from marl_llm.methods.magrpo import branched_turns
from marl_llm.methods.marft import gae, reply_rewards
from marl_llm.utils.aio import run_sync


def close(*values):
    return pytest.approx(list(values), abs=1e-4)


def advantages(episodes):
    return [candidate.advantage for episode in episodes for _, candidate in episode.moves()]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_advantage_functions_change_nothing_that_they_are_given(name):
    coroutine, algorithm = rollout(Told(), ScriptedSampler(in_order(*"1000")), name=name)
    (episode,) = run_sync(coroutine)
    for _, candidate in episode.moves():
        candidate.values = [0.5]
    before = pickle.dumps((episode, algorithm.settings))
    found = algorithm.advantages([episode])
    if algorithm.method.weights:
        algorithm.method.weights(episode)
    assert any(found.values())
    assert pickle.dumps((episode, algorithm.settings)) == before


def test_at_grpo_one_winner():
    assert advantages(play(Told(), in_order(*"1000"))) == close(1.5, -0.5, -0.5, -0.5)


def test_at_grpo_adds_team_and_local_and_ties_go_to_the_first():
    (episode,) = play(Told(), in_order("1/1", "0/0.2", "0/1", "1/1"))
    assert advantages([episode]) == close(0.8030, -1.2618, -0.3441, 0.8030)
    assert episode.trajectories[0].moves[0].candidate is episode.decisions[0].candidates[0]


def test_the_team_weight_scales_the_team_reward_only():
    episodes = play(Told(), in_order("1/0", "0/1"), group_size=2, team_weight=3, divide_by_std=False)
    assert advantages(episodes) == close(1, -1)


@pytest.mark.parametrize(
    "rewards", [[1], [1] * 4, [0.7] * 4, [float(np.float32(0.35))] * 8, [0.1 + 0.2, 0.3], [0, 0]]
)
def test_equal_rewards_give_exactly_zero(rewards):
    assert normalize(rewards) == [0.0] * len(rewards)


@pytest.mark.parametrize("name", ["at_grpo", "grpo", "flow_grpo"])
def test_problems_with_one_prompt_are_not_merged(name):
    episodes = play(Told(), in_order("0", "1", "10", "11"), seeds=[0, 1], group_size=2, name=name)
    assert advantages(episodes) == close(-0.7071, 0.7071, -0.7071, 0.7071)


@pytest.mark.parametrize("name", ["grpo", "flow_grpo"])
def test_a_long_trajectory_counts_once_in_the_baseline(name):
    (episode,) = play(Told(), in_order("+", "0", "+", "1"), name=name, group_size=2, divide_by_std=False)
    assert by_trajectory(episode) == [0.5, 0.5, 0.5, -0.5]


@pytest.mark.parametrize(("shared", "expected"), [(True, [-3, 1, -1, 3]), (False, [-1, -1, 1, 1])])
def test_grpo_pools_a_policys_replies_where_each_has_its_own_reward(shared, expected):
    env, script = Told(each_reply=True, agents="ab"), in_order("+0/1", "+0/3", "0/5", "0/7")
    (episode,) = play(env, script, name="grpo", group_size=2, divide_by_std=False, shared=shared)
    assert by_trajectory(episode) == expected


def test_flow_grpo_one_winner_in_eight():
    assert advantages(play(Told(), in_order(*"10000000"), name="flow_grpo", group_size=8)) == close(
        2.4749, *[-0.3536] * 7
    )


def test_flow_grpo_averages_tokens_then_turns_then_trajectories():
    (episode,) = play(Told(), in_order("+", "00", "1/9"), name="flow_grpo", group_size=2)
    rows = sorted(rows_by_policy([episode])["a"], key=lambda row: (-row.advantages[0], len(row)))
    weights = token_weights(
        rows, choose_algorithm(AlgorithmSettings(name="flow_grpo")).settings.loss_normalization
    )
    assert [row.advantages[0] for row in rows] == close(0.7071, 0.7071, -0.7071)
    assert list(weights.values()) == close(1 / 4, 1 / 12, 1 / 4)
    assert sum(weights[row] * sum(row.advantages) for row in rows) == pytest.approx(0, abs=1e-9)


def test_magrpo_gives_a_chain_of_replies_one_advantage():
    (episode,) = play(LateReward, in_order(*"abcd", *"1efg"), name="magrpo")
    assert by_trajectory(episode) == close(0.75, 0.75, *[-0.25] * 6)


def test_magrpo_pairs_equal_numbers_and_continues_every_branch():
    sampler = ScriptedSampler(
        lambda prompt, place: "1a"[place] if "heard" not in prompt or "'1'" in prompt else "a"
    )
    (episode,) = play(AtOnce, sampler, name="magrpo", group_size=2)
    replies = [
        "".join(move.candidate.completion.text for move in path.moves) for path in episode.trajectories
    ]
    assert replies == ["1111", "11aa", "aaaa", "aaaa"]
    # The first joint actions return 2 + mean(2, 0) and 0.
    assert by_trajectory(episode)[:12] == close(1.5, 1.5, 1, 1, 1.5, 1.5, -1, -1, -1.5, -1.5, 0, 0)


def test_magrpo_stops_branching_at_its_bound():
    (episode,) = play(Told(turns=5), lambda *_: "+", name="magrpo", group_size=3, max_trajectories=10)
    assert [trajectory.turns for trajectory in episode.trajectories] == [5] * 9


def test_gae_over_agents():
    assert gae([0, 1], [0.4, 0.6], 0.99, 0.95) == close(0.5702, 0.4)
    assert gae([0, 1], [0.4, 0.6], 1, 1) == close(0.6, 0.4)
    assert gae([0, 0], [0.4, 0.6], 0.99, 0.95, next_value=0.5) == close(0.0952, -0.105)


def marft(replies, values, **settings):
    (episode,) = play(Told(agents="ab"), in_order(*replies), name="marft", group_size=1)
    for (_, candidate), own in zip(episode.moves(), values, strict=True):
        candidate.values = own
    estimated = choose_algorithm(AlgorithmSettings(name="marft", **settings)).advantages([episode])
    return [value for advantage in estimated.values() for value in as_list(advantage)]


def test_marft_by_reply_and_by_token():
    assert marft(["+", "1"], [[0.4], [0.6]]) == close(0.5702, 0.4)
    assert marft(["++", "1"], [[0.4, 0.5], [0.6]]) == close(0.5372, 0.4702, 0.4)


def test_gae_does_not_discount_across_prompt_tokens():
    assert marft(["+", "1"], [[0], [0]], gamma=0.5, gae_lambda=1) == close(0.5, 1)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 0, 1]),
        ({"credit": "step_discount", "credit_discount": 0.9}, [0.81, 0.9, 1]),
        ({"credit": "per_step"}, [0.25, 0.5, 0.75]),
    ],
)
def test_marft_credit(settings, expected):
    (episode,) = play(Told(agents="abc"), in_order("+0.25", "+0/0.5", "0.75"), name="marft", group_size=1)
    assert reply_rewards(episode, episode.trajectories[0], AlgorithmSettings(**settings)) == close(*expected)


def test_standardizing_takes_all_positions_together():
    flat = [
        value for own in standardize({"a": [1.0, 2.0], "b": 6.0}, True).values() for value in as_list(own)
    ]
    assert [fmean(flat), pstdev(flat), flat[2]] == close(0, 1, 1.3887)


def test_a_team_that_stands_well_each_turn_gains_nothing_by_stalling():
    script = in_order("+1", "1", "+1", "1")
    (episode,) = play(Told(each_reply=True), script, name="flow_grpo", group_size=2)
    assert [len(trajectory.moves) for trajectory in episode.trajectories] == [3, 1]
    assert by_trajectory(episode) == [0, 0, 0, 0]


def test_keys_of_another_algorithm_are_noticed():
    changed = {"gamma": 0.5, "branch": "random"}
    assert [idle.key for idle in idle_keys(AlgorithmSettings(**changed))] == ["algorithm.gamma"]
    assert [idle.key for idle in idle_keys(AlgorithmSettings(name="marft", **changed))] == [
        "algorithm.branch"
    ]


@pytest.mark.parametrize(("size", "most", "turns"), [(4, 16, 2), (4, 63, 2), (2, 16, 4), (4, 1, 1)])
def test_the_turns_in_which_magrpo_branches(size, most, turns):
    assert branched_turns(AlgorithmSettings(group_size=size, max_trajectories=most)) == turns
