"""Forks a mutable environment by replaying its seed and replies, since `deepcopy` resets many of them."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from marl_llm.env.drivers import Driver, driver_for
from marl_llm.env.game import View
from marl_llm.errors import InputError
from marl_llm.types import Split
from marl_llm.waiting import Worker

# Many environments seed and use the global generators in reset.
_reset_lock = threading.Lock()
_THREADS = 128


class ReplayEnvironment:
    def __init__(self, create: Callable[[], Any], sample: Any) -> None:
        self._create = create
        self.roles = driver_for(sample).agents()
        self.rewards_each_reply = bool(getattr(sample, "metadata", {}).get("rewards_each_reply"))
        self._problem_count = getattr(sample, "problem_count", lambda split: None)
        self._workers: deque[Worker] = deque()

    def role(self, agent: str) -> str:
        return agent

    def problem_count(self, split: Split) -> int | None:
        return self._problem_count(split)

    async def begin(self, seed: int, split: Split) -> "ReplayGame":
        worker = self.next_worker()
        driver, view = await worker.run(self.reset, worker, seed, split)
        return ReplayGame(self, seed, split, (view,), (), view, spare=[(worker, driver)])

    def next_worker(self) -> Worker:
        """An instance lives on one thread, since some things, such as a SQLite connection, cannot move."""
        self._workers.append(self._workers.popleft() if len(self._workers) == _THREADS else Worker())
        return self._workers[-1]

    def reset(self, worker: Worker, seed: int, split: Split) -> tuple[Driver, View]:
        with _reset_lock:
            driver = driver_for(self._create())
            weakref.finalize(driver, worker.submit, driver.env.close)
            return driver, driver.reset(seed, split)


@dataclass(frozen=True)
class ReplayGame:
    environment: ReplayEnvironment
    seed: int
    split: Split
    seen: tuple[View, ...]  # after the reset and after each of `steps`
    steps: tuple[Mapping[str, str], ...]
    view: View
    held: Mapping[str, str] = field(default_factory=dict)  # replies that wait for the rest of a joint action
    spare: list[tuple[Worker, Driver]] = field(
        default_factory=list
    )  # a live copy, which the first fork takes

    async def step(self, reply: str) -> "ReplayGame":
        agent, *others = self.view.prompts
        held = {**self.held, agent: reply}
        if others:
            prompts = {other: self.view.prompts[other] for other in others}
            return replace(
                self, held=held, view=replace(self.view, prompts=prompts, rewards={}, pending=True)
            )
        if self.spare:
            worker, driver = self.spare.pop()
        else:
            worker = self.environment.next_worker()
            driver = await worker.run(self._replay, worker)
        view = await worker.run(driver.step, held)
        spare = [(worker, driver)] if view.prompts else []
        return replace(
            self, seen=(*self.seen, view), steps=(*self.steps, held), view=view, held={}, spare=spare
        )

    def _replay(self, worker: Worker) -> Driver:
        driver, view = self.environment.reset(worker, self.seed, self.split)
        for count, expected in enumerate(self.seen):
            if count:
                view = driver.step(self.steps[count - 1])
            if (view.prompts, view.rewards) != (expected.prompts, expected.rewards):
                what = "prompts" if view.prompts != expected.prompts else "rewards"
                raise InputError(
                    f"The environment cannot be forked: seed {self.seed} and the same {count} replies "
                    f"gave other {what}. Draw all randomness from a generator that reset(seed) creates, and "
                    "share no state between instances."
                )
        return driver
