import asyncio
import itertools

import pytest
from plain_envs import Double, Relay, Vote

from marl_llm import InputError
from marl_llm.env.replay import ReplayEnvironment
from marl_llm.types import Chat
from marl_llm.utils.aio import run_sync


def begin(kind, seed=0, split="train"):
    return run_sync(ReplayEnvironment(kind, kind()).begin(seed, split))


def play(game, *replies):
    games = [game]
    for reply in replies:
        games.append(run_sync(games[-1].step(reply)))
    return games


def paid(game):
    return {agent: reward.total() for agent, reward in game.view.rewards.items() if reward.total()}


def test_aec_roles_repeat_and_leave_early():
    start = begin(Relay)
    answer = str(int(start.view.prompts["a"]) + 1)
    games = play(start, "x", "y", "z", answer)
    assert [list(game.view.prompts) for game in games] == [["a"], ["a"], ["b"], ["c"], []]
    assert [game.view.turn for game in games[:4]] == [0, 1, 1, 1]
    assert [paid(game) for game in games] == [{}, {"a": 0.25}, {"a": 0.25}, {"b": 0.25}, {"b": 1, "c": 1}]
    end = games[-1].view
    assert end.success and not end.truncated and end.info == {"length": len(answer)}


def test_seed_zero_and_the_split_arrive():
    assert begin(Relay, 0, "test").live[0][1].env.seen == (0, {"split": "test"})


def test_parallel_roles_act_at_once_skip_and_leave():
    games = play(begin(Vote), "a", "bb", "ccc", "dddd", "e", "ff")
    assert ["".join(game.view.prompts) for game in games] == ["012", "12", "2", "2", "12", "2", ""]
    assert games[2].view.prompts == {"2": "seed 0"}, "nobody sees another's reply of the same round"
    assert games[3].view.prompts == {"2": Chat.of("a bb ccc")}
    assert [paid(game) for game in games[1:]] == [
        {},
        {},
        {"0": 1, "1": 2, "2": 3},
        {"2": 4},
        {},
        {"1": 1, "2": 2},
    ]
    assert games[-1].view.truncated and not games[-1].view.success


def test_a_joint_action_forks_half_way():
    half = play(begin(Vote), "a")[-1]
    visible_text = [play(half, reply, "c")[-1].view.prompts["2"].texts[0] for reply in "xy"]
    assert visible_text == ["a x c", "a y c"]


def test_gymnasium_is_a_team_of_one():
    start = begin(Double)
    answer = str(2 * int(start.view.prompts["agent"].split()[1]))
    assert start.environment.roles == ["agent"]
    won, lost = play(start, "no", answer)[-1], play(start, "no", "no")[-1]
    assert (won.view.success, won.view.truncated, paid(won)) == (True, False, {"agent": 1})
    assert (lost.view.success, lost.view.truncated, paid(lost)) == (False, True, {})


def test_concurrent_forks_leave_no_trace_in_each_other():
    game = play(begin(Relay), "x")[-1]

    async def fork():
        return await asyncio.gather(*(game.step(reply) for reply in "pqrs"))

    after = [play(child, "z")[-1].view.prompts["c"].split()[1] for child in run_sync(fork())]
    assert after == ["x|p|z", "x|q|z", "x|r|z", "x|s|z"]


def test_a_diverging_replay_is_an_error():
    class Unseeded(Relay):
        numbers = itertools.count()

        def draw(self, seed):
            return next(self.numbers)

    start = begin(Unseeded)
    play(start, "takes the live copy")
    with pytest.raises(
        InputError, match="cannot be forked: seed 0 and the same 0 replies gave other prompts"
    ):
        play(start, "needs a replay")


@pytest.mark.parametrize(
    ("base", "changes", "message"),
    [
        (Relay, {"observe": lambda self, agent: [1, 2]}, "is not text"),
        (Relay, {"_was_dead_step": lambda self, action: None}, "does not remove it"),
        (Relay, {"possible_agents": ()}, "possible_agents"),
        (
            Vote,
            {"reset": lambda self, seed, options: {0: "a", 1: "b"}},
            r"must return \(observations, infos\)",
        ),
        (Vote, {"step": lambda self, actions: ({}, {}, {}, {}, {})}, "none of them has an observation"),
        (Double, {"step": lambda self, action: ("a", 0, True, {})}, r"step\(\) must return"),
        (Double, {"step": lambda self, action: ("a", None, True, False, {})}, "must be finite"),
        (object, {}, "must be a PettingZoo"),
    ],
)
def test_a_broken_interface_is_named(base, changes, message):
    with pytest.raises(InputError, match=message):
        play(begin(type("Broken", (base,), changes)), "a", "b", "c")
