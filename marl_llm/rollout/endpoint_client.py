"""Asks an OpenAI-compatible server for replies, for a frozen role or a judge."""

import asyncio
import contextlib
import functools
import json
import logging
import math
import os
import time
from collections.abc import AsyncIterator, Sequence
from email.utils import parsedate_to_datetime
from typing import Any

from marl_llm.config.privacy import public_url
from marl_llm.config.schema import EndpointSettings
from marl_llm.env.game import too_large
from marl_llm.errors import InputError, MaskedError, masked
from marl_llm.types import Message
from marl_llm.utils.aio import BackgroundLoop, track_task, untimed
from marl_llm.utils.importing import require

log = logging.getLogger("marl_llm")
KEY = "MARL_LLM_API_KEY"  # not OPENAI_API_KEY, which someone else's configuration could send anywhere
FIRST_WAIT = 2.0  # seconds; doubled after each failure, four times at most
PATIENCE = 600.0  # seconds for which a request waits out rate limits
_CALM = 60.0  # seconds after a rate limit, before more requests at once are tried again
_TRANSIENT_STATUSES = (408, 409)
_loop = BackgroundLoop("endpoints")  # callers come from many loops, and share connections and limits


class EndpointError(MaskedError):
    """A server's failure to give a reply."""


class _TransientError(EndpointError):
    """A failure that another attempt may not meet, after the `wait` that the server asks for."""

    def __init__(self, reason: str, wait: float | None = None, is_rate_limit: bool = False) -> None:
        super().__init__(reason)
        self.wait = wait
        self.is_rate_limit = is_rate_limit


def require_client() -> Any:
    """Returns the library `openai`. Raises InputError if the extra `serve` is not installed."""
    return require("openai", "serve")


async def chat(endpoint: EndpointSettings, messages: Sequence[Message], **options: Any) -> tuple[str, str]:
    """Returns the server's reply and its `finish_reason`. The `options` go into the request."""
    key = os.environ.get(KEY, "").strip()
    if not (key.isascii() and key.isprintable()):  # or an error would quote it
        raise InputError(f"{KEY} holds characters that no key has. Set it again.")
    # Lone surrogates, which UTF-8 cannot hold, become question marks.
    sendable = json.loads(json.dumps(messages, ensure_ascii=False).encode(errors="replace"))
    track_task()
    with untimed():  # it has limits of its own
        return await _loop.run(_with_retries(endpoint, key, sendable, options))


async def _with_retries(
    endpoint: EndpointSettings, key: str, messages: Sequence[Message], options: dict[str, Any]
) -> tuple[str, str]:
    """Asks until the failures pass `endpoint.retries`. A rate limit is no failure, only a wait."""
    from tenacity import AsyncRetrying, retry_if_exception_type  # late: gpu-check runs without it

    failures = 0

    def gives_up(state: Any) -> bool:
        nonlocal failures
        if not state.outcome.exception().is_rate_limit:
            failures += 1
        return failures > endpoint.retries or state.idle_for + state.upcoming_sleep > PATIENCE

    loop = asyncio.get_running_loop()
    server = _server(endpoint.url, endpoint.model, key, endpoint.max_requests, loop)
    is_transient = retry_if_exception_type(_TransientError)
    retrying = AsyncRetrying(retry=is_transient, wait=_pause, stop=gives_up, reraise=True)
    try:
        return await retrying(server.ask, messages, options, endpoint.timeout)
    except EndpointError as error:
        url, tries = public_url(endpoint.url), retrying.statistics["attempt_number"]
        raise EndpointError(f"{url} gave no reply in {tries} tries; the last: {error}") from None


def _pause(state: Any) -> float:
    """The seconds before the next try: what the server asked for, or else more each time."""
    doublings = min(state.attempt_number - 1, 4)
    backoff = min(FIRST_WAIT * 2**doublings, 30)
    return max(state.outcome.exception().wait or backoff, 0.01)


