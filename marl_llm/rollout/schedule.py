"""Overlap: the coming steps' batches are played while the learner updates."""

from collections.abc import Callable
from concurrent.futures import Future

from marl_llm.rollout.runner import RolloutRequest, RolloutRunner
from marl_llm.types import Episode, TokenCount
from marl_llm.utils.aio import BackgroundLoop, cancel_tasks

Played = tuple[list[Episode], dict[str, TokenCount]]
RequestFor = Callable[[int], RolloutRequest]  # gives the problems of a step


class Overlap:
    """Plays the batches of the next `ahead` steps, up to any `last`, on a thread of its own.

    A batch starts only once the oldest weights that its step may train on are published. So no
    batch is ever too stale, and none is dropped.
    """

    def __init__(self, runner: RolloutRunner, request_for: RequestFor, ahead: int, last: int | None) -> None:
        self._runner = runner
        self._request_for = request_for
        self._ahead = ahead
        self._last = last
        self._batches_in_play = 0
        self._started: dict[int, Future[Played]] = {}  # by step
        self._loop = BackgroundLoop("rollouts")

    def step(self, step: int) -> Played:
        """Returns the batch that `step` trains on. Call it once the step before is published."""
        furthest = min(step + self._ahead, self._last or step + self._ahead)
        for coming in range(step, furthest + 1):
            if coming not in self._started:
                self._started[coming] = self._loop.submit(self._play(self._request_for(coming)))
        return self._started.pop(step).result()

    def play(self, request: RolloutRequest) -> Played:
        """Plays `request` beside the batches that are under way."""
        return self._loop.wait(self._play(request))

    def close(self) -> None:
        """Discards unfinished rollouts."""
        self._loop.wait(cancel_tasks())
        self._loop.close(wait=True)

    async def _play(self, request: RolloutRequest) -> Played:
        self._batches_in_play += 1
        try:
            episodes = await self._runner.play(request)
        finally:
            self._batches_in_play -= 1
            if not self._batches_in_play:
                self._runner.sampler.release()
        return episodes, self._runner.sampler.counts()
