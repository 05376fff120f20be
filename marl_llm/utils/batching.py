"""Gathers calls that arrive at about the same time into batches."""

import asyncio
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from marl_llm.utils.aio import untimed

Item = TypeVar("Item")
Answer = TypeVar("Answer")
_GATHERING_SECONDS = 0.02  # in which the other episodes of a step arrive


class Batcher(Generic[Item, Answer]):
    """Calls `work` on a thread of its own, with all items that are waiting. Any loop may ask.

    `work` returns an answer for each item, in order. If it raises, all its callers get that error.
    """

    def __init__(self, work: Callable[[list[Item]], Sequence[Answer]]) -> None:
        self._work = work
        self._waiting: queue.SimpleQueue[tuple[Item, Future[Answer]]] = queue.SimpleQueue()
        self._thread = ThreadPoolExecutor(1, "batches")

    async def __call__(self, item: Item) -> Answer:
        answer: Future[Answer] = Future()
        self._waiting.put((item, answer))
        self._thread.submit(self._answer_all)
        with untimed():  # most of the wait is for the items of others
            return await asyncio.wrap_future(answer)

    def _answer_all(self) -> None:
        if self._waiting.empty():
            return
        time.sleep(_GATHERING_SECONDS)
        asked = [self._waiting.get() for _ in range(self._waiting.qsize())]
        asked = [(item, future) for item, future in asked if future.set_running_or_notify_cancel()]
        try:
            answers = self._work([item for item, _ in asked]) if asked else []
        except Exception as error:
            for _, future in asked:
                future.set_exception(error)
        else:
            for (_, future), answer in zip(asked, answers, strict=True):
                future.set_result(answer)
