"""Forks a mutable environment by `copy_for_fork`, or else by replay: `deepcopy` resets many of them."""

import asyncio
import contextlib
import copy
import random
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from marl_llm.env.drivers import Driver, driver_for
from marl_llm.env.game import Environment, EnvSpec, View, count_problems, no_script
from marl_llm.env.replies import Reply
from marl_llm.env.splits import with_origin
from marl_llm.errors import InputError
from marl_llm.types import Split
from marl_llm.utils.aio import ResourcePool, Worker, restart_clock
from marl_llm.utils.seeding import derive_seed

T = TypeVar("T")


class GlobalGenerators:
    """One instance's state of the global generators. Only one thread at a time may call `using`."""

    def __init__(self) -> None:
        self._state: Any = None

    def using(self, function: Callable[..., T], *args: Any) -> T:
        """Calls `function` with this state in the global generators, and then gives them their own back."""
        outer = _state()
        _restore(self._state) if self._state else seed_globals(None)
        try:
            return function(*args)
        finally:
            self._state = _state()
            _restore(outer)


def seed_globals(seed: int | None) -> None:
    """Seeds both global generators."""
    random.seed(seed)
    np.random.seed(seed and seed % 2**32)


def fingerprint() -> object:
    """Returns a value that changes whenever either global generator is used."""
    own, (_, key, *rest) = _state()
    return own, key.tobytes(), rest


def _state() -> Any:
    return random.getstate(), np.random.get_state()


def _restore(state: Any) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])


_generators = ResourcePool([None])  # the global ones, which one instance has at a time
_THREADS = 128


class _EnvThread(Worker):
    """The thread of an environment instance. Some things, such as a SQLite connection, cannot move."""

    def __init__(self) -> None:
        super().__init__()
        self.turns = ResourcePool([None])


class _Instance(NamedTuple):
    """A live environment."""

    thread: _EnvThread
    driver: Driver
    generators: GlobalGenerators
    serial: bool  # it began when the environment's steps already ran one at a time


class ReplayEnvironment(Environment):
    """Starts the games of a PettingZoo or Gymnasium environment, with a new instance for each.

    Args:
        create: builds an instance.
        sample: an instance, from which the agents and metadata are read.
    """

    def __init__(self, create: Callable[[], Any], sample: Any) -> None:
        agents = driver_for(sample).agents()
        each_reply = bool(getattr(sample, "metadata", {}).get("rewards_each_reply"))
        counts = count_problems(getattr(sample, "problem_count", lambda split: None))
        super().__init__(EnvSpec({agent: agent for agent in agents}, each_reply, counts))
        # Asked of the class, since a wrapper would pass on the inner environment's.
        self.can_fork = callable(getattr(type(sample), "copy_for_fork", None))
        self._draws_globally = False  # in its steps, which then run one at a time
        self._side_by_side = 0  # steps that are running without generators of their own
        self._create = create
        self._threads: deque[_EnvThread] = deque()

    async def begin(self, seed: int, split: Split) -> "ReplayGame":
        async with self.reserve() as thread:
            instance, view = await self.reset(thread, seed, split)
        return ReplayGame(self, seed, split, (view,), (), view, spare=[instance])

    def close(self) -> None:
        """Waits for the instances that are being closed."""
        wait([thread.submit(lambda: None) for thread in self._threads if not thread.stuck], timeout=1)

    @contextlib.asynccontextmanager
    async def reserve(self, wanted: _EnvThread | None = None) -> AsyncIterator[_EnvThread]:
        """Lends a thread to the caller alone: `wanted`, unless another instance hangs on it."""
        while True:
            thread = wanted or self._next_thread()
            wanted = None
            async with thread.turns.lend():
                if not thread.stuck:
                    yield thread
                    return

    def _next_thread(self) -> _EnvThread:
        oldest = self._threads.popleft() if len(self._threads) >= _THREADS else None
        self._threads.append(thread := oldest if oldest and not oldest.stuck else _EnvThread())
        return thread

    async def reset(self, thread: _EnvThread, seed: int, split: Split) -> tuple[_Instance, View]:
        generators = GlobalGenerators()

        def build() -> tuple[_Instance, View]:
            driver = driver_for(self._create())
            weakref.finalize(driver, thread.submit, driver.env.close)
            seed_globals(derive_seed(seed, split))
            view, origin = with_origin(lambda: driver.reset(seed, split))
            return _Instance(thread, driver, generators, serial), replace(view, origin=origin)

        if serial := self._draws_globally:
            await self.settle()
        async with _generators.lend():
            return await thread.run(generators.using, build)

    async def settle(self) -> None:
        """Waits for the steps that run side by side, which may draw from the global generators."""
        while self._side_by_side:
            await asyncio.sleep(0.001)

    def is_spoilt(self, instance: _Instance) -> bool:
        """Whether other instances may have drawn from the generators of `instance`."""
        return self._draws_globally and not instance.serial

    async def step(self, instance: _Instance, replies: Mapping[str, str]) -> View | None:
        """Steps `instance`; None if it is spoilt."""
        thread, driver, generators, serial = instance
        async with _generators.lend():
            if self._draws_globally:
                return await thread.run(generators.using, driver.step, replies) if serial else None
            before = fingerprint()
            self._side_by_side += 1
        try:
            view = await thread.run(driver.step, replies)
            async with _generators.lend():
                self._draws_globally |= fingerprint() != before
        finally:
            self._side_by_side -= 1
        return None if self._draws_globally else view


