"""The parent's end of one environment process: starts it, carries its calls, and notices its end."""

import atexit
import contextlib
import logging
import os
import re
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from marl_llm.env.game import EnvSpec, ReplyRequest, View
from marl_llm.env.isolation.child import DUMP_STACKS, ERRORS, HEARTBEATS, from_json
from marl_llm.env.isolation.guard import Failure, too_slow, users_line
from marl_llm.errors import InputError, TrainingError
from marl_llm.types import Event, Origin, Reward
from marl_llm.utils.process import ChildProcess

log = logging.getLogger("marl_llm")
_STDERR = 2
_START_SECONDS = 600  # at least, since a constructor may download its problems
_EXIT_SECONDS = 2
_BOOT = (
    "import sys; fds, sys.path[:], sys.argv[1:] = map(int, sys.argv[1:4]), sys.argv[4:], []; "
    "from marl_llm.env.isolation.child import main; main(*fds)"
)
_alive: "weakref.WeakSet[EnvProcess]" = weakref.WeakSet()


class ProcessLost(Failure):
    """The death or freeze of a process. Any of the calls that it was running may be the cause."""


class Exhausted(ProcessLost):
    """A lack of file handles, threads or memory. Earlier calls in the same process may have leaked them."""


@dataclass(frozen=True)
class ProcessSpec:
    """The settings of an environment process, fixed once so that a replacement equals the first."""

    job: bytes  # the pickled id, arguments and time limit
    timeout: float
    path: list[str] = field(default_factory=lambda: list(map(str, sys.path)))
    folder: str = field(default_factory=os.getcwd)
    # With one hash seed, sets keep their order when a game is replayed in another process.
    variables: dict[str, str] = field(default_factory=lambda: {"PYTHONHASHSEED": "0", **os.environ})


