"""Bridges between blocking code and coroutines, and time limits that leave out waiting."""

import asyncio
import contextlib
import inspect
import os
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_SLICES = 20  # into which a time limit is cut
# Weak, or a task would keep itself and its result alive through its own context.
_Tasks = frozenset[weakref.ref[asyncio.Task[Any]]]
_Queue = list[tuple[Any, asyncio.Task[Any] | None, asyncio.Future[None]]]  # with a key to sort by
# The tasks that await the running code.
_callers: ContextVar[_Tasks] = ContextVar("callers", default=frozenset())
# The running task's index in each `Lockstep.gather` that led to it.
_place: ContextVar[tuple[int, ...]] = ContextVar("place", default=())
_untimed: dict[object, _Tasks] = {}  # the callers of each open `untimed` block
_restarted: "weakref.WeakSet[asyncio.Task[Any]]" = weakref.WeakSet()


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run` that also works where a loop is running already, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_beside(coroutine)
    return asyncio.run(coroutine)


def _run_beside(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs `coroutine` on another thread's loop, and cancels it on Ctrl-C."""
    started: Future[asyncio.Task[Any] | None] = Future()

    async def main() -> T:
        started.set_result(asyncio.current_task())
        return await coroutine

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(asyncio.run, main())
        try:
            return result.result()
        except KeyboardInterrupt:
            if task := started.result():
                with contextlib.suppress(RuntimeError):  # the loop has closed meanwhile
                    task.get_loop().call_soon_threadsafe(task.cancel)
            raise


class BackgroundLoop:
    """An event loop on a thread of its own, which starts at its first use in each process.

    `threads` bounds its default executor.
    """

    def __init__(self, name: str, threads: int | None = None) -> None:
        self._name, self._threads = name, threads
        self._loops: dict[int, asyncio.AbstractEventLoop] = {}
        self._starting = threading.Lock()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if os.getpid() not in self._loops:
                loop = self._loops[os.getpid()] = asyncio.new_event_loop()
                loop.set_default_executor(ThreadPoolExecutor(self._threads))
                self._thread = threading.Thread(
                    target=_run_until_stopped, args=(loop,), name=self._name, daemon=True
                )
                self._thread.start()
            return self._loops[os.getpid()]

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Awaits `work` from another loop. Cancelling this cancels it."""
        return await asyncio.wrap_future(self.submit(work))

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Blocks until `work` is done. An interrupt cancels it."""
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    def call_soon(self, function: Callable[..., object], *args: Any) -> None:
        """Calls `function` on the loop, unless that is closed. A finalizer may use it."""
        if loop := self._loops.get(os.getpid()):
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(function, *args)

    def close(self, wait: bool = False) -> None:
        """Has the loop cancel its tasks and end. Do not `wait` if a user's code may block it."""
        if loop := self._loops.pop(os.getpid(), None):
            loop.call_soon_threadsafe(loop.stop)
            if wait:
                self._thread.join()


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    tasks = asyncio.all_tasks(loop)
    for task in tasks:
        task.cancel()
    if tasks:
        loop.run_until_complete(asyncio.wait(tasks, timeout=5))
    loop.close()


async def cancel_tasks(tasks: Iterable[asyncio.Task[Any]] | None = None) -> None:
    """Cancels `tasks` and waits for them to end; by default, all other tasks of this loop."""
    if tasks is None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def finishes_within(task: asyncio.Task[Any], seconds: float) -> bool:
    """Waits up to `seconds` for `task`. Time in a blocked loop or in `untimed` does not count."""
    left = _SLICES
    while left and not task.done():
        await asyncio.wait([task], timeout=seconds / _SLICES)
        is_untimed = any(weakref.ref(task) in callers for callers in _untimed.copy().values())
        if not is_untimed:
            left -= 1
        if task in _restarted:
            _restarted.discard(task)
            left = _SLICES
    return task.done()


def restart_clock() -> None:
    """Gives the tasks that await this code their whole time limit again."""
    for reference in _callers.get():
        if task := reference():
            _restarted.add(task)


def track_task() -> None:
    """Makes the running task's clock stop for `untimed` blocks in the work that it starts."""
    if task := asyncio.current_task():
        _callers.set(_callers.get() | {weakref.ref(task)})


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """A block whose time does not count against `env.step_timeout`, as for waiting in a queue."""
    key = object()
    _untimed[key] = _callers.get()
    try:
        yield
    finally:
        del _untimed[key]


class Slots:
    """A semaphore for threads. Waiting for it counts against no time limit."""

    def __init__(self, count: int) -> None:
        self._free = threading.BoundedSemaphore(count)

    def __enter__(self) -> None:
        with untimed():
            self._free.acquire()

    def __exit__(self, *_: object) -> None:
        self._free.release()


class ResourcePool(Generic[T]):
    """Lends each of its items to one task at a time. Unlike asyncio's locks, it spans loops."""

    def __init__(self, items: Iterable[T]) -> None:
        self._free = deque(items)
        self._waiting: deque[Future[T]] = deque()
        self._lock = threading.RLock()

    @property
    def wanted(self) -> bool:
        return bool(self._waiting)

    @contextlib.asynccontextmanager
    async def lend(self) -> AsyncIterator[T]:
        loan: Future[T] = Future()
        self._waiting.append(loan)
        self._hand_out()
        try:
            if not loan.done():
                track_task()
                with untimed():
                    await asyncio.wrap_future(loan)
            yield loan.result()
        finally:
            if not loan.cancel():
                self._free.append(loan.result())
                self._hand_out()

    def _hand_out(self) -> None:
        with self._lock:
            while self._free and self._waiting:
                loan = self._waiting.popleft()
                if loan.set_running_or_notify_cancel():
                    loan.set_result(self._free.popleft())


class Worker:
    """One thread that runs calls in turn. Unlike an executor, it lets Python exit if one hangs."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.stuck = False  # a caller gave up on it
        self.thread = threading.Thread(target=_serve, args=(self._calls,), daemon=True)
        self.thread.start()
        weakref.finalize(self, self._calls.put, None)

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        callers = _callers.get()

        def call() -> None:
            # The rest of the context, such as Decimal's precision, stays the thread's.
            _callers.set(callers)
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args))
                except StopIteration as error:  # asyncio cannot carry it, and would hang
                    future.set_exception(RuntimeError(f"{function} raised {error!r}"))
                except BaseException as error:
                    future.set_exception(error)

        self._calls.put(call)
        return future

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        track_task()
        future = self.submit(function, *args)
        try:
            return await asyncio.wrap_future(future)
        finally:
            self.stuck |= future.cancelled() or not future.done()


def _serve(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        call()
        del call


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Runs a blocking function on a new thread, and returns its result.

    If the function hangs, Python can still exit.

    Args:
        function: the function to call.
        *args: its arguments.
    """
    return await Worker().run(function, *args)


def stack_of(task: asyncio.Task[Any]) -> traceback.StackSummary:
    """Returns the stack of `task`, followed into the `Worker` that it waits for."""
    frames = []
    waiting: Any = task.get_coro()
    while frame := getattr(waiting, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        if frame.f_code is Worker.run.__code__:
            if inside := sys._current_frames().get(frame.f_locals["self"].thread.ident):
                frames += reversed(list(traceback.walk_stack(inside)))
            break
        waiting = getattr(waiting, "cr_await", None)
    return traceback.StackSummary.extract(iter(frames))


class Lockstep:
    """A barrier: holds tasks until all of them wait here, then lets them through sorted by key.

    Batch shapes change rounding, so admitting them as they come (`enabled=False`) is not
    repeatable. It counts the task that makes it, and those that its `gather` starts.
    """

    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled
        self._running = {asyncio.current_task()}  # waiting neither here nor in `gather`
        self._waiting: _Queue = []
        self._taking_turns: _Queue = []

    def counts_this_task(self) -> bool:
        """Whether the calling task may use the barrier."""
        return asyncio.current_task() in self._running

    async def wait(self, key: Any) -> None:
        """Returns once every other task waits too, in the order of `key`."""
        await self._wait_in(self._waiting, key)

    async def take_turn(self) -> None:
        """Returns once every other task waits too, in the order in which `gather` got the tasks.

        Those in `wait` are held meanwhile, so their batch stays whole.
        """
        await self._wait_in(self._taking_turns, _place.get())

    async def _wait_in(self, queue: _Queue, key: Any) -> None:
        if not self._enabled:
            return
        admitted = asyncio.get_running_loop().create_future()
        queue.append((key, asyncio.current_task(), admitted))
        self._stop_running()
        await admitted

    async def gather(self, awaitables: Iterable[Awaitable[T]]) -> list[T]:
        """Runs `awaitables` as tasks. The first failure cancels the others, and is raised."""
        work = list(awaitables)
        if len(work) <= 1:
            return [await awaitable for awaitable in work]
        caller = asyncio.current_task()
        unfinished = len(work)

        async def counted(index: int, awaitable: Awaitable[T]) -> T:
            nonlocal unfinished
            _place.set((*_place.get(), index))
            result = await awaitable
            unfinished -= 1
            if not unfinished:
                self._running.add(caller)
            self._stop_running()
            return result

        tasks = [asyncio.create_task(counted(*numbered)) for numbered in enumerate(work)]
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
        for queue in self._taking_turns, self._waiting:
            if self._running:
                return
            for _, task, admitted in sorted(queue, key=lambda entry: entry[0]):
                if not admitted.done():
                    self._running.add(task)
                    admitted.set_result(None)
            queue.clear()
