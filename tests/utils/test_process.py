"""Children end with their parent, with all that they started."""

import contextlib
import subprocess
import sys
import time

import psutil
import pytest

from marl_llm.utils.process import ChildProcess, WorkerProcess

# The fork outlives the parent, and must not hide its death.
PARENT = """
import os, sys
from marl_llm.utils.process import ChildProcess

script = "trap 'touch warned' TERM; sleep 600 & echo $$ $!; while :; do sleep 0.1; done"
ChildProcess(["sh", "-c", script], int(sys.argv[1]), folders=["my files"])
if os.fork():
    print("forked", flush=True)
sys.stdin.read()
"""


def wait_for_end(processes):
    deadline = time.monotonic() + 60
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.02)


@pytest.mark.parametrize("grace", [0, 2])
def test_a_killed_parent_leaves_nothing(tmp_path, grace):
    (tmp_path / "my files").mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PARENT, str(grace)], cwd=tmp_path, **pipes) as parent:
        words = (parent.stdout.readline() + parent.stdout.readline()).replace("forked", "").split()
        started = [psutil.Process(int(pid)) for pid in words]
        parent.kill()
        wait_for_end(started)
    assert len(started) == 2
    assert [path.name for path in tmp_path.iterdir()] == (["warned"] if grace else [])


def test_end_kills_grandchildren_and_may_be_repeated():
    with ChildProcess(["sh", "-c", "sleep 600 & echo $!; wait"], stdout=subprocess.PIPE) as child:
        grandchild = psutil.Process(int(child.stdout.readline()))
        child.end()
        child.end()
    wait_for_end([grandchild])


def test_a_program_that_does_not_start_leaves_no_process(tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(FileNotFoundError):
        ChildProcess([tmp_path / "missing"])
    assert set(psutil.Process().children()) <= before


CLEANING = """
import sys
from marl_llm.utils.process import if_killed

with if_killed("touch", "cleaned up"):
    print("inside", flush=True)
    sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.parametrize("killed", [True, False])
def test_a_command_runs_only_if_the_process_is_killed(tmp_path, killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", CLEANING], cwd=tmp_path, **pipes) as parent:
        parent.stdout.readline()
        supervisors = psutil.Process(parent.pid).children()
        if killed:
            parent.kill()
    wait_for_end(supervisors)
    assert (tmp_path / "cleaned up").exists() == killed


@pytest.mark.slow
def test_a_worker_imports_from_our_path_and_answers(tmp_path, monkeypatch):
    (tmp_path / "doubling.py").write_text("def serve(parent):\n    parent.send(2 * parent.recv())\n")
    monkeypatch.syspath_prepend(tmp_path)
    worker = WorkerProcess("doubling:serve")
    worker.connection.send(21)
    assert worker.connection.recv() == 42
    with pytest.raises(EOFError):
        worker.connection.recv()
    worker.end()
    assert worker.connection.closed
