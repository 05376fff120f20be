"""Runs a command as a machine with less to offer would: python restricted.py NAME[,NAME] COMMAND...

The filters are built by libseccomp, so they share no mistake with the sandbox's own.
"""

import ctypes
import errno
import os
import subprocess
import sys

_NEEDS_SYS_ADMIN = "unshare setns mount umount2 mount_setattr pivot_root bpf perf_event_open"
_NOT_IN_DOCKER = "add_key keyctl request_key io_uring_setup userfaultfd kcmp pidfd_getfd"
FAILURES = {
    # Docker's default profile.
    "docker": dict.fromkeys(f"{_NEEDS_SYS_ADMIN} {_NOT_IN_DOCKER}".split(), errno.EPERM)
    | {"clone3": errno.ENOSYS},
    # Ubuntu 24.04 lets `unshare` succeed, and AppArmor then refuses what needs a capability.
    "ubuntu": dict.fromkeys(["mount", "mount_setattr", "chroot"], errno.EACCES),
    "no-capabilities": {},  # root can then unshare, but cannot write the map of users
    "no-landlock": {"landlock_create_ruleset": errno.ENOSYS},
    "idle-landlock": {"landlock_restrict_self": 0},  # it reports success, and does nothing
    "no-seccomp": {"seccomp": errno.ENOSYS},
}
CAPABILITIES = {"docker": {0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 27, 29, 31}, "no-capabilities": set()}
_ALLOW, _ERRNO, _NO_NEW_PRIVS, _PR_CAPBSET_DROP = 0x7FFF0000, 0x50000, 3, 24


def libseccomp():
    """Returns the library, or skips the test."""
    try:
        return ctypes.CDLL("libseccomp.so.2")
    except OSError:
        __import__("pytest").skip("needs libseccomp")


def command(names, python=sys.executable):
    """Returns the start of a command line that runs Python under these restrictions."""
    libseccomp()
    return [python, "-S", __file__, names, python]


def run_restricted(names, source, python=sys.executable, **options):
    """Runs `source` after `from marl_llm.grading import *`. It skips `__init__`, so any Python will do."""
    script = (
        "import sys\nsys.modules['marl_llm'] = package = type(sys)('marl_llm')\n"
        f"package.__path__ = {sys.modules['marl_llm'].__path__}\nfrom marl_llm.grading import *\n{source}"
    )
    done = subprocess.run([*command(names, python), "-c", script], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def ordinary_user():
    """Returns the options with which `run_restricted` runs as nobody, or skips the test."""
    skip = __import__("pytest").skip
    if os.geteuid() != 0:
        skip("every other test here already runs as an ordinary user")
    nobody = {"user": 65534, "group": 65534, "extra_groups": []}
    usable = f"import sys; assert sys.version_info >= (3, 11); open({__file__!r})"
    for python in sys.executable, "/usr/bin/python3":
        if subprocess.run(["env", python, "-c", usable], capture_output=True, **nobody).returncode == 0:
            return nobody | {"python": python}
    skip("other users can read no Python here, or not this package")


def _restrict(names):
    library, is_root = libseccomp(), os.geteuid() == 0
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(_ALLOW))
    for name in names:
        for call, error in FAILURES[name].items():
            number = library.seccomp_syscall_resolve_name(call.encode())
            assert library.seccomp_rule_add(rules, _ERRNO | error, number, 0) == 0
    # Without no_new_privs if that is allowed, as in Docker, so that the sandbox must set it.
    library.seccomp_attr_set(rules, _NO_NEW_PRIVS, 0)
    if library.seccomp_load(rules):
        library.seccomp_attr_set(rules, _NO_NEW_PRIVS, 1)
        assert library.seccomp_load(rules) == 0
    for name in CAPABILITIES.keys() & names if is_root else ():
        for capability in set(range(64)) - CAPABILITIES[name]:
            ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)


if __name__ == "__main__":
    _restrict([name for name in sys.argv[1].split(",") if name])
    os.execv(sys.argv[2], sys.argv[2:])
