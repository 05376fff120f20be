"""The tier that hides the machine with namespaces and a private root folder, and adds Landlock.

The supervisor is process 1 of the new namespace. So when it exits, the kernel kills and reaps all
that the job started.
"""

import _signal  # `signal` takes milliseconds to import
import os
import resource
import stat
import struct

from . import landlock, seccomp
from .folder import DEVICES, MOST_FILES
from .libc import call, drop_privileges
from .tier import Tier, Usage, all_processes, lower_limit

_NAMESPACES = 0x10000000 | 0x00020000 | 0x20000000 | 0x40000000 | 0x08000000  # user, mount, pid, net, ipc
_MS_NOSUID_NODEV, _MS_NOEXEC, _MS_BIND, _MS_REC, _MS_PRIVATE = 6, 8, 0x1000, 0x4000, 0x40000
_PR_SET_DUMPABLE = 4
_SYS_MOUNT_SETATTR = 442
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_READ_ONLY_NOSUID = 3
_WRITABLE = ["/tmp", "/dev/shm", "/sandbox"]
_STAGE = "/tmp"  # any existing folder: it is covered in the new mount namespace only

# Namespaces do not confine all of these: virtual machine sockets and key rings, for one.
_UNCONFINED = "socket add_key request_key keyctl io_uring_setup bpf perf_event_open userfaultfd"
# These hold memory that is counted for no process.
_UNCOUNTED = "memfd_create memfd_secret shmget semget msgget"
_REFUSED = _UNCONFINED.split() + _UNCOUNTED.split()


class NamespaceTier(Tier):
    def prepare(self) -> None:
        seccomp.this_machine()
        call("unshare", _NAMESPACES)

    def enter(self, job: dict) -> None:
        if supervisor := os.fork():  # only a child is in the new process tree
            os.waitpid(supervisor, 0)
            os._exit(0)
        user, group = job["user"], job["group"]
        # These count for the user's limit: the supervisor, and a launcher of the same user.
        self._own_processes = 2 if user == os.getuid() else 1
        _change_root(job["visible"], job["disk_bytes"])
        if user != os.getuid():
            os.setgroups([])
            os.setresgid(group, group, group)
            os.setresuid(user, user, user)
        drop_privileges()
        call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)  # or the program could trace its supervisor
        seccomp.install(dict.fromkeys(_REFUSED, seccomp.REFUSE), seccomp.ALLOW)
        _check_process_limit()

    def confine(self, job: dict) -> None:
        # Landlock binds the job alone, so none of its signals can reach the supervisor.
        landlock.restrict([*job["visible"], "/proc"], _WRITABLE + DEVICES, job["landlock"])
        lower_limit(resource.RLIMIT_NPROC, job["processes"] + self._own_processes)

    def usage(self) -> Usage:
        return Usage(self._processes())

    def end(self, program: int) -> None:
        try:
            while True:
                for pid in self._processes():
                    _kill(pid)
                os.wait()
        except ChildProcessError:  # none is left
            return

    def _processes(self) -> list[int]:
        return [pid for pid in all_processes() if pid != 1]


def _kill(pid: int) -> None:
    try:
        os.kill(pid, _signal.SIGKILL)
    except ProcessLookupError:
        return


def _change_root(visible: list[str], disk_bytes: int) -> None:
    """Moves into a root folder in memory, which holds `visible` read-only."""
    call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
    sources = {path: os.open(path, os.O_PATH) for path in visible + DEVICES}
    options = f"size={disk_bytes},nr_inodes={MOST_FILES},mode=755".encode()
    call("mount", b"tmpfs", _STAGE.encode(), b"tmpfs", _MS_NOSUID_NODEV, options)
    os.umask(0)
    for folder in (*_WRITABLE, "/proc"):
        os.makedirs(_STAGE + folder)
    os.umask(0o022)
    for path, source in sources.items():
        _bind_read_only(source, _STAGE + path)
    os.symlink("/proc/self/fd", f"{_STAGE}/dev/fd")
    for number, stream in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"fd/{number}", f"{_STAGE}/dev/{stream}")
    call("mount", b"proc", f"{_STAGE}/proc".encode(), b"proc", _MS_NOSUID_NODEV | _MS_NOEXEC, b"subset=pid")
    os.chroot(_STAGE)  # the kernel also refuses new user namespaces from here on
    os.chdir("/sandbox")


def _bind_read_only(source: int, target: str) -> None:
    if stat.S_ISDIR(os.fstat(source).st_mode):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.close(os.open(target, os.O_CREAT))
    call("mount", f"/proc/self/fd/{source}".encode(), target.encode(), None, _MS_BIND | _MS_REC, None)
    change = struct.pack("4Q", _READ_ONLY_NOSUID, 0, 0, 0)
    call("syscall", _SYS_MOUNT_SETATTR, _AT_FDCWD, target.encode(), _AT_RECURSIVE, change, len(change))
    os.close(source)


def _check_process_limit() -> None:
    """Raises OSError if the process limit does not hold, as for real root. Only trying tells."""
    before = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (1, before[1]))
    try:
        if os.fork() == 0:
            os._exit(0)
    except BlockingIOError:
        resource.setrlimit(resource.RLIMIT_NPROC, before)
    else:
        raise OSError("the number of processes cannot be limited for this user")
