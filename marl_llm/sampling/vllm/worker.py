"""The process that holds a vLLM engine, and answers many calls at a time.

Apart from the trainer, the engine gets its own GPUs and environment, and its own interpreter. It
never imports a user's script again, and outlives the Ctrl-C that asks for a checkpoint.
"""

import asyncio
import io
import itertools
import os
import pickle
import socket
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


def as_socket(connection: Connection) -> socket.socket:
    """Closes `connection`, and returns its socket, which asyncio can read without blocking."""
    with connection:
        return socket.socket(fileno=os.dup(connection.fileno()))


def send(writer: asyncio.StreamWriter, *message: Any) -> None:
    data = pickle.dumps(message)
    writer.write(len(data).to_bytes(4, "big") + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    """The next message, or None once the other side has gone."""
    try:
        size = int.from_bytes(await reader.readexactly(4), "big")
        return pickle.loads(await reader.readexactly(size))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


class Calls:
    """The methods that `LocalEngine` calls on vLLM's `AsyncLLM`."""

    def __init__(self) -> None:
        self.llm: Any = None
        self._adapters: dict[Path, Any] = {}
        self._numbers = itertools.count(1)

    async def start(self, arguments: dict[str, Any]) -> None:
        from vllm import AsyncEngineArgs
        from vllm.config import StructuredOutputsConfig
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        # The learner's masks are llguidance's, and another library would allow other tokens.
        arguments = arguments | {"structured_outputs_config": StructuredOutputsConfig(backend="guidance")}
        # The context picks batch sizes that suit the card. Without it they are 128 and 2,048.
        self.llm = AsyncLLM.from_engine_args(
            AsyncEngineArgs(**arguments), usage_context=UsageContext.LLM_CLASS
        )

    async def load(self, adapter: Path) -> None:
        from vllm.lora.request import LoRARequest

        request = LoRARequest(lora_name=adapter.name, lora_int_id=next(self._numbers), lora_path=str(adapter))
        await self.llm.add_lora(request)
        self._adapters[adapter] = request

    async def unload(self, adapter: Path) -> None:
        await self.llm.remove_lora(self._adapters.pop(adapter).lora_int_id)

    async def list_loras(self) -> set[int]:
        return await self.llm.list_loras()

    async def batch_tokens(self) -> int:
        return self.llm.vllm_config.scheduler_config.max_num_batched_tokens

    async def generate(
        self,
        adapter: Path | None,
        prompt: list[int],
        options: dict[str, Any],
        pictures: Sequence[tuple[str, bytes]] = (),
    ) -> Any:
        """With `pictures`, by digest and file, it also returns the prompt as vLLM expanded it."""
        from PIL import Image
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        if rules := options.get("structured_outputs"):
            options = options | {"structured_outputs": StructuredOutputsParams(**rules)}
        final = RequestOutputKind.FINAL_ONLY
        inputs: Any = {"type": "token", "prompt_token_ids": prompt}
        if pictures:
            raw = {
                "prompt_token_ids": prompt,
                "multi_modal_data": {"image": [Image.open(io.BytesIO(data)) for _, data in pictures]},
                "multi_modal_uuids": {"image": [digest for digest, _ in pictures]},
            }
            (inputs,) = await self.llm.renderer.render_cmpl_async([raw])
        outputs = self.llm.generate(
            inputs,
            SamplingParams(**options, detokenize=bool(options.get("stop")), output_kind=final),
            str(next(self._numbers)),
            lora_request=self._adapters[adapter] if adapter else None,
        )
        result = [output async for output in outputs][-1]
        (reply,) = result.outputs
        if reply.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"a reply ended with '{reply.finish_reason}'")
        ids = list(reply.token_ids)
        logprobs = [reply.logprobs[place][token].logprob for place, token in enumerate(ids)]
        generated = ids, logprobs, reply.finish_reason == "stop", result.num_cached_tokens or 0
        return (*generated, list(result.prompt_token_ids)) if pictures else generated

    async def sleep(self) -> None:
        await self.llm.sleep(level=1)  # keeps the weights in main memory; level 2 would lose them

    async def wake(self) -> None:
        await self.llm.wake_up()


async def serve(connection: socket.socket) -> None:
    """Answers calls concurrently until the trainer closes `connection`."""
    reader, writer = await asyncio.open_connection(sock=connection)
    calls = Calls()
    running: dict[int, asyncio.Task[None]] = {}

    async def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            send(writer, number, await getattr(calls, method)(*arguments), None)
        except Exception as error:
            traceback.print_exc()
            send(writer, number, None, f"{type(error).__name__}: {str(error) or error.__cause__}")
        finally:
            running.pop(number, None)

    try:
        while message := await receive(reader):
            number, method, arguments = message
            if method != "cancel":
                running[number] = asyncio.create_task(answer(number, method, arguments))
            elif task := running.pop(number, None):
                task.cancel()
                await asyncio.wait([task])  # the abort must reach the engine before an unload
    finally:
        if calls.llm:
            calls.llm.shutdown()


def main(connection: Connection) -> None:
    to_trainer = as_socket(connection)
    os.register_at_fork(after_in_child=to_trainer.close)  # or the trainer would not see us die
    asyncio.run(serve(to_trainer))
