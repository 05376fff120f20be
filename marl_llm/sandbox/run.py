"""Runs model-written Python in the sandbox, and checks that this machine has one."""

import functools
import logging
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from marl_llm.errors import InputError, ScoringError
from marl_llm.sandbox.job import DEFAULT_LIMITS, Limits, ProgramResult, checked_files, checked_names
from marl_llm.sandbox.process import SLOTS, run_script

log = logging.getLogger("marl_llm")
SETTING = "MARL_LLM_SANDBOX"

_CANDIDATES = {"on": ("namespaces", "landlock"), "namespaces": ("namespaces",), "landlock": ("landlock",)}
_NEEDS = {
    "namespaces": (
        "It needs Linux 5.14 or newer with user namespaces. On Ubuntu 24.04 and later, allow them with "
        "`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`. Start a Docker container with "
        "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt "
        "systempaths=unconfined`."
    ),
    "landlock": "It needs Linux 5.13 or newer with `landlock` among its security modules (`lsm=` at boot).",
}
_LACKS = {
    "namespaces": (),
    "landlock": (
        "a program can tell whether a path exists, and see its size and times",
        "it can pass its disk and process limits for a moment",
        "it cannot write to /tmp or /dev/shm, only to its own folder and TMPDIR",
    ),
    "off": ("model-written code can use your files, network and processes",),
}
_RUNS_PYTHON = "import json, math"
# No namespace stands behind Landlock, so check that the kernel enforces what it accepted.
_PRINTS_WHAT_IT_REACHES = """
import json, math, os, _socket
os.kill(os.getpid(), 0)
attempts = {
    "files": lambda: os.listdir(".."),
    "the network": _socket.socket,
    "other processes": lambda: os.kill(os.getppid(), 0),
}
for name, attempt in attempts.items():
    try:
        attempt()
    except PermissionError:
        continue
    print(name)
"""


class NoSandbox(InputError):
    """No tier that the setting allows works on this machine."""


@dataclass(frozen=True)
class Tier:
    """The way in which programs are sandboxed. As text, it says so in a sentence or two.

    Attributes:
        name: `namespaces`, `landlock` or `off`.
        fallback: why a stronger tier does not work here; empty if none was tried.
    """

    name: str
    fallback: str = ""

    @property
    def lacks(self) -> tuple[str, ...]:
        """What it does not do that the tier `namespaces` does."""
        return _LACKS[self.name]

    def __str__(self) -> str:
        if self.name == "off":
            return f"The sandbox is off ({SETTING}=off): {self.lacks[0]}."
        why = f", since {self.fallback}" if self.fallback else ""
        text = f"The sandbox runs on the tier '{self.name}'{why}."
        if self.lacks:
            gaps = "; ".join(self.lacks)
            text += f" It keeps files, the network and other processes out of reach, but {gaps}."
        return text


_chosen: dict[str, Tier] = {}  # by setting; a failure is tried again


def choose_tier() -> Tier:
    """Returns the tier that the setting and this machine give.

    Raises:
        InputError: the setting is invalid.
        NoSandbox: no tier works. The message gives the cause and the remedy for each.
    """
    setting = os.environ.get(SETTING) or "on"
    if setting == "off":
        return Tier("off")
    if setting not in _CANDIDATES:
        raise InputError(f"{SETTING} must be 'on', 'namespaces', 'landlock' or 'off', not '{setting}'.")
    if setting not in _chosen:
        _chosen.setdefault(setting, _first_that_works(_CANDIDATES[setting]))
    return _chosen[setting]


def _first_that_works(names: tuple[str, ...]) -> Tier:
    if sys.platform != "linux":
        raise NoSandbox(f"There is no sandbox for {sys.platform}. Use a Linux virtual machine.")
    faults: dict[str, str] = {}
    for name in names:
        fault = _fault(name)
        if not fault:
            return Tier(name, "".join(f"'{other}' {why}" for other, why in faults.items()))
        faults[name] = fault
    reasons = [f"The sandbox's tier '{name}' {faults[name]}. {_NEEDS[name]}" for name in names]
    raise NoSandbox(" ".join(reasons))


def _fault(tier: str) -> str | None:
    """Runs a program on the tier, and returns what is wrong, if anything."""
    source = _PRINTS_WHAT_IT_REACHES if tier == "landlock" else _RUNS_PYTHON
    try:
        with SLOTS:
            run = run_script(source, "", DEFAULT_LIMITS, tier)
    except ScoringError as error:
        return f"did not start ({error.__cause__})"
    if not run.ok:
        return f"cannot run Python ({run.failure}); check that every user can read it"
    if reached := run.stdout.splitlines():
        return f"does not keep {' and '.join(reached)} out of reach"
    return None


def run_python(
    source: str,
    stdin: str = "",
    *,
    limits: Limits = DEFAULT_LIMITS,
    files: Mapping[str, bytes] | None = None,
    outputs: Iterable[str] = (),
) -> ProgramResult:
    """Runs a program in the sandbox, to its end or to a limit.

    Any thread may call it. One program for each core runs at a time, and other callers wait.

    Args:
        source: the program.
        stdin: its standard input.
        limits: what it may use.
        files: the files that it finds in its folder, by name; at most `limits.disk_mb` together.
        outputs: the names of the files to read back from there, under the same limit.

    Returns:
        Its `stdout` and `stderr`, and how it ended: `ok`, `timed_out`, `ending` and `failure`. Its
            `files` hold the `outputs` that it left as regular files, unless it reached a limit.

    Raises:
        InputError: `files` or `outputs` is invalid or too large, or this machine has no sandbox.
        ScoringError: the sandbox failed to start, or the temporary folder filled up meanwhile.
    """
    given = checked_files({} if files is None else files, limits)
    wanted = checked_names(outputs, "outputs")
    tier = require_sandbox()
    with SLOTS:
        return run_script(source, stdin, limits, tier.name, files=given, outputs=wanted)


def require_sandbox() -> Tier:
    """Returns the sandbox's tier, and logs it once in each process.

    Call it in an environment's constructor, so that a machine without a sandbox is refused before
    a model loads.

    Returns:
        The tier's `name`, which is `namespaces`, `landlock` or `off`, and what it `lacks`.

    Raises:
        InputError: the sandbox is on, and this machine cannot provide it. The message says why.
    """
    try:
        tier = choose_tier()
    except NoSandbox as error:
        raise InputError(
            f"Model-written code cannot be run here. {error} To run it unprotected, with access "
            f"to your files and network, set {SETTING}=off."
        ) from None
    _announce(tier)
    return tier


def missing_sandbox() -> str | None:
    """Returns why programs cannot be sandboxed on this machine, or None if they can."""
    try:
        return f"{SETTING} is off." if choose_tier().name == "off" else None
    except NoSandbox as error:
        return str(error)


@functools.cache
def _announce(tier: Tier) -> None:
    log.log(logging.WARNING if tier.name == "off" or tier.fallback else logging.INFO, "%s", tier)
