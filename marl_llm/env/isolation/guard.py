"""Gives each reset and step a time limit, and turns whatever goes wrong in one into a `Failure`."""

import asyncio
import sys
import traceback
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from marl_llm.env.game import Environment, Game, Reply, View, too_large
from marl_llm.env.pictures import BadPicture
from marl_llm.errors import InputError, MaskedError, ScoringError, masked
from marl_llm.types import Split
from marl_llm.utils.aio import finishes_within, stack_of, track_task

T = TypeVar("T")
_PACKAGE = __file__.removesuffix("env/isolation/guard.py")
_NOT_THE_USERS = (_PACKAGE, sys.prefix + "/lib", sys.base_prefix + "/lib", "<")
is_second_try: ContextVar[bool] = ContextVar("is_second_try", default=False)  # of a call that hung


class Failure(MaskedError):
    """An error in the environment, with its cause and place. After a reply, that play has failed."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = masked(traceback)


class Hang(Failure):
    """A call that passed its time limit, and may still be running."""


def too_slow(timeout: float) -> str:
    return f"No answer in {timeout:g} s (env.step_timeout)."


def users_line(frames: traceback.StackSummary) -> str:
    """Returns a sentence that names the innermost frame in the user's own code, or ""."""
    for frame in reversed(frames):
        if not frame.filename.startswith(_NOT_THE_USERS):
            return f" See {frame.filename}, line {frame.lineno}."
    return ""


def explain(error: BaseException) -> str:
    """Describes `error` in one line, with its place in the user's code."""
    text = masked(" ".join(traceback.format_exception_only(error)[0].split()))
    return f"{text[:500].rstrip('.')}.{users_line(traceback.extract_tb(error.__traceback__))}"


def users_traceback(error: BaseException) -> str:
    """Returns the traceback of `error` without our own frames."""
    frames = traceback.extract_tb(error.__traceback__)
    shown = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)][-20:]
    last_line = masked(traceback.format_exception_only(error)[0])[:2000]
    return "".join(["Traceback (most recent call last):\n", *traceback.format_list(shown), last_line])


async def guarded(call: Callable[[], Awaitable[T]], timeout: float, again: bool = False) -> T:
    """Awaits a call of the user's code. Raises only `Failure`, `ScoringError` and `InputError`.

    After `timeout` seconds that is a `Hang`. `again` sets `is_second_try` for the call.
    """

    async def work() -> T:
        track_task()
        is_second_try.set(again)
        try:
            return await call()
        except BadPicture as error:
            raise Failure(str(error)) from error
        except (Failure, InputError, ScoringError):
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if task.cancelling():  # we cancelled it, and not the user's code
                raise asyncio.CancelledError from error
            raise Failure(explain(error), users_traceback(error)) from error

    task = asyncio.create_task(work())
    try:
        if await finishes_within(task, timeout):
            return task.result()
        raise Hang(too_slow(timeout) + users_line(stack_of(task)))
    finally:
        if task.cancel():
            await asyncio.wait([task], timeout=1)  # it may refuse to end


class GuardedEnvironment(Environment):
    """An environment whose resets and steps are `guarded`.

    With `retry_hangs`, a call that hangs is tried once more: another episode may have blocked it.
    """

    def __init__(self, inner: Environment, timeout: float, retry_hangs: bool = False) -> None:
        super().__init__(inner.spec)
        self._inner = inner
        self._timeout = timeout
        self._retry_hangs = retry_hangs

    async def begin(self, seed: int, split: Split) -> Game:
        try:
            return await self.guard(lambda: self._inner.begin(seed, split))
        except ScoringError as error:  # there is no reply to leave out
            raise Failure(explain(error)) from error

    def close(self) -> None:
        self._inner.close()

    async def guard(self, call: Callable[[], Awaitable[Game]]) -> "GuardedGame":
        """Makes a `call` that returns a game of the inner environment."""
        try:
            game = await guarded(call, self._timeout)
        except Hang:
            if not self._retry_hangs:
                raise
            game = await guarded(call, self._timeout, again=True)
        _check_size(game.view)
        return GuardedGame(game, self)


@dataclass(frozen=True)
class GuardedGame:
    """A game of a `GuardedEnvironment`."""

    inner: Game
    environment: GuardedEnvironment

    @property
    def view(self) -> View:
        return self.inner.view

    async def step(self, reply: Reply | str | None) -> Game:
        return await self.environment.guard(lambda: self.inner.step(reply))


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
