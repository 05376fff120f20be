"""A saved team's models, for callers on many threads and event loops."""

import asyncio
import weakref
from collections.abc import Coroutine
from typing import Any, TypeVar

from marl_llm.sampling.runtime import LocalRuntime
from marl_llm.teams.stored_team import check_supplied, load_runtime
from marl_llm.utils.aio import BackgroundLoop

__all__ = ["SharedRuntime", "check_supplied", "load_runtime"]
T = TypeVar("T")


class SharedRuntime:
    """Runs all work with the models on one event loop, where requests that overlap share batches.

    Args:
        local: the models and their sampler.
        keep_cache: the seconds for which the sampler keeps its cache once nothing runs.
    """

    def __init__(self, local: LocalRuntime, keep_cache: float = 0) -> None:
        self.local, self._keep_cache = local, keep_cache
        self._loop = BackgroundLoop("team")
        self._running = 0
        self._releasing: asyncio.TimerHandle | None = None
        weakref.finalize(self, self._loop.close)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await self._loop.run(self._counted(work))

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        return self._loop.wait(self._counted(work))

    async def _counted(self, work: Coroutine[Any, Any, T]) -> T:
        if self._releasing:
            self._releasing.cancel()
        self._running += 1
        try:
            return await work
        finally:
            self._running -= 1
            if not self._running and self._keep_cache:
                self._releasing = asyncio.get_running_loop().call_later(
                    self._keep_cache, self.local.sampler.release
                )
            elif not self._running:
                self.local.sampler.release()
