"""The main program of an environment's child process. `environment.py` is the other end.

Calls come as pickled batches. Answers go back as lines of JSON, so that the parent needs none of
the environment's classes.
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
from marl_llm.env.registry import open_environment
from marl_llm.env.splits import reading_as
from marl_llm.errors import InputError, ScoringError
from marl_llm.types import PARTS_ADVICE, Chat, Format, Picture

CHAT_KEY = "marl_llm.chat"
FORMAT_KEY = "marl_llm.format"
PICTURE_KEY = "marl_llm.picture"
ERRORS = {kind.__name__: kind for kind in (NoScript, InputError, ScoringError, Hang, Failure)}
DUMP_STACKS = getattr(signal, "SIGUSR1", signal.SIGABRT)
_GameTask = asyncio.Task[Game | Exception]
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
        if isinstance(error, InputError):
            parent.send("refused", str(error))
        else:
            parent.send("refused", f"env.id: cannot build it: {explain(error)}")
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
        return {CHAT_KEY: value.as_dicts()}
    if isinstance(value, Format):
        pattern = value.pattern and [value.pattern.pattern, value.pattern.flags]
        return {FORMAT_KEY: [value.schema, pattern, value.calls, value.close]}
    if isinstance(value, Picture):
        return {PICTURE_KEY: [value.digest, base64.b64encode(value.data).decode()]}
    raise InputError(f"A prompt holds {value!r:.80}, which is not text. {PARTS_ADVICE}")


def _is_exhausted(error: BaseException | None) -> bool:
    """Whether `error` came from a lack of file handles, threads or memory in this process."""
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
    """Serves the parent's calls. A game is kept as its task, so its step may arrive first."""

    def __init__(self, environment: Environment, parent: _Parent) -> None:
        self._environment = environment
        self._parent = parent
        self._games: dict[int, _GameTask] = {}
        self._running: set[_GameTask] = set()  # the loop does not keep them alive

    async def serve(self, calls: Connection, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        closed = loop.create_future()

        def receive() -> None:
            try:
                batch = calls.recv()
            except (EOFError, OSError):
                loop.remove_reader(calls.fileno())
                closed.set_result(None)
                return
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
        self, number: int, earlier: _GameTask | None, move: Any, expected: Any
    ) -> Game | Exception:
        """Makes the game after a `move` in the `earlier` one, or begins the problem `move`.

        If the game is being rebuilt, `expected` has its prompts, and the parent gets no answer.
        """
        is_rebuilt = expected is not None
        try:
            before = await earlier if earlier else None
            if isinstance(before, Exception):
                raise before
            game = await (before.step(move) if before else self._environment.begin(*move))
            if not is_rebuilt:
                self._parent.send("view", number, vars(game.view))
            elif _through_json(game.view.prompts) != _through_json(expected):
                raise Failure("The same seed and replies gave other prompts.")
            return game
        except Exception as error:
            if not is_rebuilt:
                self._report(number, error)
            elif isinstance(error, Failure):  # the reply that waits for this game is not to blame
                return ScoringError(f"Its process was replaced, and the game could not be rebuilt. {error}")
            return error

    def _report(self, number: int, error: Exception) -> None:
        """Tells the parent why the game `number` could not be made."""
        if _is_exhausted(error):
            message = str(error) if type(error) is Failure else explain(error)
            self._parent.send("exhausted", number, message)
            return
        name = next((name for name, kind in ERRORS.items() if isinstance(error, kind)), None)
        details = [error.traceback] if isinstance(error, Failure) else []
        message = str(error) if name else explain(error)
        self._parent.send("error", number, name or "Failure", message, *details)


def _through_json(value: object) -> Any:
    return json.loads(json.dumps(value, default=_as_json))
