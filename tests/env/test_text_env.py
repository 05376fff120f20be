import asyncio

import pytest
from pettingzoo.test import api_test, seed_test
from toy_envs import Relay

from marl_llm import InputError, Transition
from marl_llm.env.splits import SPLITS
from marl_llm.env.text_game import TextGame
from marl_llm.utils.seeding import problem_seed


def test_it_is_a_pettingzoo_environment():
    api_test(Relay())
    seed_test(Relay)


def test_rewards_arrive_once_through_last():
    env, returns = Relay(turns=1), {"first": 0, "second": 0}
    env.reset(seed=0)
    for agent in env.agent_iter():
        _, reward, terminated, truncated, info = env.last()
        returns[agent] += reward
        env.step(None if terminated or truncated else {"first": "1", "second": "xy"}[agent])
    assert returns == pytest.approx({"first": 1 + 1.01, "second": 1 + 0.02})
    assert (terminated, truncated, info["success"]) == (False, True, False)


def test_a_fork_leaves_the_original_as_it_was():
    game = TextGame.begin(Relay(), 7, "test")
    one, other = (asyncio.run(game.step(reply)) for reply in "xé")
    assert [each.view.prompts for each in (game, one, other)] == [
        {"first": "first hears te7"},
        {"second": "second hears te7x"},
        {"second": "second hears te7é"},
    ]


def test_simultaneous_agents_do_not_see_each_other():
    env = Relay()
    env.simultaneous = True
    env.reset(seed=7)
    env.step("x")
    assert env.observe("second") == {"prompt": "second hears tr7"}
    env.step("y")
    assert env.observe("second") == {"prompt": "second hears tr7xy"}


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("advance", lambda *_: Transition("", team=float("nan")), "finite"),
        ("advance", lambda *_: Transition("", local={"third": 1}), "third"),
        ("advance", lambda *_: ("", 1.0), "must return a Transition"),
        ("prompt", lambda *_: 3, "not text"),
        ("due", lambda *_: [], "one or more"),
    ],
)
def test_mistakes_are_named(name, function, message):
    env = Relay()
    setattr(env, name, function)
    with pytest.raises(InputError, match=message):
        env.reset(seed=0)
        env.step("x")


def test_each_split_has_its_own_seeds():
    seeds = [
        problem_seed(split, stream, index) for split in SPLITS for stream in range(3) for index in range(500)
    ]
    assert len(set(seeds)) == len(seeds)
    assert 0 <= min(seeds) < max(seeds) < 2**31
