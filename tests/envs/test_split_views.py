from dataclasses import replace

import pytest

from marl_llm import InputError, make_env
from marl_llm.env.checker import check_environment
from marl_llm_envs.common.maze import Maze
from marl_llm_envs.plan_path.navigation import ROLES, Journey

MAZE = Maze(("...", "..#", "..."), position=(1, 1), goal=(0, 2))
NOW = Journey(MAZE, trail=((1, 0), (2, 0), (2, 1)))
SPLIT = make_env("plan_path", team="split")


def test_each_role_sees_one_thing():
    prompts = [SPLIT.prompt(NOW, role) for role in ROLES]
    assert [text.splitlines()[-1] for text in prompts] == [
        "Goal: up right",
        "Been: down left",
        "Open: up down left",
    ]
    changed = [
        replace(NOW, maze=replace(MAZE, goal=(2, 0))),
        replace(NOW, trail=()),
        replace(NOW, maze=replace(MAZE, rows=("...",) * 3)),
    ]
    for viewer, state in zip(ROLES, changed, strict=True):
        assert [role for role in ROLES if SPLIT.prompt(state, role) != SPLIT.prompt(NOW, role)] == [viewer]


def test_messages_reach_the_driver_unless_they_are_cut():
    sent = SPLIT.advance(SPLIT.advance(NOW, "scout", "up").state, "tracker", "none").state
    assert SPLIT.due(sent) == ["driver"] and "Scout: up\nTracker: none" in SPLIT.prompt(sent, "driver")
    cut = make_env("plan_path", team="split", messages=False)
    assert cut.prompt(sent, "driver") == cut.prompt(NOW, "driver")
    with pytest.raises(InputError, match="messages needs"):
        make_env("plan_path", messages=False)


@pytest.mark.parametrize(
    ("role", "reply", "local", "done"),
    [
        ("scout", "up right", 0, False),
        ("scout", "up", -0.5, False),
        ("scout", "down", -1, False),
        ("tracker", "down", 0, False),
        ("tracker", "left", -0.5, False),
        ("tracker", "none", -1, False),
        ("driver", "up", 1, False),
        ("driver", "left", -1, False),
        ("driver", "right", -2, True),
    ],
)
def test_rewards(role, reply, local, done):
    result = SPLIT.advance(NOW, role, reply)
    assert (result.team, result.local, result.done) == (0, local, done)
    assert make_env("plan_path", team="split", outcome_only=True).advance(NOW, role, reply).local == 0


@pytest.mark.parametrize("args", [{}, {"outcome_only": True}, {"solo": "scout"}])
def test_the_script_solves_it(args):
    report = check_environment("plan_path", {"team": "split", "size": 6, **args}, episodes=2)
    assert report.findings == [] and report.wins["scripted"] == 6
