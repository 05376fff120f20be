"""The `RolloutRunner` of a Ray run, and the handle on its sampler actors."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from marl_llm.cluster.actors import Unpublished
from marl_llm.cluster.learners import to_arrays
from marl_llm.cluster.session import ActorPool, own_errors, ray, root_cause
from marl_llm.errors import TrainingError
from marl_llm.rollout.runner import RolloutRequest
from marl_llm.types import Episode, TokenCount

log = logging.getLogger("marl_llm")
ATTEMPTS = 5
_LOST = (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError, Unpublished)


class RaySamplers:
    """Publishes weights to a cluster's samplers, and collects their counts."""

    def __init__(self, actors: ActorPool) -> None:
        self.actors = actors
        self.newest: dict[str, tuple[int, Any]] = {}  # by policy: its version, and where that is stored

    def publish(self, policy: str, weights: Mapping[str, Any], version: int) -> None:
        self.newest = self.newest | {policy: (version, ray.put(to_arrays(weights)))}

    def counts(self) -> dict[str, TokenCount]:
        totals: dict[str, TokenCount] = defaultdict(TokenCount)
        for counts in self._ask_samplers("counts"):
            for policy, count in counts.items():
                totals[policy].computed += count.computed
                totals[policy].represented += count.represented
        return totals

    def release(self) -> None:
        self._ask_samplers("release")

    def _ask_samplers(self, method: str) -> list[Any]:
        """Calls `method` on each sampler that is up. One that has died is left to the next rollout."""
        answers = []
        for call in [getattr(actor, method).remote() for actor in self.actors.up()]:
            with contextlib.suppress(ray.exceptions.RayActorError), own_errors():
                answers.append(ray.get(call))
        return answers


class RayRolloutRunner:
    """Splits a request's problems among rollout workers, and plays a part again if its actor dies."""

    def __init__(self, workers: ActorPool, samplers: ActorPool) -> None:
        self._workers = workers
        self._samplers = samplers
        self.sampler = RaySamplers(samplers)
        self._assigned = 0

    async def play(self, request: RolloutRequest) -> list[Episode]:
        count = min(max(len(self._workers.probes), len(self._samplers.probes)), len(request.problems))
        first, self._assigned = self._assigned, self._assigned + count
        parts = [replace(request, problems=request.problems[number::count]) for number in range(count)]
        tasks = [asyncio.create_task(self._play(part, number)) for number, part in enumerate(parts, first)]
        try:
            with own_errors():
                played = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return [played[index % count][index // count] for index in range(len(request.problems))]

    async def _play(self, part: RolloutRequest, number: int) -> list[Episode]:
        for _ in range(ATTEMPTS):
            worker = await self._workers.pick(number)
            sampler = await self._samplers.pick(number)
            try:
                await sampler.publish.remote(self.sampler.newest)
                return await worker.play.remote(part, sampler)
            except Exception as error:
                if not isinstance(cause := root_cause(error), _LOST):
                    raise
            log.warning(
                "A rollout worker or its sampler died. It is replaced, and %d episodes are played again.",
                len(part.problems),
            )
            self._workers.recheck(worker)
            self._samplers.recheck(sampler)
        seeds = [seed for _, seed in part.problems]
        raise TrainingError(
            f"A rollout worker or its sampler died {ATTEMPTS} times on the {part.split} problems with seeds "
            f"{seeds}. The last time: {cause}"
        )
