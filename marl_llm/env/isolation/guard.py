"""Gives each reset and step a time limit, and turns whatever goes wrong in one into a `Failure`."""

import asyncio
import faulthandler
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from contextvars import ContextVar
from dataclasses import dataclass

from marl_llm.env.game import Environment, Game, View, too_large
from marl_llm.env.pictures import BadPicture
from marl_llm.env.replies import Reply
from marl_llm.errors import InputError, MaskedError, ScoringError, masked
from marl_llm.types import Split
from marl_llm.utils.aio import Worker, finishes_within, stack_of, track_task

_STDERR = 2


class Stuck(Exception):
    """A step that passed the watchdog's time limit. The message gives the activity and its place."""


class Watchdog:
    """Runs a function on a thread, and raises `Stuck` if it reports no progress for `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._abandoned = False
        self.activity = "starting"
        self._since = time.monotonic()

    def doing(self, activity: str = "") -> None:
        """Restarts the clock, and names any new `activity`. Call it before each call that may block."""
        if self._abandoned:
            raise SystemExit  # ends the worker, if its call does return after all
        self.activity = activity or self.activity
        self._since = time.monotonic()

    def run(self, work: Callable[[], None]) -> None:
        others = threading.enumerate()
        try:
            # Compiled code that holds the interpreter lock stops this thread too; faulthandler needs no
            # lock, prints the stacks and exits with 1.
            faulthandler.dump_traceback_later(self.timeout + 10, exit=True, file=_STDERR)
            outcome = Worker().submit(work)
            while not wait([outcome], 0.1).done:
                if time.monotonic() - self._since > self.timeout:
                    self._abandoned = True
                    raise Stuck(f"No answer in {self.timeout:g} s while {self.activity}.{_standing(others)}")
                faulthandler.dump_traceback_later(self.timeout + 10, exit=True, file=_STDERR)
        finally:
            faulthandler.cancel_dump_traceback_later()
        outcome.result()


def users_line(frames: traceback.StackSummary) -> str:
    """Returns a sentence that names the innermost frame in the user's own code, or ""."""
    ours = __file__.removesuffix("env/isolation/guard.py")
    for frame in reversed(frames):
        if not frame.filename.startswith((ours, sys.prefix + "/lib", sys.base_prefix + "/lib", "<")):
            return f" See {frame.filename}, line {frame.lineno}."
    return ""


def _standing(others: list[threading.Thread]) -> str:
    ids = {thread.ident for thread in others if thread.is_alive()}  # an ended thread's id is used again
    stacks = (frame for thread, frame in sys._current_frames().items() if thread not in ids)
    return next(filter(None, (users_line(traceback.extract_stack(frame)) for frame in stacks)), "")


_OURS = __file__.removesuffix("env/isolation/guard.py")
is_second_try: ContextVar[bool] = ContextVar("is_second_try", default=False)  # of a call that hung


class Failure(MaskedError):
    """An error in the environment, with its cause and place. After a reply, it makes that play a failure."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = masked(traceback)


class Hang(Failure):
    """A call that passed its time limit, and may still be running."""


def too_slow(timeout: float) -> str:
    return f"No answer in {timeout:g} s (env.step_timeout)."


def explain(error: BaseException) -> str:
    """Describes `error` in one line, with its place in the user's code."""
    text = masked(" ".join(traceback.format_exception_only(error)[0].split()))
    return f"{text[:500].rstrip('.')}.{users_line(traceback.extract_tb(error.__traceback__))}"


def users_traceback(error: BaseException) -> str:
    """Returns the traceback of `error` without our own frames."""
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OURS)
    ]
    last_line = masked(traceback.format_exception_only(error)[0])[:2000]
    return "".join(["Traceback (most recent call last):\n", *traceback.format_list(frames[-20:]), last_line])


class GuardedEnvironment(Environment):
    """Adds a time limit to each call. Its games raise only `Failure`, `ScoringError` and `InputError`.

    Args:
        inner: the environment to guard.
        timeout: the seconds that a call may take.
        retry_hangs: try a call that hangs once more, since another episode may have blocked it.
    """

    def __init__(self, inner: Environment, timeout: float, retry_hangs: bool = False) -> None:
        super().__init__(inner.spec)
        self._inner = inner
        self._limit = _TimeLimit(timeout, retry_hangs)

    async def begin(self, seed: int, split: Split) -> Game:
        try:
            return await self._limit.guard(lambda: self._inner.begin(seed, split))
        except ScoringError as error:  # there is no reply to leave out
            raise Failure(explain(error)) from error

    def close(self) -> None:
        self._inner.close()


@dataclass(frozen=True)
class GuardedGame:
    """A game of a `GuardedEnvironment`."""

    inner: Game
    limit: "_TimeLimit"

    @property
    def view(self) -> View:
        return self.inner.view

    async def step(self, reply: Reply | str | None) -> Game:
        return await self.limit.guard(lambda: self.inner.step(reply))


@dataclass(frozen=True)
class _TimeLimit:
    seconds: float
    retry_hangs: bool

    async def guard(self, call: Callable[[], Awaitable[Game]]) -> GuardedGame:
        try:
            return GuardedGame(await _in_time(call, self.seconds), self)
        except Hang:
            if not self.retry_hangs:
                raise
        return GuardedGame(await _in_time(call, self.seconds, again=True), self)


async def _in_time(call: Callable[[], Awaitable[Game]], timeout: float, again: bool = False) -> Game:
    async def work() -> Game:
        track_task()
        is_second_try.set(again)
        try:
            game = await call()
        except BadPicture as error:
            raise Failure(str(error)) from error
        except (Failure, InputError, ScoringError):
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if task.cancelling():
                raise asyncio.CancelledError from error
            raise Failure(explain(error), users_traceback(error)) from error
        _check_size(game.view)
        return game

    task = asyncio.create_task(work())
    try:
        if await finishes_within(task, timeout):
            return task.result()
        raise Hang(too_slow(timeout) + users_line(stack_of(task)))
    finally:
        if task.cancel():
            await asyncio.wait([task], timeout=1)  # it may refuse to end


def _check_size(view: View) -> None:
    """Refuses oversized text before it is sent to another process, tokenized or stored."""
    parts = {f"The observation of '{agent}'": prompt for agent, prompt in view.prompts.items()}
    others = {
        "The list of choices": view.choices,
        "The spliced text": view.splice,
        "The drawn state": view.board,
        "The info": view.reply_infos,
        "The text of the events": view.events,
        "The scripted reply": view.scripted,
        "The answer": (view.answer, view.team_answer),
    }
    for name, part in (parts | others).items():
        if fault := too_large(name, part):
            raise Failure(fault)
