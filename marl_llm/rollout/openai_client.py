"""Asks an OpenAI-compatible server for a chat completion, with a time limit and retries."""

import asyncio
import contextlib
import functools
import json
import os
from collections.abc import Sequence
from typing import Any

import httpx

from marl_llm.config.roles import EndpointSettings
from marl_llm.errors import InputError
from marl_llm.types import Message

KEY = "MARL_LLM_API_KEY"  # not OPENAI_API_KEY, which someone else's configuration could send anywhere
FIRST_WAIT = 0.5  # seconds; doubled after each failure
_TRANSIENT = (408, 409, 429)
_certificates = functools.cache(httpx.create_ssl_context)  # slow to load


class EndpointError(Exception):
    """A server's failure to give a reply."""


class _TransientError(EndpointError):
    """A failure that another attempt may not meet."""


async def chat(endpoint: EndpointSettings, messages: Sequence[Message], **options: Any) -> tuple[str, str]:
    """Returns the server's reply to `messages`, and its `finish_reason`. `options` go into the request."""
    # Late, so that scripts/gpu-check runs without it.
    from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

    url = f"{endpoint.url.rstrip('/')}/chat/completions"
    key = os.environ.get(KEY, "").strip()
    if not (key.isascii() and key.isprintable()):  # or an error would quote it
        raise InputError(f"{KEY} holds characters that no key has. Set it again.")
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    body = json.dumps({"model": endpoint.model, "messages": messages, **options})
    retrying = AsyncRetrying(
        retry=retry_if_exception_type(_TransientError),
        stop=stop_after_attempt(endpoint.retries + 1),
        wait=wait_exponential(FIRST_WAIT, max=30),
        reraise=True,
    )
    async with httpx.AsyncClient(headers=headers, timeout=None, verify=_certificates()) as client:
        try:
            return await retrying(_attempt, client, url, body, endpoint.timeout)
        except EndpointError as error:
            tries = retrying.statistics["attempt_number"]
            raise EndpointError(f"{url} gave no reply in {tries} tries; the last: {error}") from None


async def _attempt(client: httpx.AsyncClient, url: str, body: str, timeout: float) -> tuple[str, str]:
    try:
        async with asyncio.timeout(timeout):
            response = await client.post(url, content=body)
    except TimeoutError:
        raise _TransientError(f"no answer in {timeout:g} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise _TransientError(f"{type(error).__name__}: {error}") from None
    if not response.is_success:
        again = response.is_server_error or response.status_code in _TRANSIENT
        reason = f"HTTP {response.status_code}: {response.text[:200]}"
        raise _TransientError(reason) if again else EndpointError(reason)
    with contextlib.suppress(ValueError, LookupError, TypeError):
        choice = response.json()["choices"][0]
        if isinstance(text := choice["message"]["content"], str):
            return text, str(choice.get("finish_reason"))
    raise _TransientError(f"no chat completion in {response.text[:200]!r}")
