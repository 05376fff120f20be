"""Each finding on a run that is made to fail that way, and none on healthy runs."""

import json
import logging
import random
import re
from dataclasses import replace

import pytest
from diagnosed_envs import DOORS, WORDS, Signal
from scripted import ScriptedSampler, play

from marl_llm import load_config, train
from marl_llm.monitoring.diagnosis import Diagnosis, reply_patterns
from marl_llm.monitoring.metrics import outcome_metrics, reply_metrics
from marl_llm.runs.best import read_untrained
from marl_llm.runs.folder import RunFolder, read_metrics
from marl_llm.types import Candidate, Completion, Decision, Episode

ROLES = ("sender", "listener")


# Scripted senders and listeners get the door or the message, a random stream and the step.


def says_the_door(door, rng, step):
    return WORDS[DOORS.index(door)]


def describes_the_door(door, rng, step):
    return f"go by the {says_the_door(door, rng, step)} {rng.randrange(10**6)}"


def listens(message, rng, step):
    named = [door for word, door in zip(WORDS, DOORS, strict=True) if word in message]
    return named[0] if named else rng.choice(DOORS)


def guesses(message, rng, step):
    return rng.choice(DOORS)


def babbles(door, rng, step):
    return rng.choice(WORDS)


def always(text):
    return lambda seen, rng, step: text


def until(last_step, before, after):
    return lambda seen, rng, step: (before if step <= last_step else after)(seen, rng, step)


def improving(right, wrong, steps):
    return lambda seen, rng, step: (right if rng.random() < step / steps else wrong)(seen, rng, step)


class CutOff(ScriptedSampler):
    """The sender's replies end at the length limit."""

    async def sample(self, request):
        replies = await super().sample(request)
        if request.role != "sender":
            return replies
        return [replace(reply, stop_reason="length") for reply in replies]


def scripted_steps(sender, listener, steps, env=None, name="grpo", sampler=ScriptedSampler):
    """Yields the metrics of each step of a scripted team."""
    rng = random.Random(0)
    for step in range(1, steps + 1):

        def script(prompt, place, step=step):
            kind, seen = re.search(r"(Prize|Heard): (.*?)\.", prompt).groups()
            return (sender if kind == "Prize" else listener)(seen, rng, step)

        episodes = play(env or Signal(), sampler(script), seeds=range(8 * step, 8 * step + 8), name=name)
        outcomes = {f"train/{tag}": value for tag, value in outcome_metrics(episodes).items()}
        yield outcomes | reply_metrics(episodes, 1.0) | reply_patterns(episodes)


def findings(rows, game=False, **overrides):
    """Returns the step at which each finding was first made."""
    diagnosis, first = Diagnosis(load_config({}, overrides), ROLES, []), {}
    for step, row in enumerate(rows, 1):
        for tag, value in diagnosis.after_step(row, game).items():
            if value:
                first.setdefault(tag.removeprefix("diagnosis/"), step)
    return first


def episode_of(*turns):
    """An episode in which each (role, prompt, replies) follows the first reply before it."""
    decisions, parent = [], None
    for role, prompt, texts in turns:
        replies = [Candidate(Completion((1,), (0.0,), text, "eos", 0), {}, None) for text in texts]
        decisions.append(Decision(role, role, role, 0, prompt, (), 1.0, parent, replies))
        parent = replies[0]
    return Episode(0, "train", decisions, [])


def test_the_measures_equal_those_computed_by_hand():
    metrics = reply_patterns(
        [
            episode_of(("a", "one", ["x", "x"]), ("b", "heard x, not y", ["p q", "p r"])),
            episode_of(("a", "two", ["y", "x"]), ("b", "heard y, not y", ["p q", "p q"])),
        ]
    )
    # For a: 1 of the 2 pairs within a prompt agrees, and 2 of the 4 across prompts.
    assert metrics["role/a/sameness"] == pytest.approx(0.5)
    assert metrics["role/a/prompt_dependence"] == pytest.approx(0)
    # For b the cosines are 0.5 and 1 within, and 1, 1, 0.5 and 0.5 across.
    assert metrics["role/b/sameness"] == pytest.approx(0.75)
    assert metrics["pair/a/b/influence"] == pytest.approx(0)
    metrics = reply_patterns(
        [
            episode_of(("a", "one", ["x"]), ("b", "heard x, not y", ["p q", "p q"])),
            episode_of(("a", "two", ["y"]), ("b", "heard y, not y", ["p r", "p r"])),
        ]
    )
    assert metrics["pair/a/b/influence"] == pytest.approx(0.5)


def test_a_sender_that_says_one_word_is_named_once(caplog):
    assert findings(scripted_steps(always("apple"), guesses, 14)).keys() == {"sender/collapsed"}
    (message,) = caplog.messages
    assert "'sender' gives nearly the same reply whatever its prompt" in message and "train.lr" in message


