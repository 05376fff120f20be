"""Kuhn poker, the dilemmas, and the games and tasks of other libraries."""

import random
from collections import Counter

import pytest

from marl_llm import InputError, make_env, train
from marl_llm.env.checker import check_environment
from marl_llm.env.registry import open_environment
from marl_llm.utils.aio import run_sync
from marl_llm_envs.games.classic import GAMES
from marl_llm_envs.games.kuhn import equilibrium, exploitability, value
from marl_llm_envs.outside.reasoning_gym import is_data


def played(id, replies, seed=0, **args):
    """The views of a game, and each agent's return. `replies` is a list, or a function of a view."""
    game, returns = run_sync(open_environment(id, args).begin(seed, "test")), Counter()
    views, left = [game.view], None if callable(replies) else list(replies)
    while game.view.prompts and left != []:
        game = run_sync(game.step(left.pop(0) if left else replies(game.view)))
        returns.update({agent: reward.total() for agent, reward in game.view.rewards.items()})
        views.append(game.view)
    return views, dict(returns)


def test_kuhn_poker_has_the_textbook_values():
    uniform, always = (lambda card, history: 0.5), (lambda card, history: 1)
    assert value(uniform, uniform) == pytest.approx(0.125)
    assert value(equilibrium, equilibrium) == pytest.approx(-1 / 18)
    found = list(map(exploitability, (uniform, always, equilibrium)))
    assert found == pytest.approx([0.4583, 1 / 3, 0], abs=1e-4)


@pytest.mark.parametrize(
    ("moves", "high", "low"),
    [
        ("pass pass", 1, -1),
        ("bet bet", 2, -2),
        ("bet pass", 1, 1),
        ("pass bet pass", -1, -1),
        ("pass bet bet", 2, -2),
    ],
)
def test_kuhn_poker_pays_by_the_cards_and_shows_only_ones_own(moves, high, low):
    env = make_env("kuhn_poker")
    for seed in range(6):
        (views, returns), (first, second) = (
            played("kuhn_poker", moves.split(), seed),
            env.start(seed, "test").cards,
        )
        won = high if first > second else low
        assert returns == {"player_0": won, "player_1": -won} and not views[-1].prompts
        assert views[0].prompts["player_0"] == env.prompt(
            env.start(0, "test")._replace(cards=(first, -1)), "player_0"
        )


def test_a_dilemma_pays_each_its_own_and_hides_this_rounds_move():
    views, returns = played("dilemma", ["defect", "cooperate", "defect", "defect"], rounds=2)
    assert returns == {"player_0": (5 + 1) / 2, "player_1": (0 + 1) / 2} and not views[-1].success
    assert views[1].prompts["player_1"] == views[0].prompts["player_1"]
    assert "You: cooperate. They: defect." in views[2].prompts["player_1"]
    assert played("dilemma", ["cooperate"] * 8)[0][-1].success


@pytest.mark.parametrize("name", GAMES)
@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_classic_game_ends_with_opposite_rewards_under_random_choices(name):
    rng = random.Random(1)
    views, returns = played("classic", lambda view: rng.choice(*view.choices.values()), game=name)
    assert len(returns) == 2 and sum(returns.values()) == 0 and len(views) > 1


@pytest.mark.parametrize(
    ("name", "moves", "winner", "shown"),
    [
        ("tictactoe", "1 4 2 5 3", "player_1", "X X 3\nO O 6\n7 8 9"),
        ("connect_four", "1 2 1 2 1 2 1", "player_0", "X O . . . . .\n1 2 3 4 5 6 7"),
        ("chess", "f2f3 e7e5 g2g4 d8h4", "player_1", "You are Black"),
        ("tictactoe", "1 1", "player_1", "O 2 3"),
    ],
)
def test_a_classic_game_is_played_by_the_names_of_its_moves(name, moves, winner, shown):
    views, returns = played("classic", moves.split(), game=name)
    assert returns[winner] == 1 and not views[-1].prompts and shown in next(iter(views[-2].prompts.values()))


def test_textarena_keeps_its_rules_and_reports_a_forfeit():
    views, returns = played("textarena", ["[0]", "[3]", "[1]", "[4]", "[2]"], game="TicTacToe-v0")
    assert returns == {"player_0": 1, "player_1": -1} and "You are Player 1" in views[1].prompts["player_1"]
    views, returns = played("textarena", lambda view: "no move", game="TicTacToe-v0")
    assert returns["player_0"] == -1 and views[-1].reply_infos["player_0"]["forfeit"]


@pytest.mark.slow
def test_a_textarena_game_with_dice_is_forked_and_trained(quick, tmp_path):
    env = {"id": "textarena", "args": {"game": "PigDice-v0-train"}}
    assert not check_environment(**env, episodes=1).has("seed", "fork", "api")
    first, second = (played("textarena", ["[roll]"] * 6, 3, **env["args"])[0] for _ in range(2))
    assert first == second != played("textarena", ["[roll]"] * 6, 4, **env["args"])[0]
    run = train(quick, {"env": env, "train.steps": 1, "train.episodes_per_step": 1}, out=tmp_path)
    assert run.metrics["train/role/player_0/forfeit_rate"].item() == 1


@pytest.mark.parametrize("task", ["basic_arithmetic", "countdown", "spell_backward"])
def test_reasoning_gym_pays_for_its_own_answers_only(task):
    report = check_environment("reasoning_gym", {"task": task}, episodes=2)
    assert report.findings == [] and report.wins["scripted"] == 6


def test_a_scorer_that_evaluates_gets_no_code(tmp_path):
    marker = tmp_path / "ran"
    for code in f"open({str(marker)!r}, 'w')", f"__import__('pathlib').Path({str(marker)!r}).touch()":
        assert played("reasoning_gym", [f"<answer>{code}</answer>"], task="countdown")[1] == {"solver": 0}
    assert not marker.exists()
    assert is_data("(3 + 4) * 2.5", "1") and is_data("sin(x)**2", "x") and is_data("['a']", "['b']")
    assert not any(is_data(text, "1") for text in ("x.real", "exec(chr(1))", "'a'", "(1).real"))


@pytest.mark.parametrize(
    ("id", "args", "message"),
    [
        ("classic", {"game": "ches"}, "chess"),
        ("textarena", {"game": "TicTacToe"}, "TicTacToe-v0"),
        ("textarena", {"players": 5}, "does not start with 5"),
        ("reasoning_gym", {"task": "count_down"}, "countdown"),
    ],
)
def test_an_unknown_game_gets_a_suggestion(id, args, message):
    with pytest.raises(InputError, match=message):
        make_env(id, **args)
