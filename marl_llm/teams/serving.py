"""Serves a trained team through OpenAI's APIs, with each role as a model."""

import asyncio
import ipaddress
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from os import PathLike

from marl_llm.config.loading import Overrides
from marl_llm.env.game import Refusal, Reply
from marl_llm.errors import InputError
from marl_llm.gateway.requests import ApiError, ChatRequest
from marl_llm.gateway.roles import Roles
from marl_llm.gateway.server import ChatServer, Show
from marl_llm.rollout.role_client import Encoded, RoleClient
from marl_llm.rollout.runner import role_clients
from marl_llm.runs.steps import Step, step_name
from marl_llm.teams.stored_team import load_runtime
from marl_llm.teams.team import SharedRuntime
from marl_llm.types import Completion, Request
from marl_llm.utils.aio import Worker, run_sync
from marl_llm.utils.seeding import derive_seed

log = logging.getLogger("marl_llm")
_KEEP_CACHE = 300  # seconds after the last request
_STREAM_SHARE = 0.1  # of the time, which all streams together may spend on decoding
# Other names could replace the template, or what is passed to it.
_TEMPLATE_ARGUMENTS = ("enable_thinking", "thinking", "reasoning_effort", "verbosity")


class TeamBackend:
    """The `Backend` of `marl-llm serve`."""

    def __init__(self, key: str | None, max_tokens: int) -> None:
        self.roles = Roles()
        self._key, self._max_tokens = key, max_tokens
        # Off the server's loop, and apart, so that a plain prompt never waits for a heavy one.
        self._plain_encoder, self._heavy_encoder = Worker(), Worker()
        self._client_with = lru_cache(64)(self._make_client)
        self._streams = 0

    def load(self, source: str | PathLike[str], overrides: Overrides, step: Step = None) -> None:
        runtime, loaded_step = load_runtime(source, overrides, "server", step)
        log.info("Loaded %s.", step_name(loaded_step))
        self._runtime = SharedRuntime(runtime, _KEEP_CACHE)
        team_spec = runtime.team_spec
        self._sampler = runtime.sampler
        self._clients = role_clients(team_spec, team_spec.config.eval)
        self.roles = Roles.of_team(self._clients, team_spec.config.env)

    def authorize(self, key: str, host: str) -> None:
        if self._key and not secrets.compare_digest(key.encode(), self._key.encode()):
            raise ApiError("The API key is wrong or missing.", code="invalid_api_key", status=401)
        if not self._key and not _is_loopback(host):  # a web page can point its own name at this machine
            raise ApiError("Without a key, only requests to localhost are answered.", status=403)

    async def answer(self, key: str, request: ChatRequest, is_retry: bool, show: Show) -> Sequence[Reply]:
        client = self._client_for(request)
        limit = request.max_new_tokens or client.max_new_tokens
        if limit > max(self._max_tokens, client.max_new_tokens):
            raise ApiError(f"max_tokens may be at most {self._max_tokens}.", "max_tokens")
        encoder = self._heavy_encoder if request.is_heavy else self._plain_encoder
        prompt = await encoder.run(client.encode_or_refuse, request.chat, request.format)
        if isinstance(prompt, Refusal):
            raise ApiError.of_refusal(prompt)

        seed = secrets.randbits(63) if request.seed is None else request.seed
        seeds = (derive_seed(seed), *(derive_seed(seed, index) for index in range(1, request.n)))
        to_sample = client.request(prompt, seeds, max_new_tokens=limit)
        to_sample = replace(to_sample, params=request.sampling(to_sample.params))
        if request.stream:
            completions = await self._stream(client, prompt, to_sample, show)
        else:
            completions = await self._runtime.run(client.sample(self._sampler, to_sample))
        return [
            Reply.sampled(client.visible(prompt, completion), completion, prompt.ids)
            for completion in completions
        ]

    def refused(self, error: ApiError) -> None:
        if error.status >= 500:
            log.error("%s", error)

    def _client_for(self, request: ChatRequest) -> RoleClient:
        """Returns the role's client, with the request's arguments for its chat template."""
        for name in request.penalties:
            raise ApiError.unsupported(name)
        arguments = request.template_arguments
        for name, value in arguments.items():
            is_word = isinstance(value, str) and value.isalpha() and len(value) <= 16
            if name not in _TEMPLATE_ARGUMENTS or not (is_word or isinstance(value, bool)):
                advice = f"Give true, false or one word for {', '.join(_TEMPLATE_ARGUMENTS)}."
                raise ApiError.unsupported(f"chat_template_kwargs.{name}", advice)
        return self._client_with(request.model, tuple(sorted(arguments.items())))

    def _make_client(self, role: str, arguments: tuple[tuple[str, str | bool], ...]) -> RoleClient:
        client = self._clients[role]
        template = str(client.tokenizer.chat_template)
        read = {name: value for name, value in arguments if name in template}
        if unread := [name for name, _ in arguments if name not in read]:
            log.warning("The chat template of '%s' does not read %s.", role, " or ".join(unread))
        if not read:
            return client
        return replace(client, chat_template_args={**client.chat_template_args, **read})

    async def _stream(
        self, client: RoleClient, prompt: Encoded, request: Request, show: Show
    ) -> list[Completion]:
        """Samples the replies of `request`, and shows their texts as they grow."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        tokens: list[list[int]] = [[] for _ in request.seeds]
        unshown: set[int] = set()

        def add(index: int, token: int) -> None:  # on the sampler's thread
            tokens[index].append(token)
            if index not in unshown:
                unshown.add(index)
                loop.call_soon_threadsafe(changed.set)

        listening = replace(request, listener=add)
        work = asyncio.ensure_future(self._runtime.run(client.sample(self._sampler, listening)))
        work.add_done_callback(lambda _: changed.set())
        self._streams += 1
        try:
            while await changed.wait() and not work.done():
                changed.clear()
                for index in sorted(unshown):
                    unshown.discard(index)
                    start = time.thread_time()
                    show(index, _settled_text(client, prompt, request, tokens[index][:]))
                    pause = (time.thread_time() - start) * self._streams / _STREAM_SHARE
                    await asyncio.wait([work], timeout=pause)
            return work.result()
        finally:
            self._streams -= 1
            work.cancel()


def _settled_text(client: RoleClient, prompt: Encoded, request: Request, ids: list[int]) -> str:
    """Returns the part of an unfinished reply that is sure to begin its answer."""
    if ids[-1] in client.eos_ids:
        ids.pop()
    text = client.visible_text(prompt.text, client.chat.read(ids, prompt.ids), ())
    if request.format and not text.startswith(("{", "[")):  # only there is a tag known to be text
        return ""
    stops = () if request.format else request.params.stop
    return client.chat.settled(text, stops, bool(prompt.chat.tools))


def serve(
    source: str | PathLike[str],
    overrides: Overrides,
    *,
    step: Step = None,
    host: str,
    port: int,
    key: str | None,
    max_tokens: int,
    max_queue: int,
    on_ready: Callable[[ChatServer, Sequence[str]], object],
) -> None:
    """Serves a run or an exported team until SIGINT or SIGTERM. `on_ready` gets the server and the roles."""
    if not key and not _is_loopback(host):
        raise InputError(f"--host: others can reach {host}, so set a key in MARL_LLM_SERVE_KEY.")
    backend = TeamBackend(key, max_tokens)
    server = ChatServer(backend, host, port, max_queue)  # first, so that a taken port is refused at once
    backend.load(source, overrides, step)
    on_ready(server, list(backend.roles))
    run_sync(server.serve())


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
