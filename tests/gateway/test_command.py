"""`env.args.command`, with programs in Bash against the real gateway."""

import asyncio
import contextlib
import datetime
import json
import os
import shutil
import sys
import time
from pathlib import Path

import psutil
import pytest
from finished_runs import adapters, learned
from scripted import play

from marl_llm import InputError, evaluate, load_config, sweep, train
from marl_llm.cluster.file_bundle import FileBundle
from marl_llm.config.tagged import with_absolute_paths
from marl_llm.env.isolation.guard import GuardedEnvironment
from marl_llm.errors import WITHHELD
from marl_llm.gateway.command import Command
from marl_llm.gateway.program import Program
from marl_llm.runs.team_folder import redact

RELAY = Path(__file__).with_name("relay.sh")
ROLES = ["first", "second"]
ASKING = RELAY.read_text().partition("read -r problem")[0]  # defines `ask`


def configured(quick, *command):
    args = {"command": list(map(str, command)), "roles": ROLES}
    return quick | {"env": {"id": "program", "args": args, "isolation": "thread"}}


def played(script, timeout=30, seeds=(0,), at_once=None, **settings):
    program = Program(command=["bash", "-c", ASKING + script], roles=ROLES, at_once=at_once)
    with contextlib.closing(program):
        settings = {"name": "grpo", "group_size": 1} | settings
        return play(GuardedEnvironment(program, timeout), lambda *_: "ok", seeds=seeds, **settings)


def assert_ended(pid_file):
    def is_running(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    pids = list(map(int, pid_file.read_text().split()))
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert pids and not any(map(is_running, pids))


@pytest.mark.parametrize(
    "name",
    ["auto", *(pytest.param(name, marks=pytest.mark.slow) for name in ("at_grpo", "magrpo", "marft"))],
)
def test_each_way_of_playing_trains_a_command(quick, tmp_path, name):
    settings = {"algorithm.name": name, "train.steps": 1}
    run = train(configured(quick, "bash", RELAY), settings, out=tmp_path)
    assert learned(run) == set(ROLES) and not run.metrics[["train/failures", "train/crashes"]].any(axis=None)
    assert run.metrics.filter(like="logprob_gap").max().max() < 1e-4


@pytest.mark.slow
def test_a_run_resumes_and_is_tested_from_another_folder(quick, tmp_path, monkeypatch, command):
    script = Path(shutil.copy(RELAY, tmp_path))
    monkeypatch.chdir(tmp_path)
    config = configured(quick, "bash", "relay.sh")
    whole = train(config, {"env.isolation": "process"}, out=tmp_path / "whole")
    part = train(config, {"train.steps": 1}, out=tmp_path / "part")
    report = command("check-env", "program", "command=[./relay.sh]", "roles=[first, second]")[1]
    assert "Junk replies succeed" in report  # half of them do
    monkeypatch.chdir(whole.path)
    train(part.path / "config.yaml", {"train.steps": 2}, out=part.path, resume=True)
    assert adapters(part.path) == adapters(whole)
    assert evaluate(part.path)["episodes"] == 6
    script.write_text(script.read_text() + "echo 1\n")
    with pytest.raises(InputError, match=r"env\.args\.command"):
        train(part.path / "config.yaml", {"train.steps": 3}, out=part.path, resume=True)


@pytest.mark.slow
def test_a_sweep_runs_a_command(quick, tmp_path, monkeypatch):
    monkeypatch.chdir(RELAY.parent)
    file = {"base": configured(quick, "./relay.sh"), "seeds": [0], "variants": {"a": {"train.steps": 1}}}
    sweep(file, out=tmp_path)
    (run,) = tmp_path.glob("a/*/adapters")
    assert learned(run.parent) == set(ROLES)


def test_it_gets_the_problem_in_strict_json_and_the_gateway_in_variables(monkeypatch):
    monkeypatch.setenv("OPENAI_API_BASE", "the user's own")
    problem = {"text": "é\u2028\n", "bytes": b"\xff", "day": datetime.date(2020, 1, 2), "gap": float("nan")}
    script = 'echo "[$(cat), \\"$OPENAI_BASE_URL $OPENAI_API_BASE $OPENAI_API_KEY\\"]"; echo'
    given, variables = asyncio.run(Command(["bash", "-c", script])(problem, "url", "key"))
    assert given == {"text": "é\u2028\n", "bytes": "/w==", "day": "2020-01-02", "gap": None}
    assert variables == "url url key"


def test_large_input_and_output_block_nothing():
    script = "yes | head -c 3000000; yes | head -c 3000000 >&2; echo 0.5"
    assert asyncio.run(Command(["sh", "-c", script])("x" * 3_000_000, "url", "key")) == 0.5


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo 1; echo 'No such key' >&2; exit 3", "status 3. Its standard error ends with: No such key"),
        ("kill -9 $$", "signal 9"),
        ("echo 1; echo Done", "last line of output is 'Done'"),
        ("true", "last line of output is missing"),
        ("echo NaN", "returned nan"),
        ("echo '\"1\"'", "returned '1'"),
    ],
)
def test_a_crash_or_a_missing_reward_is_a_failure(script, message):
    (trajectory,) = played(f"ask first Go; {script}")[0].trajectories
    assert trajectory.ending == "crashed" and message in trajectory.crash.message


