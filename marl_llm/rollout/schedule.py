"""When batches are played: between updates, or during them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future

from marl_llm.rollout.runner import RolloutRequest, RolloutRunner
from marl_llm.types import Episode, TokenCount
from marl_llm.utils.aio import BackgroundLoop, run_sync

Played = tuple[list[Episode], dict[str, TokenCount]]


class SyncSchedule:
    """Plays each step's batch between two updates, so that training is on-policy.

    Args:
        runner: plays the batches.
        request_for: gives the problems of a step.
    """

    def __init__(self, runner: RolloutRunner, request_for: Callable[[int], RolloutRequest]) -> None:
        self._runner = runner
        self._request_for = request_for

    def step(self, step: int) -> Played:
        """Plays the batch that `step` trains on. Call it once the step before has been published."""
        return self.play_now(self._request_for(step))

    def play(self, request: RolloutRequest) -> list[Episode]:
        """Plays a batch that nothing trains on, such as an evaluation."""
        return self.play_now(request)[0]

    def close(self) -> None:
        """Stops whatever runs in the background."""

    def play_now(self, request: RolloutRequest) -> Played:
        """Plays `request`, and returns its episodes with the sampler's token counts."""
        try:
            episodes = run_sync(self._runner.play(request))
        finally:
            # Also keeps a step's rounding from depending on what was cached before it.
            self._runner.sampler.release()
        return episodes, self._runner.sampler.counts()


class AsyncSchedule(SyncSchedule):
    """Plays the batches of the next `ahead` steps, up to the `last`, on a thread of its own.

    A batch starts only when the oldest version that its step may train on is out, so none is ever dropped.
    """

    def __init__(
        self, runner: RolloutRunner, request_for: Callable[[int], RolloutRequest], ahead: int, last: int
    ) -> None:
        super().__init__(runner, request_for)
        self._ahead = ahead
        self._last = last
        self._playing = 0
        self._started: dict[int, Future[Played]] = {}
        self._loop = BackgroundLoop("rollouts")

    def step(self, step: int) -> Played:
        for coming in range(step, min(step + self._ahead, self._last) + 1):
            if coming not in self._started:
                self._started[coming] = self._loop.submit(self._play(self._request_for(coming)))
        return self._started.pop(step).result()

    def close(self) -> None:
        """Discards unfinished rollouts."""
        self._loop.wait(_cancel_the_rest())
        self._loop.close(wait=True)

    def play_now(self, request: RolloutRequest) -> Played:
        return self._loop.wait(self._play(request))

    async def _play(self, request: RolloutRequest) -> Played:
        self._playing += 1
        try:
            episodes = await self._runner.play(request)
        finally:
            self._playing -= 1
            if not self._playing:
                self._runner.sampler.release()
        return episodes, self._runner.sampler.counts()


async def _cancel_the_rest() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
