"""`marl-llm show`, and which episodes a page gets."""

import json
import re

import pytest
from browsing import Walk
from recorded import Echo, forked, once, record, saying
from scripted import play

OUTLINE = """\
== train, step 1, episode 0, seed 5: success ==
turn 0: sender
   board
   | [problem 5]
   reply 0: team 0, local 0, advantage -0.707
   | a
      lookahead, turn 0: receiver
         board
         | [problem 5 a]
         reply 0
         | no
-> reply 1: team 1, local 0, advantage 0.707
   | b
turn 0: receiver
   board
   | [problem 5 b]
-> reply 0: team 1, local 0, advantage 0
   | yes
   success (terminated)
   final board
   | [problem 5 b yes]
   reply 1: team 1, local 0, advantage 0
   | yes

"""


@pytest.fixture
def tree(tmp_path):
    return record(tmp_path / "run", [play(Echo(), forked, seeds=(5,), group_size=2)])


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """40 steps of 6 episodes, of which one fails in step 17, and the same 6 validated 3 times."""
    won, lost = (once(Echo(), saying(reply), range(6)) for reply in ("yes", "no"))
    train = [[*won[:5], lost[5]] if step == 17 else won for step in range(1, 41)]
    return record(tmp_path_factory.mktemp("long"), train, {10: lost, 20: won, 40: won})


def held(page):
    data = re.search(r'type="application/json">(.*?)</script>', page.html)[1]
    return [(each["source"], each["step"], each["episode"]) for each in json.loads(data)["episodes"]]


def test_the_outline_has_every_branch(command, tree):
    assert command("show", tree.path, "--no-prompts") == (0, OUTLINE, "1 of 1 matching episodes.\n")


def test_a_page_without_prompts_holds_none_but_all_else(command, tree, tmp_path):
    def nodes(*flags):
        assert command("show", tree.path, "--html", tmp_path / "page.html", *flags)[0] == 0
        data = re.search(r'type="application/json">(.*?)</script>', (tmp_path / "page.html").read_text())[1]
        return json.loads(data)["episodes"][0]["nodes"]

    whole = nodes()
    assert all(node["prompt"] for node in whole)
    assert nodes("--no-prompts") == [node | {"prompt": ""} for node in whole]


def test_one_role_with_its_prompts(command, tree):
    printed = command("show", tree.path, "--role", "receiver")[1]
    assert "receiver reads problem 5 a" in printed and "receiver reads problem 5 b" in printed
    assert "sender" not in printed


@pytest.mark.parametrize("name", ["grpo", "magrpo"])
def test_every_trajectory_is_printed(command, tmp_path, name):
    run = record(tmp_path, [play(Echo(), lambda prompt, place: "no", name=name, group_size=3)])
    printed = command("show", run.path)[1]
    assert "0 of 3 trajectories succeed" in printed
    assert (printed.count("turn 0: sender"), printed.count("failure (terminated)")) == (1, 3)


def test_model_text_cannot_steer_the_terminal_or_pass_for_a_heading(command, tmp_path):
    run = record(tmp_path, [once(Echo(), saying("\x1b[2J\x9b[red]\u202e\r\n== train: success =="))])
    printed = command("show", run.path)[1]
    assert "| \\x1b[2J\\x9b[red]\\u202e\\r\n" in printed and printed.isascii() and "\x1b" not in printed
    assert sum(line.startswith("==") for line in printed.splitlines()) == 1


