import gzip
import re
from itertools import islice
from pathlib import Path

import pytest

from marl_llm import InputError, make_env
from marl_llm.env.splits import SPLITS
from marl_llm_envs.plan_path import draw_routes, read_map
from marl_llm_envs.sokoban import read_levels, search
from marl_llm_envs.sudoku import generate_grid, read_grids, solutions

DATA = Path(__file__).parents[2].parent / "shared" / "data" / "planning"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs the public data in ../shared/data")
LEVEL = "  #####\n###   #\n#+$ * #\n#     #\n#######"
SMALL = ".143\n4.21\n12.4\n341."
# Each row is the one above it shifted; the diagonal is blanked.
LARGE = "\n".join(
    "".join("." if r == c else str((3 * r + r // 3 + c) % 9 + 1) for c in range(9)) for r in range(9)
)
MAP = "type octile\nheight 3\nwidth 4\nmap\n..G.\n@TW.\nS.O.\n"


def load(task, path, **args):
    team = {"team": "tool"} if task == "plan_path" else {}
    return make_env(task, problems={"test": str(path)}, solo="planner", **team, **args)


def wins(env, seed):
    state = env.start(seed, "test")
    return env.advance(state, "planner", env.scripted_reply(state, "planner")).success


@pytest.mark.parametrize(
    "text",
    [
        f"; 0\n{LEVEL}\n\n",
        f"# My levels\nLevel #1\n{LEVEL}\nTitle: One\nAuthor: Me\n",
        LEVEL.replace(" ", "-").replace("+", "P").replace("$", "b"),
        "".join(f"    {row}  \n" for row in LEVEL.split("\n")),
        f"#1\n{LEVEL}",
        "2-5#|3#3-#|#+$-*-#|#5-#|7#",
        "2-5#|3#3-#|\n#+$(-*)-#|#2(2-)-#|\n7#",
        "--5#\n3#3-#\n#+$-*-#\n#5-#\n7#",
        LEVEL.replace("\n", "\n\n").replace(" ", "\xa0"),
    ],
)
def test_xsb_spellings(text):
    (level,) = read_levels(text)
    assert (str(level), level.player, level.boxes) == (LEVEL, (2, 1), {(2, 2), (2, 4)})


@pytest.mark.parametrize(
    ("text", "grid"),
    [
        (".1434.2112.4341.", SMALL),
        ("quiz,solution\n0143402112043410,2143432112343412", SMALL),
        ("easy 1: .1434.2112.4341. 2.5 # a note", SMALL),
        (".143 4.21 12.4 341.", SMALL),
        ("Grid 01\n0143\n4021\n1204\n3410\n========", SMALL),
        ("+-----+-----+\n| . 1 | 4 3 |\n| 4 . | 2 1 |\n+-----+-----+\n| 1 2 | . 4 |\n| 3 4 | 1 . |", SMALL),
        ("X 1 4 3\n4 x 2 1\n\n1 2 _ 4\n3 4 1 *", SMALL),
        (";1;4;3\n4;;2;1\n1;2;;4\n3;4;1;", SMALL),
        (LARGE, LARGE),
        (LARGE.replace("\n", "").replace(".", "0"), LARGE),
    ],
)
def test_sudoku_spellings(text, grid):
    assert [str(found) for found in read_grids(text)] == [grid]


def test_map_terrain():
    assert (
        read_map(MAP) == read_map(MAP.upper()) == read_map(f"\n{MAP.lower()}\n") == ("....", "###.", "..#.")
    )


@pytest.mark.parametrize(
    ("task", "text", "message"),
    [
        (
            "sokoban",
            f"{LEVEL}\n\n{LEVEL.replace('+', '.')}",
            "line 7: the level that starts here has 0 players",
        ),
        ("sokoban", LEVEL.replace("*", "$"), "line 1: the level that starts here has 2 boxes and 1 goals"),
        ("sokoban", LEVEL.replace("*", "?"), "line 3: '?' is no Sokoban symbol"),
        ("sokoban", LEVEL.replace("#     #", "#"), "walls do not enclose"),
        ("sokoban", "####\n#@*#\n####", "solved already"),
        ("sokoban", "5#|#@$.#|" + "9" * 5000 + "#", "line 1: the encoded level is larger than the limit"),
        ("sokoban", "5#|2(#@$.#|5#", "brackets"),
        ("sokoban", "#" * 65, "the limit is 64"),
        ("sokoban", "no levels here", "holds no problems"),
        ("sudoku", ".1434.2112.4341.\n.1434.2112.4341", "line 2: found 15 cells"),
        ("sudoku", ".1434.2112.4341.\nab434.2112.4341.", "line 2: 'a' is no cell"),
        ("sudoku", f".143\n4.21\n12.4\n\n{SMALL}", "line 1: the grid that starts here has 3 rows"),
        ("sudoku", "." * 10_001, "line 1: the line has 10,001 characters"),
        ("sudoku", "11..............", "row 1, column 2 repeats"),
        ("sudoku", "5...............", "cannot hold 5"),
        ("sudoku", "2143432112343412", "no blank cell"),
        ("plan_path", MAP.replace("@TW.", "@TW"), "line 6: the row has 3 cells"),
        ("plan_path", MAP.replace("W", "?"), "line 6: '?' is no terrain"),
        ("plan_path", MAP.replace("height 3", "height 99999"), "has 3 rows"),
        ("plan_path", MAP.replace("width 4\n", ""), "line 3: the lines before 'map' must give the width"),
        ("plan_path", "height 1\nwidth 3\nmap\n.@.", "no route"),
        ("plan_path", "version 1\n0\ta.map\t4\t3\t0\t0\t1\t0\t1", "(.scen) files are not read"),
        ("plan_path", "..\n..", "line 1: expected 'type'"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, task, text, message):
    (tmp_path / "bad.txt").write_text(text)
    with pytest.raises(InputError, match=rf"bad\.txt.*{re.escape(message)}"):
        load(task, tmp_path / "bad.txt")


@pytest.mark.parametrize(("task", "text"), [("sokoban", LEVEL), ("sudoku", LARGE), ("plan_path", MAP)])
def test_a_file_from_windows_is_playable(tmp_path, task, text):
    (tmp_path / "a.gz").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode("utf-16")))
    env = load(task, tmp_path / "a.gz")
    # The map has 6 cells that reach each other, and 2 more: 6 * 5 + 2 routes.
    assert env.problem_count("test") == (32 if task == "plan_path" else 1)
    assert wins(env, 0)


def test_levels_that_differ_only_in_spacing_are_two(tmp_path):
    (tmp_path / "a.xsb").write_text("8#|#@2-$-.#|8#\n8#|#@-$2-.#|8#")
    (tmp_path / "._a.xsb").write_bytes(bytes(9))  # as macOS leaves beside a file
    env = make_env("sokoban", problems=str(tmp_path), solo="planner")
    assert [env.problem_count(split) for split in SPLITS] == [1, 0, 1]


def test_loading_solves_nothing(tmp_path):
    (tmp_path / "a.xsb").write_text("#####\n#$@.#\n#####")
    (tmp_path / "b.txt").write_text("123....4........")
    for task, name in ("sokoban", "a.xsb"), ("sudoku", "b.txt"):
        with pytest.raises(InputError, match="no solution"):
            wins(load(task, tmp_path / name), 0)


def test_the_navigator_walks_a_folder_of_maps(tmp_path):
    (tmp_path / "a.map").write_text(MAP)
    (tmp_path / "b.MAP").write_text("height 1\nwidth 3\nmap\n...")
    env = make_env("plan_path", problems=str(tmp_path), distance=2)
    # A corridor of 6 cells has 8 routes of two moves, and one of 3 cells has 2.
    assert [env.problem_count(split) for split in SPLITS] == [8, 1, 1]
    mazes = {env.start(seed, split).maze for split in SPLITS for seed in range(8)}
    assert len(mazes) == 10 and {maze.distance for maze in mazes} == {2}


def test_a_large_map_is_seen_through_a_window():
    mazes = draw_routes(("." * 200,) * 100, count=30, window=8, distance=(3, 5))
    assert len(set(mazes)) == 30
    assert all(maze.rows == ("." * 8,) * 8 and 3 <= maze.distance <= 5 for maze in mazes)


def test_search_finds_a_shortest_solution():
    (level,) = read_levels(LEVEL)
    assert search(level, 1000).moves == "DRRUL"
    assert search(level, 2) == (None, False)


def test_the_solver_finds_all_288_small_grids_and_puzzles_have_one():
    assert len(set(solutions((0,) * 16))) == 288
    for seed in range(10):
        assert len(list(islice(solutions(generate_grid(seed, "train", 4, 11).cells), 2))) == 1


@needs_data
@pytest.mark.parametrize("episodes", [3, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("task", "name", "count"),
    [
        ("sokoban", "boxoban_unfiltered_test_000.txt", 1000),
        ("sudoku", "sudoku_easy50.txt", 50),
        ("sudoku", "sudoku_top95.txt", 95),
    ],
)
def test_published_files_load_and_the_script_wins(task, name, count, episodes):
    env = load(task, DATA / name)
    assert env.problem_count("test") == count
    assert all(wins(env, seed) for seed in range(min(count, episodes)))