def test_a_resume_goes_on_with_the_window_and_repeats_nothing(caplog):
    config, rows = load_config({}), list(scripted_steps(always("apple"), guesses, 14))
    unbroken = Diagnosis(config, ROLES, [])
    logged = [row | unbroken.after_step(row, False) for row in rows]
    assert logged[-1]["diagnosis/sender/collapsed"] == 1
    for done, warnings in ((8, 1), (13, 0)):
        caplog.clear()
        resumed = Diagnosis(config, ROLES, json.loads(json.dumps(logged[:done])))
        assert [row | resumed.after_step(row, False) for row in rows[done:]] == logged[done:]
        assert len(caplog.messages) == warnings


def test_ties_at_failure_are_found_but_not_in_a_game_or_without_groups(caplog):
    rows = list(scripted_steps(says_the_door, always("none"), 10))
    assert findings(rows)["ties"] == 10
    assert "In 100% of the groups of 'listener' and 'sender'" in caplog.text
    assert findings(rows, game=True) == {}
    forfeited = [row | {"train/role/listener/forfeit_rate": 1.0} for row in rows]
    assert findings(forfeited, game=True) == {"ties": 10}
    alone = {f"role/{role}/{tag}": 1 for role in ROLES for tag in ("group_size", "with_signal")}
    assert "ties" not in findings(row | alone for row in rows)
    assert findings(rows, **{"train.episodes_per_step": 1}) == {}  # ten problems are too few


def test_long_replies_that_are_cut_off_are_found_in_three_steps(caplog):
    rows = scripted_steps(always("Let me think about it first"), always("none"), 3, sampler=CutOff)
    assert findings(rows) == {"sender/cut_off": 3}
    assert "roles.sender.max_new_tokens" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpo", "at_grpo"])
@pytest.mark.parametrize(
    ("sender", "listener", "steps", "finding", "words"),
    [
        (until(5, says_the_door, babbles), listens, 24, "sender/collapsed", "do not depend on its prompt"),
        (
            until(5, describes_the_door, lambda door, rng, step: describes_the_door("left", rng, step)),
            until(5, listens, guesses),
            24,
            "sender/collapsed",
            "algorithm.kl",
        ),
        (says_the_door, always("left"), 12, "sender/ignored", "'listener' ignores 'sender'"),
        (says_the_door, guesses, 26, "sender/ignored", "'listener' ignores 'sender'"),
        (describes_the_door, until(5, listens, always("left")), 18, "sender/ignored", "supervised.steps"),
        (until(3, says_the_door, always("no " * 20)), guesses, 16, "sender/degenerate", "repeat themselves"),
        (always(" "), guesses, 12, "sender/degenerate", "100% are empty"),
    ],
)
def test_a_scripted_fault_is_found(caplog, name, sender, listener, steps, finding, words):
    assert finding in findings(scripted_steps(sender, listener, steps, name=name))
    assert words in caplog.text


@pytest.mark.slow
def test_a_role_that_is_not_shown_a_message_does_not_ignore_it():
    rows = scripted_steps(says_the_door, guesses, 26, Signal(shows_message=False))
    assert "sender/ignored" not in findings(rows)


def test_gibberish_is_found_by_its_entropy(caplog):
    rows = list(scripted_steps(says_the_door, guesses, 14))
    wild = rows[:3] + [row | {"role/sender/entropy": 8.0} for row in rows[3:]]
    assert findings(wild).keys() == {"sender/degenerate"}
    assert "entropy has risen from 1.0 to" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sender", "listener", "options"),
    [
        (says_the_door, listens, {}),
        (describes_the_door, listens, {"name": "at_grpo"}),
        (says_the_door, listens, {"sampler": CutOff}),
        (improving(says_the_door, babbles, 25), improving(listens, guesses, 25), {}),
        (always("apple"), always("left"), {"env": Signal(usual=0.85)}),
        (always("apple"), improving(always("left"), guesses, 15), {"env": Signal(usual=0.85)}),
        (says_the_door, improving(listens, guesses, 4), {"env": Signal(reports_success=False)}),
    ],
    ids=["solved", "free text", "short limit", "slow", "usual", "usual and slow", "only rewards"],
)
def test_a_healthy_run_has_no_finding(caplog, sender, listener, options):
    assert findings(scripted_steps(sender, listener, 35, **options)) == {}
    assert caplog.messages == []


# Whole runs of a tiny model

PICK = {
    "env.id": "diagnosed_envs:Pick",
    "algorithm.name": "grpo",
    "train.episodes_per_step": 8,
    "eval.episodes": 20,
}


@pytest.fixture
def losing(quick, tmp_path):
    """Settings under which the untrained model mostly picks the wrong reply."""
    run = train(quick, PICK | {"train.steps": 1, "eval.every": 1}, out=tmp_path / "probe")
    picks_a = read_untrained(RunFolder(run.path))["eval/success_rate"] > 0.5
    return PICK | {"env.args.wins": "b" if picks_a else "a"}


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.slow
def test_a_healthy_run_ends_with_its_gain_and_no_warning(quick, losing, tmp_path, caplog):
    caplog.set_level(logging.INFO, "marl_llm")
    run = train(quick, losing | {"train.steps": 14, "eval.every": 7}, out=tmp_path / "run")
    assert warnings_in(caplog) == []
    assert caplog.messages[-1].startswith("The team beat its untrained self beyond noise")
    rows = read_metrics(RunFolder(run.path))
    assert [row["step"] for row in rows] == list(range(1, 15))
    assert (rows[-1]["diagnosis/beats_untrained"], rows[-1]["diagnosis/fallen"]) == (1, 0)

    unvalidated = train(quick, losing | {"train.steps": 14}, out=tmp_path / "unvalidated")
    assert RunFolder(unvalidated.path).read_adapters() == RunFolder(run.path).read_adapters()
    assert not RunFolder(unvalidated.path).untrained.exists()


