"""What Plan-Path's tool team, Sokoban and Sudoku have in common, and their worked rewards."""

from dataclasses import replace

import pytest
from pettingzoo.test import api_test, seed_test

from marl_llm import InputError, load_config, make_env
from marl_llm.env.checker import JUNK, check_environment
from marl_llm.env.splits import SPLITS
from marl_llm.env.text_game import TextGame
from marl_llm.sandbox.run import missing_sandbox
from marl_llm.utils.aio import run_sync
from marl_llm_envs.common.grid_team import GridState, parse_moves
from marl_llm_envs.common.maze import Maze
from marl_llm_envs.sokoban import read_levels
from marl_llm_envs.sudoku import read_grids

needs_sandbox = pytest.mark.skipif(bool(missing_sandbox()), reason="there is no sandbox on this machine")
each_task = pytest.mark.parametrize("task", ["plan_path", "sokoban", "sudoku"])
BOARDS = {
    "plan_path": Maze(("...", "##.", "..."), (0, 0), (2, 0)),
    "sokoban": next(read_levels("######\n#    #\n#@$ .#\n#    #\n#    #\n######")),
    "sudoku": next(read_grids(".143\n4.21\n12.4\n341.")),
}


def build(task, **args):
    return make_env(task, **({"team": "tool"} if task == "plan_path" else {}), **args)


def worked(task, board=None, **args):
    env = build(task, **args)
    env.start = lambda seed, split: GridState(board or BOARDS[task])
    return TextGame.begin(env, 0, "train")


def say(game, *replies):
    for reply in replies:
        game = run_sync(game.step(reply))
    return game


def program(source):
    return f"```python\n{source}\n```"


def finish(game, player):
    while game.view.prompts:
        game = say(game, player(game, next(iter(game.view.prompts))))
    return game


def scripted(game, agent):
    return game.env.scripted_reply(game.state, agent)


WORKED = [
    ("plan_path", "RRDDLL", 2.0),
    ("plan_path", "RRDDLLUUU", 2.0),  # moves after the solving one are ignored
    ("plan_path", "RL" * 20 + "RRDDLL", 2.0),  # wandering never pays
    ("plan_path", "RRD", 0.6),
    ("plan_path", "DRRD", 0.5),
    ("plan_path", "RL", 0.2),
    ("plan_path", "no idea", 0.0),
    ("sokoban", "RR", 2.0),
    ("sokoban", "R", 0.6),
    ("sokoban", "DRU", 0.2),
    ("sokoban", "L", 0.1),
    ("sudoku", "2143 4321 1234 3412", 2.0),
    ("sudoku", "[[2,1,4,3],\n [4,3,2,1],\n [1,2,3,4],\n [3,4,1,2]]", 2.0),
    ("sudoku", "[(0,0,2), (1,1,3), (2,2,3), (3,3,2), (9,9,9)]", 2.0),
    ("sudoku", "[[0,0,2]]", 0.4),
    ("sudoku", "[[0,1,2], [0,0,1], [-1,0,2], [0,0,5], [0,0,2]]", 0.3),
    ("sudoku", "1234 3412 2143 4321", 0.1),
    ("sudoku", "0143 4021 1204 3410", 0.1),
    ("sudoku", "[]", 0.0),
]


@pytest.mark.parametrize(("task", "actions", "reward"), WORKED)
def test_the_planners_worked_rewards(task, actions, reward):
    game = say(worked(task, solo="planner"), f"Let me see.\n#### {actions}")
    assert game.view.rewards["planner"].total() == pytest.approx(reward)
    assert game.view.success == (not game.view.prompts) == (reward == 2.0)


@needs_sandbox
@pytest.mark.parametrize(("task", "actions", "reward"), WORKED[::2])
def test_the_tool_is_scored_alike_but_moves_nothing(task, actions, reward):
    game = say(worked(task), program(f"print({actions!r})"))
    assert game.view.rewards["tool"].total() == pytest.approx(reward)
    assert game.state.board == BOARDS[task]
    assert list(game.view.prompts) == ["planner"] and not game.view.success


@pytest.mark.parametrize(
    ("text", "moves"),
    [
        (" ['R', 'r', \"D\"]", "RRD"),
        ("right, down -> left.", "RDL"),
        ("\nR\nD\nRight, that is all", "RD"),
        ("**RD** will do, or L", "RD"),
        ("and the moves", ""),
        ("\n#@ $.#\nR", ""),
    ],
)
def test_moves_are_read_as_written(text, moves):
    assert parse_moves(text) == moves


def test_a_list_needs_its_mark_and_walls_are_no_mark():
    game = worked("plan_path", solo="planner")
    assert not say(game, "RRDDLL").view.success
    assert say(game, "#### L\nNo:\n#### RRDDLL\n\n####\n#..#").view.success


@needs_sandbox
def test_prompts_show_the_present_turn():
    game = say(worked("plan_path"), program("print('Moves:', ['R'] * len(input()))"))
    assert game.view.prompts["planner"].endswith("Output: Moves: ['R', 'R', 'R']\nList: RRR")
    game = say(game, "#### RR")
    assert game.view.prompts["tool"].endswith("Board:\n..@\n##.\nG..")
    game = say(game, program("print('D')\n1 / 0"))
    assert game.view.rewards["tool"].total() == 0
    assert game.view.prompts["planner"].endswith("ZeroDivisionError: division by zero\nList: none")
    assert "RRR" not in game.view.prompts["planner"]


@needs_sandbox
def test_a_tool_cannot_flood_the_planner():
    game = say(worked("plan_path"), program("print('RL' * 10_000)" + "\n# padding" * 1000))
    assert len(game.view.prompts["planner"]) < 3000


