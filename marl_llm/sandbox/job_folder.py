"""The folder of a job that runs on the machine's own file system, as it does without namespaces.

A program that cannot write fails like a wrong one. So a job starts only where it has room, and its result
counts only if that room was still there when it ended.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator

from marl_llm.errors import ScoringError
from marl_llm.sandbox.inside import folder
from marl_llm.sandbox.limits import MB

SPARE_FOLDERS = ("/var/tmp", "/tmp", "/dev/shm")
_MOST_ROOM = 256 * MB  # a limit on disk far above this says little of what a program needs


class JobFolder:
    """A private folder in the first temporary folder with `room` bytes free. The job writes to two within it.

    Raises:
        OSError: no temporary folder has that room.
    """

    def __init__(self, room: int) -> None:
        self._room = min(room, _MOST_ROOM)
        parent = next((path for path in _temporary_folders() if _has_room(path, self._room)), None)
        if parent is None:
            raise OSError(f"no temporary folder has {self._room / MB:.0f} MB free; make room, or set TMPDIR")
        self._parent = os.path.abspath(parent)
        self.path = tempfile.mkdtemp(prefix="marl-llm-sandbox-", dir=self._parent)
        try:
            os.mkdir(f"{self.path}/work")
            os.mkdir(f"{self.path}/tmp")
        except OSError:
            self.close()
            raise

    def check_room(self) -> None:
        """Raises ScoringError if others took the job's room. Call it when the job has ended."""
        self.close()  # so that the job's own files are not counted
        if not _has_room(self._parent, self._room):
            raise ScoringError(f"{self._parent} filled up while a program ran. Make room, or set TMPDIR.")

    def close(self) -> None:
        with contextlib.suppress(OSError):  # as a rule the supervisor has removed it
            folder.remove(self.path)


def _temporary_folders() -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError):  # it raises if all those that it knows are full
        yield tempfile.gettempdir()
    yield from SPARE_FOLDERS


def _has_room(path: str, room: int) -> bool:
    try:
        # The free space says nothing of a user's quota, or of the number of files.
        with tempfile.TemporaryFile(dir=path, buffering=0) as probe:
            probe.write(b".")
        return shutil.disk_usage(path).free >= room
    except OSError:
        return False
