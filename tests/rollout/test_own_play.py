"""Training figures are those of the policy's own play, whatever the algorithm selects or branches."""

import random
from dataclasses import replace
from statistics import fmean

import pyarrow.parquet as pq
import pytest
from recorded import record
from scripted import ScriptedSampler, completion, in_order, play
from toy_envs import AtOnce, Told

from marl_llm import TextEnv, Transition
from marl_llm.algorithms.own_code import with_own_replies_only
from marl_llm.monitoring.metrics import outcome_metrics, reply_metrics, role_results
from marl_llm.recipes import failure_rate

PROBLEMS = range(200)


class Coins(ScriptedSampler):
    """Replies 1 with a chance of a quarter, and otherwise a, by the reply's seed."""

    def __init__(self):
        super().__init__(None)

    async def sample(self, request):
        return [completion("1" if random.Random(seed).random() < 0.25 else "a") for seed in request.seeds]


class TwoTries(TextEnv):
    """The first reply of 1 solves it, so the policy's own success rate is 7/16."""

    possible_agents = ("a",)
    max_turns = 2

    def __init__(self, each_reply):
        self.metadata = {"rewards_each_reply": each_reply}

    def start(self, seed, split):
        return seed

    def prompt(self, state, agent):
        return "Toss."

    def advance(self, state, agent, reply):
        return Transition(state, float(reply == "1"), done=reply == "1", success=reply == "1")


class SecondDecides(TwoTries):
    def advance(self, state, agent, reply):
        return Transition(None) if state is not None else super().advance(state, agent, reply)


@pytest.mark.parametrize(
    ("name", "each_reply", "settings"),
    [
        ("at_grpo", True, {}),
        ("at_grpo", False, {}),
        ("at_grpo", False, {"lookahead": "round"}),
        ("at_grpo", True, {"branch": "random"}),
        ("magrpo", False, {}),
    ],
)
def test_the_figures_are_those_of_a_policy_that_selects_nothing(name, each_reply, settings):
    episodes = play(TwoTries(each_reply), Coins(), seeds=PROBLEMS, name=name, **settings)
    outcomes, replies = outcome_metrics(episodes), reply_metrics(episodes, 1.0)
    # The best of four would succeed in 90%, and a mean over MAGRPO's leaves in 31%.
    assert outcomes["success_rate"] == replies["role/a/success_rate"] == pytest.approx(7 / 16, abs=0.07)
    assert outcomes["mean_turns"] == pytest.approx(7 / 4, abs=0.07)


async def until_it_works(tree, settings):
    (node,) = await tree.begin()
    while not node.done:
        for _ in range(4):
            (child,) = await tree.expand(node)
            if child.success:
                break
        node = child
    return [node]


@pytest.mark.parametrize(("each_reply", "reward"), [(True, 1 / 4), (False, 5 / 14)])
def test_the_figures_are_the_policys_own_under_a_strategy_that_selects(each_reply, reward):
    episodes = play(TwoTries(each_reply), Coins(), seeds=range(300), rollout=f"{__file__}:until_it_works")
    selected = sum(episode.trajectories[0].success for episode in episodes) / len(episodes)
    assert outcome_metrics(episodes)["success_rate"] == pytest.approx(7 / 16, abs=0.06) != selected
    figures = reply_metrics([with_own_replies_only(episode) for episode in episodes], 1.0)
    assert figures["role/a/team_reward"] == pytest.approx(reward, abs=0.05)
    assert reply_metrics(episodes, 1.0)["role/a/team_reward"] > reward + 0.1


def test_a_later_roles_reward_is_not_that_after_the_best_first_reply():
    class Needs(TwoTries):
        possible_agents = ("a", "b")

        def advance(self, state, agent, reply):
            return Transition(reply, local=float(state == "1"), team=float(reply == "1"), done=agent == "b")

    episodes = play(Needs(each_reply=True), Coins(), seeds=PROBLEMS)
    assert reply_metrics(episodes, 1.0)["role/b/local_reward"] == pytest.approx(0.25, abs=0.07)


@pytest.mark.parametrize(
    "env", [SecondDecides(each_reply=False), pytest.param(AtOnce, marks=pytest.mark.slow)]
)
def test_the_reply_that_made_a_branch_win_is_no_candidate_of_the_next_group(env):
    episodes = play(env, Coins(), seeds=range(50), lookahead="episode")
    firsts = [episode.played()[-1].candidates[0].completion.text == "1" for episode in episodes]
    assert fmean(firsts) == pytest.approx(0.25, abs=0.15)


@pytest.mark.parametrize("each_reply", [False, True])
def test_records_and_recipes_count_the_same_plays(tmp_path, command, each_reply):
    episodes = play(TwoTries(each_reply), Coins(), seeds=range(20))
    rate = outcome_metrics(episodes)["success_rate"]
    run = record(tmp_path, [episodes])
    plays = run.plays()
    assert plays["success"].mean() == rate < run.outcomes()["success"].mean()
    assert fmean(map(failure_rate, episodes)) == pytest.approx(1 - rate)
    won = plays["success"].sum()
    totals = f"success in {won}, failure in {len(plays) - won} of {len(plays)} plays of the policy on its own"
    assert totals in " ".join("".join(command("show", tmp_path)[1:]).split())


def test_an_earlier_releases_trajectories_are_shown_as_selected(tmp_path, command):
    path = record(tmp_path, [play(TwoTries(True), Coins(), seeds=range(5))]).files()[1]
    pq.write_table(pq.read_table(path).drop_columns("own_last"), path)
    assert "5 trajectories that were selected" in " ".join("".join(command("show", tmp_path)[1:]).split())


def test_a_hinted_play_counts_in_no_mean_but_its_crash_is_counted():
    lost, won, crashed = (play(Told(), in_order(said), name="grpo", group_size=1)[0] for said in "01x")
    won.trajectories[0].success = won.hinted = crashed.hinted = True
    metrics = outcome_metrics([lost, won, crashed]) | reply_metrics([lost, won, crashed], 1.0)
    assert (metrics["success_rate"], metrics["role/a/team_reward"], metrics["crashes"]) == (0, 0, 1)


def test_an_opponent_in_a_roles_seat_earns_that_role_nothing():
    lost, won = play(Told(), in_order("0", "1"), name="grpo", group_size=2)[0].trajectories
    plays = [lost, replace(won, stand_ins=frozenset("a"))]
    assert role_results(plays, {"a": "a"}) == {"a": {"reward": 0}}
