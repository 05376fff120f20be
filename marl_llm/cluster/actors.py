"""What runs in the cluster's processes: the same samplers, players and coach as in a single one.

They load on first use, so that an error reaches the caller as it is, and one that Ray restarted is whole.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import psutil
import torch
import torch.distributed as dist
from safetensors.torch import load, save

from marl_llm.cast import Cast
from marl_llm.cluster.parcel import Parcel
from marl_llm.cluster.session import ray
from marl_llm.cluster.wire import Arrays, from_arrays, to_arrays
from marl_llm.coach import LocalCoach
from marl_llm.env.game import Environment
from marl_llm.env.isolation import start_environment
from marl_llm.learning.peers import Peers
from marl_llm.model.hardware import choose_dtype
from marl_llm.players import Batch, LocalPlayers
from marl_llm.types import Completion, Episode, Request, Sampler, TokenCount
from marl_llm.weights import Weights

_GATHER_SECONDS = 0.01


class Unpublished(Exception):
    """The sampler was restarted, and has none of the adapters yet."""


class _Actor:
    def __init__(self, parcel: Parcel, gpus: float = 0.0, threads: int = 1) -> None:
        self._parcel, self._gpus, self._held = parcel, gpus, contextlib.ExitStack()
        self._device = torch.device("cuda:0" if gpus else "cpu")
        torch.set_num_threads(threads)

    @cached_property
    def _cast(self) -> Cast:
        config, policies, scratch = self._parcel.unpack()
        self._held.enter_context(scratch)
        return Cast.load(config, policies)

    def close(self) -> None:
        self._held.close()


class RolloutWorker(_Actor):
    @cached_property
    def _environment(self) -> Environment:
        return self._held.enter_context(contextlib.closing(start_environment(self._cast.config.env)))

    async def ready(self) -> None:
        _ = self._environment

    async def play(self, batch: Batch, sampler: Any) -> list[Episode]:
        remote: Any = _RemoteSampler(sampler)
        return await LocalPlayers(self._cast, self._environment, remote, repeatable=False).play(batch)


class _RemoteSampler:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def sample(self, request: Request) -> list[Completion]:
        return await self._actor.sample.remote(request)


class SamplerActor(_Actor):
    _gathering: asyncio.Task[None] | None = None

    @cached_property
    def _versions(self) -> dict[str, int]:
        return {}

    @cached_property
    def _sampler(self) -> Sampler:
        cast, share = self._cast, min(self._gpus, 1) or 1
        if cast.config.sampling.backend == "torch":
            return Weights(cast, self._device, share, learns=False).sampler(live=False)
        from marl_llm.sampling.vllm_sampler import open_vllm_sampler

        sampling = cast.config.sampling
        if share < 1:
            arguments = {"gpu_memory_utilization": 0.9 * share / len(cast.models)} | sampling.engine_args
            sampling = sampling.model_copy(update={"engine_args": arguments})
        cast = replace(cast, config=cast.config.model_copy(update={"sampling": sampling}))
        sampler = open_vllm_sampler(
            cast, choose_dtype(cast.config.model.dtype, self._device), shares_gpu=False
        )
        return self._held.enter_context(contextlib.closing(sampler))

    async def ready(self) -> None:
        _ = self._sampler

    async def publish(self, newest: Mapping[str, tuple[int, Any]]) -> None:
        """Fetches the versions that it lacks from the object store."""
        for policy, (version, stored) in newest.items():
            if version > self._versions.get(policy, -1):
                arrays = await stored
                if version > self._versions.get(policy, -1):  # a later call may have overtaken this one
                    self._sampler.publish(policy, from_arrays(arrays), version)
                    self._versions[policy] = version

    async def sample(self, request: Request) -> list[Completion]:
        if request.policy not in self._versions:
            raise Unpublished
        # Requests that were sent together arrive one by one, and the first would start a batch of its own.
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
    def host(self, size: int) -> tuple[str, int]:
        """Opens the meeting point of a data-parallel group, on this node's address alone."""
        address = ray.util.get_node_ip_address()
        listener = socket.create_server((address, 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            address, port, size, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return address, port

    def start(
        self,
        trained: Sequence[str],
        own: Sequence[str],
        peers: Peers,
        host: tuple[str, int],
        with_critic: bool,
    ) -> None:
        if peers.size > 1:
            self._join(peers, host)
        cast = self._cast
        if not with_critic:  # a critic reads every policy's replies
            policies = {role: policy for role, policy in cast.policies.items() if policy.name in own}
            models = {policy.model: cast.models[policy.model] for policy in policies.values()}
            cast = replace(cast, policies=policies, models=models)
        self._coach = LocalCoach(
            Weights(cast, self._device, self._gpus or 1), trained, own, peers, with_critic
        )

    def assign(self, episodes: list[Episode]) -> tuple[list[Episode], dict[str, float]]:
        return episodes, self._coach.assign(episodes)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._coach, method)(*arguments)

    def adapters(self) -> dict[str, Arrays]:
        return {policy: to_arrays(adapter) for policy, adapter in self._coach.adapters().items()}

    def state(self) -> bytes:
        return save({name: tensor.cpu().contiguous() for name, tensor in self._coach.state().items()})

    def restore(self, state: bytes) -> None:
        self._coach.restore(load(state))

    def _join(self, peers: Peers, host: tuple[str, int]) -> None:
        address = ray.util.get_node_ip_address()
        for interface, addresses in psutil.net_if_addrs().items():
            if any(found.address == address for found in addresses):  # Gloo would go by the host name
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        store = dist.TCPStore(*host, peers.size) if peers.rank else self._store
        backend = "nccl" if self._gpus == 1 else "gloo"  # NCCL cannot put two ranks on one card
        dist.init_process_group(backend, store=store, rank=peers.rank, world_size=peers.size)
