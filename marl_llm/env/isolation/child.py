"""The main program of an environment's child process. `parent.py` is the other end.

Calls come as pickled batches. Answers go back as lines of JSON, so that the parent needs none of the
environment's classes.
"""

import asyncio
import base64
import contextlib
import errno
import faulthandler
import json
import logging
import os
import signal
import threading
from multiprocessing.connection import Connection
from typing import Any

from marl_llm.env.game import Environment, Game, NoScript
from marl_llm.env.isolation.guard import Failure, GuardedEnvironment, Hang, explain
from marl_llm.env.pictures import known_picture
from marl_llm.env.registry import open_environment
from marl_llm.env.splits import reading_as
from marl_llm.errors import InputError, ScoringError
from marl_llm.types import PARTS_ADVICE, Chat, Picture

_CHAT = "marl_llm.chat"
_PICTURE = "marl_llm.picture"
ERRORS = {kind.__name__: kind for kind in (NoScript, InputError, ScoringError, Hang, Failure)}
DUMP_STACKS = getattr(signal, "SIGUSR1", signal.SIGABRT)
HEARTBEATS = 20  # messages that it sends within one time limit


def main(calls_fd: int, answers_fd: int, stacks_fd: int) -> None:
    for descriptor in calls_fd, answers_fd, stacks_fd:
        os.set_inheritable(descriptor, False)
    # These work while compiled code holds the interpreter lock.
    faulthandler.enable(stacks_fd)
    faulthandler.register(DUMP_STACKS, stacks_fd, chain=True)
    calls = Connection(calls_fd, writable=False)
    parent = _Parent(answers_fd)
    log = logging.getLogger("marl_llm")
    log.addHandler(parent)
    log.setLevel(logging.INFO)
    log.propagate = False
    resources = contextlib.ExitStack()
    try:
        id, args, levels, timeout, read_as = calls.recv()
        resources.enter_context(reading_as(read_as))
        environment = GuardedEnvironment(open_environment(id, args, levels), timeout)
        parent.send("ready", vars(environment.spec))
    except (Exception, SystemExit) as error:
        wrong_input = isinstance(error, InputError)
        parent.send("refused", str(error) if wrong_input else f"env.id: cannot build it: {explain(error)}")
        return
    asyncio.run(_Games(environment, parent).serve(calls, timeout))
    environment.close()
    resources.close()


class _Parent(logging.Handler):
    """The channel to the parent process, for answers and log records."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._writing = threading.Lock()

    def send(self, *message: Any) -> None:
        line = json.dumps(message, default=_as_json).encode() + b"\n"
        with self._writing, contextlib.suppress(BrokenPipeError):
            while line:
                line = line[os.write(self._descriptor, line) :]

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.levelno, record.getMessage())


def _as_json(value: object) -> dict[str, Any]:
    if isinstance(value, Chat):
        return {_CHAT: value.as_dicts()}
    if isinstance(value, Picture):
        return {_PICTURE: [value.digest, base64.b64encode(value.data).decode()]}
    raise InputError(f"A prompt holds {value!r:.80}, which is not text. {PARTS_ADVICE}")


def from_json(line: str | bytes | bytearray) -> Any:
    """Reads one of the child's answers."""

    def with_picture(found: dict[str, Any]) -> Any:
        if _CHAT in found:
            return Chat.of(found[_CHAT])
        if _PICTURE not in found:
            return found
        digest, data = found[_PICTURE]
        return known_picture(digest, base64.b64decode(data))

    return json.loads(line, object_hook=with_picture)


def _is_exhausted(error: BaseException | None) -> bool:
    """Whether `error` came from a lack of file handles, threads or memory, which a new process has again."""
    while error:
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            return True
        if isinstance(error, MemoryError) or str(error) == "can't start new thread":
            return True
        error = error.__cause__ or error.__context__
    try:  # libraries have errors of their own for it, such as SQLite's
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as probe:
        return probe.errno == errno.EMFILE
    return False


class _Games:
    """Serves the parent's calls. A game is kept as its task, so a step may arrive before the game exists."""

    def __init__(self, environment: Environment, parent: _Parent) -> None:
        self._environment = environment
        self._parent = parent
        self._games: dict[int, asyncio.Task[Game | Exception]] = {}
        self._running: set[asyncio.Task[Game | Exception]] = set()  # the loop does not keep them alive

    async def serve(self, calls: Connection, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        closed = loop.create_future()

        def receive() -> None:
            try:
                batch = calls.recv()
            except (EOFError, OSError):
                loop.remove_reader(calls.fileno())
                return closed.set_result(None)
            for call in batch:
                self._accept(*call)

        loop.add_reader(calls.fileno(), receive)
        while not closed.done():
            self._parent.send("alive")
            await asyncio.wait([closed], timeout=timeout / HEARTBEATS)
        self._games.clear()

    def _accept(self, kind: str, number: int, before: int | None = None, *rest: Any) -> None:
        if kind == "free":
            del self._games[number]
            return
        earlier = None if before is None else self._games[before]
        task = self._games[number] = asyncio.create_task(self._make(number, earlier, *rest))
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    async def _make(
        self, number: int, earlier: asyncio.Task[Game | Exception] | None, move: Any, expected: Any
    ) -> Game | Exception:
        """`expected` holds the prompts of a game that is being rebuilt; nobody waits for its answer."""
        try:
            before = earlier and await earlier
            if isinstance(before, Exception):
                raise before
            game = await (before.step(move) if before else self._environment.begin(*move))
            if expected is None:
                self._parent.send("view", number, vars(game.view))
            elif from_json(json.dumps(game.view.prompts, default=_as_json)) != expected:
                raise Failure("The same seed and replies gave other prompts.")
            return game
        except Exception as error:
            if expected is None and _is_exhausted(error):
                self._parent.send(
                    "exhausted", number, str(error) if type(error) is Failure else explain(error)
                )
            elif expected is None:
                kind = next((name for name, kind in ERRORS.items() if isinstance(error, kind)), None)
                details = [error.traceback] if isinstance(error, Failure) else []
                message = str(error) if kind else explain(error)
                self._parent.send("error", number, kind or "Failure", message, *details)
            elif isinstance(error, Failure):  # the reply that waits for this game is not to blame
                return ScoringError(f"Its process was replaced, and the game could not be rebuilt. {error}")
            return error
