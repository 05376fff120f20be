"""Chooses the sandbox's tier: the strongest that works on this machine, or the one that is asked for."""

import os
import sys
from dataclasses import dataclass

from marl_llm.errors import InputError, ScoringError
from marl_llm.sandbox.limits import DEFAULT_LIMITS
from marl_llm.sandbox.process import SLOTS, run_script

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
        lacks = f" It keeps files, the network and other processes out of reach, but {'; '.join(self.lacks)}."
        return f"The sandbox runs on the tier '{self.name}'{why}.{lacks if self.lacks else ''}"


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
        if not (fault := _fault(name)):
            return Tier(name, "".join(f"'{other}' {why}" for other, why in faults.items()))
        faults[name] = fault
    raise NoSandbox(" ".join(f"The sandbox's tier '{name}' {faults[name]}. {_NEEDS[name]}" for name in names))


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
    return f"does not keep {' and '.join(run.stdout.splitlines())} out of reach" if run.stdout else None
