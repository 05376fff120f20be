"""An environment that breaks costs that episode only."""

import asyncio
import contextlib
import json
import re
import time
from pathlib import Path

import pytest
from scripted import ScriptedSampler, rollout

from marl_llm import InputError, TrainingError, evaluate, train
from marl_llm.config.schema import EnvSettings
from marl_llm.env import replay
from marl_llm.env.isolation.environment import start_environment
from marl_llm.monitoring.alerts import FailureLimit
from marl_llm.monitoring.metrics import outcome_metrics
from marl_llm.types import Episode

slow = pytest.mark.slow


def play(kind, isolation="thread", timeout=60, script=None, options=None, **args):
    """Seeds 1 to 7, of which 4 is the faulty one."""

    async def main():
        coroutine, algorithm = rollout(environment, sampler, range(1, 8), **options or {})
        try:
            episodes = await coroutine
        finally:
            assert asyncio.all_tasks() == {asyncio.current_task()}
        for candidate, advantage in algorithm.advantages(episodes).items():
            candidate.advantage = advantage
        return episodes

    settings = EnvSettings(id=f"failing_envs:{kind}", args=args, isolation=isolation, step_timeout=timeout)
    sampler = ScriptedSampler(script or (lambda prompt, place: "1a2b"[place]))
    with contextlib.closing(start_environment(settings)) as environment:
        return asyncio.run(main())


def content(episodes):
    return [
        [(d.prompt, c.completion, c.reward, c.advantage) for d in episode.decisions for c in d.candidates]
        for episode in episodes
    ]


def line_named_in(failure):
    file, number = re.search(r"See (.*), line (\d+)\.", failure).groups()
    return Path(file).read_text().splitlines()[int(number) - 1]


def cause_of(episode):
    crash = episode.trajectories and episode.trajectories[0].crash
    return crash.message if crash else episode.failure


def assert_only_seed_4_breaks(episodes, healthy, after_a_reply=True):
    assert [episode.seed for episode in episodes if cause_of(episode)] == [4]
    assert content(episodes[:3] + episodes[4:]) == content(healthy[:3] + healthy[4:])
    metrics = outcome_metrics(episodes)
    assert (metrics["crashes"] > 0, metrics["failures"]) == (after_a_reply, not after_a_reply)
    assert not any(play.success for play in episodes[3].trajectories)


@pytest.mark.parametrize(
    ("kind", "where", "fault", "isolation", "cause", "line"),
    [
        ("Flaky", "start", "raise", "thread", "KeyError: 'boom'", "boom"),
        ("Flaky", "start", "scoring", "thread", "the judge is down", "raise error"),
        ("Flaky", "prompt", "raise", "thread", "KeyError", "boom"),
        ("Flaky", "advance", "sys.exit", "thread", "SystemExit: 3", "sys.exit"),
        ("AsyncFlaky", "advance", "cancel", "thread", "CancelledError", "raise error"),
        ("PlainFlaky", "reset", "raise", "thread", "KeyError", "boom"),
        ("PlainFlaky", "step", "raise", "thread", "KeyError", "boom"),
        ("Flaky", "prompt", "sleep", "thread", "No answer in 0.5 s", "time.sleep"),
        ("AsyncFlaky", "", "await", "thread", "No answer", "asyncio.sleep"),
        ("PlainFlaky", "reset", "sleep", "thread", "No answer", "time.sleep"),
        ("Flaky", "advance", "raise", "process", "KeyError: 'boom'", "boom"),
        ("Flaky", "advance", "regex", "process", "No answer in 0.5 s", "re.match"),
        pytest.param("Flaky", "advance", "sleep", "process", "No answer", "time.sleep", marks=slow),
        pytest.param("AsyncFlaky", "advance", "sleep", "process", "No answer", "time.sleep", marks=slow),
        pytest.param("PlainFlaky", "reset", "regex", "process", "No answer", "re.match", marks=slow),
        pytest.param("PlainFlaky", "step", "segfault", "process", "signal 11", "string_at", marks=slow),
        pytest.param("Flaky", "advance", "exit", "process", "exited with status 7", None, marks=slow),
    ],
)
@pytest.mark.slow
def test_a_fault_costs_its_own_episode_and_is_located(kind, where, fault, isolation, cause, line):
    timeout = 0.5 if "No answer" in cause else 60
    episodes = play(kind, isolation, timeout, where=where, fault=fault)
    assert_only_seed_4_breaks(episodes, play(kind, where="nowhere"), where not in ("start", "reset"))
    assert cause in cause_of(episodes[3])
    assert line is None or line in line_named_in(cause_of(episodes[3]))


@pytest.mark.parametrize("name", ["at_grpo", "grpo", "magrpo"])
@pytest.mark.parametrize("stage", [{}, {"max_episodes": 2}, {"max_episodes": 2, "lockstep": False}])
def test_every_strategy_winds_a_crashed_episode_down(name, stage):
    options = {"name": name, "rollout_options": stage, "lookahead": "episode", "group_size": 2}
    assert_only_seed_4_breaks(play("Flaky", options=options), play("Flaky", options=options, where="nowhere"))


