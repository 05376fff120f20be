"""Child processes that end with their parent, however it dies."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Pipe
from subprocess import DEVNULL, PIPE
from typing import IO, Any, cast

# A shell that leads a process group. Its input ends when the parent dies, even by SIGKILL. It then
# stops the target, runs its arguments as a command, and kills the group. It needs nothing of the
# child, which may be stuck in compiled code.
_SUPERVISOR = """
trap '' HUP INT TERM
read target grace
read _
[ "$grace" -gt 0 ] && kill -s TERM "$target"
while [ "$grace" -gt 0 ] && kill -s 0 "$target"; do sleep 1; grace=$((grace - 1)); done
"$@"
kill -s KILL 0
"""
_WORKER = """
import importlib, os, sys
from multiprocessing.connection import Connection

function, descriptor = sys.argv[1], int(sys.argv[2])
sys.path[:], sys.argv[1:] = sys.argv[3:], []
os.set_inheritable(descriptor, False)
module, name = function.split(":")
getattr(importlib.import_module(module), name)(Connection(descriptor))
"""
_children: "weakref.WeakSet[ChildProcess]" = weakref.WeakSet()


class ChildProcess(subprocess.Popen[Any]):
    """A `Popen` in its own process group, which is killed if this process dies.

    Call `end` after use. The terminal's Ctrl-C does not reach that group.

    Args:
        command: the program and its arguments.
        grace: seconds between a SIGTERM and the kill, once this process has died. 0 kills at once.
        terminate_group: that SIGTERM goes to the whole group, and not to the child alone.
        folders: removed just before that kill.
        options: for `Popen`.
    """

    def __init__(
        self,
        command: Sequence[Any],
        grace: int = 0,
        terminate_group: bool = False,
        folders: Iterable[Any] = (),
        **options: Any,
    ) -> None:
        folders = list(folders)
        self._supervisor = _start_supervisor(["rm", "-rf", "--", *folders] if folders else [])
        with contextlib.ExitStack() as on_failure:
            self._pipe = cast(IO[bytes], on_failure.enter_context(self._supervisor).stdin)
            super().__init__(command, process_group=self._supervisor.pid, **options)
            self._pipe.write(f"{0 if terminate_group else self.pid} {grace}\n".encode())
            on_failure.pop_all()
        _children.add(self)

    def abandon(self) -> None:
        """Lets the group end as if this process had died, without waiting for it."""
        self._pipe.close()

    def end(self) -> None:
        """Kills the child with all that it started, and waits for it."""
        if self._supervisor.returncode is None:  # once it is reaped, its id may be another group's
            with contextlib.suppress(ProcessLookupError, PermissionError), self._supervisor:
                os.killpg(self._supervisor.pid, signal.SIGKILL)
        self.kill()  # in case it has left the group
        self.wait()


class WorkerProcess(ChildProcess):
    """A new interpreter, with our `sys.path`, that calls `module:function` with a `Connection`.

    `connection` is the other end. Unlike `multiprocessing`, it never imports a user's script again.
    """

    def __init__(self, function: str, **options: Any) -> None:
        self.connection, child_end = Pipe()
        descriptor = child_end.fileno()
        command = [sys.executable, "-uP", "-c", _WORKER, function, descriptor, *sys.path]
        options = {"stdin": DEVNULL, "stdout": sys.__stderr__} | options
        with child_end:
            super().__init__([str(word) for word in command], pass_fds=[descriptor], **options)

    def end(self) -> None:
        super().end()
        self.connection.close()


@contextlib.contextmanager
def if_killed(*command: Any) -> Iterator[None]:
    """Has `command` run if this process dies within the block, even by SIGKILL. POSIX only."""
    if os.name != "posix":
        yield
        return
    with _start_supervisor(command) as supervisor:
        try:
            cast(IO[bytes], supervisor.stdin).write(b"0 0\n")  # no child to stop first
            yield
        finally:
            supervisor.kill()


def collect_less_often() -> None:
    """Raises the garbage collector's threshold. At Python's own, it takes a fifth of torch's imports."""
    gc.set_threshold(20_000)


def usable_cores() -> int:
    """Returns the number of logical cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _start_supervisor(last_command: Sequence[Any]) -> subprocess.Popen[bytes]:
    shell = ["/bin/sh", "-c", _SUPERVISOR, "sh", *map(str, last_command)]
    return subprocess.Popen(shell, bufsize=0, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0)


def _abandon_children() -> None:
    for child in list(_children):
        child.abandon()


if hasattr(os, "register_at_fork"):  # a fork's copies of the pipes would hide our death
    os.register_at_fork(after_in_child=_abandon_children)
