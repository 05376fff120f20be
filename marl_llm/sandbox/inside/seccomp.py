"""Builds and installs seccomp filters. A rule is the BPF instructions that decide one system call."""

import ctypes
import os
import struct
import sys

from .call_numbers import NUMBERS
from .libc import call

Rule = list[tuple[int, int, int, int]]

MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # column of NUMBERS, and audit number
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _MACHINE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_X32 = 0x40000000
_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
_EPERM = 1


def fail(error: int) -> Rule:
    """Returns the rule that skips a call and gives it this errno. With 0, the call seems to succeed."""
    return [(_RETURN, 0, 0, 0x00050000 | error)]


ALLOW: Rule = [(_RETURN, 0, 0, 0x7FFF0000)]
NOTIFY: Rule = [(_RETURN, 0, 0, 0x7FC00000)]  # the holder of the listener decides
REFUSE = fail(_EPERM)


def if_argument(index: int, values: list[int], then: Rule, otherwise: Rule, mask: int = 0xFFFFFFFF) -> Rule:
    """Returns the rule that depends on whether an argument's low 32 bits, under `mask`, are in `values`."""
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
        if (known := number(name, machine)) is not None:
            program += [(_IF_EQUAL, 0, len(rule), known), *rule]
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
