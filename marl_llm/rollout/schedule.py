"""When batches are played: between updates, or during them."""

from collections.abc import Callable
from concurrent.futures import Future

from marl_llm.rollout.runner import RolloutRequest, RolloutRunner
from marl_llm.types import Episode, TokenCount
from marl_llm.utils.aio import BackgroundLoop, cancel_tasks, run_sync

Played = tuple[list[Episode], dict[str, TokenCount]]
RequestFor = Callable[[int], RolloutRequest]  # gives the problems of a step


class SyncSchedule:
    """Plays each step's batch between two updates, so that training is on-policy."""

    def __init__(self, runner: RolloutRunner, request_for: RequestFor) -> None:
        self._runner = runner
        self._request_for = request_for

    def step(self, step: int) -> Played:
        """Plays the batch that `step` trains on. Call it once the step before is published."""
        return self.play_now(self._request_for(step))

    def play(self, request: RolloutRequest) -> list[Episode]:
        """Plays a batch that nothing trains on, such as an evaluation."""
        episodes, _ = self.play_now(request)
        return episodes

    def play_now(self, request: RolloutRequest) -> Played:
        """Plays `request`, and returns its episodes with the sampler's token counts."""
        try:
            episodes = run_sync(self._runner.play(request))
        finally:
            # This also keeps a step's rounding from depending on what was cached before it.
            self._runner.sampler.release()
        return episodes, self._runner.sampler.counts()

    def close(self) -> None:
        """Stops whatever runs in the background."""


class AsyncSchedule(SyncSchedule):
    """Plays the batches of the next `ahead` steps, up to the `last`, on a thread of its own.

    A batch starts only once the oldest weights that its step may train on are published. So no
    batch is ever too stale, and none is dropped.
    """

    def __init__(self, runner: RolloutRunner, request_for: RequestFor, ahead: int, last: int) -> None:
        super().__init__(runner, request_for)
        self._ahead = ahead
        self._last = last
        self._batches_in_play = 0
        self._started: dict[int, Future[Played]] = {}  # by step
        self._loop = BackgroundLoop("rollouts")

    def step(self, step: int) -> Played:
        furthest = min(step + self._ahead, self._last)
        for coming in range(step, furthest + 1):
            if coming not in self._started:
                self._started[coming] = self._loop.submit(self._play(self._request_for(coming)))
        return self._started.pop(step).result()

    def play_now(self, request: RolloutRequest) -> Played:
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
