"""Starts and stops the processes that run SymPy, and hands each question to an idle one."""

import atexit
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from marl_llm.errors import ScoringError
from marl_llm.sandbox.process import SLOTS
from marl_llm.utils.process import ChildProcess

_idle: list[ChildProcess] = []  # at most one for each slot


@functools.lru_cache(maxsize=4096)
def ask_worker(seconds: float, task: str, *arguments: str | bool) -> Any:
    """Returns the result of one of the tasks of `worker.py`, or None if that takes over `seconds`."""
    with SLOTS:
        worker = _worker()
        answer = ""
        assert worker.stdin and worker.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([seconds, task, *arguments]), file=worker.stdin, flush=True)
            answer = worker.stdout.readline()
        finally:
            if answer:
                _idle.append(worker)
            else:
                _stop_worker(worker)
    # These two mean that the expression was too large or too deep, which is the reply's fault.
    if not answer and -worker.returncode not in (signal.SIGPROF, signal.SIGSEGV):
        raise ScoringError(f"The math grader ended with status {worker.returncode}.")
    return json.loads(answer) if answer else None


def _worker() -> ChildProcess:
    with contextlib.suppress(IndexError):
        while (worker := _idle.pop()).poll() is not None:
            _stop_worker(worker)
        return worker
    try:
        worker = ChildProcess(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
    except OSError as error:
        raise ScoringError(f"The math grader did not start ({error}).") from error
    assert worker.stdout
    if (line := worker.stdout.readline().strip()) != "ready":
        _stop_worker(worker)
        raise ScoringError(f"The math grader did not start ({line or 'its process was killed'}).")
    return worker


def _stop_worker(worker: ChildProcess) -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.end()


@atexit.register
def _stop_idle_workers() -> None:
    while _idle:
        _stop_worker(_idle.pop())


if hasattr(os, "register_at_fork"):  # two processes that shared a worker would read each other's verdicts
    os.register_at_fork(after_in_child=_idle.clear)