def test_one_exit_status_leaves_the_play_out():
    (episode,) = played("ask first Go; echo 'The judge is down' >&2; exit 75")
    assert episode.trajectories[0].ending == "unscored" and "The judge is down" in episode.scoring_error


def test_a_command_rewards_a_call():
    script = """ask first Go; [[ $response =~ \\"id\\":\\ ?(\\"[^\\"]*\\") ]]; id=${BASH_REMATCH[1]}
        ask first Again; echo '{"team": 0.5, "calls": {'$id': 2}, "success": true}'"""
    (trajectory,) = played(script)[0].trajectories
    assert [reply.reward for _, reply in trajectory.moves] == [(0.5, 2), (0.5, 0)] and trajectory.success


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        ("ask first Go; echo 1", "terminated"),
        ("set -m; sleep 60 & echo $! >>PIDS; ask first Go; wait", "crashed"),  # in a group of its own
        ("while true; do ask first Go; done", "turn_limit"),
    ],
)
def test_no_process_outlives_its_play(tmp_path, script, ending):
    script = f"sleep 60 & echo $$ $! >>PIDS; {script}".replace("PIDS", str(tmp_path / "pids"))
    (episode,) = played(script, timeout=1.5 if ending == "crashed" else 30, limits={"max_turns": 2})
    (trajectory,) = episode.trajectories
    assert trajectory.ending == ending
    assert ending != "crashed" or "step_timeout" in trajectory.crash.message
    assert_ended(tmp_path / "pids")


def test_only_so_many_problems_are_played_at_once(tmp_path):
    log = tmp_path / "log"
    played(f"echo 1 >>{log}; ask first Go; echo -1 >>{log}; echo 0", seeds=range(6), at_once=2)
    changes = list(map(int, log.read_text().split()))
    assert max(sum(changes[:end]) for end in range(len(changes))) == 2


@pytest.mark.slow
def test_a_command_that_does_not_repeat_itself_cannot_be_forked():
    script = 'ask first "Process $$"; ask second Go; echo 1'
    with pytest.raises(InputError, match="does not repeat itself"):
        played(script, name="at_grpo", group_size=2)


def test_a_node_without_the_program_gets_it_but_not_its_interpreter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("agent.sh").write_text('#!/bin/sh\n. "$(dirname "$0")/helper.sh"')
    Path("agent.sh").chmod(0o755)
    Path("helper.sh").write_text("echo 7")
    Path("test").touch()
    words = ["./agent.sh", "test"]
    config = with_absolute_paths(load_config(configured({}, *words)))
    assert config.env.args["command"] == [str(tmp_path / "agent.sh"), "test"]
    packed = FileBundle.pack(config, {}, {})
    os.remove("agent.sh")
    os.remove("helper.sh")
    moved, _, _, scratch = packed.unpack()
    with scratch:
        assert asyncio.run(Command(moved.env.args["command"])({}, "url", "key")) == 7
    assert not FileBundle.pack(load_config(configured({}, sys.executable, "-V")), {}, {}).files


def test_an_exported_team_brings_no_command():
    config = redact(load_config(configured({}, "touch", "proof")))
    assert config.env.args == {"command": WITHHELD, "roles": ROLES}
    assert "proof" not in json.dumps(config.model_dump())