@pytest.mark.slow
def test_the_untrained_validation_is_that_of_a_team_that_does_not_move(quick, tmp_path, caplog):
    caplog.set_level(logging.INFO, "marl_llm")
    folder = RunFolder(train(quick, ["train.lr=0", "eval.every=2"], out=tmp_path).path)
    last = {tag: value for tag, value in read_metrics(folder)[-1].items() if tag.startswith("eval/")}
    assert read_untrained(folder) == {"step": 0, **last}
    assert caplog.messages[-1].startswith("The team did not beat its untrained self")


@pytest.mark.slow
def test_a_fall_from_the_best_is_said_once_over_a_resume(quick, losing, tmp_path, caplog):
    turning = {"algorithm.advantage": "diagnosed_envs:TurnsAround", "algorithm.args.steps": 4}
    settings = losing | turning | {"eval.every": 2}
    folder = RunFolder(train(quick, settings | {"train.steps": 18}, out=tmp_path / "run").path)
    stored = folder.untrained.read_bytes()
    train(quick, settings | {"train.steps": 20}, out=folder.path, resume=True)
    assert caplog.text.count("Validation has fallen from its best") == 1
    assert [row["diagnosis/fallen"] for row in read_metrics(folder)[17::2]] == [1, 1]
    assert folder.untrained.read_bytes() == stored


@pytest.mark.slow
def test_a_team_that_ends_below_its_untrained_self_is_warned(quick, losing, tmp_path, caplog):
    winning = {"env.args.wins": "a" if losing["env.args.wins"] == "b" else "b"}
    turning = {"algorithm.advantage": "diagnosed_envs:TurnsAround", "algorithm.args.steps": 0}
    train(quick, losing | winning | turning | {"train.steps": 6, "eval.every": 6}, out=tmp_path / "run")
    fallen, verdict = warnings_in(caplog)
    assert "below the untrained team's" in fallen and "worse than its untrained self" in verdict


@pytest.mark.slow
def test_no_verdict_rests_on_another_measure_or_on_none(quick, tmp_path, caplog):
    caplog.set_level(logging.INFO, "marl_llm")
    folder = RunFolder(train(quick, ["eval.every=1", "train.steps=1"], out=tmp_path).path)
    train(quick, ["eval.every=1", "eval.episodes=4"], out=tmp_path, resume=True)
    assert "does not compare" in caplog.messages[-1]
    folder.untrained.unlink()  # as in a run of an earlier release
    train(quick, ["eval.every=1", "train.steps=3"], out=tmp_path, resume=True)
    assert ["diagnosis/beats_untrained" in row for row in read_metrics(folder)] == [True, False, False]
    assert not folder.untrained.exists()


@pytest.mark.slow
def test_self_play_gets_no_verdict_from_its_own_score(quick, tmp_path, caplog):
    caplog.set_level(logging.INFO, "marl_llm")
    run = train(quick, {"env.id": "toy_games:FirstMove", "eval.every": 2}, out=tmp_path)
    assert "marl-llm crossplay" in caplog.messages[-1]
    assert warnings_in(caplog) == []
    assert "diagnosis/beats_untrained" not in run.metrics


@pytest.mark.slow
def test_an_estimator_that_gives_no_advantage_is_named(quick, tmp_path, caplog):
    settings = {"algorithm.advantage": "diagnosed_envs:no_advantage", "train.steps": 4}
    run = train(quick, PICK | settings, out=tmp_path)
    assert list(run.metrics["diagnosis/no_advantage"]) == [0, 0, 1, 1]
    (message,) = caplog.messages
    assert "algorithm.advantage=diagnosed_envs:no_advantage" in message


@pytest.mark.slow
def test_skipped_updates_are_found(quick, tmp_path, caplog):
    settings = {"algorithm.max_update_kl": 1e-9, "algorithm.epochs": 4, "train.steps": 10}
    run = train(quick, settings, out=tmp_path)
    assert run.metrics["diagnosis/skipped_updates"].iloc[-1] == 1
    assert caplog.text.count("algorithm.max_update_kl skipped most updates of 'first' and 'second'") == 1


@pytest.mark.slow
def test_new_problems_that_look_alike_get_a_note_and_no_warning(quick, tmp_path, caplog):
    caplog.set_level(logging.INFO, "marl_llm")
    mazes = {"env.id": "plan_path", "train.episodes_per_step": 8, "eval.every": 2, "eval.episodes": 20}
    train(quick, mazes, out=tmp_path)
    assert "since their states are new" in caplog.text
    assert warnings_in(caplog) == []
