"""Bridges between blocking code and coroutines."""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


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


class Worker:
    """One thread that runs calls in turn. Unlike an executor's, it does not hold up the exit if one hangs."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        threading.Thread(target=_serve, args=(self._calls,), daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args))
                except StopIteration as error:  # asyncio cannot carry this one, and would wait for ever
                    future.set_exception(RuntimeError(f"{function} raised {error!r}"))
                except BaseException as error:
                    future.set_exception(error)

        self._calls.put(call)
        return future

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self.submit(function, *args))


def _serve(calls: SimpleQueue[Callable[[], None] | None]) -> None:
    while call := calls.get():
        call()
        del call


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    return await Worker().run(function, *args)
