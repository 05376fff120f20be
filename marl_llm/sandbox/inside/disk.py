"""Measures a job's files where they lie on a file system that has no limit for them."""

import os
import stat

from .folder import MOST_FILES
from .usage import is_alive, threads


def is_over(folder: str, processes: list[int], most_bytes: int) -> bool:
    """Returns whether the files in `folder`, and the deleted ones that `processes` hold, pass the limits.

    So do files that cannot be measured, as in a folder that may not be listed.
    """
    sizes: dict[int, int] = {}  # by inode
    try:
        if _add_named(folder, sizes) > MOST_FILES:
            return True
        for pid in processes:
            if thread := next(filter(is_alive, threads(pid)), None):
                _add_deleted(thread, os.path.basename(folder), sizes)
    except OSError:
        return True
    return len(sizes) > MOST_FILES or sum(sizes.values()) > most_bytes


def _add_named(folder: str, sizes: dict[int, int]) -> int:
    """Adds the files below `folder`, and returns the number of names. It stops once there are too many."""
    count, left = 0, [folder]
    while left and count <= MOST_FILES:
        parent = left.pop()
        for name in _listed(parent):
            count += 1
            if status := _status(f"{parent}/{name}", follow=False):
                if stat.S_ISDIR(status.st_mode):
                    left.append(f"{parent}/{name}")
                else:
                    sizes[status.st_ino] = status.st_size
    return count


def _add_deleted(thread: str, marker: str, sizes: dict[int, int]) -> None:
    """Adds the deleted files that a process has open. Raises OSError if it holds one only as a mapping."""
    try:
        before = _deleted_mappings(thread, marker)
        _add_open(thread, sizes)
        # Looking twice rules out a file that was closed, or opened, meanwhile.
        for _ in range(2):
            if before := before - sizes.keys():
                before &= _deleted_mappings(thread, marker)
                _add_open(thread, sizes)
        if before - sizes.keys():
            raise OSError("the size of a deleted file is unknown")
    except OSError:
        if is_alive(thread):
            raise


def _add_open(thread: str, sizes: dict[int, int]) -> None:
    for number in _listed(f"{thread}/fd"):
        status = _status(f"{thread}/fd/{number}", follow=True)
        if status and stat.S_ISREG(status.st_mode) and not status.st_nlink:
            sizes[status.st_ino] = status.st_size


def _deleted_mappings(thread: str, marker: str) -> set[int]:
    with open(f"{thread}/maps", "rb") as maps:
        lines = [line for line in maps if line.endswith(b" (deleted)\n")]
    return {int(line.split()[4]) for line in lines if marker.encode() in line}


def _listed(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):  # the job has just moved it
        return []


def _status(path: str, follow: bool) -> os.stat_result | None:
    try:
        return os.stat(path, follow_symlinks=follow)
    except (FileNotFoundError, NotADirectoryError):
        return None
