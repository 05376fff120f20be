"""Watches a job until it ends or reaches a limit."""

import _signal  # `signal` takes milliseconds to import
import os
import select
import time

from .tier import Tier

_POLL_SECONDS = 0.02


def supervise(program: int, control: int, job: dict, tier: Tier) -> tuple[str, float]:
    """Returns the job's ending and the seconds that it used.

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
            return "disk" if tier.over_disk() else "ok" if status == 0 else "error", cpu + idle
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
