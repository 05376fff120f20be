"""The tier that needs no namespaces: Landlock, a seccomp allowlist, and a supervisor that counts.

The job stays in one process group, since the allowlist has no call that leaves it. RLIMIT_NPROC would count
all the user's processes and exempt root, so each fork waits for the supervisor instead. So does each
signal, which Landlock confines only from version 6.
"""

import _signal  # `signal` and `socket` take milliseconds to import
import _socket
import errno
import fcntl
import os
import struct

from . import allowlist, disk, landlock, notifications, seccomp, standard_library
from .folder import DEVICES
from .libc import call, drop_privileges
from .tier import Tier
from .usage import Usage, all_processes, threads

_PR_SET_CHILD_SUBREAPER = 36
_DESCRIPTOR = struct.Struct("i")


class LandlockTier(Tier):
    def prepare(self) -> None:
        machine = seccomp.this_machine()
        self._forks = {seccomp.number(name, machine) for name in allowlist.FORKS}
        self._moves = {seccomp.number(name, machine) for name in allowlist.MOVES}
        self._kill = seccomp.number("kill", machine)
        self._clone = seccomp.number("clone", machine)
        self._has_forked = False
        if not os.path.exists("/proc/self") or os.readlink("/proc/self") != str(os.getpid()):
            raise OSError("/proc does not show this process")

    def enter(self, job: dict) -> None:
        if not job["landlock"]:
            raise OSError("the kernel has no Landlock, has it turned off, or a container hides it")
        super().enter(job)
        drop_privileges()
        call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that `end` can wait for orphans
        self._supervisor_end, self._job_end = _socket.socketpair()

    def confine(self, job: dict) -> None:
        self._supervisor_end.close()
        standard_library.adapt()
        writable = [f"{job['folder']}/{name}" for name in ("work", "tmp")]
        landlock.restrict(job["visible"], writable + DEVICES, job["landlock"])
        # Two filters, since the allowlist refuses to pass a file descriptor.
        listener = seccomp.install(allowlist.SUPERVISED, seccomp.ALLOW, listen=True)
        self._job_end.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _DESCRIPTOR.pack(listener))])
        os.close(listener)
        seccomp.install(allowlist.rules(), allowlist.DEFAULT)
        if not self._job_end.recv(1):  # the supervisor died before it could tie the job to itself
            os._exit(1)
        self._job_end.close()

    def attach(self, program: int, job: dict) -> None:
        self._job_end.close()
        self._group, self._job = program, job
        passed = self._supervisor_end.recvmsg(1, _socket.CMSG_SPACE(_DESCRIPTOR.size))[1]
        if not passed:  # it has said why on standard error
            raise SystemExit(1)
        (self.listener,) = _DESCRIPTOR.unpack(passed[0][2])
        _kill_when_this_process_ends(program)
        self._supervisor_end.send(b".")

    def answer(self) -> None:
        assert self.listener is not None
        notifications.answer(self.listener, self._decide)

    def usage(self) -> Usage:
        return Usage(self._processes())

    def over_disk(self) -> bool:
        return disk.is_over(self._job["folder"], self._processes(), self._job["disk_bytes"])

    def _decide(self, number: int, argument: int) -> int:
        """Returns the errno with which a supervised call fails, or 0 to let it through."""
        if number in self._moves:  # Landlock checks where to
            return 0
        if number in self._forks:
            if sum(len(threads(pid)) for pid in self._processes()) >= self._job["processes"]:
                return errno.EAGAIN
            self._has_forked |= not (number == self._clone and argument & allowlist.CLONE_THREAD)
            return 0
        if number == self._kill and argument in (0, -self._group):
            return 0
        try:
            return 0 if argument > 0 and os.getpgid(argument) == self._group else errno.EPERM
        except OSError as error:
            return error.errno or errno.EPERM

    def _processes(self) -> list[int]:
        if not self._has_forked:  # which saves listing the machine's processes
            return [self._group]
        return [pid for pid in all_processes() if _group_of(pid) == self._group]


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def _kill_when_this_process_ends(group: int) -> None:
    """Has the kernel kill a process group when this process ends, even by SIGKILL.

    Whichever end of the pipe closes first, the other sends its signal. PR_SET_PDEATHSIG would reach one
    process only.
    """
    for end in os.pipe():
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, _signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
