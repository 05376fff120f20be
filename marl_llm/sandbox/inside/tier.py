"""What the launcher asks of a tier."""

import _signal  # `signal` takes milliseconds to import
import os
import resource

from .usage import Usage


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
        """Runs in the job's first process, which leads a new session, before any of the job's code."""

    def attach(self, program: int, job: dict) -> None:
        """Runs in the supervisor, once it has forked the job's first process."""

    def answer(self) -> None:
        """Decides a system call that the job is waiting on."""

    def usage(self) -> Usage:
        """Returns what the job's processes use now."""
        return Usage()

    def over_disk(self) -> bool:
        """Returns whether the job's files pass its limit, where the kernel does not enforce that."""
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
