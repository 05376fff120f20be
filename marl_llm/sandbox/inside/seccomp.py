"""Builds and installs seccomp filters. A rule is the BPF code that decides one system call."""

import ctypes
import os
import struct
import sys

from .libc import call

Rule = list[tuple[int, int, int, int]]

# Each processor's column of NUMBERS, and its audit number.
MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _MACHINE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_X32 = 0x40000000
_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
_EPERM = 1


def fail(error: int) -> Rule:
    """Returns the rule that skips a call and gives it this errno. With 0 it seems to succeed."""
    return [(_RETURN, 0, 0, 0x00050000 | error)]


ALLOW: Rule = [(_RETURN, 0, 0, 0x7FFF0000)]
NOTIFY: Rule = [(_RETURN, 0, 0, 0x7FC00000)]  # the holder of the listener decides
REFUSE = fail(_EPERM)


def if_argument(index: int, values: list[int], then: Rule, otherwise: Rule, mask: int = 0xFFFFFFFF) -> Rule:
    """Returns the rule that asks if an argument's low 32 bits, under `mask`, are in `values`."""
    rule = [(_LOAD, 0, 0, _ARGUMENTS + 8 * index), (_AND, 0, 0, mask)]
    for value in values:
        rule += [(_IF_EQUAL, 0, len(then), value), *then]
    return rule + otherwise


def if_number_from(first: int, then: Rule, otherwise: Rule) -> Rule:
    """Returns the rule that depends on whether the call's number is `first` or higher."""
    return [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, len(then), first), *then, *otherwise]


def this_machine() -> str:
    """Returns this processor's key in `MACHINES`. Raises OSError if it has none."""
    if sys.platform != "linux" or os.uname().machine not in MACHINES or sys.maxsize < 2**32:
        raise OSError(f"it needs a 64-bit Python and Linux on {' or '.join(MACHINES)}")
    return os.uname().machine


def number(name: str, machine: str) -> int | None:
    """Returns the number of a system call, or None if that processor lacks it."""
    return NUMBERS[name][MACHINES[machine][0]]


def assemble(rules: dict[str, Rule], default: Rule, machine: str) -> Rule:
    """Returns the whole filter, with `default` for each call that `rules` does not name."""
    # The 32-bit calling conventions number the calls differently, so they are refused whole.
    program = [(_LOAD, 0, 0, _MACHINE), (_IF_EQUAL, 1, 0, MACHINES[machine][1]), *REFUSE]
    program += if_number_from(_X32, REFUSE, [])
    for name, rule in rules.items():
        call_number = number(name, machine)
        if call_number is not None:
            program += [(_IF_EQUAL, 0, len(rule), call_number), *rule]
    return program + default


def install(rules: dict[str, Rule], default: Rule, listen: bool = False) -> int:
    """Binds this process and its children for good. It needs no_new_privs.

    With `listen`, it returns the file descriptor on which the `NOTIFY` calls arrive.
    """
    machine = this_machine()
    program = assemble(rules, default, machine)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    flags = _NEW_LISTENER if listen else 0
    return call("syscall", number("seccomp", machine), _SET_MODE_FILTER, flags, header, label="seccomp")


