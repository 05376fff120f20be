"""Decides when waiting tasks may go to the sampler, so that a seed always gives the same batches."""

import asyncio
import inspect
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


class Lockstep:
    """A barrier: holds tasks until all of them wait here, then lets them through sorted by key.

    Batch shapes change rounding, so admitting them as they come (`enabled=False`) is not
    repeatable. It counts the task that makes it, and those that its `gather` starts.
    """

    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled
        self._running = {asyncio.current_task()}  # waiting neither here nor in `gather`
        self._waiting: list[tuple[Any, asyncio.Task[Any] | None, asyncio.Future[None]]] = []

    def counts_this_task(self) -> bool:
        """Whether the calling task may use the barrier."""
        return asyncio.current_task() in self._running

    async def wait(self, key: Any) -> None:
        """Returns once every other task waits too, in the order of `key`."""
        if not self._enabled:
            return
        admitted = asyncio.get_running_loop().create_future()
        self._waiting.append((key, asyncio.current_task(), admitted))
        self._stop_running()
        await admitted

    async def gather(self, awaitables: Iterable[Awaitable[T]]) -> list[T]:
        """Runs `awaitables` as tasks. The first failure cancels the others, and is raised."""
        work = list(awaitables)
        if len(work) <= 1:
            return [await awaitable for awaitable in work]
        caller = asyncio.current_task()
        unfinished = len(work)

        async def counted(awaitable: Awaitable[T]) -> T:
            nonlocal unfinished
            result = await awaitable
            unfinished -= 1
            if not unfinished:
                self._running.add(caller)
            self._stop_running()
            return result

        tasks = [asyncio.create_task(counted(awaitable)) for awaitable in work]
        self._running.update(tasks)
        self._stop_running()
        try:
            return await asyncio.gather(*tasks)
        except BaseException:
            self._running.add(caller)  # it may catch the error, and go on
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._running.difference_update(tasks)
            for coroutine in filter(inspect.iscoroutine, work):
                coroutine.close()  # some never started
            raise

    def _stop_running(self) -> None:
        self._running.discard(asyncio.current_task())
        if not self._running:
            # Later, so that the task that came last does not run ahead of its place in the order.
            asyncio.get_running_loop().call_soon(self._admit)

    def _admit(self) -> None:
        batch = sorted(self._waiting, key=lambda entry: entry[0])
        self._waiting = []
        for _, task, admitted in batch:
            if not admitted.done():
                self._running.add(task)
                admitted.set_result(None)
