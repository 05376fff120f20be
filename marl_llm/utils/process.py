"""Child processes that end with their parent, however it dies."""

import contextlib
import os
import signal
import subprocess
import weakref
from collections.abc import Iterable, Iterator, Sequence
from subprocess import DEVNULL, PIPE
from typing import IO, Any, cast

# A shell that leads the child's process group. Its input ends when the parent dies, even by SIGKILL, and it
# needs nothing of the child, which may be stuck in compiled code.
_SUPERVISOR = """
trap '' HUP INT TERM
read target grace
read _
[ "$grace" -gt 0 ] && kill -s TERM "$target"
while [ "$grace" -gt 0 ] && kill -s 0 "$target"; do sleep 1; grace=$((grace - 1)); done
[ $# -gt 0 ] && rm -rf -- "$@"
kill -s KILL 0
"""
_children: "weakref.WeakSet[ChildProcess]" = weakref.WeakSet()


class ChildProcess(subprocess.Popen[Any]):
    """A `Popen` in a process group of its own, which is killed if this process dies. Call `end` after use.

    The terminal's Ctrl-C does not reach that group.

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
        shell = ["/bin/sh", "-c", _SUPERVISOR, "sh", *folders]
        self._supervisor = subprocess.Popen(
            shell, bufsize=0, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0
        )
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


@contextlib.contextmanager
def if_killed(*command: Any) -> Iterator[None]:
    """Has `command` run if this process dies within the block, even by SIGKILL. It needs a POSIX shell."""
    if os.name != "posix":
        yield
        return
    shell = ["/bin/sh", "-c", 'trap "" HUP INT TERM; read _ || exec "$@"', "sh", *map(str, command)]
    with subprocess.Popen(shell, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0) as waiting:
        try:
            yield
        finally:
            waiting.kill()


if hasattr(os, "register_at_fork"):  # a fork's copies of the pipes would hide our death
    os.register_at_fork(after_in_child=lambda: list(map(ChildProcess.abandon, _children)))
