"""The tier that needs no namespaces: Landlock, a seccomp allowlist, and a supervisor that counts.

The job stays in one process group, since the allowlist has no call that leaves it. RLIMIT_NPROC
would count all the user's processes and exempt root, so each fork waits for the supervisor
instead. So does each signal, which Landlock confines only from version 6. The file system has no
limit for the job's files, so the supervisor also measures those.
"""

import _multiprocessing
import _signal  # `signal` and `socket` take milliseconds to import
import _socket
import ctypes
import errno
import fcntl
import os
import select
import stat
import struct

from . import allowlist, landlock, seccomp
from .folder import DEVICES, MOST_FILES
from .libc import call, drop_privileges
from .tier import Tier, Usage, all_processes, is_alive, threads

TYPE_CHECKING = False  # `typing` takes milliseconds to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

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
        _adapt_standard_library()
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
        _answer_waiting_call(self.listener, self._decide)

    def usage(self) -> Usage:
        return Usage(self._processes())

    def over_disk(self) -> bool:
        return _is_over_disk(self._job["folder"], self._processes(), self._job["disk_bytes"])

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

    Whichever end of the pipe closes first, the other sends its signal. PR_SET_PDEATHSIG would
    reach one process only.
    """
    for end in os.pipe():
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, _signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


# The supervisor's side of seccomp's user notifications; see seccomp_unotify(2).
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_REQUEST = struct.Struct("=Q8xi12xi44x")  # its id, the call's number, and the first argument
_RESPONSE = struct.Struct("=QqiI")
_CONTINUE = 1


def _answer_waiting_call(listener: int, decide: "Callable[[int, int], int]") -> None:
    """Answers one waiting call, if there is one. `decide` gives its errno, or 0 to let it through.

    It sees only the call's number and first argument, which the job cannot change while it waits.
    """
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    if not any(events & select.POLLIN for _, events in waiting.poll(0)):  # receiving would block
        return
    request = bytearray(_REQUEST.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, request)
        id_, number, argument = _REQUEST.unpack(request)
        error = decide(number, argument)
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(id_, 0, -error, 0 if error else _CONTINUE))
    except (FileNotFoundError, InterruptedError):  # a signal ended the caller's wait, or ours
        return


def _is_over_disk(folder: str, processes: list[int], most_bytes: int) -> bool:
    """Whether the files in `folder`, with deleted ones that `processes` hold, pass the limits.

    So do files that cannot be measured, as in a folder that may not be listed.
    """
    sizes: dict[int, int] = {}  # by inode
    try:
        if _add_named(folder, sizes) > MOST_FILES:
            return True
        for pid in processes:
            if thread := next(filter(is_alive, threads(pid)), None):
                _add_deleted(thread, os.path.basename(folder), sizes)
    except OSError:
        return True
    return len(sizes) > MOST_FILES or sum(sizes.values()) > most_bytes


def _add_named(folder: str, sizes: dict[int, int]) -> int:
    """Adds the files below `folder`, and returns the count of names. Stops at too many."""
    count, left = 0, [folder]
    while left and count <= MOST_FILES:
        parent = left.pop()
        for name in _listed(parent):
            count += 1
            if status := _status(f"{parent}/{name}", follow=False):
                if stat.S_ISDIR(status.st_mode):
                    left.append(f"{parent}/{name}")
                else:
                    sizes[status.st_ino] = status.st_size
    return count


def _add_deleted(thread: str, marker: str, sizes: dict[int, int]) -> None:
    """Adds the deleted files that a process has open. Raises OSError for one that is only mapped."""
    try:
        before = _deleted_mappings(thread, marker)
        _add_open(thread, sizes)
        # Looking twice rules out a file that was closed, or opened, meanwhile.
        for _ in range(2):
            before -= sizes.keys()
            if before:
                before &= _deleted_mappings(thread, marker)
                _add_open(thread, sizes)
        if before - sizes.keys():
            raise OSError("the size of a deleted file is unknown")
    except OSError:
        if is_alive(thread):
            raise


def _add_open(thread: str, sizes: dict[int, int]) -> None:
    for number in _listed(f"{thread}/fd"):
        status = _status(f"{thread}/fd/{number}", follow=True)
        if status and stat.S_ISREG(status.st_mode) and not status.st_nlink:
            sizes[status.st_ino] = status.st_size


def _deleted_mappings(thread: str, marker: str) -> set[int]:
    with open(f"{thread}/maps", "rb") as maps:
        lines = [line for line in maps if line.endswith(b" (deleted)\n")]
    return {int(line.split()[4]) for line in lines if marker.encode() in line}


def _listed(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):  # the job has just moved it
        return []


def _status(path: str, follow: bool) -> os.stat_result | None:
    try:
        return os.stat(path, follow_symlinks=follow)
    except (FileNotFoundError, NotADirectoryError):
        return None


_SEMAPHORE_BYTES = 256  # more than any C library's sem_t


def _adapt_standard_library() -> None:
    """Replaces the parts of Python's library that would fail on this tier. It protects nothing."""
    vars(_multiprocessing)["SemLock"] = _AnonymousSemLock
    for name in ("fork", "kill", "killpg", "rename", "replace", "link"):
        setattr(os, name, _retried(getattr(os, name)))


class _AnonymousSemLock(_multiprocessing.SemLock):
    """A semaphore in memory that forks share. A named one would need the machine's /dev/shm."""

    def __new__(cls, kind: int, value: int, most: int, name: str, unlink: bool) -> "Any":
        if not unlink:
            raise PermissionError("only the start method 'fork' works in this sandbox")
        memory = __import__("mmap").mmap(-1, _SEMAPHORE_BYTES)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        call("sem_init", address, 1, value)
        lock = cls._rebuild(address, kind, most, None)
        vars(lock)["memory"] = memory
        return lock


def _retried(function: "Callable[..., Any]") -> "Callable[..., Any]":
    """Repeats a call that a signal interrupted while it waited for the supervisor."""

    def retry(*arguments: object, **options: object) -> "Any":
        while True:
            try:
                return function(*arguments, **options)
            except InterruptedError:
                continue

    return retry
