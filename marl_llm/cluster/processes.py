"""The ranks of a sharded learner as child processes, for a run without Ray."""

import contextlib
import logging
import os
import subprocess
import sys
import traceback
from collections.abc import Sequence
from functools import cache
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import torch

from marl_llm.cluster.learners import Call, RemoteLearnerGroup, learner_died
from marl_llm.cluster.rank import LearnerRank
from marl_llm.errors import InputError, TrainingError
from marl_llm.model.hardware import rank_devices
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.utils.process import ChildProcess

_BOOT = (
    "import sys; fd, sys.path[:], sys.argv[1:] = int(sys.argv[1]), sys.argv[2:], []; "
    "from marl_llm.cluster.processes import serve; serve(fd)"
)


def start_ranks(team_spec: TeamSpec, resources: contextlib.ExitStack) -> RemoteLearnerGroup:
    """Starts a process for each shard, and returns them as the learners. Closing `resources` ends them."""
    devices = rank_devices(team_spec.config)
    threads = max(1, torch.get_num_threads() // len(devices))
    connections = []
    for device in devices:
        ours, theirs = Pipe()
        connections.append(resources.enter_context(ours))
        with theirs:
            child = ChildProcess(
                [sys.executable, "-uP", "-c", _BOOT, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                pass_fds=[theirs.fileno()],
                env={"NCCL_SOCKET_IFNAME": "lo", **os.environ},
            )
        resources.callback(child.end)
        ours.send((team_spec.config, team_spec.policies, device, threads, len(connections) == 1))
    return RemoteLearnerGroup([connections], team_spec, _ask)


def serve(descriptor: int) -> None:
    """Answers the parent's calls until it hangs up."""
    with Connection(descriptor) as parent, contextlib.suppress(EOFError, ConnectionError):
        config, policies, device, threads, is_first = parent.recv()
        torch.set_num_threads(threads)
        logging.basicConfig(format="%(message)s")
        logging.getLogger("marl_llm").setLevel(logging.INFO if is_first else logging.ERROR)
        rank = cache(lambda: LearnerRank(TeamSpec.load(config, policies), device, 1, "127.0.0.1"))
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


def _ask(calls: Sequence[Call]) -> list[Any]:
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
