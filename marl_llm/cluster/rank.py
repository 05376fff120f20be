"""A learner outside the process that was started: a Ray actor's, or a child process."""

import contextlib
import logging
import os
import socket
import traceback
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil
import torch
import torch.distributed as dist
from safetensors.torch import load, save

from marl_llm.cluster.learners import Arrays, RankCall, RemoteLearnerGroup, learner_died, to_arrays
from marl_llm.errors import InputError, TrainingError
from marl_llm.learning.batch import DataParallelGroup
from marl_llm.learning.learner import LocalLearnerGroup
from marl_llm.methods import choose_algorithm
from marl_llm.model.hardware import rank_devices
from marl_llm.model.pool import ModelPool
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.utils.process import WorkerProcess

log = logging.getLogger("marl_llm")
# How long a rank waits for the others. One may still be downloading the model, and the process that
# was started notices one that dies.
_PATIENCE = timedelta(hours=2)


class LearnerRank:
    """Trains some policies on its `share` of `device`. Its group reaches it at `address`."""

    def __init__(self, team_spec: TeamSpec, device: torch.device, share: float, address: str) -> None:
        self._team_spec = team_spec
        self._device = device
        self._share = share
        self._address = address

    def answer(self, method: str, arguments: Sequence[Any]) -> Any:
        """Calls a method of this class, or else of the learners that `start` made."""
        target = self if hasattr(self, method) else self._learners
        return getattr(target, method)(*arguments)

    def host(self, size: int) -> tuple[str, int]:
        """Opens the `TCPStore` of a group of `size` ranks, on this machine's address alone."""
        listener = socket.create_server((self._address, 0))
        host = self._address, listener.getsockname()[1]
        self._store = dist.TCPStore(
            *host,
            size,
            is_master=True,
            timeout=_PATIENCE,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return host

    def start(
        self,
        trained: Sequence[str],
        held: Sequence[str],
        group: DataParallelGroup,
        host: tuple[str, int],
        with_critic: bool,
    ) -> None:
        """Joins `group` at `host`, and loads the models. See `LocalLearnerGroup` for the rest."""
        if group.size > 1:
            self._join(group, host)
        team_spec = self._team_spec
        if not with_critic:  # a critic reads every policy's replies
            team_spec = team_spec.with_only(held)
        pool = ModelPool(team_spec, self._device, self._share, sharded=group.sharded)
        pool.prepare_to_learn()
        algorithm = choose_algorithm(team_spec.config.algorithm)
        self._learners = LocalLearnerGroup(pool, trained, held, group, with_critic, algorithm=algorithm)

    def adapters(self) -> dict[str, Arrays]:
        return {name: to_arrays(weights) for name, weights in self._learners.adapters().items()}

    def state(self) -> bytes:
        return save({name: tensor.cpu().contiguous() for name, tensor in self._learners.state().items()})

    def restore(self, state: bytes) -> None:
        self._learners.restore(load(state))

    def _join(self, group: DataParallelGroup, host: tuple[str, int]) -> None:
        # Gloo would choose its network interface by the host's name.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(entry.address == self._address for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        on_gpu = self._device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self._device)
        backend = "nccl" if on_gpu and self._share >= 1 else "gloo"
        if on_gpu and backend == "gloo" and not group.rank:
            log.warning("NCCL cannot share a GPU, so the learners' gradients take the slower Gloo.")
        store = dist.TCPStore(*host, group.size, timeout=_PATIENCE) if group.rank else self._store
        dist.init_process_group(
            backend, store=store, rank=group.rank, world_size=group.size, timeout=_PATIENCE
        )


def start_ranks(team_spec: TeamSpec, resources: contextlib.ExitStack) -> RemoteLearnerGroup:
    """Starts a learner's process for each shard. Closing `resources` ends them."""
    devices = rank_devices(team_spec.config)
    threads = max(1, torch.get_num_threads() // len(devices))
    connections: list[Connection] = []
    for device in devices:
        variables = {"NCCL_SOCKET_IFNAME": "lo", **os.environ}
        worker = WorkerProcess("marl_llm.cluster.rank:serve", env=variables)
        resources.callback(worker.end)
        is_first = not connections
        worker.connection.send(
            (team_spec.config, team_spec.policies, team_spec.teachers, device, threads, is_first)
        )
        connections.append(worker.connection)
    return RemoteLearnerGroup([connections], team_spec, _ask)


def serve(parent: Connection) -> None:
    """Answers the parent's calls until it hangs up."""
    with parent, contextlib.suppress(EOFError, ConnectionError):
        config, policies, teachers, device, threads, is_first = parent.recv()
        torch.set_num_threads(threads)
        logging.basicConfig(format="%(message)s")
        logging.getLogger("marl_llm").setLevel(logging.INFO if is_first else logging.ERROR)
        # It loads at the first call, so that an error reaches the parent as that call's answer.
        rank = cache(
            lambda: LearnerRank(TeamSpec.load(config, policies).taught_by(teachers), device, 1, "127.0.0.1")
        )
        while True:
            method, arguments = parent.recv()
            try:
                answer = rank().answer(method, arguments)
            except (InputError, TrainingError) as error:
                answer = error
            except Exception:
                answer = TrainingError(f"A learner failed. {traceback.format_exc()}")
            parent.send(answer)
            del answer, arguments


def _ask(calls: Sequence[RankCall]) -> list[Any]:
    """The `Ask` that reaches the processes of `start_ranks`."""
    answers: dict[Any, Any] = {}
    try:
        for call in calls:
            call.rank.send((call.method, call.arguments))
        while waiting := [call.rank for call in calls if call.rank not in answers]:
            connection: Any = wait(waiting)[0]
            answers[connection] = connection.recv()
            if isinstance(answers[connection], Exception):
                raise answers[connection]
    except (EOFError, ConnectionError):
        raise learner_died("Its process ended, perhaps for want of memory.") from None
    return [answers[call.rank] for call in calls]
