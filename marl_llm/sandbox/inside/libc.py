"""Calls into the C library, for what `os` does not offer."""

import ctypes
import os
import struct

_libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522


def call(name: str, *arguments: int | bytes | None, label: str = "") -> int:
    """Calls the C function `name`. If it fails, raises OSError with `label` or the name."""
    values = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result = getattr(_libc, name)(*values)
    if result < 0:
        raise OSError(f"{label or name}: {os.strerror(ctypes.get_errno())}")
    return result


def drop_privileges() -> None:
    """Gives up every capability. Not even root regains one by executing a program."""
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
