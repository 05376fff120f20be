"""Runs code that may never return."""

import faulthandler
import sys
import threading
import time
import traceback
from collections.abc import Callable

_STDERR = 2


class Stuck(Exception):
    """The message says what was being done, and where it stands."""


class Watchdog:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._abandoned = False
        self.doing("starting")

    def doing(self, activity: str) -> None:
        """Called by the work before each call that may block. It restarts the clock."""
        if self._abandoned:
            raise SystemExit  # ends the worker, if its call does return after all
        self.activity, self._since = activity, time.monotonic()

    def run(self, work: Callable[[], None]) -> None:
        raised: list[BaseException] = []

        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                raised.append(error)

        worker = threading.Thread(target=guarded, daemon=True)
        others = set(sys._current_frames())
        try:
            # Compiled code that holds the interpreter lock stops this thread too; faulthandler needs no
            # lock, prints the stacks and exits with 1.
            faulthandler.dump_traceback_later(self.timeout + 10, exit=True, file=_STDERR)
            worker.start()
            while worker.is_alive():
                if time.monotonic() - self._since > self.timeout:
                    self._abandoned = True
                    raise Stuck(f"No answer in {self.timeout:g} s while {self.activity}.{_standing(others)}")
                faulthandler.dump_traceback_later(self.timeout + 10, exit=True, file=_STDERR)
                worker.join(0.1)
        finally:
            faulthandler.cancel_dump_traceback_later()
        if raised:
            raise raised[0]


def users_line(frames: traceback.StackSummary) -> str:
    """A sentence on the innermost frame that is neither ours nor a library's."""
    ours = __file__.removesuffix("env/watchdog.py")
    for frame in reversed(frames):
        if not frame.filename.startswith((ours, sys.prefix + "/lib", sys.base_prefix + "/lib", "<")):
            return f" See {frame.filename}, line {frame.lineno}."
    return ""


def _standing(others: set[int]) -> str:
    stacks = (frame for thread, frame in sys._current_frames().items() if thread not in others)
    return next(filter(None, (users_line(traceback.extract_stack(frame)) for frame in stacks)), "")
