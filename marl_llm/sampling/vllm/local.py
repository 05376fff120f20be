"""A vLLM engine that the run starts as a child process."""

import asyncio
import contextlib
import itertools
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

from marl_llm.errors import InputError, TrainingError
from marl_llm.sampling.vllm import worker
from marl_llm.sampling.vllm.engine import Generated, PicturePrompt, VllmPrompt
from marl_llm.utils.process import WorkerProcess

_SECONDS_TO_END = 20
_DEFAULTS = {"VLLM_LOGGING_LEVEL": "WARNING", "VLLM_HOST_IP": "127.0.0.1", "VLLM_MAX_STOP_STRINGS": "1024"}


class LocalEngine:
    """The `VllmEngine` that starts `worker.py`, and sends it calls over a socket."""

    def __init__(self, folder: Path, variables: dict[str, str]) -> None:
        self.folder = folder
        self._scratch = tempfile.mkdtemp(prefix="marl-llm-")
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._numbers = itertools.count()
        self._started = False
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        ours = {"VLLM_NO_USAGE_STATS": "1", "VLLM_DO_NOT_TRACK": "1"}
        ours |= dict.fromkeys(["VLLM_RPC_BASE_PATH", "TMPDIR"], self._scratch)
        self.process = WorkerProcess(
            f"{worker.__name__}:main",
            grace=3,  # for vLLM's processes to free their shared memory
            terminate_group=True,
            folders=(self._scratch, folder),
            stdout=2 if "VLLM_LOGGING_LEVEL" in os.environ else self._log,
            stderr=subprocess.STDOUT,
            env=_DEFAULTS | os.environ | ours | variables,
        )
        self._socket = worker.as_socket(self.process.connection)

    async def start(self, arguments: dict[str, Any]) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        self._listener = asyncio.create_task(self._listen(reader))
        try:
            await self.call("start", arguments)
        except TrainingError as error:
            model = arguments["model"]
            raise InputError(f"sampling.engine_args: no engine for '{model}'. {error}") from None
        self._started = True

    async def load(self, adapter: Path) -> None:
        await self.call("load", adapter)

    async def unload(self, adapter: Path) -> None:
        await self.call("unload", adapter)

    async def generate(self, adapter: Path | None, prompt: VllmPrompt, options: dict[str, Any]) -> Generated:
        if not isinstance(prompt, PicturePrompt):
            return Generated(*await self.call("generate", adapter, prompt, options))
        files = [(picture.digest, picture.data) for picture in prompt.pictures]
        *reply, expanded = await self.call("generate", adapter, prompt.ids, options, files)
        prompt.check(expanded)
        return Generated(*reply)

    async def sleep(self) -> None:
        await self.call("sleep")

    async def wake(self) -> None:
        torch.cuda.empty_cache()  # what the learner has freed is still held by its allocator
        await self.call("wake")

    async def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_END if self._started else 0)
        self.process.end()
        await self._listener
        self._writer.close()
        self._log.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    async def call(self, method: str, *arguments: Any) -> Any:
        if self._listener.done():
            raise self._failure("its process has ended")
        number = next(self._numbers)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        worker.send(self._writer, number, method, arguments)
        try:
            result, problem = await self._waiting[number]
        except asyncio.CancelledError:
            worker.send(self._writer, number, "cancel", ())
            raise
        finally:
            del self._waiting[number]
        if problem:
            raise self._failure(problem)
        return result

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        while message := await worker.receive(reader):
            number, *answer = message
            future = self._waiting.get(number)
            if future and not future.done():
                future.set_result(answer)
        self.process.abandon()  # if it was killed, vLLM's other processes are still running
        for future in self._waiting.values():
            if not future.done():
                future.set_result((None, "its process has ended"))

    def _failure(self, problem: str) -> TrainingError:
        """Builds the error for `problem`, with the last errors that vLLM's processes logged."""
        log = self._log.fileno()
        size = 2**16
        tail = os.pread(log, size, max(0, os.fstat(log).st_size - size)).decode(errors="replace")
        problem = " ".join(problem.split())
        logged = re.findall(r"\b[A-Z]\w*Error: .*", tail)[-4:]
        causes = dict.fromkeys([*(cause for cause in logged if cause not in problem), problem])
        return TrainingError(
            f"vLLM failed: {' | '.join(cause[:500] for cause in causes)} "
            "(VLLM_LOGGING_LEVEL=INFO shows its log.)"
        )
