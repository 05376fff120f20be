"""Runs model-written Python in the sandbox, and checks that this machine has one."""

import functools
import logging
from collections.abc import Iterable, Mapping

from marl_llm.errors import InputError
from marl_llm.sandbox.files import checked_files, checked_names
from marl_llm.sandbox.limits import DEFAULT_LIMITS, Limits
from marl_llm.sandbox.process import SLOTS, run_script
from marl_llm.sandbox.result import ProgramResult
from marl_llm.sandbox.tiers import SETTING, NoSandbox, Tier, choose_tier

log = logging.getLogger("marl_llm")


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
        files: the files that it finds in its folder, by name. Together they hold at most `limits.disk_mb`.
        outputs: the names of the files to read back from there, under the same limit.

    Returns:
        Its `stdout` and `stderr`, and how it ended: `ok`, `timed_out`, `ending` and `failure`. Its `files`
            hold those of the `outputs` that it left as regular files, unless it reached a limit.

    Raises:
        InputError: `files` or `outputs` is invalid or too large, or this machine has no sandbox.
        ScoringError: the sandbox failed to start, or the temporary folder filled up while the program ran.
    """
    given = checked_files({} if files is None else files, limits)
    wanted = checked_names(outputs, "outputs")
    tier = require_sandbox()
    with SLOTS:
        return run_script(source, stdin, limits, tier.name, files=given, outputs=wanted)


def require_sandbox() -> Tier:
    """Returns the sandbox's tier, and logs it once in each process.

    Call it in an environment's constructor, so that a machine without a sandbox is refused before a model
    loads.

    Returns:
        The tier's `name`, which is `namespaces`, `landlock` or `off`, and what it `lacks`.

    Raises:
        InputError: the sandbox is on, and this machine cannot provide it. The message says why.
    """
    try:
        tier = choose_tier()
    except NoSandbox as error:
        raise InputError(
            f"Model-written code cannot be run here. {error} To run it unprotected, with access to your "
            f"files and network, set {SETTING}=off."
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
