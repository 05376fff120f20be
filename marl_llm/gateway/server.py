"""The HTTP server for OpenAI's chat API, behind both a run's gateway and `marl-llm serve`."""

import asyncio
import contextlib
import json
import socket
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import psutil

from marl_llm.env.game import Reply
from marl_llm.errors import InputError
from marl_llm.gateway.requests import ApiError, ChatRequest
from marl_llm.gateway.roles import Roles
from marl_llm.tools.calls import native_calls, text_beside_calls
from marl_llm.utils.aio import in_thread
from marl_llm.utils.importing import require
from marl_llm.utils.seeding import derive_seed

uvicorn = require("uvicorn", "serve")
require("starlette", "serve")

from starlette.applications import Starlette  # noqa: E402
from starlette.exceptions import HTTPException  # noqa: E402
from starlette.requests import ClientDisconnect, Request  # noqa: E402
from starlette.responses import Response  # noqa: E402
from starlette.routing import Route  # noqa: E402

MAX_BYTES = 4 * 2**20
_READ_SECONDS = 60
_SMALL_BYTES = 2**16  # a request of text this small is read faster than a thread starts
_LEFT = 499  # nginx's status for a client that has gone


class ServerFault(ApiError):
    """An error of our own, in a request that came with `key`."""

    def __init__(self, error: Exception, key: str) -> None:
        super().__init__(f"{type(error).__name__}: {error}", status=500)
        self.key = key


class Backend(Protocol):
    """What answers a server's requests."""

    roles: Roles

    def authorize(self, key: str, host: str) -> None:
        """Raises ApiError unless a client with this key and `Host` header may ask."""

    async def answer(self, key: str, request: ChatRequest, is_retry: bool) -> Sequence[Reply]:
        """Returns `request.n` replies, or raises ApiError. It is cancelled if the client leaves."""

    def refused(self, error: ApiError) -> None:
        """Is told of each error that a client gets."""


