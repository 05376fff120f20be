"""Pages of runs that trained the tiny model: boards, tool calls, games and programs."""

import json
from collections import Counter

import programs
import pytest
from browsing import is_seen, texts, totals
from forcing import force

from marl_llm import make_env, train
from marl_llm.utils.seeding import problem_seed

pytestmark = pytest.mark.slow
CALL = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'


@pytest.fixture
def trained(quick, tiny, tmp_path):
    def run(env, args, **settings):
        config = quick | {"env": {"id": env, "args": args, "isolation": "thread"}}
        small = {
            "model.name": tiny(max_position_embeddings=4096),
            "train.steps": 1,
            "train.episodes_per_step": 2,
            "algorithm.group_size": 2,
            "sampling.max_new_tokens": 100,
            "eval.every": 1,
            "eval.episodes": 1,
        }
        return train(config, small | settings, out=tmp_path / "run")

    return run


def adding(problem, base_url, api_key):
    return programs.tools({"tools": programs.TOOLS}, base_url, api_key)


def cells(board):
    """A drawn board, read back into its notation."""
    found = board.locator("g").evaluate_all(
        "all => all.map(cell => [cell.transform.baseVal[0].matrix.f, cell.textContent,"
        " [...cell.children].map(part => part.classList[0]).join(' ')])"
    )
    signs = {"wall": "#", "floor": " ", "floor goal": ".", "floor box": "$", "floor goal box": "*"}
    signs |= {"floor player": "@", "floor goal player": "+"}
    rows = {}
    for top, digit, parts in found:
        rows[top] = rows.get(top, "") + (digit or signs[parts])
    return "\n".join(rows.values())


@pytest.mark.parametrize("width", [1280, 760])
@pytest.mark.parametrize("name", ["sokoban", "sudoku"])
def test_boards_are_drawn_cell_for_cell(trained, visit, monkeypatch, name, width):
    args = {"solo": "planner", "max_turns": 2}
    env = make_env(name, **args)
    env.reset(seed=problem_seed("validation", 0, 0), options={"split": "validation"})
    solution = env.scripted_reply(env.state(), "planner")
    force(monkeypatch, lambda text, seed: solution)
    run = trained(name, args)
    (row,) = run.rollouts("validation").itertuples()
    page = visit(run.show("validation").html, width=width)
    opening, final = page.locator(f"svg.{name}").all()
    blank = "." if name == "sudoku" else " "
    assert [cells(board).replace(" ", blank) for board in (opening, final)] == [row.board, row.final_board]
    assert row.board != row.final_board and texts(page, ".ending .badge") == ["✓ success"]
    assert is_seen(opening) and opening.bounding_box()["width"] > 80
    if name == "sudoku":
        assert final.locator(".written").count() == row.board.count(".")


def test_a_tool_call_opens_without_choosing_its_reply_and_its_output_is_searched(trained, visit, monkeypatch):
    force(
        monkeypatch,
        lambda text, seed: (
            "<answer>x</answer>" if text.endswith("</interpreter>") else "<search>zzz</search>"
        ),
    )
    page = visit(trained("retool", {"task": "facts"}).show("train").html)
    assert texts(page, ".tasks summary") == ["solver calls search completed"] * 2
    page.locator(".tasks summary").nth(1).click()
    asked, output = page.locator(".tasks details[open] pre").all_inner_texts()
    assert "zzz" in asked and output == "Nothing."
    assert texts(page, ".reply.current .head > :first-child") == ["Reply 0"]
    page.locator(".said").nth(1).click()
    assert page.locator(".reply.current details[open]").count() == 1
    page.fill("#search", "zzz</search><interpreter>nothing")
    assert texts(page, "mark.current") == ["zzz</search>", "<interpreter>Nothing"]


@pytest.mark.parametrize(("env", "args"), [("kuhn_poker", {}), ("classic", {"game": "tictactoe"})])
def test_a_game_has_winners_and_no_failures(trained, visit, command, env, args):
    run = trained(
        env, args, **{"algorithm.name": "grpo", "algorithm.group_size": 4, "train.episodes_per_step": 6}
    )
    payoffs = [json.loads(each) for each in run.rollouts().query("last")["payoffs"].fillna("{}")]
    expected = Counter(f"{max(each, key=each.get)} wins" if each else "draw" for each in payoffs)
    page = visit(run.show("train").html)
    assert "failure" not in page.inner_text("body") and "succeed" not in page.inner_text("body")
    assert {name: int(figures[0]) for name, figures in totals(page).items()} == expected and len(expected) > 1
    for outcome in expected:
        page.select_option("#outcome", outcome)
        assert texts(page, ".ending .badge") == [outcome]
    printed = command("show", run.path, "--no-prompts")[1]
    assert " wins (terminated)" in printed and "failure" not in printed


def test_a_program_shows_each_call_with_the_tool_result_that_it_passed_on(trained, visit, monkeypatch):
    force(monkeypatch, lambda text, seed: "5" if "total 5" in text else [CALL, "no"][seed % 2])
    args = {"run": f"{__file__}:adding", "roles": ["first", "second"]}
    run = trained("program", args, **{"algorithm.name": "grpo", "algorithm.group_size": 8})
    page = visit(run.show("train").html)
    assert not texts(page, ".board, .unchanged")
    for outcome, reply in {"success": CALL, "failure": "no"}.items():
        page.select_option("#outcome", outcome)
        assert texts(page, "h3 .agent") == ["first", "second"] and texts(page, ".reply.current .said") == [
            reply
        ]
        assert ("total 5" in texts(page, ".prompt")[1]) == (outcome == "success")
    assert int(totals(page)["success"][0]) == run.outcomes()["success"].sum()


@pytest.mark.parametrize("width", [1280, 380])
def test_pictures_show_above_their_prompts_and_a_lost_one_says_so(trained, visit, seeing, width):
    run = trained(
        "toy_pictures:Looking", {"turns": 1}, **{"model.name": seeing(), "sampling.max_new_tokens": 3}
    )
    (digest,) = run.rollouts("validation")["pictures"][0]
    page = visit(run.show("validation").html, width=width)
    shown = page.locator(".pictures img")
    assert (
        shown.evaluate_all("all => all.map(img => [img.naturalWidth, img.naturalHeight])") == [[24, 16]] * 2
    )
    assert is_seen(shown.first) and f"[picture {digest[:16]}]" in page.locator(".prompt").first.inner_text()
    (run.path / "pictures" / f"{digest}.png").unlink()
    assert visit(run.show("validation").html).locator(".pictures .badge").first.inner_text() == "file lost"
