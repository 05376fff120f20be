"""Applies Landlock, with which the kernel refuses files, TCP and signals without namespaces."""

import os
import struct

from .libc import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every processor
_ASK_VERSION = 1
_PATH_BENEATH = 1

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_MAKE_DEVICE_OR_SOCKET = 1 << 6 | 1 << 9 | 1 << 11
_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE  # the other rights are for folders
_FILE_RIGHTS = {1: 13, 2: 14, 3: 15, 4: 15, 5: 16}  # how many each version knows
_TCP_BIND_AND_CONNECT = 3
_ABSTRACT_SOCKETS_AND_SIGNALS = 3
_TCP_SINCE, _SCOPES_SINCE = 4, 6  # versions


def version() -> int:
    """Returns the kernel's Landlock version; 0 if it is missing, off, or hidden by a container."""
    try:
        return call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(readable: list[str], writable: list[str], abi: int) -> None:
    """Binds this process and its children for good, as version `abi` can. Needs no_new_privs."""
    if not abi:
        return
    known = (1 << _FILE_RIGHTS[min(abi, max(_FILE_RIGHTS))]) - 1
    tcp = _TCP_BIND_AND_CONNECT if abi >= _TCP_SINCE else 0
    scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if abi >= _SCOPES_SINCE else 0
    handled = struct.pack("3Q", known, tcp, scopes)  # an older kernel accepts trailing zeros
    ruleset = call("syscall", _CREATE_RULESET, handled, len(handled), 0, label="Landlock")
    for path in readable:
        _allow(ruleset, path, _EXECUTE | _READ_FILE | _READ_FOLDER)
    for path in writable:
        _allow(ruleset, path, known & ~(_EXECUTE | _MAKE_DEVICE_OR_SOCKET))
    call("syscall", _RESTRICT_SELF, ruleset, 0, label="Landlock")
    os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    place = os.open(path, os.O_PATH)
    rule = struct.pack("=Qi", rights if os.path.isdir(path) else rights & _OF_A_FILE, place)
    call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0, label=f"Landlock on {path}")
    os.close(place)
