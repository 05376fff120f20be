"""The page gives the run's true totals, and a command for what it does not hold."""

import shlex

import pytest
from browsing import texts, totals
from recorded import Echo, once, record, saying
from scripted import in_order, play

pytestmark = pytest.mark.slow


def choose(page, **filters):
    for name, value in filters.items():
        page.select_option(f"#{name}", value)


@pytest.fixture
def run_its_command(command, visit, tmp_path, monkeypatch):
    def run(code):
        program, *arguments = shlex.split(code.text_content())
        monkeypatch.chdir(tmp_path)
        assert program == "marl-llm" and command(*arguments)[0] == 0
        return visit((tmp_path / "more.html").read_text())

    return run


def test_a_sample_has_failures_and_the_true_rate(mostly_won, visit, run_its_command):
    page = visit(mostly_won.show(limit=16).html)
    choose(page, source="validation", step="30", outcome="failure")
    held = len(texts(page, "#list button"))
    assert 0 < held < 6
    assert totals(page)["failure"] == ["6", "6%", str(held)] and totals(page)["success"][:2] == ["94", "94%"]
    assert page.inner_text("#count") == f"This page has {held} of the run's 6 matching episodes."

    page = run_its_command(page.locator("#rest code"))
    assert texts(page, "#list .faint") == [f" #{number}" for number in (41, 53, 58, 67, 83, 91)]
    assert totals(page) == {"success": ["94", "94%", "0"], "failure": ["6", "6%", "6"]}
    assert page.inner_text("#scope") == "Made with --source validation --step 30 --failed"
    choose(page, outcome="failure")
    assert not texts(page, "#rest code")


def test_a_step_that_the_page_lacks_is_not_called_empty(mostly_won, visit, run_its_command):
    page = visit(mostly_won.show(limit=4).html)
    assert len(texts(page, "#step option")) == 1 + 30
    choose(page, step="7")
    assert "The run has 4 matching episodes, and this page has none." in page.inner_text("#panes")
    choose(page, outcome="failure")
    assert page.inner_text("#panes") == "No episode matches."
    choose(page, outcome="")
    assert len(texts(run_its_command(page.locator("#panes code")), "#list button")) == 4


def test_a_search_says_what_it_did_not_cover(mostly_won, visit, run_its_command):
    page = visit(mostly_won.show(limit=4).html)
    page.fill("#search", "seed 77")
    assert "The search did not cover the run's other 316." in page.inner_text("#panes")
    page = run_its_command(page.locator("#panes code"))
    assert texts(page, "#list button") == [
        "validation, step 10 #77✗ failure",
        "validation, step 30 #77✓ success",
    ]


def test_trajectories_are_counted_and_the_unscored_are_no_failures(visit, tmp_path):
    mixed = play(Echo(), in_order(*"abcd", "yes", "yes", "yes", "no"), name="grpo", group_size=4)
    unscored = once(Echo(), saying("no"))
    unscored[0].trajectories[0].ending = "unscored"
    page = visit(record(tmp_path / "run", [mixed + unscored]).show().html)
    assert texts(page, "#totals th")[0] == "trajectories"
    assert totals(page) == {
        "success": ["3", "75%", "3"],
        "failure": ["1", "25%", "1"],
        "not scored": ["1", "", "1"],
    }
    assert texts(page, "#list .badge") == ["3 of 4 succeed", "not scored"]


def test_shares_are_of_the_policys_own_play_and_not_of_the_best_reply(tmp_path, visit):
    episodes = play(Echo(), in_order("a", "b", "no", "yes", "no", "yes"), group_size=2)
    assert episodes[0].trajectories[0].success
    page = visit(record(tmp_path, [episodes]).show().html)
    assert totals(page) == {"success": ["1", "50%", "1"], "failure": ["0", "50%", "0"]}
    assert texts(page, "#totals tr:first-child th")[1:3] == ["trained on", "own play"]