class _Server:
    """The client of one served model, and what it has learned of that model's limits."""

    def __init__(self, url: str, model: str, key: str, max_requests: int) -> None:
        openai = require_client()
        self._client = openai.AsyncOpenAI(base_url=url, api_key=key or "none", max_retries=0, timeout=None)
        # The library would add what its environment variables hold for OpenAI's own server.
        others = set(self._client.default_headers) - {"Accept", "Content-Type", "User-Agent"}
        self._headers: Any = dict.fromkeys(others, openai.omit)
        self._headers["Authorization"] = f"Bearer {key}" if key else openai.omit
        self._model = model
        self._renamed: dict[str, str | None] = {}  # each option that it refuses, and its stand-in
        self._max_requests = max_requests
        self._allowed = max_requests  # at once; fewer after a rate limit
        self._running = 0
        self._limited_at = -math.inf
        self._freed = asyncio.Condition()

    async def ask(self, messages: Any, options: dict[str, Any], timeout: float) -> tuple[str, str]:
        openai = require_client()
        try:
            async with self._slot(), asyncio.timeout(timeout):
                renamed = {self._renamed.get(name, name): value for name, value in options.items()}
                body = {name: value for name, value in renamed.items() if name}
                response = await self._client.chat.completions.with_raw_response.create(
                    model=self._model, messages=messages, extra_body=body, extra_headers=self._headers
                )
        except TimeoutError:
            raise _TransientError(f"no answer in {timeout:g} s") from None
        except openai.APIStatusError as error:
            if error.status_code == 400 and self._learns_from(error, body):
                return await self.ask(messages, options, timeout)
            raise self._failure(error) from None
        except (openai.OpenAIError, ValueError) as error:
            cause = error.__cause__ or error
            raise _TransientError(f"{type(cause).__name__}: {cause}") from None
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            choice = json.loads(response.content)["choices"][0]
            text = choice["message"].get("content") or ""  # null if it only thought, or declined
            if isinstance(text, str):
                if fault := too_large("its reply", text):
                    raise EndpointError(fault)
                return text, str(choice.get("finish_reason"))
        raise _TransientError(f"no chat completion in {masked(response.text)[:200]!r}")

    @contextlib.asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        """Waits until the server may get one more request."""
        async with self._freed:
            await self._freed.wait_for(lambda: self._running < self._allowed)
            self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            if time.monotonic() - self._limited_at > _CALM:
                self._allowed = min(self._allowed + 1, self._max_requests)
            async with self._freed:
                self._freed.notify_all()

    def _learns_from(self, error: Any, body: dict[str, Any]) -> bool:
        """Notes a refused option that reasoning models do without. Returns whether it was one."""
        refuses_limit = error.param == "max_tokens" or "max_completion_tokens" in str(error)
        if refuses_limit and "max_tokens" in body:
            self._renamed["max_tokens"] = "max_completion_tokens"
            return True
        refuses_temperature = error.param == "temperature" and "unsupported" in str(error.code)
        if refuses_temperature and "temperature" in body:
            if "temperature" not in self._renamed:
                log.warning("'%s' refuses our temperature, so it samples at its own.", self._model)
            self._renamed["temperature"] = None
            return True
        return False

    def _failure(self, error: Any) -> EndpointError:
        reason = f"HTTP {error.status_code}: {masked(error.response.text)[:200]}"
        is_rate_limit = error.status_code == 429 and error.code != "insufficient_quota"
        if is_rate_limit:
            self._allowed = max(min(self._allowed, self._running), 1)
            self._limited_at = time.monotonic()
        if is_rate_limit or error.status_code >= 500 or error.status_code in _TRANSIENT_STATUSES:
            wait = _seconds(error.response.headers.get("retry-after"))
            return _TransientError(reason, wait, is_rate_limit)
        return EndpointError(reason)


@functools.lru_cache(64)
def _server(url: str, model: str, key: str, max_requests: int, loop: object) -> _Server:
    """Returns the model's client. Each `loop` has its own, as a forked process has a new loop."""
    return _Server(url, model, key, max_requests)


def _seconds(retry_after: Any) -> float | None:
    """Reads the header `Retry-After`, which holds seconds or a date."""
    with contextlib.suppress(TypeError, ValueError):
        return max(0.0, float(retry_after))
    with contextlib.suppress(TypeError, ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None