# The numbers of the calls that the filters name: on x86-64, and on AArch64, which lacks some.
NUMBERS: dict[str, tuple[int, int | None]] = {
    "access": (21, None),
    "add_key": (248, 217),
    "alarm": (37, None),
    "arch_prctl": (158, None),
    "bpf": (321, 280),
    "brk": (12, 214),
    "chdir": (80, 49),
    "chmod": (90, None),
    "clock_getres": (229, 114),
    "clock_gettime": (228, 113),
    "clock_nanosleep": (230, 115),
    "clone": (56, 220),
    "close": (3, 57),
    "creat": (85, None),
    "dup": (32, 23),
    "dup2": (33, None),
    "dup3": (292, 24),
    "epoll_create": (213, None),
    "epoll_create1": (291, 20),
    "epoll_ctl": (233, 21),
    "epoll_pwait": (281, 22),
    "epoll_wait": (232, None),
    "eventfd2": (290, 19),
    "execve": (59, 221),
    "exit": (60, 93),
    "exit_group": (231, 94),
    "faccessat": (269, 48),
    "fadvise64": (221, 223),
    "fchdir": (81, 50),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fcntl": (72, 25),
    "fdatasync": (75, 83),
    "flistxattr": (196, 13),
    "flock": (73, 32),
    "fork": (57, None),
    "fstat": (5, 80),
    "fstatfs": (138, 44),
    "fsync": (74, 82),
    "ftruncate": (77, 46),
    "futex": (202, 98),
    "getcpu": (309, 168),
    "getcwd": (79, 17),
    "getdents": (78, None),
    "getdents64": (217, 61),
    "getegid": (108, 177),
    "geteuid": (107, 175),
    "getgid": (104, 176),
    "getgroups": (115, 158),
    "getitimer": (36, 102),
    "getpeername": (52, 205),
    "getpgid": (121, 155),
    "getpgrp": (111, None),
    "getpid": (39, 172),
    "getppid": (110, 173),
    "getpriority": (140, 141),
    "getrandom": (318, 278),
    "getresgid": (120, 150),
    "getresuid": (118, 148),
    "getrlimit": (97, 163),
    "getrusage": (98, 165),
    "getsid": (124, 156),
    "getsockname": (51, 204),
    "getsockopt": (55, 209),
    "gettid": (186, 178),
    "gettimeofday": (96, 169),
    "getuid": (102, 174),
    "io_uring_setup": (425, 425),
    "ioctl": (16, 29),
    "keyctl": (250, 219),
    "kill": (62, 129),
    "link": (86, None),
    "linkat": (265, 37),
    "listxattr": (194, 11),
    "llistxattr": (195, 12),
    "lseek": (8, 62),
    "lstat": (6, None),
    "madvise": (28, 233),
    "membarrier": (324, 283),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "mmap": (9, 222),
    "mprotect": (10, 226),
    "mremap": (25, 216),
    "msgget": (68, 186),
    "msync": (26, 227),
    "munmap": (11, 215),
    "nanosleep": (35, 101),
    "newfstatat": (262, 79),
    "open": (2, None),
    "openat": (257, 56),
    "pause": (34, None),
    "perf_event_open": (298, 241),
    "pipe": (22, None),
    "pipe2": (293, 59),
    "poll": (7, None),
    "ppoll": (271, 73),
    "prctl": (157, 167),
    "pread64": (17, 67),
    "preadv": (295, 69),
    "preadv2": (327, 286),
    "prlimit64": (302, 261),
    "pselect6": (270, 72),
    "pwrite64": (18, 68),
    "pwritev": (296, 70),
    "pwritev2": (328, 287),
    "read": (0, 63),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "readv": (19, 65),
    "recvfrom": (45, 207),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "request_key": (249, 218),
    "restart_syscall": (219, 128),
    "rmdir": (84, None),
    "rseq": (334, 293),
    "rt_sigaction": (13, 134),
    "rt_sigpending": (127, 136),
    "rt_sigprocmask": (14, 135),
    "rt_sigqueueinfo": (129, 138),
    "rt_sigreturn": (15, 139),
    "rt_sigsuspend": (130, 133),
    "rt_sigtimedwait": (128, 137),
    "rt_tgsigqueueinfo": (297, 240),
    "sched_get_priority_max": (146, 125),
    "sched_get_priority_min": (147, 126),
    "sched_getaffinity": (204, 123),
    "sched_getparam": (143, 121),
    "sched_getscheduler": (145, 120),
    "sched_setaffinity": (203, 122),
    "sched_yield": (24, 124),
    "seccomp": (317, 277),
    "select": (23, None),
    "semget": (64, 190),
    "sendfile": (40, 71),
    "sendto": (44, 206),
    "set_robust_list": (273, 99),
    "set_tid_address": (218, 96),
    "setitimer": (38, 103),
    "setrlimit": (160, 164),
    "shmget": (29, 194),
    "shutdown": (48, 210),
    "sigaltstack": (131, 132),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "stat": (4, None),
    "statfs": (137, 43),
    "statx": (332, 291),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "sysinfo": (99, 179),
    "tgkill": (234, 131),
    "time": (201, None),
    "timer_create": (222, 107),
    "timer_delete": (226, 111),
    "timer_gettime": (224, 108),
    "timer_settime": (223, 110),
    "times": (100, 153),
    "tkill": (200, 130),
    "umask": (95, 166),
    "uname": (63, 160),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "userfaultfd": (323, 282),
    "utimensat": (280, 88),
    "vfork": (58, None),
    "wait4": (61, 260),
    "waitid": (247, 95),
    "write": (1, 64),
    "writev": (20, 66),
}
