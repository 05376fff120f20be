"""Plays a mutable PettingZoo or Gymnasium environment as games that can be forked.

A fork is a copy if the environment has `copy_for_fork`, and else a replay from the seed, since
`deepcopy` resets many environments.

Instances step side by side, each on its own thread. That is wrong for an environment whose steps
draw from Python's or NumPy's global generator. Once a step is seen to do so, all run one at a time,
each with its own state of those generators, and earlier instances are thrown away.
"""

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
from marl_llm.env.game import Environment, EnvSpec, Reply, View, count_problems, measure_in, no_script
from marl_llm.env.splits import with_origin
from marl_llm.errors import InputError
from marl_llm.types import Split
from marl_llm.utils.aio import ResourcePool, Worker, restart_clock
from marl_llm.utils.seeding import derive_seed

T = TypeVar("T")
_THREADS = 128
_generators = ResourcePool([None])  # a lock on the global ones, which spans event loops


class _GlobalGenerators:
    """One instance's state of the global generators. One thread at a time may call `using`."""

    _state: Any = None

    def using(self, function: Callable[..., T], *args: Any) -> T:
        """Calls `function` with this state in the global generators, and then restores theirs."""
        outer = _state()
        if self._state:
            _restore(self._state)
        else:
            _seed_globals(None)
        try:
            return function(*args)
        finally:
            self._state = _state()
            _restore(outer)


def _seed_globals(seed: int | None) -> None:
    random.seed(seed)
    np.random.seed(seed and seed % 2**32)


def _fingerprint() -> object:
    """Returns a value that changes whenever either global generator is used."""
    python_state, (_, key, *rest) = _state()
    return python_state, key.tobytes(), rest


def _state() -> Any:
    return random.getstate(), np.random.get_state()


def _restore(state: Any) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])


class _EnvThread(Worker):
    """The thread of an instance. Some things, such as a SQLite connection, cannot leave it."""

    def __init__(self) -> None:
        super().__init__()
        self.turns = ResourcePool([None])


class _Instance(NamedTuple):
    """A live environment."""

    thread: _EnvThread
    driver: Driver
    generators: _GlobalGenerators
    serial: bool  # it began when the environment's steps already ran one at a time


class ReplayEnvironment(Environment):
    """Begins each game in a new instance from `create`. `sample` shows the agents and metadata."""

    def __init__(self, create: Callable[[], Any], sample: Any) -> None:
        agents = driver_for(sample).agents()
        metadata = getattr(sample, "metadata", {})
        each_reply = bool(metadata.get("rewards_each_reply"))
        counts = count_problems(getattr(sample, "problem_count", lambda split: None))
        roles = {agent: agent for agent in agents}
        super().__init__(EnvSpec(roles, each_reply, counts, measure=measure_in(metadata)))
        # Asked of the class, since a wrapper would pass on the inner environment's.
        self.can_fork = callable(getattr(type(sample), "copy_for_fork", None))
        self._draws_globally = False  # in its steps, which then run one at a time
        self._side_by_side = 0  # steps that are running without generators of their own
        self._create = create
        self._threads: deque[_EnvThread] = deque()

    async def begin(self, seed: int, split: Split) -> "ReplayGame":
        async with self.reserve() as thread:
            instance, view = await self.reset(thread, seed, split)
        return ReplayGame(self, seed, split, (view,), (), view, live=[instance])

    def close(self) -> None:
        """Waits for the instances that are being closed."""
        idle = [thread.submit(lambda: None) for thread in self._threads if not thread.stuck]
        wait(idle, timeout=1)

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
        thread = oldest if oldest and not oldest.stuck else _EnvThread()
        self._threads.append(thread)
        return thread

    async def reset(self, thread: _EnvThread, seed: int, split: Split) -> tuple[_Instance, View]:
        """Builds an instance on `thread`, and starts the problem in it."""
        generators, serial = _GlobalGenerators(), self._draws_globally

        def build() -> tuple[_Instance, View]:
            driver = driver_for(self._create())
            weakref.finalize(driver, thread.submit, driver.env.close)
            _seed_globals(derive_seed(seed, split))
            view, origin = with_origin(lambda: driver.reset(seed, split))
            return _Instance(thread, driver, generators, serial), replace(view, origin=origin)

        if serial:
            await self.wait_for_steps()
        async with _generators.lend():
            return await thread.run(generators.using, build)

    async def wait_for_steps(self) -> None:
        """Waits for the steps that run side by side, which may draw from the global generators."""
        while self._side_by_side:
            await asyncio.sleep(0.001)

    def is_unreliable(self, instance: _Instance) -> bool:
        """Whether other instances may have drawn from the generators of `instance`."""
        return self._draws_globally and not instance.serial

    async def step(self, instance: _Instance, replies: Mapping[str, str]) -> View | None:
        """Steps `instance`. Returns None if it has turned out to be unreliable."""
        thread, driver, generators, serial = instance
        async with _generators.lend():
            if self._draws_globally:
                if not serial:
                    return None
                return await thread.run(generators.using, driver.step, replies)
            before = _fingerprint()
            self._side_by_side += 1
        try:
            view = await thread.run(driver.step, replies)
            async with _generators.lend():
                if _fingerprint() != before:
                    self._draws_globally = True
        finally:
            self._side_by_side -= 1
        return None if self._draws_globally else view


