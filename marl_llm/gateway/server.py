"""The HTTP server for OpenAI's APIs, behind both a run's gateway and `marl-llm serve`."""

import asyncio
import contextlib
import json
import socket
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Protocol

from marl_llm.env.game import Reply
from marl_llm.errors import InputError
from marl_llm.gateway.completions import CompletionWriter, Json
from marl_llm.gateway.requests import ApiError, ChatRequest, fields_of
from marl_llm.gateway.responses import Conversations, ResponsesRequest, ResponseWriter
from marl_llm.gateway.roles import Roles
from marl_llm.utils.aio import in_thread
from marl_llm.utils.importing import require

uvicorn = require("uvicorn", "serve")
require("starlette", "serve")

from starlette.applications import Starlette  # noqa: E402
from starlette.exceptions import HTTPException  # noqa: E402
from starlette.requests import ClientDisconnect, Request  # noqa: E402
from starlette.responses import Response, StreamingResponse  # noqa: E402
from starlette.routing import Route  # noqa: E402

MAX_BYTES = 4 * 2**20
_READ_SECONDS = 60
_SMALL_BYTES = 2**16  # a request of text this small is read faster than a thread starts
_LEFT = 499  # nginx's status for a client that has gone
_RESPONSES = "/v1/responses"
# Takes a reply's index and the start of its text, which nothing that follows may change.
Show = Callable[[int, str], None]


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

    async def answer(self, key: str, request: ChatRequest, is_retry: bool, show: Show) -> Sequence[Reply]:
        """Returns `request.n` replies, or raises ApiError. It is cancelled if the client leaves.

        For a stream, it may `show` their texts meanwhile.
        """

    def refused(self, error: ApiError) -> None:
        """Is told of each error that a client gets."""


class _Progress:
    """The texts that a stream has yet to send. A slow reader gets them in fewer pieces."""

    def __init__(self) -> None:
        self.unsent: dict[int, str] = {}
        self.changed = asyncio.Event()

    def show(self, index: int, text: str) -> None:
        self.unsent[index] = text
        self.changed.set()


class ChatServer:
    """Listens at once, and answers while `serve` runs.

    Port 0 takes a free one. `max_queue` limits the replies that are waiting or in progress.
    """

    def __init__(self, backend: Backend, host: str, port: int, max_queue: int | None = None) -> None:
        self._backend, self._max_queue, self._queued = backend, max_queue, 0
        self._arriving = 0  # the bytes of requests that are not yet whole
        self._conversations = Conversations(MAX_BYTES)
        self._socket = _listen(host, port)
        url_host = f"[{host}]" if ":" in host else host
        self.url = f"http://{url_host}:{self._socket.getsockname()[1]}/v1"
        routes = [
            Route("/v1/chat/completions", self._ask, methods=["POST"]),
            Route(_RESPONSES, self._ask, methods=["POST"]),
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

    async def _ask(self, http: Request) -> Response:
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
            fields, request = await self._read(key, http.url.path, body)
            if self._max_queue and request.n > self._max_queue:
                raise ApiError(f"n is above the {self._max_queue} replies that the queue holds.", "n")
            self._take_places(places, request.n - 1)
            is_retry = http.headers.get("x-stainless-retry-count", "0") != "0"
            progress = _Progress()
            work = asyncio.ensure_future(self._backend.answer(key, request, is_retry, progress.show))
            # The places are free as soon as the work ends, however slowly a stream is read.
            held = places.pop_all()
            work.add_done_callback(lambda _: held.close())
        work.add_done_callback(lambda _: progress.changed.set())
        leaving = asyncio.ensure_future(http.receive())  # only a disconnect can come now
        leaving.add_done_callback(lambda _: work.cancel())
        held.callback(leaving.cancel)
        writer = (
            ResponseWriter(request) if isinstance(request, ResponsesRequest) else CompletionWriter(request)
        )

        def whole() -> Json:
            answer = writer.whole(work.result())
            if isinstance(request, ResponsesRequest) and request.store:
                self._conversations.add(key, fields, answer)
            return answer

        async def events() -> AsyncIterator[str]:
            yield "".join(writer.begin())
            while not work.done():
                await progress.changed.wait()
                progress.changed.clear()
                unsent, progress.unsent = progress.unsent, {}
                yield "".join(event for item in unsent.items() for event in writer.text(*item))
            if not work.cancelled():
                try:
                    yield "".join(writer.end(whole()))
                except Exception as error:
                    yield writer.error(self._reported(error, http))

        await progress.changed.wait()  # until here, an error can still have its HTTP status
        if work.cancelled():
            return Response(status_code=_LEFT)
        if not request.stream or (work.done() and work.exception()):
            return _json(whole())
        return StreamingResponse(events(), media_type="text/event-stream")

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

    async def _read(self, key: str, path: str, body: bytes) -> tuple[Json, ChatRequest]:
        """Reads a request. A large one takes a thread, so that it holds up no other client."""

        def read() -> tuple[Json, ChatRequest]:
            fields = fields_of(body)
            if path != _RESPONSES:
                return fields, ChatRequest.read(fields, self._backend.roles)
            fields = self._conversations.continued(key, fields)
            return fields, ResponsesRequest.read(fields, self._backend.roles)

        may_have_pictures = b"image_url" in body or b"previous_response_id" in body
        if len(body) <= _SMALL_BYTES and not may_have_pictures:
            return read()
        return await in_thread(read)

    def _take_places(self, places: contextlib.ExitStack, count: int) -> None:
        if self._max_queue and self._queued + count > self._max_queue:
            raise _try_again(f"The queue of {self._max_queue} replies is full.")
        self._queued += count
        places.callback(self._free_places, count)

    def _free_places(self, count: int) -> None:
        self._queued -= count

    async def _error(self, request: Request, raised: Exception) -> Response:
        error = self._reported(raised, request)
        headers = {"Retry-After": "1"} if error.status == 429 else None
        return _json({"error": error.as_dict()}, error.status, headers)

    def _reported(self, error: Exception, request: Request) -> ApiError:
        """Returns `error` as the client gets it, and tells the backend."""
        if isinstance(error, HTTPException):
            asked = f"{request.method} {request.url.path:.80}"
            offered = f"POST /v1/chat/completions, POST {_RESPONSES} or GET /v1/models"
            error = ApiError(f"{asked} is not offered. Use {offered}.", status=error.status_code)
        elif not isinstance(error, ApiError):
            error = ServerFault(error, _bearer(request))
        self._backend.refused(error)
        return error


def _bearer(request: Request) -> str:
    return request.headers.get("authorization", "").partition(" ")[2].strip()


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # Not JSONResponse, which fails on a lone surrogate.
    return Response(json.dumps(value), status, headers, "application/json")


def _try_again(reason: str) -> ApiError:
    return ApiError(f"{reason} Try again.", code="rate_limit_exceeded", status=429)


def _allow_many_files() -> None:
    """A connection takes a file, or two if its client is in this process. macOS starts with 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = max(soft, 10_240) if hard == resource.RLIM_INFINITY else hard  # macOS's OPEN_MAX
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def _listen(host: str, port: int) -> socket.socket:
    _allow_many_files()
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}") from None
    # Or each answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
