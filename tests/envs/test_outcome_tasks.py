"""The rules of the tasks in `experiments/outcome.yaml`."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import gymnasium
import pytest

from marl_llm import make_env

FOLDER = Path(__file__).parents[2] / "experiments"


def own_task(name):
    return make_env(f"{FOLDER}/outcome_tasks.py:{name}")


def library_task(name):
    return make_env(f"{FOLDER}/outcome_libraries.py:{name}")


def play(env, state, replies):
    """Returns the transitions that `replies` bring about, up to the play's end."""
    transitions = []
    for number, reply in enumerate(replies):
        agent = env.possible_agents[number % len(env.possible_agents)]
        transitions.append(env.advance(state, agent, reply))
        state = transitions[-1].state
        if transitions[-1].done:
            break
    return transitions


def rewards(env, problem, replies):
    state = replace(env.start(0, "train"), problem=problem)
    return [transition.team for transition in play(env, state, replies)]


def test_signal_pays_at_the_end_and_only_for_four_right_doors():
    env = own_task("Signal")
    rooms = (("hall", "left"), ("tower", "right"), ("garden", "left"), ("kitchen", "middle"))
    paid = {}
    for doors in product(("left", "middle", "right"), repeat=4):
        *early, paid[doors] = rewards(env, rooms, [reply for door in doors for reply in ("apple", door)])
        assert not any(early)
    assert [doors for doors in paid if paid[doors]] == [("left", "right", "left", "middle")]
    assert rewards(env, rooms, ["apple", "left"] * 4) == [0] * 4  # the second door is wrong


@pytest.mark.parametrize("name", ["Signal", "Message"])
def test_a_listener_learns_nothing_but_the_message(name):
    env = own_task(name)
    heard = [play(env, env.start(seed, "train"), ["apple"])[0].state for seed in range(30)]
    prompts = {env.prompt(state, "listener") for state in heard}
    assert len(prompts) == {"Signal": 4, "Message": 1}[name]  # Signal names the room


@pytest.mark.parametrize(
    ("name", "problem", "right", "wrong"),
    [
        ("Message", ("Ann", "paint", "red"), ["anything", "east"], ["paint", "north"]),
        ("Usual", ("Ann", 12, "flat"), ["tube", "green"], ["tube", "red"]),
        ("Usual", ("Ann", 12, "fragile"), ["box", "red"], ["tube", "green"]),
        ("Lock", ("crow", "dog", "trout", "dog"), ["green", "red", "blue", "red"], ["red"] * 4),
    ],
)
def test_only_the_right_replies_are_paid(name, problem, right, wrong):
    env = own_task(name)
    assert rewards(env, problem, right) == [0] * (len(right) - 1) + [1]
    assert rewards(env, problem, wrong) == [0] * len(wrong)


@pytest.mark.parametrize("name", ["Signal", "Message", "Usual", "Lock"])
def test_scripted_replies_win(name):
    env = own_task(name)
    env.reset(seed=3)
    while not env.terminations[env.agent_selection]:
        env.step(env.scripted_reply(env.state(), env.agent_selection))
    assert env.infos[env.agent_selection]["success"]


def test_the_lake_pays_for_a_crossing_and_ends_in_a_hole():
    env = library_task("Lake")
    state = replace(env.start(0, "train"), rows=("SHF", "FFF", "HFG"))
    crossing = play(env, state, ["up", "down", "right", "right", "down"])
    assert [transition.team for transition in crossing] == [0, 0, 0, 0, 1]
    assert env.prompt(crossing[1].state, "walker").endswith("Safe: right up")
    (fall,) = play(env, state, ["right", "down"])
    assert (fall.done, fall.success, fall.team) == (True, False, 0)


def test_the_pole_falls_when_gymnasiums_does():
    env, cart = library_task("Pole"), gymnasium.make("CartPole-v1")
    physics, _ = cart.reset(seed=0)
    state = replace(env.start(0, "train"), physics=tuple(physics.tolist()))
    frames = 1
    while not cart.step(1)[2]:
        frames += 1
    pushes = play(env, state, ["right"] * 16)
    assert len(pushes) == -(-frames // 3)
    assert not any(push.team for push in pushes)


def test_following_the_swing_keeps_the_pole_up():
    env = library_task("Pole")
    state, earned = env.start(0, "train"), []
    for _ in range(16):
        way = "right" if "swings right" in env.prompt(state, "driver") else "left"
        transition = env.advance(state, "driver", way)
        state = transition.state
        earned.append(transition.team)
    assert earned == [0] * 15 + [1]


def test_only_the_last_number_of_a_sum_counts():
    env = library_task("Sums")
    state = replace(env.start(0, "train"), answer="-28")
    replies = ["15 - 43 = -28.", "28", "-28 or 5", ""]
    assert [env.advance(state, "solver", reply).team for reply in replies] == [1, 0, 0, 0]
