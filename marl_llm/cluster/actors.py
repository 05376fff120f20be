"""The Ray actors, and the `RolloutRunner` through which the trainer calls them.

They wrap the same sampler, rollout runner and learners as a run in one process. They load on first
use, so that an error reaches the caller unchanged, and a restarted actor loads again.
"""

import asyncio
import contextlib
import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from marl_llm.algorithms import Algorithm
from marl_llm.algorithms.own_code import OwnStrategy
from marl_llm.cluster.file_bundle import FileBundle, Unpacked
from marl_llm.cluster.learners import RankCall, from_arrays, learner_died, to_arrays
from marl_llm.cluster.rank import LearnerRank
from marl_llm.cluster.session import ActorPool, ray, root_cause, unwrapping_errors
from marl_llm.env.game import Environment
from marl_llm.env.isolation.environment import start_environment
from marl_llm.errors import TrainingError
from marl_llm.methods import choose_algorithm
from marl_llm.model.hardware import actor_device
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout.runner import LocalRolloutRunner, RolloutRequest
from marl_llm.sampling.backends import open_sampler
from marl_llm.types import Completion, Episode, Request, Sampler, TokenCount

log = logging.getLogger("marl_llm")
ATTEMPTS = 5
_GATHER_SECONDS = 0.01


class Unpublished(Exception):
    """A request to a sampler that was restarted, and has none of the adapters yet."""


_LOST = (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError, Unpublished)


class _Actor:
    """The base class of the actors. It unpacks the run's files, and holds what must be closed."""

    def __init__(self, bundle: FileBundle, gpus: float = 0.0, threads: int = 1) -> None:
        self._bundle = bundle
        self._gpus = gpus
        self._resources = ExitStack()
        if not gpus:  # Ray would show it every card, and a local judge would take a learner's
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.set_num_threads(threads)

    @cached_property
    def _unpacked(self) -> Unpacked:
        unpacked = self._bundle.unpack()
        self._resources.enter_context(unpacked.scratch)
        return unpacked

    @cached_property
    def _team_spec(self) -> TeamSpec:
        return TeamSpec.load(self._unpacked.config, self._unpacked.policies)

    def close(self) -> None:
        self._resources.close()


class RolloutWorker(_Actor):
    """The actor that plays episodes in its own environment, with a `SamplerActor`'s replies."""

    @cached_property
    def _environment(self) -> Environment:
        return self._resources.enter_context(closing(start_environment(self._team_spec.config.env)))

    @cached_property
    def _algorithm(self) -> Algorithm:
        return choose_algorithm(self._team_spec.config.algorithm)

    async def ready(self) -> None:
        _ = self._environment

    async def play(self, request: RolloutRequest, sampler: Any) -> list[Episode]:
        remote: Any = _RemoteSampler(sampler)
        runner = LocalRolloutRunner(self._team_spec, self._environment, remote, repeatable=False)
        return await runner.play(self._with_local_files(request))

    def _with_local_files(self, request: RolloutRequest) -> RolloutRequest:
        """A user's strategy, and files that `algorithm.args` names, lie elsewhere on this node."""
        if isinstance(request.strategy, OwnStrategy):
            request = replace(request, strategy=self._algorithm.strategy)
        args = self._team_spec.config.algorithm.args
        return replace(request, settings=request.settings.model_copy(update={"args": args}))


