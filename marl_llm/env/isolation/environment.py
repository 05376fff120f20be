"""An environment whose games live in a child process, so that a crash or a hang costs one play."""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import threading
import weakref
from dataclasses import dataclass, field

from marl_llm.config.schema import EnvSettings
from marl_llm.env.game import Environment, View
from marl_llm.env.isolation.guard import GuardedEnvironment, Hang
from marl_llm.env.isolation.parent import EnvProcess, Exhausted, ProcessLost, ProcessSpec
from marl_llm.env.registry import open_environment
from marl_llm.env.replies import Reply
from marl_llm.env.splits import reading_as
from marl_llm.errors import InputError, TrainingError
from marl_llm.types import Split
from marl_llm.utils.aio import ResourcePool

log = logging.getLogger("marl_llm")
_RETRY_PROCESSES = 4
_numbers = itertools.count()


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
    # If the input is wrong, this says so. If not, the environment needs something that only we have.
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


def _spec(settings: EnvSettings) -> ProcessSpec:
    if os.name != "posix":
        raise InputError("env.isolation: 'process' needs Linux or macOS.")
    if settings.id.startswith("__main__:"):
        raise InputError(f"env.isolation: a process cannot import '{settings.id}'. Move it to a file.")
    try:
        job = pickle.dumps(
            (settings.id, settings.args, settings.levels, settings.step_timeout, settings.read_as)
        )
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(f"env.isolation: env.args cannot be sent to a process: {error}") from error
    return ProcessSpec(job, settings.step_timeout)


@dataclass
class _Slot:
    """Holds one environment process, and starts another whenever that one is no longer usable."""

    _spec: ProcessSpec
    _started: "weakref.WeakSet[EnvProcess]"
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _process: EnvProcess | None = None

    def process(self, again: bool = True) -> EnvProcess:
        with self._lock:
            if not (self._process and self._process.usable):
                self._process = EnvProcess(self._spec, again)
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
        self._shared = _Slot(spec, self._started)
        self._alone = ResourcePool(_Slot(spec, self._started) for _ in range(_RETRY_PROCESSES))
        weakref.finalize(self, _stop, self._started)
        try:
            env_spec = self._shared.process(again=False).env_spec.result()
        except ProcessLost as error:
            raise TrainingError(f"The environment could not be built. {error}") from None
        super().__init__(env_spec)

    async def begin(self, seed: int, split: Split) -> "ProcessGame":
        return await self.make(ProcessGame(self, None, (seed, split)))

    def close(self) -> None:
        _stop(self._started)
        for process in list(self._started):
            process.join()

    async def make(self, game: "ProcessGame") -> "ProcessGame":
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
        async with self._alone.lend() as slot:
            try:
                with contextlib.suppress(Exhausted):  # by this slot's earlier calls, perhaps
                    return await game.make_in(slot.process())
                return await game.make_in(slot.process())
            except asyncio.CancelledError:
                slot.stop()
                raise
            finally:
                if not self._alone.wanted:
                    slot.stop()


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
            process.send("make", game._number, game.before and game.before._number, game.move, expected)
            game._processes.add(process)
            weakref.finalize(game, process.send, "free", game._number)
        return await asyncio.wrap_future(answer)


def _stop(processes: "weakref.WeakSet[EnvProcess]") -> None:
    for process in list(processes):
        process.stop()
