"""Starts a job on a tier, under a supervisor.

The lines sent on the control socket are `ready`, `started`, and a report. That gives how the job
ended, the seconds that it used, and the size of each file that was asked for, or -1. The contents
of those files follow.
"""

import _signal  # `signal` takes milliseconds to import
import marshal
import os
import resource
import select
import sys
import time

from . import folder
from .tier import Tier, lower_limit

_POLL_SECONDS = 0.02


def main(entry: str, control: int, tier_name: str) -> None:
    """Reads a job from the `control` socket, and runs the module `entry` on it."""
    module = __import__(entry, globals(), fromlist=["main"], level=1)
    tier = _tier(tier_name)
    sys.path.pop()  # the folder that this package was found in
    tier.prepare()
    os.write(control, b"ready\n")
    with open(control, "rb", closefd=False) as stream:
        job = marshal.loads(stream.read(int(stream.readline())))
    tier.enter(job)
    if program := os.fork():
        _supervise_and_report(program, control, job, tier)
        os._exit(0)
    os.close(control)
    os.setsid()
    tier.confine(job)
    _limit(job)
    sys.path += job["packages"]
    sys.set_int_max_str_digits(0)  # as contests' judges do; the CPU limit bounds the cost
    module.main(*job["arguments"])


def _tier(name: str) -> Tier:
    """Imports only the tier that runs, since each program pays for the imports."""
    if name == "namespaces":
        from .namespace_tier import NamespaceTier

        return NamespaceTier()
    if name == "landlock":
        from .landlock_tier import LandlockTier

        return LandlockTier()
    return Tier()


def _supervise_and_report(program: int, control: int, job: dict, tier: Tier) -> None:
    """Supervises the job, reports on it, and leaves nothing of it."""
    try:
        try:
            tier.attach(program, job)
            os.write(control, b"started\n")
            ending, seconds = _watch(program, control, job, tier)
        finally:
            tier.end(program)
        _report(control, ending, seconds, job)
    finally:
        if job["folder"]:  # the caller may have been killed
            folder.remove(job["folder"])


def _report(control: int, ending: str, seconds: float, job: dict) -> None:
    contents: list[bytes | None] = []
    room = job["outputs_bytes"]
    # At a limit, a file may be half written.
    names = job["outputs"] if ending in ("ok", "error") else []
    for name in names:
        contents.append(folder.read_back(name, room + 1))
        room -= len(contents[-1] or b"")
        if room < 0:  # as hard links and holes can, within the limit on disk
            ending, contents = "disk", []
            break
    sizes = [-1 if content is None else len(content) for content in contents]
    with open(control, "wb", closefd=False) as stream:
        stream.write(" ".join(map(str, [ending, seconds, *sizes])).encode() + b"\n")
        stream.writelines(filter(None, contents))


def _limit(job: dict) -> None:
    lower_limit(resource.RLIMIT_CPU, int(job["cpu_seconds"]) + 2)  # the supervisor comes first
    lower_limit(resource.RLIMIT_FSIZE, job["disk_bytes"])
    lower_limit(resource.RLIMIT_NOFILE, 64)
    lower_limit(resource.RLIMIT_CORE, 1)  # unlike 0, this also stops a dump to Apport or its kin
    if sys.platform == "linux":
        lower_limit(resource.RLIMIT_AS, job["memory_bytes"])


def _watch(program: int, control: int, job: dict, tier: Tier) -> tuple[str, float]:
    """Waits until the job ends or reaches a limit. Returns its ending and the seconds it used.

    Time spent waiting for a free core is not charged, so a busy machine fails no correct program.
    """
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # process 1 gets only signals that it handles
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    watched = [control, woken] + ([] if tier.listener is None else [tier.listener])
    last = time.monotonic()
    cpu = idle = 0.0
    deadline = last + job["wall_seconds"]
    while True:
        pid, status = os.waitpid(program, os.WNOHANG)
        if pid:
            if tier.over_disk():
                return "disk", cpu + idle
            return "ok" if status == 0 else "error", cpu + idle
        ready = select.select(watched, [], [], max(0, last + _POLL_SECONDS - time.monotonic()))[0]
        if control in ready:  # the caller has hung up, or died
            return "stopped", cpu + idle
        if woken in ready:
            os.read(woken, 4096)
        if tier.listener in ready:
            tier.answer()
        if time.monotonic() < last + _POLL_SECONDS:
            continue
        usage = tier.usage()
        cpu, now = usage.seconds, time.monotonic()
        if not (usage.running or job["may_idle"]):
            idle += now - last
        last = now
        if max(cpu, idle) > job["cpu_seconds"] or now > deadline:
            return "time", cpu + idle
        if usage.memory > job["memory_bytes"]:
            return "memory", cpu + idle
        if tier.over_disk():
            return "disk", cpu + idle
