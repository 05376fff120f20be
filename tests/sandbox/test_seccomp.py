"""The filters for both processors, checked against libseccomp's numbers and run by a small interpreter."""

import errno
import struct

import pytest
from restricted import libseccomp

from marl_llm.sandbox.inside import allowlist, seccomp
from marl_llm.sandbox.inside.seccomp import NUMBERS

each_machine = pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
ALLOWED, REFUSED, MISSING = 0x7FFF0000, 0x50000 | errno.EPERM, 0x50000 | errno.ENOSYS


def known(machine, name):
    """Returns libseccomp's audit number of the processor, and its number of the call, or None."""
    audit = libseccomp().seccomp_arch_resolve_name(machine.encode())
    number = libseccomp().seccomp_syscall_resolve_name_arch(audit, name.encode())
    return audit, number if number >= 0 else None


def verdict(machine, audit, number, *arguments):
    program = seccomp.assemble(allowlist.rules(), allowlist.DEFAULT, machine)
    data = struct.pack("<Ii8x6Q", number, audit, *arguments, *[0] * (6 - len(arguments)))
    place = value = 0
    while True:
        code, if_true, if_false, constant = program[place]
        place += 1
        if code == 0x06:
            return constant
        if code == 0x20:
            (value,) = struct.unpack_from("<I", data, constant)
        elif code == 0x54:
            value &= constant
        else:
            place += if_true if {0x15: value == constant, 0x35: value >= constant}[code] else if_false


@each_machine
def test_the_numbers_are_libseccomps(machine):
    ours = {name: seccomp.number(name, machine) for name in NUMBERS}
    assert ours == {name: known(machine, name)[1] for name in NUMBERS}


@each_machine
def test_the_allowlist_decides_alike(machine):
    calls = [
        (ALLOWED, "read"),
        (ALLOWED, "openat", 0, 0, 0o1101),
        (REFUSED, "openat", 0, 0, 0o1000),
        (ALLOWED, "clone", 0x3D0F00),  # a thread
        (REFUSED, "clone", 0x10000011),
        (ALLOWED, "prlimit64", 0),
        (REFUSED, "prlimit64", 7),
        *((REFUSED, name) for name in ("socket", "ptrace", "setsid", "truncate", "fchownat", "shmat")),
        *((MISSING, name) for name in ("clone3", "openat2", "io_uring_setup")),
    ]
    got = [(verdict(machine, *known(machine, name), *given), name, *given) for _, name, *given in calls]
    assert got == calls


@pytest.mark.parametrize(("machine", "narrow"), [("x86_64", "x86"), ("aarch64", "arm")])
def test_32_bit_calls_are_refused(machine, narrow):
    audit, read = known(machine, "read")
    assert verdict(machine, known(narrow, "read")[0], read) == REFUSED
    assert verdict(machine, audit, read | 0x40000000) == REFUSED