def test_a_rejected_grid_changes_nothing_and_a_full_grid_undoes_a_wrong_fill():
    assert say(worked("sudoku", solo="planner"), "#### 1234 3412 2143 4321").state.board == BOARDS["sudoku"]
    # 3 breaks no rule in row 0, column 2, but leaves column 3 of that row without a value.
    lost = say(worked("sudoku", next(read_grids("12..\n....\n...4\n....")), solo="planner"), "#### [[0,2,3]]")
    assert lost.view.rewards["planner"].total() == pytest.approx(0.2)
    assert lost.view.prompts, "a dead end is ground truth, so the episode goes on"
    assert finish(lost, scripted).view.success


def test_useless_moves_end_as_truncated():
    game = say(worked("sokoban", solo="planner"), "#### " + "UD" * 99)
    assert say(game, "#### RR").view.success
    late = say(game, "#### UDRR")
    assert late.view.truncated and not late.view.success and not late.view.prompts


def test_past_its_budget_sokoban_measures_the_boxes():
    # The shortest solution is URR, so U is a third of it; it brings no box closer.
    level = replace(BOARDS["sokoban"], player=(3, 1))
    for budget, moves, reward in (1000, "U", 0.2 + 0.8 / 3), (1, "U", 0.2), (1, "UR", 0.6), (1, "RU", 0.2):
        game = say(worked("sokoban", level, solo="planner", search_budget=budget), f"#### {moves}")
        assert game.view.rewards["planner"].total() == pytest.approx(reward)


@each_task
def test_ground_truth_reaches_no_prompt_and_ends_no_episode(task):
    def seen(game):
        prompts = []
        for reply in "#### DRU", "#### [[0,0,2]]", "#### R", "#### L":
            prompts.append(game.view.prompts)
            game = say(game, reply)
        return prompts, game.view.prompts, game.view.truncated

    altered = worked(task, solo="planner")
    altered.env.distances = lambda before, after: (77, 0)
    altered.env.solution = lambda board: "secret"
    assert seen(altered) == seen(worked(task, solo="planner"))


@each_task
def test_outcome_only_and_max_turns(task):
    start = worked(task, solo="planner", outcome_only=True, max_turns=2)
    assert finish(start, scripted).view.rewards["planner"] == (1.0, 0.0)
    assert say(start, "").view.prompts and say(start, "", "").view.truncated


@each_task
@pytest.mark.parametrize(
    ("solo", "episodes"),
    [
        ("planner", 10),
        pytest.param("tool", 1, marks=needs_sandbox),
        pytest.param(None, 1, marks=needs_sandbox),
    ],
)
def test_the_script_always_wins_and_nonsense_never(task, solo, episodes):
    env = build(task, solo=solo)
    nonsense = [
        lambda game, agent: "",
        lambda game, agent: JUNK[game.view.turn],
        lambda g, a: g.view.prompts[a],
    ]
    for seed in range(episodes):
        start = TextGame.begin(env, seed, "test")
        assert finish(start, scripted).view.success
        assert not any(finish(start, player).view.success for player in nonsense)


@needs_sandbox
@pytest.mark.parametrize("preset", ["plan_path_tool", "sokoban", "sudoku"])
def test_examples_are_right_the_same_for_every_board_and_of_no_use_to_an_echo(preset):
    settings = load_config(preset).env
    env = make_env(settings.id, **settings.args)
    for agent in env.possible_agents:
        examples = env.prompt(env.start(0, "test"), agent)[:-1]
        for (board, _), reply in zip(env.examples, examples[1::2], strict=True):
            assert env.advance(GridState(board), agent, reply["content"]).team == 1
            *shown, question = env.prompt(GridState(board), agent)
            assert shown == examples and question["content"].endswith(str(board))
            echo = "\n".join(message["content"] for message in (*shown, question))
            assert env.advance(GridState(board), agent, echo).local == 0
    assert not check_environment(settings.id, {**settings.args, "solo": "planner"}, episodes=5).findings


@needs_sandbox
def test_the_planner_cannot_win_by_echoing_the_tool():
    game = say(worked("plan_path"), program("print('#### RRDDLL')"))
    assert not say(game, game.view.prompts["planner"]).view.success


@each_task
def test_generated_splits_share_no_board(task):
    env = build(task, solo="planner")
    boards = [{str(env.start(seed, split).board) for seed in range(30)} for split in SPLITS]
    assert len(set.union(*boards)) == sum(map(len, boards)) > 80


@needs_sandbox
@each_task
def test_pettingzoo_accepts_it(task):
    api_test(build(task), num_cycles=10)
    seed_test(lambda: build(task), num_cycles=10)


def test_difficulty():
    level = TextGame.begin(build("sokoban", size=8, boxes=3, pulls=8, solo="planner"), 0, "train")
    assert (len(level.state.board.rows), len(level.state.board.boxes)) == (8, 3)
    grid = TextGame.begin(build("sudoku", size=9, blanks=30, solo="planner"), 0, "train")
    assert str(grid.state.board).count(".") == 30
    assert finish(level, scripted).view.success and finish(grid, scripted).view.success
    assert len(build("plan_path", solo="planner").start(0, "train").board.rows) == 10
    assert build("plan_path", solo="planner", distance=7).start(0, "train").board.distance == 7


@pytest.mark.parametrize(
    ("task", "args", "message"),
    [
        ("plan_path", {"solo": "driver"}, "solo must be tool or planner"),
        ("sokoban", {"boxes": 0}, "boxes"),
        ("sudoku", {"size": 6}, "size"),
        ("sudoku", {"blanks": 13}, "at most 12"),
    ],
)
def test_bad_arguments(task, args, message):
    with pytest.raises(InputError, match=message):
        build(task, **args)