class ChatServer:
    """Listens at once, and answers while `serve` runs.

    Port 0 takes a free one. `max_queue` limits the replies that are waiting or in progress.
    """

    def __init__(self, backend: Backend, host: str, port: int, max_queue: int | None = None) -> None:
        self._backend, self._max_queue, self._queued = backend, max_queue, 0
        self._arriving = 0  # the bytes of requests that are not yet whole
        self._socket = _listen(host, port)
        url_host = f"[{host}]" if ":" in host else host
        self.url = f"http://{url_host}:{self._socket.getsockname()[1]}/v1"
        routes = [
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{role:path}", self._models),
        ]
        handlers: Any = dict.fromkeys((ApiError, HTTPException, Exception), self._error)
        self._uvicorn = uvicorn.Server(
            uvicorn.Config(
                Starlette(routes=routes, exception_handlers=handlers),
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                backlog=4096,
                # Above the clients' own, or one would reuse a closing connection.
                timeout_keep_alive=120,
                timeout_graceful_shutdown=1,
            )
        )

    async def serve(self) -> None:
        """Answers until `stop`, or on the main thread until SIGINT or SIGTERM."""
        with self._socket:
            await self._uvicorn.serve([self._socket])

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    def _key(self, request: Request) -> str:
        key = _bearer(request)
        self._backend.authorize(key, request.url.hostname or "")
        return key

    async def _models(self, request: Request) -> Response:
        self._key(request)
        listed = {
            role: {"id": role, "object": "model", "created": 0, "owned_by": "marl-llm"}
            for role in self._backend.roles
        }
        role = request.path_params.get("role")
        if role and role not in listed:
            raise ApiError(f"There is no role '{role:.80}'.", "model", "model_not_found", 404)
        return _json(listed[role] if role else {"object": "list", "data": list(listed.values())})

    async def _chat(self, http: Request) -> Response:
        key = self._key(http)
        if "origin" in http.headers:
            raise ApiError("Requests from web pages are refused.", status=403)
        try:
            # Before it takes a place, or stalled uploads would fill the queue.
            body = await self._body(http)
        except ClientDisconnect:
            return Response(status_code=_LEFT)
        with contextlib.ExitStack() as places:
            self._take_places(places, 1)
            request = await self._read(body)
            if self._max_queue and request.n > self._max_queue:
                raise ApiError(f"n is above the {self._max_queue} replies that the queue holds.", "n")
            self._take_places(places, request.n - 1)
            is_retry = http.headers.get("x-stainless-retry-count", "0") != "0"
            work = asyncio.ensure_future(self._backend.answer(key, request, is_retry))
            leaving = asyncio.ensure_future(http.receive())  # only a disconnect can come now
            places.callback(work.cancel)
            places.callback(leaving.cancel)
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                return Response(status_code=_LEFT)
        whole = completion(request, work.result())
        if request.stream:
            return Response("".join(events(request, whole)), media_type="text/event-stream")
        return _json(whole)

    async def _body(self, request: Request) -> bytes:
        too_large = ApiError(
            f"A request may have {MAX_BYTES // 2**20} MiB.", code="request_too_large", status=413
        )
        if int(request.headers.get("content-length", 0)) > MAX_BYTES:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(_READ_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._arriving += len(chunk)
                    if len(body) > MAX_BYTES:
                        raise too_large
                    if self._max_queue and self._arriving > self._max_queue * MAX_BYTES:
                        raise _try_again("Too many large requests are arriving.")
        except TimeoutError:
            raise ApiError(f"The request did not arrive in {_READ_SECONDS} s.", status=408) from None
        finally:
            self._arriving -= len(body)
        return bytes(body)

    async def _read(self, body: bytes) -> ChatRequest:
        """Reads a request. A large one takes a thread, so that it holds up no other client."""
        if len(body) <= _SMALL_BYTES and b"image_url" not in body:
            return ChatRequest.read(body, self._backend.roles)
        return await in_thread(ChatRequest.read, body, self._backend.roles)

    def _take_places(self, places: contextlib.ExitStack, count: int) -> None:
        if self._max_queue and self._queued + count > self._max_queue:
            raise _try_again(f"The queue of {self._max_queue} replies is full.")
        self._queued += count
        places.callback(self._free_places, count)

    def _free_places(self, count: int) -> None:
        self._queued -= count

    async def _error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            asked = f"{request.method} {request.url.path:.80}"
            message = f"{asked} is not offered. Use POST /v1/chat/completions or GET /v1/models."
            error = ApiError(message, status=error.status_code)
        elif not isinstance(error, ApiError):
            error = ServerFault(error, _bearer(request))
        self._backend.refused(error)
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        fields = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
        headers = {"Retry-After": "1"} if error.status == 429 else None
        return _json({"error": fields}, error.status, headers)


# Responses


def completion(request: ChatRequest, replies: Sequence[Reply]) -> dict[str, Any]:
    """Returns the `chat.completion` that answers `request` with `replies`."""
    read, written = replies[0].prompt_tokens, sum(reply.tokens for reply in replies)
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {
        "id": request.id,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [_choice(request, index, reply) for index, reply in enumerate(replies)],
        "usage": usage,
    }


def events(request: ChatRequest, whole: dict[str, Any]) -> Iterator[str]:
    """Cuts a finished completion into server-sent events."""
    head = {key: whole[key] for key in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    chunks = [{"choices": [piece]} for choice in whole["choices"] for piece in _pieces(choice)]
    if request.stream_options.get("include_usage"):
        chunks.append({"choices": [], "usage": whole["usage"]})
    for chunk in chunks:
        yield f"data: {json.dumps(head | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def _pieces(choice: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a choice as a stream sends it: its role, each line, each call, and why it ended."""
    message = choice["message"]
    deltas: list[dict[str, Any]] = [{"role": "assistant", "content": ""}]
    for line in (message["content"] or "").splitlines(keepends=True):
        deltas.append({"content": line})
    for number, call in enumerate(message.get("tool_calls", ())):
        deltas.append({"tool_calls": [{"index": number, **call}]})
    for delta in deltas:
        yield {"index": choice["index"], "delta": delta, "finish_reason": None}
    yield {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}


def _choice(request: ChatRequest, index: int, reply: Reply) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.text}
    ending = "stop"
    calls = native_calls(reply.as_string(), request.schemas) if request.schemas else []
    if calls and all(not call.fault and call.name in request.schemas for call in calls):
        ending = "tool_calls"
        message["content"] = text_beside_calls(reply.text) or None
        message["tool_calls"] = []
        for number, call in enumerate(calls if request.parallel_tool_calls else calls[:1]):
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            function = {"name": call.name, "arguments": arguments}
            call_id = _call_id(request, index, number)
            message["tool_calls"].append({"id": call_id, "type": "function", "function": function})
    if reply.cut_off:  # even after calls, since a further one may have been lost
        ending = "length"
    return {"index": index, "message": message, "finish_reason": ending, "logprobs": None}


def _call_id(request: ChatRequest, choice: int, number: int) -> str:
    """Names a tool call by its chat, since some templates print the id into later prompts."""
    digest = derive_seed(json.dumps(request.chat.as_dicts(), default=repr), choice, number)
    return f"{digest:09x}"[-9:]  # Mistral's must have nine characters


# HTTP


def _bearer(request: Request) -> str:
    return request.headers.get("authorization", "").partition(" ")[2].strip()


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # Not JSONResponse, which fails on a lone surrogate.
    return Response(json.dumps(value), status, headers, "application/json")


def _try_again(reason: str) -> ApiError:
    return ApiError(f"{reason} Try again.", code="rate_limit_exceeded", status=429)


def _listen(host: str, port: int) -> socket.socket:
    if psutil.LINUX:  # a connection takes a file, or two if its client is in this process
        process = psutil.Process()
        process.rlimit(psutil.RLIMIT_NOFILE, (process.rlimit(psutil.RLIMIT_NOFILE)[1],) * 2)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}") from None
    # Or each answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
