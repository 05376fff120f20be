"""Keeps ordinary uses of Python's library working on the Landlock tier. It protects nothing."""

import _multiprocessing
import ctypes
import os

from .libc import call

TYPE_CHECKING = False  # `typing` takes milliseconds to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_SEMAPHORE_BYTES = 256  # more than any C library's sem_t


def adapt() -> None:
    """Replaces the parts that would fail."""
    vars(_multiprocessing)["SemLock"] = _AnonymousSemLock
    for name in ("fork", "kill", "killpg", "rename", "replace", "link"):
        setattr(os, name, _retried(getattr(os, name)))


class _AnonymousSemLock(_multiprocessing.SemLock):
    """A semaphore in memory that forks share. A named one needs /dev/shm, which other programs use too."""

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
    """A signal can interrupt a call that waits for the supervisor, which has then not been made."""

    def retry(*arguments: object, **options: object) -> "Any":
        while True:
            try:
                return function(*arguments, **options)
            except InterruptedError:
                continue

    return retry