@dataclass(frozen=True)
class ReplayGame:
    """A game kept as its seed and replies. The first fork takes the instance; others replay."""

    environment: ReplayEnvironment
    seed: int
    split: Split
    seen: tuple[View, ...]  # after the reset and after each of `steps`
    steps: tuple[Mapping[str, str], ...]
    view: View
    held: Mapping[str, str] = field(default_factory=dict)  # the joint action's replies so far
    live: list[_Instance] = field(default_factory=list)  # none or one, at this very moment

    async def step(self, reply: Reply | str | None) -> "ReplayGame":
        if reply is None:
            raise no_script(self.view)
        agent, *others = self.view.prompts
        held = {**self.held, agent: Reply.of(reply).as_string()}
        if others:
            prompts = {other: self.view.prompts[other] for other in others}
            view = replace(self.view, prompts=prompts, rewards={}, reply_infos={}, pending=True)
            return replace(self, held=held, view=view)
        environment, view_after = self.environment, None
        while view_after is None:  # again, if the instance turns out to be unreliable
            live = self._take_live()
            async with environment.reserve(live.thread if live else None) as thread:
                instance = await self._instance(thread, live)
                view_after = await environment.step(instance, held) if instance else None
        return replace(
            self,
            seen=(*self.seen, view_after),
            steps=(*self.steps, held),
            view=view_after,
            held={},
            live=[instance] if instance and view_after.prompts else [],
        )

    def _take_live(self) -> _Instance | None:
        """Returns the live instance, if any. One that can be copied stays for further forks."""
        if not self.live:
            return None
        return self.live[0] if self.environment.can_fork else self.live.pop()

    async def _instance(self, thread: _EnvThread, live: _Instance | None) -> _Instance | None:
        """Returns an instance at this moment that may be changed; None if it is unreliable."""
        if not live or live.thread is not thread or self.environment.is_unreliable(live):
            return await self._replay(thread)
        if not self.environment.can_fork:
            return live
        driver = await thread.run(live.driver.fork)
        return live._replace(driver=driver, generators=copy.copy(live.generators))

    async def _replay(self, thread: _EnvThread) -> _Instance | None:
        environment = self.environment
        instance, first = await environment.reset(thread, self.seed, self.split)
        for count, expected in enumerate(self.seen):
            view = await environment.step(instance, self.steps[count - 1]) if count else first
            restart_clock()  # each step has the whole time limit, as when it was first played
            if view is None:
                return None
            for part in ("prompts", "rewards", "choices", "formats"):
                if getattr(view, part) == getattr(expected, part):
                    continue
                await environment.wait_for_steps()
                if environment.is_unreliable(instance):
                    return None
                raise InputError(
                    f"The environment cannot be forked: seed {self.seed} and the same {count} "
                    f"replies gave other {part}. Draw all randomness from a generator that "
                    "reset(seed) creates, and share no state between instances."
                )
        return instance
