import copy
from pathlib import Path

import pytest

from marl_llm.env.checker import check_environment
from marl_llm.env.registry import make_env, open_environment
from marl_llm.env.splits import SPLITS
from marl_llm.utils.aio import run_sync

pytest.importorskip("pygame", reason="PettingZoo's tic-tac-toe needs pygame-ce")
ID = f"{Path(__file__).parent}/tictactoe_wrapper.py:TicTacToe"


def play(game, *replies):
    """The last game, who gave each reply, and every agent's return."""
    movers = []
    returns = {"player_1": 0.0, "player_2": 0.0}
    for reply in replies:
        movers += game.view.prompts
        game = run_sync(game.step(reply))
        for agent, reward in game.view.rewards.items():
            returns[agent] += reward.total()
    return game, movers, list(returns.values())


@pytest.fixture
def start():
    return run_sync(open_environment(ID, {"opening": 0}).begin(0, "train"))


def test_an_ezpickle_environment_forks_where_deepcopy_forgets(start):
    env = make_env(ID, opening=0)
    env.reset(seed=0)
    env.step("1")
    assert "X 2 3" in env.observe("player_2") and "1 2 3\n" in copy.deepcopy(env).observe("player_2")

    game, _, _ = play(start, "1", "5")
    first, second, again = (play(game, reply)[0] for reply in "292")
    assert "X X 3\n4 O 6\n7 8 9" in first.view.prompts["player_2"]
    assert "X 2 3\n4 O 6\n7 8 X" in second.view.prompts["player_2"]
    assert again.view == first.view
    assert "X 2 3\n4 O 6\n7 8 9" in game.view.prompts["player_1"]


@pytest.mark.parametrize(
    ("moves", "expected"), [("14253", [1, -1]), ("142596", [-1, 1]), ("123546879", [0, 0])]
)
def test_final_rewards_come_once_and_closing_steps_ask_for_no_reply(start, moves, expected):
    game, movers, returns = play(start, *moves)
    assert returns == expected
    assert len(movers) == len(moves) and not game.view.prompts
    assert game.view.success and not game.view.truncated


def test_seeds_from_zero_reproduce_and_splits_differ():
    def openings(split, count):
        environment = open_environment(ID, {})
        return [run_sync(environment.begin(seed, split)).view.prompts["player_1"] for seed in range(count)]

    assert openings("train", 3) == openings("train", 3)
    assert len({prompt for split in SPLITS for prompt in openings(split, 20)}) == 60
    assert sum(map(make_env(ID).problem_count, SPLITS)) == 756  # 36 pairs of crosses, 21 of noughts


@pytest.mark.parametrize(
    ("moves", "expected"),
    [(["5", "5"], [0, -1]), (["banana"], [-1, 0]), (["1 or 2"], [-1, 0]), (["12"], [-1, 0])],
)
def test_an_illegal_move_costs_only_its_mover(start, moves, expected):
    game, _, returns = play(start, *moves)
    assert returns == expected and not game.view.prompts and not game.view.success
    _, movers, returns = play(run_sync(start.environment.begin(1, "train")), *"14253")
    assert movers == ["player_1", "player_2"] * 2 + ["player_1"] and returns == [1, -1]


def test_check_env_accepts_it():
    assert check_environment(ID, {}).findings == []
