"""Reads from /proc what a job's processes use."""

import os
import resource

_STATE, _TICKS, _VIRTUAL_BYTES, _RESIDENT_PAGES = 0, slice(11, 15), 20, 21  # fields after the name


class Usage:
    """The sums over some processes.

    Attributes:
        seconds: their CPU time.
        memory: their resident bytes.
        running: whether any could use a core.
    """

    def __init__(self, processes: list[int] | None = None) -> None:
        ticks = pages = 0
        self.running = False
        for pid in processes or []:
            try:
                each = [_stat(thread) for thread in threads(pid)]
                ticks += sum(map(int, _stat(f"/proc/{pid}")[_TICKS]))
                pages += max(int(fields[_RESIDENT_PAGES]) for fields in each)
                self.running = self.running or any(fields[_STATE] in b"RD" for fields in each)
            except (OSError, IndexError, ValueError):  # it has just ended
                continue
        self.seconds = ticks / os.sysconf("SC_CLK_TCK")
        self.memory = pages * resource.getpagesize()


def all_processes() -> list[int]:
    """Returns the id of each process that /proc shows."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def threads(pid: int) -> list[str]:
    """Returns the folders in /proc of a process's threads; none if it is gone."""
    try:
        return [f"/proc/{pid}/task/{name}" for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def is_alive(thread: str) -> bool:
    """Returns whether the thread with this folder in /proc has not begun to exit."""
    try:
        return int(_stat(thread)[_VIRTUAL_BYTES]) > 0
    except (OSError, IndexError):
        return False


def _stat(folder: str) -> list[bytes]:
    with open(f"{folder}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()
