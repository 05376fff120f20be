"""A sandboxed job: its limits, its result, the files that it gets and may read, and its folder."""

import contextlib
import functools
import os
import re
import shutil
import site
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from marl_llm.errors import InputError, ScoringError
from marl_llm.sandbox.inside import folder

MB = 2**20
MOST_NAMES = 256  # of files given, and of files read back; a program may have 1,024 in all
SPARE_FOLDERS = ("/var/tmp", "/tmp", "/dev/shm")  # tried if the temporary folder is full
_MOST_ROOM = 256 * MB  # a limit on disk far above this says little of what a program needs
_NAME = re.compile(r"\w[\w .+-]{0,99}", re.ASCII)


@dataclass(frozen=True)
class Limits:
    """The resources that a sandboxed program and all its children may use together.

    Args:
        seconds: CPU time, and as much again asleep. Waiting for a core does not count.
        memory_mb: each process's address space, and the resident memory of all together.
        processes: the processes and threads that are alive at once.
        disk_mb: the size of all files that it writes, together.
        output_bytes: standard output and standard error together.
    """

    seconds: float = 10.0
    memory_mb: int = 1024
    processes: int = 16
    disk_mb: int = 16
    output_bytes: int = 4 * MB

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kinds = (int, float) if name == "seconds" else (int,)
            if not isinstance(value, kinds) or not 0 < value < 2**31:
                kind = "number" if name == "seconds" else "whole number"
                raise InputError(f"The limit '{name}' must be a positive {kind}, not {value!r}.")

    @property
    def wall_seconds(self) -> float:
        """The wall time after which a program is ended, however busy the machine is."""
        return 10 * self.seconds + 10


DEFAULT_LIMITS = Limits()


@dataclass(frozen=True)
class ProgramResult:
    """The output of a sandboxed program, and how it ended."""

    stdout: str
    stderr: str
    ending: str  # ok, error, or the limit that it reached: time, memory, disk or output
    seconds: float = field(default=0.0, compare=False)  # on a core or asleep
    files: dict[str, bytes] = field(default_factory=dict, hash=False, repr=False)  # its `outputs`

    @property
    def ok(self) -> bool:
        return self.ending == "ok"

    @property
    def timed_out(self) -> bool:
        return self.ending == "time"

    @property
    def reached_limit(self) -> bool:
        return self.ending in ("time", "memory", "disk", "output")

    @property
    def failure(self) -> str:
        """Why the program failed, in one line; empty if it did not."""
        if self.ending == "error":
            return self.stderr.strip().rpartition("\n")[2][:200] or "exited with an error"
        return "" if self.ok else f"{self.ending} limit reached"


def checked_files(files: object, limits: Limits) -> dict[str, bytes]:
    """Returns the files by name. Raises InputError if they are malformed or too large."""
    if not isinstance(files, Mapping):
        raise InputError(f"'files' must map names to bytes, not be a {type(files).__name__}.")
    for name in checked_names(files, "files"):
        if not isinstance(files[name], bytes | bytearray):
            raise InputError(f"'files': '{name}' must hold bytes, not a {type(files[name]).__name__}.")
    size = sum(map(len, files.values()))
    if size > limits.disk_mb * MB:
        raise InputError(
            f"'files' hold {size:,} bytes, and the limit 'disk_mb' allows {limits.disk_mb * MB:,}. "
            "Raise it, or give smaller files."
        )
    return {name: bytes(content) for name, content in files.items()}


def checked_names(names: object, argument: str) -> list[str]:
    """Returns the distinct file names in an `argument`. Raises InputError if one is not plain."""
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise InputError(f"'{argument}' must be a list of file names, not {names!r:.80}.")
    given = list(names)
    for name in given:
        if not (isinstance(name, str) and _NAME.fullmatch(name)) or name == "main.py":
            raise InputError(
                f"'{argument}': {name!r:.120} is not a plain file name. Use up to 100 ASCII letters, digits "
                "and `_ .+-`, begin with a letter, digit or `_`, and leave 'main.py' to the program."
            )
    distinct = list(dict.fromkeys(given))
    if len(distinct) > MOST_NAMES:
        raise InputError(f"'{argument}' names {len(distinct)} files. The limit is {MOST_NAMES}.")
    return distinct


@functools.cache
def packages() -> list[str]:
    """Returns the folders of installed packages."""
    of_user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []  # `pip install --user`
    return [path for path in (*of_user, *site.getsitepackages()) if os.path.isdir(path)]


@functools.cache
def visible() -> list[str]:
    """Returns the paths that a job may read. Not all of /usr or a venv, which may hold data."""
    system = [f"{top}/{name}" for top in ("", "/usr") for name in ("bin", "lib", "lib64")]
    prefixes = {sys.base_prefix, os.path.realpath(sys.base_prefix)}
    python = [f"{prefix}/{name}" for prefix in prefixes for name in ("lib", sys.platlibdir)]
    paths = {*system, *python, *packages(), "/etc/ld.so.cache", os.path.realpath(sys.executable)}
    existing = sorted(filter(os.path.exists, paths))
    as_parents = tuple(f"{path}/" for path in existing)
    return [path for path in existing if not path.startswith(as_parents)]


class JobFolder:
    """The folder of a job that runs on the machine's own file system, as without namespaces.

    It is private, and lies in the first temporary folder with `room` bytes free. The job writes
    to `work` and `tmp` within it. A program that cannot write fails like a wrong one. So a job
    starts only where it has room, and its result counts only if the room was there to the end.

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
        self.close()  # so that the job's of_user files are not counted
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
