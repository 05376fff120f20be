"""What the launcher asks of a tier, and how to read from /proc what a job's processes use."""

import _signal  # `signal` takes milliseconds to import
import os
import resource

# The fields of /proc/PID/stat, counted from the one after the name.
_STATE, _TICKS, _VIRTUAL_BYTES, _RESIDENT_PAGES = 0, slice(11, 15), 20, 21


class Usage:
    """The CPU `seconds` and resident `memory` of some processes, and whether any is `running`."""

    def __init__(self, processes: list[int] | None = None) -> None:
        ticks = pages = 0
        self.running = False
        for pid in processes or []:
            try:
                by_thread = [_stat(thread) for thread in threads(pid)]
                ticks += sum(map(int, _stat(f"/proc/{pid}")[_TICKS]))
                pages += max(int(fields[_RESIDENT_PAGES]) for fields in by_thread)
                self.running = self.running or any(fields[_STATE] in b"RD" for fields in by_thread)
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


class Tier:
    """The base class of the tiers. On its own it protects nothing, as when the sandbox is off.

    The methods are called in the order in which they stand.
    """

    listener: int | None = None  # readable when the job waits for `answer`

    def prepare(self) -> None:
        """Runs in the launcher, before the caller sends the job."""

    def enter(self, job: dict) -> None:
        """Returns in the supervisor, whose current folder is then the job's."""
        os.chdir(f"{job['folder']}/work")
        os.environ["TMPDIR"] = f"{job['folder']}/tmp"

    def confine(self, job: dict) -> None:
        """Runs in the job's first process, the leader of a new session, before the job's code."""

    def attach(self, program: int, job: dict) -> None:
        """Runs in the supervisor, once it has forked the job's first process."""

    def answer(self) -> None:
        """Decides a system call that the job is waiting on."""

    def usage(self) -> Usage:
        """Returns what the job's processes use now."""
        return Usage()

    def over_disk(self) -> bool:
        """Returns whether the job's files pass a limit that the kernel does not enforce."""
        return False

    def end(self, program: int) -> None:
        """Ends all the job's processes."""
        try:
            os.killpg(program, _signal.SIGKILL)
            while True:
                os.wait()
        except OSError:  # none is left
            return


def lower_limit(kind: int, wanted: int) -> None:
    """Sets a resource limit of this process for good, unless it is lower already."""
    hard = resource.getrlimit(kind)[1]
    value = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(kind, (value, value))