class EnvProcess:
    """One environment process. Two threads read and write its pipes, so it needs no event loop."""

    def __init__(self, spec: ProcessSpec, again: bool) -> None:
        self.env_spec: Future[EnvSpec] = Future()  # known once the environment is built
        self.usable = True  # takes new calls
        self._timeout = spec.timeout
        self._again = again
        self._outbox: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
        self._pending: dict[int, Future[View]] = {}
        self._lock = threading.Lock()
        self._lost: str | None = None
        self._stopping = False
        try:
            calls = self._start(spec)
        except OSError as error:
            raise TrainingError(f"The environment's process did not start: {error}") from error
        threading.Thread(target=self._write, args=(calls, spec.job), daemon=True).start()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        _alive.add(self)

    def send(self, *call: Any) -> None:
        """Queues a call. It never blocks, so a finalizer may use it."""
        self._outbox.put(call)

    def answer(self, number: int) -> Future[View]:
        """Returns the future view of the game `number`. Call it before that game's call is sent."""
        future: Future[View] = Future()
        future.set_running_or_notify_cancel()  # a caller that gives up cannot cancel it
        with self._lock:
            if self._lost is None:
                self._pending[number] = future
            else:
                future.set_exception(ProcessLost(self._lost))
        return future

    def stop(self) -> None:
        """Asks the process to close its environment. It is killed if that takes too long."""
        self.usable = False
        self._stopping = True
        self._outbox.put(None)

    def join(self) -> None:
        self._reader.join()

    def _start(self, spec: ProcessSpec) -> Connection:
        with contextlib.ExitStack() as kept, contextlib.ExitStack() as theirs:
            self._stacks = kept.enter_context(tempfile.TemporaryFile())
            their_calls, our_calls = os.pipe()
            theirs.callback(os.close, their_calls)
            calls = Connection(our_calls, readable=False)
            self._answers, their_answers = os.pipe()
            theirs.callback(os.close, their_answers)
            kept.callback(os.close, self._answers)
            descriptors = their_calls, their_answers, self._stacks.fileno()
            self._child = ChildProcess(
                [sys.executable, "-uP", "-c", _BOOT, *map(str, descriptors), *spec.path],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                pass_fds=descriptors,
                cwd=spec.folder,
                env=spec.variables,
            )
            self._cleanup = kept.pop_all()
        return calls

    def _write(self, calls: Connection, job: bytes) -> None:
        with calls, contextlib.suppress(OSError):
            calls.send_bytes(job)
            while True:
                batch = [self._outbox.get()]
                batch += [self._outbox.get() for _ in range(self._outbox.qsize())]
                if None in batch:
                    return
                calls.send(batch)

    def _read(self) -> None:
        cause = "Its process was stopped."
        try:
            for kind, *content in self._messages():
                self._take(kind, *content)
                with self._lock:
                    if not (self.usable or self._stopping or self._pending):
                        break  # retired, and its last call has ended
        except ProcessLost as error:
            cause = str(error)
        except InputError as error:
            cause = str(error)
            self.env_spec.set_exception(error)
        finally:
            self._end(cause)

    def _messages(self) -> Iterator[list[Any]]:
        # Time is counted in slices, so a job that was suspended is not taken for a frozen one.
        interval = min(self._timeout / HEARTBEATS, 0.5)
        silent = leaving = 0.0  # seconds since its last message, and since `stop`
        unread = bytearray()
        with selectors.DefaultSelector() as selector:
            selector.register(self._answers, selectors.EVENT_READ)
            while leaving < _EXIT_SECONDS:
                leaving += interval * self._stopping
                if selector.select(interval):
                    if not (chunk := os.read(self._answers, 2**16)):
                        raise ProcessLost(self._death())
                    silent = 0.0
                    unread += chunk
                    if b"\n" in chunk:
                        *lines, unread = unread.split(b"\n")
                        yield from map(from_json, lines)
                    continue
                if self._child.poll() is not None:  # something that it forked holds the pipe open
                    raise ProcessLost(self._death())
                silent += interval
                limit = self._timeout if self.env_spec.done() else max(self._timeout, _START_SECONDS)
                if silent > limit * (1 + 2 / HEARTBEATS):
                    self._child.send_signal(DUMP_STACKS)
                    self._wait()
                    raise ProcessLost(too_slow(limit) + self._place())

    def _take(self, kind: str, *content: Any) -> None:
        if kind == "ready":
            self.env_spec.set_result(EnvSpec(**content[0]))
        elif kind == "refused":
            raise InputError(content[0])
        elif kind == "log" and (self.env_spec.done() or not self._again):
            log.log(content[0], "%s", content[1])
        elif kind == "view":
            number, view = content
            self._pending.pop(number).set_result(_read_view(view))
        elif kind == "exhausted":
            self.usable = False
            self._pending.pop(content[0]).set_exception(Exhausted(content[1]))
        elif kind == "error":
            number, name, *arguments = content
            if name == "Hang":
                self.usable = False  # only killing the process ends that call
            self._pending.pop(number).set_exception(ERRORS[name](*arguments))

    def _wait(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS)
        return self._child.returncode

    def _death(self) -> str:
        status = self._wait() or 0
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else None
        return f"Its process {how or f'exited with status {status}'}.{self._place()}"

    def _place(self) -> str:
        """Reads faulthandler's dump, in which each thread's innermost frame comes first."""
        self._stacks.seek(0)
        others, _, current = self._stacks.read().decode(errors="replace").partition("Current thread")
        frames = re.findall(r'File "(.*)", line (\d+)', current + others)
        return users_line(
            traceback.StackSummary.from_list([(file, int(line), "", "") for file, line in reversed(frames)])
        )

    def _end(self, cause: str) -> None:
        self.stop()
        self._child.end()
        self._cleanup.close()
        with self._lock:
            self._lost = cause
            unanswered, self._pending = self._pending, {}
        futures: list[Future[Any]] = [self.env_spec, *unanswered.values()]
        for future in futures:
            if not future.done():
                future.set_exception(ProcessLost(cause))


def _read_view(fields: dict[str, Any]) -> View:
    """Restores the named tuples of a view, which JSON has made lists."""
    fields["rewards"] = {agent: Reward(*parts) for agent, parts in fields["rewards"].items()}
    fields["events"] = [Event(*parts) for parts in fields["events"]]
    fields["request"] = fields["request"] and ReplyRequest(*fields["request"])
    fields["origin"] = fields["origin"] and Origin(*fields["origin"])
    return View(**fields)


@atexit.register
def _close_all() -> None:
    for process in (processes := list(_alive)):
        process.stop()
    for process in processes:
        process.join()