@dataclass(frozen=True)
class ReplayGame:
    """A game kept as its seed and replies. The first fork takes the live instance, and others replay."""

    environment: ReplayEnvironment
    seed: int
    split: Split
    seen: tuple[View, ...]  # after the reset and after each of `steps`
    steps: tuple[Mapping[str, str], ...]
    view: View
    held: Mapping[str, str] = field(default_factory=dict)  # replies that wait for the rest of a joint action
    spare: list[_Instance] = field(default_factory=list)  # a live one, for the first fork or to copy

    async def step(self, reply: Reply | str | None) -> "ReplayGame":
        if reply is None:
            raise no_script(self.view)
        agent, *others = self.view.prompts
        held = {**self.held, agent: Reply.of(reply).as_string()}
        if others:
            prompts = {other: self.view.prompts[other] for other in others}
            view = replace(self.view, prompts=prompts, rewards={}, reply_infos={}, pending=True)
            return replace(self, held=held, view=view)
        environment, after = self.environment, None
        while after is None:
            live = (self.spare[0] if environment.can_fork else self.spare.pop()) if self.spare else None
            async with environment.reserve(live.thread if live else None) as thread:
                instance = await self._instance(thread, live)
                after = await environment.step(instance, held) if instance else None
        spare = [instance] if instance and after.prompts else []
        return replace(
            self, seen=(*self.seen, after), steps=(*self.steps, held), view=after, held={}, spare=spare
        )

    async def _instance(self, thread: _EnvThread, live: _Instance | None) -> _Instance | None:
        """An instance at this moment that may be changed; None if a replay was spoilt."""
        if live and live.thread is thread and not self.environment.is_spoilt(live):
            if not self.environment.can_fork:
                return live
            return live._replace(
                driver=await thread.run(live.driver.fork), generators=copy.copy(live.generators)
            )
        instance, first = await self.environment.reset(thread, self.seed, self.split)
        for count, expected in enumerate(self.seen):
            view = await self.environment.step(instance, self.steps[count - 1]) if count else first
            restart_clock()  # each step has the whole time limit, as when it was first played
            if view is None:
                return None
            for what in ("prompts", "rewards", "choices"):
                if getattr(view, what) != getattr(expected, what):
                    await self.environment.settle()
                    if self.environment.is_spoilt(instance):
                        return None
                    raise InputError(
                        f"The environment cannot be forked: seed {self.seed} and the same {count} replies "
                        f"gave other {what}. Draw all randomness from a generator that reset(seed) creates, "
                        "and share no state between instances."
                    )
        return instance