def test_instances_that_share_a_thread_with_a_hang_move_away(monkeypatch):
    monkeypatch.setattr(replay, "_THREADS", 2)
    options = {"group_size": 2, "lookahead": "none"}
    episodes = play("PlainFlaky", timeout=0.5, fault="sleep", options=options)
    assert_only_seed_4_breaks(episodes, play("PlainFlaky", where="nowhere", options=options))


@pytest.mark.parametrize("isolation", ["thread", pytest.param("process", marks=slow)])
def test_a_broken_contract_stops_at_once_and_a_broken_grader_costs_a_play(isolation):
    with pytest.raises(InputError, match="a broken contract") as raised:
        play("Flaky", isolation, fault="input")
    assert "seed 4" in raised.value.__notes__[0]
    metrics = outcome_metrics(play("Flaky", isolation, fault="scoring"))
    assert (metrics["failures"], metrics["unscored"]) == (0, 1)


@slow
def test_a_reply_that_kills_the_process_takes_no_sibling_with_it():
    def script(prompt, place):
        return ("exit", "one", "segfault", "two")[place]

    settings = EnvSettings(id="failing_envs:Witness", isolation="process", max_turns=1)
    with contextlib.closing(start_environment(settings)) as environment:
        (episode,) = asyncio.run(rollout(environment, ScriptedSampler(script))[0])
    assert [bool(reply.crash) for reply in episode.decisions[0].candidates] == [True, False, True, False]


@slow
def test_a_busy_sampler_does_not_use_up_a_processs_time():
    def script(prompt, place):
        time.sleep(1.5 * (prompt.endswith("second hears tr71</s>a:") and place == 0))
        slept.append(prompt.endswith("second hears tr71</s>a:"))
        return "1"

    slept = []
    assert not any(cause_of(episode) for episode in play("Flaky", "process", 0.5, script, where="nowhere"))
    assert any(slept)


def stops_after(share, *batches):
    """The number of batches that the limit lets pass. An x is a failure."""
    limit = FailureLimit(share)
    for count, batch in enumerate(batches):
        try:
            limit.check([Episode(0, "train", [], [], failure="Why." if c == "x" else None) for c in batch])
        except TrainingError:
            return count
    return None


def test_the_limit_on_failures():
    assert stops_after(0.5, "x", "x", ".", *"x." * 200) == 9  # 6 of the first 10
    assert stops_after(0.5, "x", *".x.." * 100) is None
    assert stops_after(0.5, "xx", "xx") == 1
    assert stops_after(0.5, "." * 500, *"x" * 100) == 51
    assert stops_after(0.5, "x" * 201 + "." * 200) == 0
    assert stops_after(0, "." * 500, ".x") == 1
    assert stops_after(1, "x" * 200) is None


def flaky(quick, **args):
    return quick | {"env": {"id": "failing_envs:Flaky", "args": args, "isolation": "thread"}}


@pytest.mark.parametrize("algorithm", ["at_grpo", "marft"])
def test_a_run_counts_logs_and_leaves_out_failures(quick, tmp_path, caplog, command, algorithm):
    overrides = ["train.episodes_per_step=1", "train.steps=4", "eval.every=4", "eval.episodes=8"]
    run = train(flaky(quick, where="start"), [*overrides, f"algorithm.name={algorithm}"], out=tmp_path)
    metrics = run.metrics
    assert (metrics["train/failures"].sum(), metrics["eval/failures"].iloc[-1]) == (1, 2)
    assert list(metrics["train/success_rate"].isna()) == list(metrics["train/failures"] == 1)
    (seed,) = re.findall(r"left out, since .* train problem with seed (\d+): KeyError", caplog.text)
    assert int(seed) % 4 == 0 and sorted(set(run.rollouts()["seed"] % 4)) == [1, 2, 3]
    result = json.loads(command("eval", tmp_path, "--json")[1])
    assert (result["episodes"], result["failures"]) == (6, 2)
    with pytest.raises(
        TrainingError, match=r"2 of the last 8 .*max_failures=0\.1.*KeyError.*failing_envs\.py"
    ):
        evaluate(run, ["env.max_failures=0.1"])


def test_a_run_stops_when_its_environment_mostly_fails(quick, tmp_path):
    with pytest.raises(TrainingError, match=r"(?s)whatever the reply.*seed \d+: KeyError.*in advance\n"):
        train(flaky(quick, every=1), ["train.steps=3"], out=tmp_path / "steps")
    with pytest.raises(TrainingError, match=r"could not begin a train problem.*KeyError"):
        train(flaky(quick, every=1, where="start"), out=tmp_path / "resets")
    assert not (tmp_path / "resets").exists()


def test_a_process_and_threads_give_the_same_run(quick, tmp_path):
    def run(isolation):
        folder = tmp_path / isolation
        metrics = train(flaky(quick), [f"env.isolation={isolation}", "eval.every=2"], out=folder).metrics
        files = [*folder.glob("adapters/*/*.safetensors"), *folder.glob("rollouts/*")]
        assert len(files) == 4 and metrics["train/crashes"].sum() > 0
        return metrics.filter(regex="^(?!time/)").to_csv(), [path.read_bytes() for path in sorted(files)]

    assert run("process") == run("thread")
