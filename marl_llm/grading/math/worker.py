"""Runs SymPy in worker processes, under a limit on CPU time.

A signal handler needs the main thread, and cannot interrupt a huge power. So the kernel ends the
whole worker when a task has used up its time.
"""

import atexit
import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable
from importlib.util import find_spec
from multiprocessing.connection import Connection
from subprocess import DEVNULL
from typing import Any

from marl_llm.errors import ScoringError
from marl_llm.grading.math.compare import Comparison
from marl_llm.sandbox.process import SLOTS
from marl_llm.utils.importing import require
from marl_llm.utils.process import WorkerProcess

_PARSER = "latex2sympy2_extended"
_READY = "ready"
_MEMORY_BYTES = 2**31
_idle: list[WorkerProcess] = []  # at most one for each slot


@functools.cache
def require_algebra() -> None:
    """Checks that the extra `math` is installed, with which the math grader compares formulas.

    Call it in an environment's constructor, so that this is refused before a model loads.

    Raises:
        InputError: it is not installed. The message says how to install it.
    """
    if find_spec(_PARSER) is None:  # it is slow to import, and only the workers use it
        require(_PARSER, "math")


@functools.lru_cache(maxsize=4096)
def ask_worker(seconds: float, task: str, *arguments: str | bool) -> Any:
    """Returns the result of one of the tasks of `serve`, or None if that takes over `seconds`."""
    with SLOTS:
        worker = _take_idle_worker() or _start_worker()
        with contextlib.ExitStack() as on_failure, contextlib.suppress(EOFError, ConnectionError):
            on_failure.callback(worker.end)
            worker.connection.send((seconds, task, arguments))
            result = worker.connection.recv()
            on_failure.pop_all()
            _idle.append(worker)
            return result
    # These two mean that the expression was too large or too deep, which is the reply's fault.
    if -worker.returncode in (signal.SIGPROF, signal.SIGSEGV):
        return None
    raise ScoringError(f"The math grader ended with status {worker.returncode}.")


def _take_idle_worker() -> WorkerProcess | None:
    with contextlib.suppress(IndexError):  # another thread may take the last one at any time
        while (worker := _idle.pop()).poll() is not None:
            worker.end()
        return worker
    return None


def _start_worker() -> WorkerProcess:
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    try:
        worker = WorkerProcess(f"{__name__}:serve", stdout=DEVNULL, stderr=DEVNULL, env=variables)
    except OSError as error:
        raise ScoringError(f"The math grader did not start ({error}).") from error
    try:
        status = worker.connection.recv()
    except EOFError:
        status = "its process was killed"
    if status != _READY:
        worker.end()
        raise ScoringError(f"The math grader did not start ({status}).")
    return worker


@atexit.register
def _stop_idle_workers() -> None:
    while _idle:
        _idle.pop().end()


# Two processes that shared a worker would read each other's verdicts.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def serve(connection: Connection) -> None:
    """Runs in the worker, and answers each request until the connection closes."""
    import resource  # Windows lacks it, and imports this module all the same

    try:
        tasks = _load_tasks()
    except Exception as error:
        connection.send(repr(error))
        return
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    connection.send(_READY)
    while True:
        seconds, task, arguments = connection.recv()
        signal.setitimer(signal.ITIMER_PROF, seconds)
        result = tasks[task](*arguments)
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.send(result)


def _load_tasks() -> dict[str, Callable[..., object]]:
    from marl_llm.grading.math.algebra import same_formula, value_key  # these import SymPy

    def equal(given: str, gold: str, as_text: bool = True) -> bool:
        return Comparison(same_formula, as_text).equal(given, gold)

    # This also loads the grammar and the simplifier, before any clock runs.
    if not equal(r"\frac{1}{2}(x+1)^{2}", "0.5x^{2}+x+0.5"):
        raise RuntimeError(f"the installed LaTeX parser misreads a formula; install {_PARSER} 1.11.0")
    return {"equal": equal, "value": value_key}
