"""The environment `verifiers`, with the real library. Run it with `scripts/test-verifiers`."""

import asyncio
import contextlib
import os
import socket
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from finished_runs import adapters, learned
from forcing import force
from scripted import ScriptedSampler, in_order, play

from marl_llm import InputError, evaluate, load_config, make_env, train
from marl_llm.config.schema import EnvSettings
from marl_llm.env.isolation.environment import start_environment
from marl_llm.errors import WITHHELD
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.team_folder import redact

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("verifiers"), reason="see scripts/test-verifiers"),
]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Stops, and fails on, any look-up of another host or connection to one in this process."""
    outside = []

    def guard(call, host_of):
        def guarded(*arguments, **options):
            if (host := host_of(*arguments)) not in ("127.0.0.1", b"127.0.0.1"):
                outside.append(host)
                raise OSError("offline")
            return call(*arguments, **options)

        return guarded

    monkeypatch.setattr(socket, "getaddrinfo", guard(socket.getaddrinfo, lambda host, *_: host))
    monkeypatch.setattr(socket.socket, "connect", guard(socket.socket.connect, lambda _, to: to[0]))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)  # for a tool server
    yield
    assert not outside


def configured(quick, taskset="vf-sums", **args):
    return quick | {"env": {"id": "verifiers", "args": {"taskset": taskset, **args}, "isolation": "thread"}}


def played(script, scoring="number", options=None, isolation="thread", **settings):
    options = {"taskset": {"task": {"scoring": scoring}}} | (options or {})
    env = EnvSettings(id="verifiers", args={"taskset": "vf-sums", "options": options}, isolation=isolation)
    with contextlib.closing(start_environment(env)) as environment:
        settings = {"name": "grpo", "group_size": 1, "divide_by_std": False} | settings
        return play(environment, script, **settings)[0]


def test_the_librarys_own_hangman_trains_with_one_taskset(quick, tmp_path, monkeypatch):
    import nltk

    words = tmp_path / "corpora" / "words"  # in place of the list that the taskset would download
    words.mkdir(parents=True)
    (words / "en-basic").write_text("tea\neat\nbe\nbeat\n")
    monkeypatch.setattr(nltk, "download", lambda *_, **__: True)
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    force(monkeypatch, lambda prompt, seed: f"[{'abet'[seed % 4]}]")
    config = configured(quick, "textarena", options={"taskset": {"game": "Hangman-v0"}}, max_tasks=100)
    settings = {"train.steps": 1, "train.episodes_per_step": 2, "model.context": 2048}
    run = train(config, settings | {"sampling.max_new_tokens": 5}, out=tmp_path / "run")
    assert learned(run) == {"player"} and run.metrics["logprob_gap"].max() < 1e-3
    replies = run.rollouts()
    assert replies["prompt"].str.contains("You are playing Hangman").all() and replies["turn"].max() >= 2
    assert {1} < set(replies["team_reward"]) <= {0, 1 / 4, 1 / 3, 1 / 2, 2 / 3, 3 / 4, 1}


@pytest.mark.parametrize("algorithm", ["auto", "at_grpo"])
def test_each_agent_of_a_game_gets_an_adapter(quick, tmp_path, algorithm):
    config = configured(quick, options={"id": "vf-duel"})
    before = set(psutil.Process().children())
    run = train(config, {"algorithm.name": algorithm}, out=tmp_path)
    assert learned(run) == {"left", "right"} and RunFolder(run.path).is_game()
    assert run.metrics["logprob_gap"].max() < 1e-4 and not run.metrics["train/crashes"].any()
    assert set(psutil.Process().children()) <= before


def test_payoffs_are_the_librarys():
    (trajectory,) = played(in_order("5", "2"), options={"id": "vf-duel"}).trajectories
    assert trajectory.rewards == {"left": (3, 0), "right": (-3, 0)}


def test_each_attempt_of_best_of_n_keeps_its_own_reward():
    (trajectory,) = played(in_order("1", "2", "6"), options={"id": "best-of-n", "n": 3}).trajectories
    assert [reply.reward for _, reply in trajectory.moves] == [(3, -2), (3, -1), (3, 3)]


def test_a_simulated_user_stays_frozen_and_the_run_resumes(quick, tmp_path):
    config = configured(quick, options={"id": "user-sim", "user": {"max_turns": 2}})
    settings = {"model.context": 2000, "train.episodes_per_step": 2}
    whole = train(config, settings, out=tmp_path / "whole")
    assert set(adapters(whole)) == learned(whole) == {"assistant"} and not RunFolder(whole.path).is_game()
    assert set(whole.rollouts()["role"]) == {"assistant", "user"}
    train(config, settings | {"train.steps": 1}, out=tmp_path / "part")
    assert adapters(train(config, settings, out=tmp_path / "part", resume=True)) == adapters(whole)
    assert evaluate(whole.path, {"eval.episodes": 2})["episodes"] == 2


def test_the_agent_has_the_tasksets_tools_and_no_shell():
    call = '<tool_call>{"name": "sums_add", "arguments": {"a": 2, "b": 3}}</tool_call>'
    options = {"taskset": {"tools": {}, "task": {"scoring": "number"}}}
    before = set(psutil.Process().children())
    episode = played(in_order(call, "5"), options=options, max_new_tokens=99)
    first, second = episode.decisions
    assert "sums_add" in first.prompt and "bash" not in first.prompt and "It is 5." in second.prompt
    assert episode.trajectories[0].rewards["agent"].team == 5
    assert set(psutil.Process().children()) <= before


def test_math_verify_has_the_main_thread_that_it_needs():
    assert played(lambda *_: "", "math", isolation="process").trajectories[0].success


def test_waiting_for_the_sampler_is_not_the_agents_time():
    class Slow(ScriptedSampler):
        async def sample(self, request):
            await asyncio.sleep(0.5)
            return await super().sample(request)

    assert played(Slow(lambda *_: "1")).trajectories[0].success


def test_a_reward_that_raises_is_a_failure():
    (trajectory,) = played(lambda *_: "junk").trajectories
    assert trajectory.ending == "crashed" and "could not convert string" in trajectory.crash.message


def test_the_default_judge_reaches_no_host_and_leaves_the_play_unscored():
    assert played(lambda *_: "1", "judge").trajectories[0].ending == "unscored"


@pytest.mark.parametrize(
    ("scoring", "options"),
    [
        ("command", {}),
        ("number", {"agent": {"harness": {"id": "bash"}}}),
        ("number", {"id": "vf-duel", "right": {"harness": {"id": "bash"}}, "left": {"max_turns": 1}}),
    ],
)
def test_no_command_runs_unless_the_user_names_a_runtime(scoring, options, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))  # so that even a fault here could install nothing
    with pytest.raises(InputError, match="needs a place to run commands"):
        played(lambda *_: "1", scoring, options)


def test_a_runtime_that_the_user_names_runs_the_tasks_commands():
    episode = played(lambda *_: "1", "command", {"agent": {"runtime": {"type": "subprocess"}}})
    assert episode.trajectories[0].success


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"taskset": "no-such-tasks"}, "env.args.taskset: .*must already be installed"),
        ({"options": {"agnet": {}}}, "agnet"),
        ({"options": {"taskset": 3}}, "taskset"),
        ({"options": {"agent": {"model": "big"}}}, "roles.agent.model"),
        ({"options": {"agent": {"runtime": {"type": "prime"}}}}, "on this machine"),
        ({"options": {"interception": {"type": "static"}}}, "leave out interception"),
        ({"options": {"taskset": {"task": {"judges": [{"id": "reference"}]}}}}, "judges.0 is a judge"),
    ],
)
def test_bad_arguments(args, message):
    with pytest.raises(InputError, match=message):
        make_env("verifiers", **{"taskset": "vf-sums"} | args)


@pytest.mark.parametrize(("most", "questions"), [(None, 60), (3, 3)])
def test_no_question_is_in_two_splits(most, questions):
    with contextlib.closing(make_env("verifiers", taskset="vf-sums", max_tasks=most)) as environment:
        splits = [{task.data.prompt for task in tasks} for tasks in environment._tasks.values()]
    assert all(splits) and sum(map(len, splits)) == questions


def test_an_exported_team_names_no_module(quick):
    config = load_config(configured(quick, options={"id": "anything"}))
    assert redact(config).env.args == {"taskset": WITHHELD, "options": WITHHELD}