def test_showing_a_run_imports_none_of_its_code(command, tmp_path):
    (tmp_path / "env.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    run = record(tmp_path / "run", [once(Echo(), saying("no"))], env=f"{tmp_path / 'env.py'}:make")
    assert command("show", run.path)[0] == command("show", run.path, "--html", tmp_path / "a.html")[0] == 0
    assert not (tmp_path / "ran").exists()


def test_the_terminal_gets_the_ends_and_the_only_failure_with_the_true_totals(command, long_run):
    _, printed, note = command("show", long_run.path, "--source", "train")
    assert re.findall(r"== train, step (\d+)", printed) == ["1", "17", "40"]
    assert note.startswith("3 of 240 matching episodes. For more")
    assert note.endswith("Over all 240 episodes: success in 239, failure in 1 of 240 trajectories.\n")


def test_the_terminal_says_that_a_board_did_not_change(command, tmp_path):
    run = record(tmp_path, [once(Walk(), saying("step"))])
    lines = command("show", run.path, "--no-prompts")[1].splitlines()
    assert [line.strip() for line in lines if line.startswith("   board")] == ["board", "board unchanged"] * 5


@pytest.mark.parametrize("bound", [{"limit": 8}, {"megabytes": 0.012}])
def test_a_small_page_has_each_outcome_of_the_last_validation(mostly_won, bound):
    last = {
        episode
        for source, step, episode in held(mostly_won.show(**bound))
        if (source, step) == ("validation", 30)
    }
    outcomes = mostly_won.outcomes("validation", step=30, episode=last)
    assert set(outcomes["success"]) == {True, False}


def test_every_failure_of_a_few_comes_with_its_first_play(mostly_won):
    failed = mostly_won.outcomes("validation", step=30, success=False)["episode"]
    pairs = {("validation", step, episode) for step in (10, 30) for episode in failed}
    assert len(pairs) == 12 and pairs < set(held(mostly_won.show("validation", limit=40)))


def test_each_way_of_ending_is_sampled(tmp_path):
    episodes = once(Echo(), saying("no"), range(12))
    episodes[4].trajectories[0].ending, episodes[7].trajectories[0].ending = "context", "unscored"
    assert {("train", 1, 4), ("train", 1, 7)} < set(held(record(tmp_path, [episodes]).show(limit=3)))


def test_damaged_metrics_hide_no_episode(command, tree):
    (tree.path / "metrics.jsonl").write_text("{\n{\n")
    code, printed, note = command("show", tree.path, "--no-prompts")
    assert (code, printed) == (0, OUTLINE) and "metrics.jsonl, line 1" in note


def test_a_page_does_not_name_the_folders_above_the_working_one(tree, monkeypatch):
    monkeypatch.chdir(tree.path.parent)
    assert '"path":"run"' in tree.show().html and str(tree.path.parent) not in tree.show().html


def test_a_filter_looks_at_every_step(command, long_run):
    printed = command("show", long_run.path, "--source", "train", "--failed")[1]
    assert re.findall("== (.*) ==", printed) == ["train, step 17, episode 5, seed 5: failure"]


def test_a_bounded_page_keeps_the_ends_and_the_same_problems(long_run):
    page = long_run.show(limit=12)
    assert page.summary == "12 of 258 matching episodes. For the others, choose steps or raise limit."
    assert {("train", 1, 5), ("train", 17, 5), ("train", 40, 5)} < set(held(page))
    assert held(page)[6:] == [("validation", step, episode) for step in (10, 20, 40) for episode in (0, 5)]
    assert len(set(held(long_run.show()))) == 258


def test_a_page_stays_within_its_megabytes(long_run):
    empty, page = long_run.show(megabytes=1e-6), long_run.show(megabytes=0.02)
    assert held(empty) == [] and 15_000 < len(page.html) - len(empty.html) < 20_100
    assert (
        page.summary
        == f"{len(held(page))} of 258 matching episodes. For the others, choose steps or raise megabytes."
    )


def test_a_run_with_no_step_yet(command, tmp_path):
    assert command("show", record(tmp_path).path) == (0, "", "0 of 0 matching episodes.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--step", 41], "Choose from 1 to 40"),
        (["--source", "validation", "--step", 22], "The nearest is 20"),
        (["--role", "Sender"], "Did you mean 'sender'"),
        (["--source", "test"], "Choose from: train, validation"),
        (["--html", "."], "is a folder"),
        (["--html", "config.yaml"], "is not a page"),
        (["--html", "config.yaml/page.html"], "Cannot write"),
        (["--html", "page.html", "--megabytes", "nan"], "more than 0"),
    ],
)
def test_bad_input(command, long_run, monkeypatch, arguments, message):
    monkeypatch.chdir(long_run.path)
    code, printed, error = command("show", ".", "--limit", 1, *arguments)
    assert (code, printed) == (2, "") and message in error
