"""A client for a running `vllm serve`. vLLM need not be installed on this machine."""

import asyncio
import contextlib
import os
import shutil
import time
from pathlib import Path
from typing import Any

import httpx
import torch
from transformers.pytorch_utils import Conv1D

from marl_llm.config.privacy import public_url
from marl_llm.errors import InputError, NotOnThisMachine, TrainingError
from marl_llm.model.backbone import LoraWeights
from marl_llm.model.loading import Targets, skeleton
from marl_llm.policies.model_info import ModelInfo
from marl_llm.sampling.vllm.engine import (
    Generated,
    PicturePrompt,
    VllmPrompt,
    sampling_options,
    unique_name,
    write_adapter,
)

_TIMEOUT = httpx.Timeout(1800, connect=10)  # a long reply may also wait in the server's queue
_BRIEF = httpx.Timeout(30, connect=5)
_TOKENS_ROUTE = "/inference/v1/generate"
# Seconds between attempts: in all, about as long as a server takes to restart.
_PAUSES = (0.5, 2, 5, 15, 30, 60, 60)
_BUSY = (429, 502, 503, 504)
_SECONDS_TO_ABORT = 1.0


class ServerEngine:
    """The `VllmEngine` that calls a server over HTTP, and retries while it is busy or restarts."""

    def __init__(self, url: str, folder: Path, connections: int) -> None:
        self.folder = folder
        self._url = url.rstrip("/").removesuffix("/v1")
        self._name = public_url(self._url)  # for messages
        key = os.environ.get("VLLM_API_KEY", "").strip()
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._certificates = httpx.create_ssl_context()
        # A client for each connection: one pool would search all of them for every request.
        self._idle: list[httpx.AsyncClient] = []
        self._slots = asyncio.Semaphore(connections)
        self._model = ""
        self._cancelled_at = -_SECONDS_TO_ABORT
        self._pauses: tuple[float, ...] = ()  # until it has answered, it gets one brief attempt

    async def connect(self, info: ModelInfo, context: int, rank: int, stops: list[str]) -> None:
        """Refuses a server that cannot train this model. `rank` is 0 if no role has an adapter."""
        try:
            await self._find_model(info.name, context)
            await self._check_logprobs(stops)
            if rank:
                await self._check_adapters(info, rank)
        except TrainingError as error:
            raise NotOnThisMachine(f"sampling.server: {error}") from None
        except (ValueError, LookupError, TypeError, httpx.InvalidURL) as error:
            raise InputError(
                f"sampling.server: {self._name} does not answer like vLLM 0.32 or newer ({error})."
            ) from None
        self._pauses = _PAUSES

    async def load(self, adapter: Path) -> None:
        body = {"lora_name": adapter.name, "lora_path": str(adapter)}
        response = await self._send("load_lora_adapter", body)
        if "has already been loaded" not in response.text:  # by an attempt whose answer was lost
            self._require_success(response)

    async def unload(self, adapter: Path) -> None:
        # A server crashes if a cancelled request's adapter is gone, so let it abort that first.
        await asyncio.sleep(self._cancelled_at + _SECONDS_TO_ABORT - time.monotonic())
        with contextlib.suppress(TrainingError):  # a server that is down has forgotten it already
            await self._send("unload_lora_adapter", {"lora_name": adapter.name}, retry=False)

    async def generate(self, adapter: Path | None, prompt: VllmPrompt, options: dict[str, Any]) -> Generated:
        model = adapter.name if adapter else self._model
        body: dict[str, Any] = {"model": model, "return_token_ids": True}
        if isinstance(prompt, PicturePrompt):  # which the completions API does not take
            parts = [{"type": "image_url", "url": p.url, "uuid": p.digest} for p in prompt.pictures]
            route = _TOKENS_ROUTE
            body |= {"token_ids": prompt.ids, "content_parts": parts, "sampling_params": options}
        else:
            route = "completions"
            body |= options | {"prompt": prompt}
        response = await self._send(route, body)
        if adapter and response.status_code == 404:  # the server has restarted
            await self.load(adapter)
            response = await self._send(route, body)
        if route == _TOKENS_ROUTE and response.status_code == 404:
            raise TrainingError(
                f"{self._name} takes no pictures among tokens. Start it with --enable-scale-out."
            )
        answer = self._require_success(response).json()
        (reply,) = answer["choices"]
        ids = reply["token_ids"]
        if isinstance(prompt, PicturePrompt):
            prompt.check(answer["prompt_token_ids"])
            logprobs = [token["logprob"] for token in reply["logprobs"]["content"]]
        else:
            logprobs = reply["logprobs"]["token_logprobs"]
        stopped = reply["finish_reason"] == "stop"
        if not stopped and len(ids) < options["max_tokens"]:
            raise TrainingError(
                f"{self._name} ended a reply after {len(ids)} of {options['max_tokens']} tokens "
                f"('{reply['finish_reason']}'). Start it with no limit on max_new_tokens."
            )
        cached = (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return Generated(ids, logprobs, stopped, cached)

    async def sleep(self) -> None:
        """Does nothing, since others may be using the server."""

    wake = sleep

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def _find_model(self, model: str, context: int) -> None:
        cards = self._require_success(await self._send("models")).json()["data"]
        bases = [card for card in cards if not card["parent"]]
        card = next((card for card in bases if model in (card["id"], card["root"])), None)
        if card is None:
            raise TrainingError(
                f"it serves {[card['id'] for card in bases]}, not '{model}'. If these are the same "
                f"weights, start it with --served-model-name {model}."
            )
        limit = card["max_model_len"]
        if limit < context:
            raise TrainingError(
                f"it takes {limit} tokens, and an episode may reach {context}. "
                f"Set model.context={limit}, or raise its --max-model-len."
            )
        self._model = card["id"]

    async def _check_logprobs(self, stops: list[str]) -> None:
        """Allows one token. Its log-prob is 0 only under the distribution that was sampled."""
        options = sampling_options(temperature=1.0, max_tokens=1, allowed_token_ids=[0], stop=stops)
        if abs((await self.generate(None, [1, 2], options)).logprobs[0]) > 1e-6:
            raise TrainingError(
                "its log-probs ignore the temperature. Start it with --logprobs-mode processed_logprobs."
            )

    async def _check_adapters(self, info: ModelInfo, rank: int) -> None:
        name, layer = next(iter(Targets(skeleton(info)).linear.items()))
        outputs, inputs = (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).shape
        blank = self.folder / unique_name("check")
        zeros = LoraWeights(torch.zeros(rank, inputs), torch.zeros(outputs, rank), 1.0)
        write_adapter(blank, {name: zeros}, torch.float32)
        try:
            await self.load(blank)
            await self.unload(blank)
        except TrainingError as error:
            raise TrainingError(
                "it cannot load an adapter. It needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, "
                f"--enable-lora, a --max-lora-rank of at least {rank}, and to read "
                f"{self.folder.parent} (sampling.adapter_dir) under that same path. {error}"
            ) from None
        finally:
            shutil.rmtree(blank, ignore_errors=True)

    async def _send(self, route: str, body: Any = None, retry: bool = True) -> httpx.Response:
        # Late, so that scripts/gpu-check runs without it.
        from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt

        pauses = self._pauses if retry else ()
        retrying = AsyncRetrying(
            retry=retry_if_exception(_is_transient),
            stop=stop_after_attempt(len(pauses) + 1),
            wait=lambda state: (*pauses, 0)[state.attempt_number - 1],
            reraise=True,
        )
        try:
            return await retrying(self._attempt, route, body, _TIMEOUT if pauses else _BRIEF)
        except httpx.TransportError as error:
            slow = isinstance(error, httpx.ReadTimeout)
            problem = "it took too long" if slow else str(error) or type(error).__name__
        raise TrainingError(f"{self._name} does not answer ({problem}). Check that `vllm serve` runs there.")

    async def _attempt(self, route: str, body: Any, timeout: httpx.Timeout) -> httpx.Response:
        async with self._slots:
            client = self._idle.pop() if self._idle else httpx.AsyncClient(verify=self._certificates)
            try:
                method = "POST" if body else "GET"
                url = self._url + (route if route.startswith("/") else f"/v1/{route}")
                answer = await client.request(method, url, json=body, headers=self._headers, timeout=timeout)
            except asyncio.CancelledError:
                self._cancelled_at = time.monotonic()
                raise
            finally:
                self._idle.append(client)
        if answer.status_code in _BUSY:
            raise httpx.TransportError(f"status {answer.status_code}")
        return answer

    def _require_success(self, response: httpx.Response) -> httpx.Response:
        if response.status_code in (401, 403):
            raise TrainingError(f"{self._name} refuses our API key. Put the right one in VLLM_API_KEY.")
        if not response.is_success:
            raise TrainingError(f"{self._name} answered {response.status_code}: {response.text[:400]!r}")
        return response


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, httpx.TransportError) and not isinstance(error, httpx.ReadTimeout)
