"""The page, in headless Chromium."""

import math

import pytest
from browsing import texts
from recorded import Echo, forked, once, record, saying
from scripted import in_order, play
from toy_envs import Told

from marl_llm import make_env

HOSTILE = "</script><script>window.ran=1</script><img src=x onerror=window.ran=1><!-- $data &amp; \"'"


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Recorded before the browser starts, whose event loop admits no other in its thread."""

    def saved(*train, **others):
        return record(tmp_path_factory.mktemp("run"), train, **others)

    lost, won = once(Echo(), saying("no"), (7, 8)), once(Echo(), saying("yes"), (7, 8))
    odd = play(Told(), in_order("1", "0"), group_size=2)
    first, second = odd[0].decisions[0].candidates
    first.advantage, second.reward = math.inf, None
    boards = {}
    for name in ("plan_path", "sokoban", "sudoku"):
        env = make_env(name, **({} if name == "plan_path" else {"solo": "planner"}))
        env.reset(seed=0, options={"split": "train"})
        replies = []
        while env._game.view.prompts:
            replies.append(env.scripted_reply(env.state(), env.agent_selection))
            env.step(replies[-1])
        boards[name] = saved(once(env, in_order(*replies)))
    return boards | {
        "at_grpo": saved(play(Echo(), forked, group_size=2)),
        "grpo": saved(play(Echo(), in_order("a", "b", "yes", "no"), name="grpo", group_size=2)),
        "magrpo": saved(play(Told(turns=2), lambda prompt, place: f"+{place}", name="magrpo", group_size=2)),
        "validated": saved(
            once(Echo(), saying("no")), validation={1: lost, 2: lost, 3: won}, tests={"test-base": lost}
        ),
        "hostile": saved(once(Echo(), saying(HOSTILE + "\x1b[2J\u202e\u2066\0 é🙂"))),
        "odd": saved(odd),
    }


def test_candidates_the_branch_taken_and_lookahead(runs, visit):
    page = visit(runs["at_grpo"].show().html)
    assert texts(page, ".said") == ["a", "b", "yes", "yes"]
    assert texts(page, ".reply:has(.taken) .said") == ["b", "yes"]
    assert texts(page, ".fact.good, .fact.bad") == ["advantage -0.707", "advantage 0.707"]
    assert "receiver reads problem 0 b" in texts(page, ".prompt")[1]
    assert texts(page, ".board") == ["[problem 0]", "[problem 0 b]", "[problem 0 b yes]"]
    assert page.locator(".map circle").count() == 5

    page.locator("button.head").first.press("Enter")
    assert texts(page, "section.lookahead .said") == ["no"]
    assert texts(page, ":focus") == ["Reply 0"] and texts(page, ".ending") == [
        "Play did not go on from here."
    ]
    assert "not scored" not in page.inner_text("main")


def test_independent_trajectories_share_their_opening(runs, visit):
    page = visit(runs["grpo"].show().html)
    assert texts(page, "h2 .badge") == ["1 of 2 succeed"]
    for outcome, last in (("failure", "no"), ("success", "yes")):
        page.select_option("#outcome", outcome)
        assert texts(page, ".said") == ["a", "b", last] and outcome in page.inner_text(".ending")


def test_the_map_leads_to_any_end_of_a_joint_tree(runs, visit):
    page = visit(runs["magrpo"].show().html)
    assert page.locator(".map circle").count() == 6
    page.locator(".map circle").nth(4).click()
    assert texts(page, ".reply.current .said") == ["+1", "+0"]


def test_filters(runs, visit):
    page = visit(runs["validated"].show(role="receiver").html)
    assert set(texts(page, "h3 .agent")) == {"receiver"} and len(texts(page, "#list button")) == 9
    page.select_option("#source", "validation")
    page.select_option("#outcome", "failure")
    page.select_option("#step", "2")
    assert texts(page, "#list button") == [f"validation, step 2 #{number}✗ failure" for number in (0, 1)]
    page.fill("#search", "PROBLEM 8")
    assert texts(page, "h2 small") == ["episode 1, seed 8"]
    page.fill("#search", "sender reads")  # which is not the receiver's
    assert page.inner_text("#panes") == "No episode matches."


def test_the_same_problem_early_and_late_by_keyboard(runs, visit):
    page = visit(runs["validated"].show("validation").html)
    page.keyboard.press("c")
    assert [texts(pane, ".said") for pane in page.locator("article").all()] == [["no", "no"], ["yes", "yes"]]
    page.locator("#list button").first.press("ArrowDown")
    assert texts(page, "h2 small") == ["episode 1, seed 8"] * 2
    page.get_by_role("button", name="step 2 ✗").press("Space")
    assert page.locator("article").nth(1).get_attribute("aria-label") == "validation, step 2"
    page.keyboard.type("c/jk")
    assert page.input_value("#search") == "jk"


@pytest.mark.parametrize("inline", [False, True])
def test_model_text_stays_text(runs, visit, inline):
    viewer = runs["hostile"].show()
    page = visit(f'<meta charset="utf-8">{viewer._repr_html_()}' if inline else viewer.html)
    frame = page.frames[-1]
    assert frame.locator(".said").first.text_content() == HOSTILE + r"\x1b[2J\u202e\u2066\x00 é🙂"
    assert frame.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]
    assert not set(frame.locator("main").text_content()) & set("\x1b\u202e\u2066\0")
    assert len(page.frames) == 1 + inline


def test_odd_numbers(runs, visit):
    facts = texts(visit(runs["odd"].show().html), ".facts")
    assert "advantage inf" in facts[0] and "not scored" in facts[1]


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("plan_path", {".maze .wall": "#", ".maze .player": "@"}),
        ("sokoban", {".sokoban .wall": "#", ".sokoban .box": "$*", ".sokoban .goal": ".*+"}),
        ("sudoku", {".sudoku .given": "123456789", ".sudoku .floor": "123456789."}),
    ],
)
def test_planning_boards_are_drawn(runs, visit, name, parts):
    page, board = visit(runs[name].show().html), runs[name].rollouts()["board"][0]
    for selector, characters in parts.items():
        assert page.locator(f'[data-depth="0"] {selector}').count() == sum(map(board.count, characters))
    solved = {"plan_path": ".goal + .player", "sokoban": ".box.home", "sudoku": ".written"}[name]
    assert page.locator(f".ending {solved}").count() > 0 == page.locator(f'[data-depth="0"] {solved}').count()


def test_light_and_dark(runs, visit):
    page = visit(runs["at_grpo"].show().html)

    def paper():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = paper()
    page.emulate_media(color_scheme="dark")
    assert paper() != light
    page.click("#theme")
    assert paper() == light


def test_tool_output_is_set_apart_and_calls_are_listed(visit, tmp_path):
    script = in_order(f"<search>{HOSTILE}</search>", "<answer>x</answer>")
    episodes = play(make_env("retool", task="facts"), script, group_size=1, max_new_tokens=999)
    page = visit(record(tmp_path / "run", [episodes]).show().html)
    assert texts(page, ".said .given pre") == ["<interpreter>Nothing.</interpreter>"]
    assert texts(page, ".tasks summary") == ["solver calls search completed"]
    assert "<img src=x" in texts(page, ".tasks pre")[0] and page.evaluate("window.ran") is None
