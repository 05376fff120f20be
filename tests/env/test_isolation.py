"""The child process: what it is given, what it gives back, and that it never stays behind."""

import asyncio
import contextlib
import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from marl_llm import InputError, ScoringError
from marl_llm.config.schema import EnvSettings
from marl_llm.env.isolation.environment import start_environment
from marl_llm.env.isolation.guard import Failure, GuardedEnvironment
from marl_llm.utils.aio import in_thread, run_sync


def witness(isolation="auto", step_timeout=600, **args):
    return start_environment(
        EnvSettings(id="failing_envs:Witness", args=args, isolation=isolation, step_timeout=step_timeout)
    )


def step(game, reply=""):
    return run_sync(game.step(reply))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture(autouse=True)
def nothing_stays_behind():
    before = set(psutil.Process().children())
    yield
    gc.collect()
    eventually(lambda: set(psutil.Process().children()) <= before)


def test_games_live_in_a_light_process_and_are_freed(tmp_path, capfd):
    environment = witness(log=tmp_path / "log")
    assert (environment.roles, environment.problem_count("test"), environment.problem_count("train")) == (
        ["a"],
        5,
        None,
    )
    start = run_sync(environment.begin(0, "train"))
    forks = [step(start) for _ in range(20)]
    assert forks[-1].view.info["states"] == 20
    assert forks[-1].view.info["pid"] != os.getpid() and not forks[-1].view.info["torch"]
    del forks
    assert run_sync(in_thread(step, start)).view.info["states"] == 1, "asked from another thread and loop"
    environment.close()
    assert (tmp_path / "log").read_text() == "closed"
    assert capfd.readouterr() == ("", "built\n")


def test_a_killed_process_costs_nothing_and_a_dropped_environment_ends_its_own():
    game = step(run_sync(witness().begin(0, "train")))
    first = psutil.Process(int(game.view.info["pid"]))
    first.kill()
    eventually(lambda: not first.is_running())
    assert step(game).view.info["pid"] != first.pid


@pytest.mark.slow
def test_a_game_that_comes_out_otherwise_is_not_played_on():
    game = step(run_sync(witness(steady=False).begin(0, "train")))
    os.kill(int(game.view.info["pid"]), signal.SIGKILL)
    with pytest.raises(ScoringError, match="same seed and replies gave other prompts"):
        step(game)


@pytest.mark.slow
def test_a_hang_ends_with_all_that_it_started():
    async def hang_and_list(game):
        call = asyncio.create_task(game.step("subprocess"))
        child = psutil.Process(int(game.view.info["pid"]))
        await in_thread(eventually, child.children)
        started = [child, *child.children()]
        with pytest.raises(Failure, match="No answer in 2 s"):
            await call
        return started

    game = step(run_sync(witness(step_timeout=2).begin(0, "train")))
    started = run_sync(hang_and_list(game))
    eventually(lambda: not any(map(running, started)))
    assert step(game).view.prompts


def test_what_a_process_cannot_be_given_runs_on_threads_or_is_refused():
    assert isinstance(witness(anything=lambda: 0), GuardedEnvironment)
    with pytest.raises(InputError, match=r"env\.args cannot be sent"):
        witness("process", anything=lambda: 0)
    with pytest.raises(InputError, match="Move it to a file"):
        start_environment(EnvSettings(id="__main__:Mine", isolation="process"))


@pytest.mark.parametrize("isolation", [pytest.param("auto", marks=pytest.mark.slow), "process"])
def test_a_wrong_argument_is_named(isolation):
    with pytest.raises(InputError, match=r"env\.args\.logg.*Did you mean 'log'"):
        witness(isolation, logg=1)


@pytest.mark.slow
def test_the_warnings_of_problem_files_reach_the_parent(tmp_path, caplog):
    rows = "".join(f"What is {n} é {n}?,{2 * n}\n" for n in range(30))
    (tmp_path / "sums.csv").write_bytes(f"question,answer\n{rows}".encode() + b"No answer?,\n")
    settings = EnvSettings(id="workflow", args={"problems": str(tmp_path / "sums.csv")}, isolation="process")
    start_environment(settings).close()
    assert caplog.text.count("left out 1 of 31 rows") == 1


SCRIPT = """
import signal, sys
from marl_llm.env.isolation.environment import start_environment
from marl_llm.config.schema import EnvSettings
from marl_llm.utils.aio import run_sync

signal.signal(signal.SIGINT, lambda *_: None)
environment = start_environment(EnvSettings(id="failing_envs:Witness", args={"log": "log"}))
game = run_sync(environment.begin(0, "train"))
for reply in sys.stdin:
    print(run_sync(game.step(reply.strip())).view.info["pid"], flush=True)
"""


@pytest.mark.parametrize("end", ["kill", pytest.param("exit", marks=pytest.mark.slow)])
def test_it_ignores_ctrl_c_and_ends_with_a_script_that_has_no_main_guard(tmp_path, end):
    def ask(reply):
        print(reply, file=parent.stdin, flush=True)

    (tmp_path / "script.py").write_text(SCRIPT)
    here = Path(__file__).parent
    with subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": f"{here}:{here.parent}"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:
        ask("")
        first = parent.stdout.readline()
        os.killpg(parent.pid, signal.SIGINT)
        ask("")
        assert parent.stdout.readline() == first != ""
        started = psutil.Process(parent.pid).children(recursive=True)
        if end == "kill":
            ask("regex")
            eventually(lambda: (tmp_path / "log").read_text() == "regex")
            parent.kill()
    eventually(lambda: not any(map(running, started)))
    assert (tmp_path / "log").read_text() == ("regex" if end == "kill" else "closed")
