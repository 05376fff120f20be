"""Joins a Ray cluster or starts a local one, tracks its actors, and carries their errors back."""

import asyncio
import contextlib
import importlib
import logging
import os
import re
import signal
import threading
from collections.abc import Iterator
from typing import Any

import psutil

from marl_llm.errors import InputError, TrainingError
from marl_llm.utils.importing import require
from marl_llm.utils.process import if_killed

log = logging.getLogger("marl_llm")
ray: Any = require("ray", "ray")
WARNING_SECONDS = 120  # of waiting for the cluster
_POLL_SECONDS = 0.25
_LOCAL_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps to loopback on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
}
# A private module of Ray's, a name in it, its replacement, and what Ray may do without that.
_LOCAL_PATCHES = (
    ("ray_constants", "ENABLE_RAY_CLUSTER", False, "listen on this machine's public address"),
    ("services", "start_api_server", lambda *_, **__: ("", None), "ask cloud providers' metadata addresses"),
)


@contextlib.contextmanager
def connect(address: str | None, cpus: int = 1, gpus: int | None = None) -> Iterator[None]:
    """Joins the cluster at `address`, or starts one on loopback with `gpus` and at least `cpus`.

    A connection that is open already is kept.
    """
    if ray.is_initialized():
        yield
        return
    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():  # Ray keeps its handler
            undo.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        undo.callback(ray.shutdown, **({} if address else {"wait_for_processes": True}))
        if address:
            try:
                ray.init(address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise InputError(
                    f"ray.address: cannot join '{address}': {str(error).splitlines()[0]} "
                    "Give 'auto' or the HOST:PORT that `ray start --head` printed."
                ) from error
        else:
            undo.enter_context(keeping_to_this_machine())
            # Ray's own count heeds a container's limit, where the operating system's does not.
            cpus = max(cpus, ray._private.utils.get_num_cpus(override_docker_cpu_warning=True))
            ray.init(
                "local", num_cpus=cpus, num_gpus=gpus, include_dashboard=False, logging_level=logging.ERROR
            )
            # Ray's agents would outlive us by a minute, calling a control store that dies with us.
            undo.enter_context(if_killed("sh", "-c", 'kill -s KILL "$@"', "sh", *_agents()))
        yield


def _agents() -> list[int]:
    """Returns the process ids of the agents of the Ray node that this process has started."""
    agents = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline()[:3])
            if re.search(r"ray::\w+Agent|/ray/\S*agent(/main)?\.py", command):
                agents.append(process.pid)
    return agents


@contextlib.contextmanager
def keeping_to_this_machine() -> Iterator[None]:
    """Makes the Ray nodes that start meanwhile listen on loopback alone, and call no other host.

    Anyone who can reach Ray's ports can run code. Its API server asks the cloud providers'
    metadata addresses where it runs, even with the dashboard and usage statistics off. We do not
    need it.

    The variable for loopback is read when Ray is imported, so its constant is patched too. A patch
    whose private target is gone is skipped, with a warning.
    """
    with contextlib.ExitStack() as undo:
        for name, value in _LOCAL_VARIABLES.items():
            if name in os.environ:
                undo.callback(os.environ.update, {name: os.environ[name]})
            undo.callback(os.environ.pop, name, None)
            os.environ[name] = value
        for source, name, replacement, risk in _LOCAL_PATCHES:
            try:
                module = importlib.import_module(f"ray._private.{source}")
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, replacement)
            except (ImportError, AttributeError):
                log.warning("Ray %s has no %s.%s, so it may %s.", ray.__version__, source, name, risk)
        yield


def root_cause(error: Any) -> Exception:
    """Returns the original error. Ray wraps it once for each actor that it passes through."""
    while isinstance(error, ray.exceptions.RayTaskError):
        error = error.cause
    return error


@contextlib.contextmanager
def unwrapping_errors() -> Iterator[None]:
    """Raises our errors as an actor raised them, without Ray's traceback in the message."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        cause = root_cause(error)
        if isinstance(cause, InputError | TrainingError):
            raise cause from None
        raise


class ActorPool:
    """Actors of one kind, and which of them are ready for work."""

    def __init__(self, kind: str, actors: list[Any]) -> None:
        self.kind = kind
        self.probes: dict[Any, Any] = {}  # each answers once its actor has loaded
        for actor in actors:
            self.recheck(actor)

    def recheck(self, actor: Any) -> None:
        """Probes `actor` again. It gets no work until it has answered."""
        self.probes[actor] = actor.ready.remote()

    def up(self) -> list[Any]:
        probes = dict(self.probes)
        done, _ = ray.wait(list(probes.values()), num_returns=len(probes), timeout=0)
        answered = [actor for actor, probe in probes.items() if probe in done]
        return [actor for actor in answered if self._loaded(actor, probes[actor])]

    async def pick(self, number: int) -> Any:
        """Returns the actor whose turn `number` is, once any is up."""
        waited = 0.0
        while not (actors := self.up()):
            await asyncio.sleep(_POLL_SECONDS)
            waited += _POLL_SECONDS
            if waited % WARNING_SECONDS == 0:
                log.warning("No %s is up. Waiting for the cluster to make room for one.", self.kind)
        return actors[number % len(actors)]

    def _loaded(self, actor: Any, probe: Any) -> bool:
        """Whether `actor` has loaded. Raises the error with which it failed to."""
        try:
            with unwrapping_errors():
                ray.get(probe)
        except ray.exceptions.RayActorError:  # it is still restarting
            self.recheck(actor)
            return False
        return True
