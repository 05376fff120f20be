"""The system calls that a job may make on the Landlock tier, whatever Landlock's version.

Landlock leaves much to this filter. No version covers a file's mode, owner, times or extended
attributes, System V IPC, or the limits and priority of other processes. Older ones also miss
truncation, `ioctl`, sockets and signals. So each call that is not named here is refused, as are
those of future kernels.
"""

import errno

from .seccomp import ALLOW, NOTIFY, REFUSE, Rule, fail, if_argument, if_number_from

FORKS = ("clone", "fork", "vfork")
# The first argument of each of these is its target.
SIGNALS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
# These wait while the supervisor measures the job's files, or a folder could move out of its way.
MOVES = ("rename", "renameat", "renameat2", "link", "linkat")
SUPERVISED = dict.fromkeys(FORKS + SIGNALS + MOVES, NOTIFY)

_ON_OPEN_FILES = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek
    close dup dup2 dup3 pipe pipe2
    sendfile fsync fdatasync ftruncate fadvise64 flock fstat fstatfs getdents getdents64 fchdir
    sendto recvfrom shutdown getsockname getpeername getsockopt
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2
"""
_CHECKED_BY_LANDLOCK = "creat mkdir mkdirat mknod mknodat rmdir unlink unlinkat symlink symlinkat execve"
_LOOKUPS = "stat lstat newfstatat statx statfs access faccessat readlink readlinkat getcwd chdir"
_ON_ITSELF = """
    brk mmap munmap mremap mprotect madvise msync membarrier umask exit exit_group wait4 waitid
    arch_prctl set_tid_address set_robust_list rseq futex sched_yield restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait
    sigaltstack pause nanosleep clock_nanosleep alarm getitimer setitimer
    timer_create timer_settime timer_gettime timer_delete
    getrlimit setrlimit getrusage times
"""
_QUESTIONS = """
    getpid getppid gettid getpgrp getpgid getsid getuid geteuid getgid getegid getresuid getresgid getgroups
    getpriority sched_getaffinity sched_getparam sched_getscheduler sched_get_priority_max
    sched_get_priority_min getcpu uname sysinfo getrandom time gettimeofday clock_gettime clock_getres
"""

# The numbers below are the same on both processors.
_ACCESS_MODE, _READ_ONLY, _NO_ACCESS, _TRUNCATE = 3, 0, 3, 0o1000
_AF_UNIX, _SOCK_STREAM, _SOCKET_TYPE = 1, 1, 0xF
CLONE_THREAD, _CLONE_FILES, _CLONE_NEW_NAMESPACES = 0x10000, 0x400, 0x7E020000
_PR_NAME = [15, 16]
# Duplicates, flags, locks and a pipe's size. Not F_SETOWN, which sends signals to any process.
_FCNTL = [0, 1, 2, 3, 4, 5, 6, 7, 36, 37, 38, 1030, 1032]
_IOCTL = [0x541B, 0x5421, 0x5450, 0x5451]  # FIONREAD, FIONBIO, FIONCLEX, FIOCLEX
_FIRST_RECENT_CALL = 424

# The C library falls back from a recent call, such as clone3, only if it seems to be missing.
DEFAULT = if_number_from(_FIRST_RECENT_CALL, fail(errno.ENOSYS), REFUSE)


def rules() -> dict[str, Rule]:
    """Returns the rule of each call that is not left to `DEFAULT`."""
    plain = " ".join((_ON_OPEN_FILES, _CHECKED_BY_LANDLOCK, _LOOKUPS, _ON_ITSELF, _QUESTIONS)).split()
    own_process = if_argument(0, [0], ALLOW, REFUSE)
    # A datagram socket could send to any path, even as one of a pair.
    stream = if_argument(1, [_SOCK_STREAM], ALLOW, REFUSE, _SOCKET_TYPE)
    # The supervisor reads one table of open files for each process.
    shares_files = if_argument(0, [CLONE_THREAD], REFUSE, ALLOW, CLONE_THREAD | _CLONE_FILES)
    # A filter cannot see the path. These do nothing but succeed, so that `shutil.copy2` works.
    skipped = fail(0)
    return dict.fromkeys([*plain, *SUPERVISED], ALLOW) | {
        "open": _open(1),
        "openat": _open(2),
        "fcntl": if_argument(1, _FCNTL, ALLOW, REFUSE),
        "ioctl": if_argument(1, _IOCTL, ALLOW, fail(errno.ENOTTY)),
        "socketpair": if_argument(0, [_AF_UNIX], stream, REFUSE),
        "clone": if_argument(0, [0], shares_files, REFUSE, _CLONE_NEW_NAMESPACES),
        "prctl": if_argument(0, _PR_NAME, ALLOW, REFUSE),
        "prlimit64": own_process,
        "sched_setaffinity": own_process,
        **dict.fromkeys(["chmod", "fchmod", "fchmodat"], skipped),
        # `Path.touch` creates a file only if this fails.
        "utimensat": if_argument(2, [0], REFUSE, skipped),
        **dict.fromkeys(["listxattr", "llistxattr", "flistxattr"], fail(errno.ENOTSUP)),
    }


def _open(flags: int) -> Rule:
    """Landlock asks no right for access mode 3, and before version 3 lets a reader truncate."""
    unchecked = [_NO_ACCESS, _NO_ACCESS | _TRUNCATE, _READ_ONLY | _TRUNCATE]
    return if_argument(flags, unchecked, REFUSE, ALLOW, _ACCESS_MODE | _TRUNCATE)
