"""Runs a program in any language as a child process, which reads the gateway's URL from variables."""

import asyncio
import base64
import contextlib
import json
import os
import shutil
import signal
import tempfile
from collections.abc import Sequence
from subprocess import PIPE
from typing import Any

import psutil

from marl_llm.env.isolation.guard import Failure
from marl_llm.errors import InputError, ScoringError
from marl_llm.utils.aio import in_thread
from marl_llm.utils.process import ChildProcess

UNSCORED = 75  # the exit status in place of a ScoringError; EX_TEMPFAIL in sysexits.h
KEPT_BYTES = 2**20  # of each output's end
_SHOWN_LINES = 20


class Command:
    """A command line, as a function of `problem`, `base_url` and `api_key`."""

    def __init__(self, words: Sequence[str]) -> None:
        self._words = list(words)
        if os.name != "posix":
            raise InputError("env.args.command needs Linux or macOS. Give env.args.run.")
        program = self._words[0]
        if shutil.which(program):
            return
        if os.path.isfile(program):
            advice = "Name its interpreter first, or give its path and make it executable."
        elif " " in program:
            advice = "Give each argument as an item of its own, as in [python, agent.py]."
        else:
            advice = "It is neither a file nor on the PATH."
        raise InputError(f"env.args.command: cannot run '{program}'. {advice}")

    async def __call__(self, problem: Any, base_url: str, api_key: str) -> Any:
        """Returns the JSON value in the last line of output. Cancelling it kills the program."""
        child = self._start(problem, base_url, api_key)
        output, errors = bytearray(), bytearray()
        reading = [
            asyncio.ensure_future(in_thread(_keep_end, child.stdout, output)),
            asyncio.ensure_future(in_thread(_keep_end, child.stderr, errors)),
        ]
        try:
            status = await in_thread(child.wait)
        finally:
            _end(child)
        # A process that has left the group may hold the pipes open.
        await asyncio.wait(reading, timeout=5)
        return _result(status, _lines(output), _lines(errors))

    def _start(self, problem: Any, base_url: str, api_key: str) -> ChildProcess:
        variables = {
            "PYTHONHASHSEED": "0",  # so that a fork's sets have the same order
            **os.environ,
            "OPENAI_BASE_URL": base_url,
            "OPENAI_API_BASE": base_url,  # LangChain prefers it, so the user's own must not stand
            "OPENAI_API_KEY": api_key,
        }
        try:
            # A file, so that a program need not read it.
            with tempfile.TemporaryFile() as given:
                given.write(_as_json(problem).encode() + b"\n")
                given.seek(0)
                return ChildProcess(self._words, stdin=given, stdout=PIPE, stderr=PIPE, env=variables)
        except OSError as error:  # as for a lack of memory, which is no reply's fault
            raise ScoringError(f"env.args.command did not start: {error}") from None


def _as_json(problem: Any) -> str:
    """Writes a row in strict JSON: bytes as Base64, dates as text, and NaN as null."""

    def as_text(value: object) -> str:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    lenient = json.dumps(problem, default=as_text)
    return json.dumps(json.loads(lenient, parse_constant=lambda _: None))


def _keep_end(pipe: Any, kept: bytearray) -> None:
    with pipe:
        while chunk := pipe.read1(2**16):
            kept += chunk
            del kept[:-KEPT_BYTES]


def _end(child: ChildProcess) -> None:
    """Kills the program's process group, and those of its descendants that have left it."""
    descendants = []
    if child.returncode is None:
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(child.pid).children(recursive=True)
    child.end()
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _lines(output: bytearray) -> list[str]:
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    return [line for line in output.decode(errors="replace").split("\n") if line.strip()]


def _result(status: int, output: Sequence[str], errors: Sequence[str]) -> Any:
    """Returns the reward that a program has printed, or raises for the way in which it ended."""
    shown = "\n".join(line[:500] for line in errors[-_SHOWN_LINES:])
    said = f" Its standard error ends with: {errors[-1].strip():.500}" if errors else ""
    if status == UNSCORED:
        raise ScoringError(f"The program exited with status {UNSCORED}, so it has no score.{said}")
    if status < 0:
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        raise Failure(f"The program {how}.{said}", shown)
    if status:
        raise Failure(f"The program exited with status {status}.{said}", shown)
    try:
        return json.loads(output[-1])
    except (IndexError, ValueError, RecursionError):
        found = f"is {output[-1]!r:.200}" if output else "is missing"
        message = f"The program's last line of output {found}. It must be the reward, as JSON."
        raise Failure(message + said, shown) from None
