"""Runs an environment's games in a child process, so that a crash or a hang costs one play.

This is the parent's side. `child.py` is the program of that process.
"""

import asyncio
import atexit
import base64
import contextlib
import itertools
import json
import logging
import os
import pickle
import re
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from marl_llm.config.schema import EnvSettings
from marl_llm.env.game import Environment, EnvSpec, Reply, ReplyRequest, View
from marl_llm.env.isolation.child import CHAT_KEY, DUMP_STACKS, ERRORS, FORMAT_KEY, HEARTBEATS, PICTURE_KEY
from marl_llm.env.isolation.guard import Failure, GuardedEnvironment, Hang, too_slow, users_line
from marl_llm.env.pictures import known_picture
from marl_llm.env.registry import open_environment
from marl_llm.env.splits import reading_as
from marl_llm.errors import InputError, TrainingError
from marl_llm.types import Chat, Event, Format, Origin, Reward, Split
from marl_llm.utils.aio import ResourcePool
from marl_llm.utils.process import ChildProcess

log = logging.getLogger("marl_llm")
_RETRY_PROCESSES = 4
_numbers = itertools.count()
_STDERR = 2
_START_SECONDS = 600  # at least, since a constructor may download its problems
_EXIT_SECONDS = 2
_BOOT = (
    "import sys; fds, sys.path[:], sys.argv[1:] = map(int, sys.argv[1:4]), sys.argv[4:], []; "
    "from marl_llm.env.isolation.child import main; main(*fds)"
)
_alive: "weakref.WeakSet[EnvProcess]" = weakref.WeakSet()


def start_environment(settings: EnvSettings) -> Environment:
    """Opens the environment for a run, in a child process or on threads. Close it after use.

    A reset or step that breaks or hangs raises `Failure`.
    """
    refusal = None
    if settings.isolation != "thread":
        try:
            return ProcessEnvironment(_spec(settings))
        except InputError as error:
            if settings.isolation == "process":
                raise
            refusal = str(error)
    # This raises again if the input is wrong. If not, the environment needs this very process.
    environment = on_threads(settings)
    if refusal:
        log.info("The environment runs on threads, where a hang cannot be killed. In a process: %s", refusal)
    return environment


def on_threads(settings: EnvSettings) -> GuardedEnvironment:
    """Opens the environment in this process, with a time limit on each call."""
    return _ThreadEnvironment(settings)


class _ThreadEnvironment(GuardedEnvironment):
    """An environment in this process, whose `env.read_as` holds until it is closed."""

    def __init__(self, settings: EnvSettings) -> None:
        with contextlib.ExitStack() as resources:
            resources.enter_context(reading_as(settings.read_as))
            bare = open_environment(settings.id, settings.args, settings.levels)
            super().__init__(bare, settings.step_timeout, retry_hangs=bare.spec.is_program)
            self._resources = resources.pop_all()

    def close(self) -> None:
        with self._resources:
            super().close()


def _spec(settings: EnvSettings) -> "ProcessSpec":
    if os.name != "posix":
        raise InputError("env.isolation: 'process' needs Linux or macOS.")
    if settings.id.startswith("__main__:"):
        raise InputError(f"env.isolation: a process cannot import '{settings.id}'. Move it to a file.")
    fields = settings.id, settings.args, settings.levels, settings.step_timeout, settings.read_as
    try:
        job = pickle.dumps(fields)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(f"env.isolation: env.args cannot be sent to a process: {error}") from error
    return ProcessSpec(job, settings.step_timeout)


# The parent's end of one process


class ProcessLost(Failure):
    """The death or freeze of a process. Any of the calls that it was running may be the cause."""


class Exhausted(ProcessLost):
    """A lack of file handles, threads or memory, which earlier calls may have leaked."""


@dataclass(frozen=True)
class ProcessSpec:
    """The settings of an environment process, fixed so that a replacement equals the first."""

    job: bytes  # the pickled id, arguments and time limit
    timeout: float
    path: list[str] = field(default_factory=lambda: list(map(str, sys.path)))
    folder: str = field(default_factory=os.getcwd)
    # With one hash seed, sets keep their order when a game is replayed in another process.
    variables: dict[str, str] = field(default_factory=lambda: {"PYTHONHASHSEED": "0", **os.environ})


class EnvProcess:
    """One environment process. Two threads read and write its pipes, so it needs no event loop."""

    def __init__(self, spec: ProcessSpec, is_replacement: bool) -> None:
        self.env_spec: Future[EnvSpec] = Future()  # known once the environment is built
        self.usable = True  # takes new calls
        self._timeout = spec.timeout
        self._is_replacement = is_replacement  # its start-up log would only repeat the first's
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
                if self._stopping:
                    leaving += interval
                if selector.select(interval):
                    chunk = os.read(self._answers, 2**16)
                    if not chunk:
                        raise ProcessLost(self._death())
                    silent = 0.0
                    unread += chunk
                    if b"\n" in chunk:
                        *lines, unread = unread.split(b"\n")
                        yield from (json.loads(line, object_hook=_read_object) for line in lines)
                    continue
                if self._child.poll() is not None:  # something that it forked holds the pipe open
                    raise ProcessLost(self._death())
                silent += interval
                limit = self._timeout
                if not self.env_spec.done():
                    limit = max(limit, _START_SECONDS)
                if silent > limit * (1 + 2 / HEARTBEATS):
                    self._child.send_signal(DUMP_STACKS)
                    self._wait()
                    raise ProcessLost(too_slow(limit) + self._place())

    def _take(self, kind: str, *content: Any) -> None:
        if kind == "ready":
            self.env_spec.set_result(EnvSpec(**content[0]))
        elif kind == "refused":
            raise InputError(content[0])
        elif kind == "log" and (self.env_spec.done() or not self._is_replacement):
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
        if status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        else:
            how = f"exited with status {status}"
        return f"Its process {how}.{self._place()}"

    def _place(self) -> str:
        """Names the user's line in faulthandler's dump, where innermost frames come first."""
        self._stacks.seek(0)
        dump = self._stacks.read().decode(errors="replace")
        others, _, current = dump.partition("Current thread")
        places = re.findall(r'File "(.*)", line (\d+)', current + others)
        frames = [(file, int(line), "", "") for file, line in reversed(places)]
        return users_line(traceback.StackSummary.from_list(frames))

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


