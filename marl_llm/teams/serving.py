"""Serves a trained team through OpenAI's chat API, with each role as a model."""

import ipaddress
import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike

from marl_llm.config.loading import Overrides
from marl_llm.env.game import Refusal, Reply, visible_text
from marl_llm.errors import InputError
from marl_llm.gateway.requests import ApiError, ChatRequest
from marl_llm.gateway.roles import Roles
from marl_llm.gateway.server import ChatServer
from marl_llm.rollout.runner import role_clients
from marl_llm.runs.steps import Step, step_name
from marl_llm.teams.stored_team import load_runtime
from marl_llm.teams.team import SharedRuntime
from marl_llm.utils.aio import Worker, run_sync
from marl_llm.utils.seeding import derive_seed

log = logging.getLogger("marl_llm")
_KEEP_CACHE = 300  # seconds after the last request


class TeamBackend:
    """The `Backend` of `marl-llm serve`."""

    def __init__(self, key: str | None, max_tokens: int) -> None:
        self.roles = Roles()
        self._key, self._max_tokens = key, max_tokens
        self._encoder = Worker()  # a long prompt would hold up the refusals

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

    async def answer(self, key: str, request: ChatRequest, is_retry: bool) -> Sequence[Reply]:
        client = self._clients[request.model]
        limit = request.max_new_tokens or client.max_new_tokens
        if limit > max(self._max_tokens, client.max_new_tokens):
            raise ApiError(f"max_tokens may be at most {self._max_tokens}.", "max_tokens")
        prompt = await self._encoder.run(client.encode_or_refuse, request.chat)
        if isinstance(prompt, Refusal):
            raise ApiError.of_refusal(prompt)

        seed = secrets.randbits(63) if request.seed is None else request.seed
        seeds = (derive_seed(seed), *(derive_seed(seed, index) for index in range(1, request.n)))
        to_sample = client.request(prompt, seeds, max_new_tokens=limit)
        to_sample = replace(to_sample, params=request.sampling(to_sample.params))
        completions = await self._runtime.run(client.sample(self._sampler, to_sample))
        return [
            Reply.sampled(visible_text(prompt.text, completion.text), completion, prompt.ids)
            for completion in completions
        ]

    def refused(self, error: ApiError) -> None:
        if error.status >= 500:
            log.error("%s", error)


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