class _RemoteSampler:
    """Forwards a rollout worker's requests to a `SamplerActor`."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def sample(self, request: Request) -> list[Completion]:
        # No sampler on Ray reads the chat, whose pictures the ids carry too.
        return await self._actor.sample.remote(replace(request, chat=None))


class SamplerActor(_Actor):
    """The actor that holds a sampler, with the newest weights of every policy."""

    _gathering: asyncio.Task[None] | None = None

    @cached_property
    def _versions(self) -> dict[str, int]:
        return {}

    @cached_property
    def _sampler(self) -> Sampler:
        return self._resources.enter_context(closing(open_sampler(self._team_spec, gpus=self._gpus)))

    async def ready(self) -> None:
        _ = self._sampler

    async def publish(self, newest: Mapping[str, tuple[int, Any]]) -> None:
        """Fetches the versions that it lacks from the object store."""
        for policy, (version, stored) in newest.items():
            if version > self._versions.get(policy, -1):
                arrays = await stored
                if version > self._versions.get(policy, -1):  # a later call may have come first
                    self._sampler.publish(policy, from_arrays(arrays), version)
                    self._versions[policy] = version

    async def sample(self, request: Request) -> list[Completion]:
        if request.policy not in self._versions:
            raise Unpublished
        # Requests sent together arrive one by one, and the first would start a batch alone.
        if self._gathering is None or self._gathering.done():
            self._gathering = asyncio.create_task(asyncio.sleep(_GATHER_SECONDS))
        await asyncio.shield(self._gathering)
        return await self._sampler.sample(request)

    async def counts(self) -> dict[str, TokenCount]:
        return self._sampler.counts() if self._versions else {}

    async def release(self) -> None:
        if self._versions:
            self._sampler.release()


class LearnerActor(_Actor):
    """The actor that holds a `LearnerRank`."""

    @cached_property
    def _rank(self) -> LearnerRank:
        device = actor_device(self._team_spec.config, self._gpus)
        team_spec = self._team_spec.taught_by(self._unpacked.teachers)
        return LearnerRank(team_spec, device, self._gpus or 1, ray.util.get_node_ip_address())

    def answer(self, method: str, arguments: Sequence[Any]) -> Any:
        return self._rank.answer(method, arguments)


def ask_learners(calls: Sequence[RankCall]) -> list[Any]:
    """The `Ask` that reaches `LearnerActor`s."""
    distinct = {id(call.arguments): call.arguments for call in calls}
    stored = {key: ray.put(arguments) for key, arguments in distinct.items()}
    answers = [call.rank.answer.remote(call.method, stored[id(call.arguments)]) for call in calls]
    waiting = answers
    try:
        with unwrapping_errors():
            while waiting:
                done, waiting = ray.wait(waiting)
                ray.get(done)
            return ray.get(answers)
    except ray.exceptions.RayActorError as error:
        raise learner_died(f"Ray says: {error}") from None


class RaySamplers:
    """Publishes weights to a cluster's samplers, and collects their counts."""

    def __init__(self, actors: ActorPool) -> None:
        self.actors = actors
        self.newest: dict[str, tuple[int, Any]] = {}  # by policy: its version and stored weights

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
        """Calls `method` on each sampler that is up. A dead one is left to the next rollout."""
        answers = []
        for call in [getattr(actor, method).remote() for actor in self.actors.up()]:
            with contextlib.suppress(ray.exceptions.RayActorError), unwrapping_errors():
                answers.append(ray.get(call))
        return answers


class RayRolloutRunner:
    """Splits a request's problems among the workers, and plays a part again if its actor dies."""

    def __init__(self, workers: ActorPool, samplers: ActorPool) -> None:
        self._workers = workers
        self._samplers = samplers
        self.sampler = RaySamplers(samplers)
        self._assigned = 0  # parts so far; the actors take them in turn

    async def play(self, request: RolloutRequest) -> list[Episode]:
        actors = max(len(self._workers.probes), len(self._samplers.probes))
        count = min(actors, len(request.problems))
        tasks = []
        for number in range(count):
            part = replace(request, problems=request.problems[number::count])
            tasks.append(asyncio.create_task(self._play(part, self._assigned + number)))
        self._assigned += count
        try:
            with unwrapping_errors():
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
                cause = root_cause(error)
                if not isinstance(cause, _LOST):
                    raise
            log.warning(
                "A rollout worker or its sampler died. It is replaced, and %d episodes are played again.",
                len(part.problems),
            )
            self._workers.recheck(worker)
            self._samplers.recheck(sampler)
        seeds = [seed for _, seed in part.problems]
        raise TrainingError(
            f"A rollout worker or its sampler died {ATTEMPTS} times on the {part.split} problems "
            f"with seeds {seeds}. The last time: {cause}"
        )