def _read_object(fields: dict[str, Any]) -> Any:
    """Restores a chat or a picture in one of the child's answers."""
    if CHAT_KEY in fields:
        return Chat.of(fields[CHAT_KEY])
    if FORMAT_KEY in fields:
        schema, pattern, calls, close = fields[FORMAT_KEY]
        return Format(schema, pattern and re.compile(*pattern), tuple(map(tuple, calls)), close)
    if PICTURE_KEY in fields:
        digest, data = fields[PICTURE_KEY]
        return known_picture(digest, base64.b64decode(data))
    return fields


def _read_view(fields: dict[str, Any]) -> View:
    """Restores the named tuples of a view, which JSON has made lists."""
    fields["rewards"] = {agent: Reward(*parts) for agent, parts in fields["rewards"].items()}
    fields["events"] = [Event(*parts) for parts in fields["events"]]
    fields["request"] = fields["request"] and ReplyRequest(*fields["request"])
    fields["origin"] = fields["origin"] and Origin(*fields["origin"])
    return View(**fields)


def _stop(processes: Iterable[EnvProcess]) -> None:
    for process in list(processes):
        process.stop()


def _close(processes: Iterable[EnvProcess]) -> None:
    _stop(processes)  # all at once, since each may take seconds to end
    for process in list(processes):
        process.join()


atexit.register(_close, _alive)


# The environment, on such processes


@dataclass
class _ProcessHolder:
    """Holds one environment process, and starts another when that is no longer usable."""

    _spec: ProcessSpec
    _started: "weakref.WeakSet[EnvProcess]"
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _process: EnvProcess | None = None

    def process(self, is_replacement: bool = True) -> EnvProcess:
        with self._lock:
            if not (self._process and self._process.usable):
                self._process = EnvProcess(self._spec, is_replacement)
                self._started.add(self._process)
            return self._process

    def stop(self) -> None:
        if self._process:
            self._process.stop()


class ProcessEnvironment(Environment):
    """An environment in a child process, which runs all calls concurrently.

    If that process is lost, each of its calls is tried again in a process of its own.
    """

    def __init__(self, spec: ProcessSpec) -> None:
        self._started: weakref.WeakSet[EnvProcess] = weakref.WeakSet()
        self._has_leaked = False
        self._shared = _ProcessHolder(spec, self._started)
        holders = [_ProcessHolder(spec, self._started) for _ in range(_RETRY_PROCESSES)]
        self._alone = ResourcePool(holders)
        weakref.finalize(self, _stop, self._started)
        try:
            env_spec = self._shared.process(is_replacement=False).env_spec.result()
        except ProcessLost as error:
            raise TrainingError(f"The environment could not be built. {error}") from None
        super().__init__(env_spec)

    async def begin(self, seed: int, split: Split) -> "ProcessGame":
        return await self.make(ProcessGame(self, None, (seed, split)))

    def close(self) -> None:
        _close(self._started)

    async def make(self, game: "ProcessGame") -> "ProcessGame":
        """Has a process make `game`, and fills in its view."""
        try:
            game.view = await game.make_in(self._shared.process())
        except ProcessLost as error:
            if isinstance(error, Exhausted) and not self._has_leaked:
                self._has_leaked = True
                log.warning("The environment seems to leak, so its process is replaced as needed: %s", error)
            game.view = await self._make_alone(game)
        except Hang:
            if not self.spec.is_program:
                raise
            # Async programs share a loop, so one that blocks it makes all the others hang too.
            game.view = await self._make_alone(game)
        return game

    async def _make_alone(self, game: "ProcessGame") -> View:
        async with self._alone.lend() as holder:
            try:
                with contextlib.suppress(Exhausted):  # by this holder's earlier calls, perhaps
                    return await game.make_in(holder.process())
                return await game.make_in(holder.process())
            except asyncio.CancelledError:
                holder.stop()
                raise
            finally:
                if not self._alone.wanted:
                    holder.stop()


@dataclass(eq=False)
class ProcessGame:
    """A handle on a game in a child process, with the moves that rebuild it in any other."""

    environment: ProcessEnvironment
    before: "ProcessGame | None" = field(repr=False)
    move: Reply | str | tuple[int, Split] | None  # the reply that led here, or the problem
    view: View = field(init=False, repr=False)
    _number: int = field(default_factory=_numbers.__next__)
    _processes: "weakref.WeakSet[EnvProcess]" = field(default_factory=weakref.WeakSet)

    async def step(self, reply: Reply | str | None) -> "ProcessGame":
        return await self.environment.make(ProcessGame(self.environment, self, reply))

    async def make_in(self, process: EnvProcess) -> View:
        answer = process.answer(self._number)
        missing = [self]  # the games that this process must build, the latest first
        game = self.before
        while game and process not in game._processes:
            missing.append(game)
            game = game.before
        for game in reversed(missing):
            # Rewards are not compared: those of the first playing stand, and a judge's may vary.
            expected = None if game is self else game.view.prompts
            before = game.before._number if game.before else None
            process.send("make", game._number, before, game.move, expected)
            game._processes.add(process)
            weakref.finalize(game, process.send, "free", game._number)
        return await asyncio.wrap_future(answer)
