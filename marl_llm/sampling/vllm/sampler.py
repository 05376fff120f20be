"""Samples with vLLM: all policies of a base model are LoRA adapters in one engine."""

import asyncio
import atexit
import contextlib
import math
import os
import shutil
from collections.abc import Coroutine, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from marl_llm.config.loading import load_config
from marl_llm.errors import TrainingError
from marl_llm.model.backbone import LoraWeights
from marl_llm.model.hardware import choose_dtype, sampler_device
from marl_llm.model.pool import ModelPool
from marl_llm.policies.grammar import Guide
from marl_llm.policies.model_info import ModelInfo
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.sampling.vllm import settings
from marl_llm.sampling.vllm.engine import (
    Adapters,
    AdapterVersion,
    Generated,
    PicturePrompt,
    VllmPrompt,
    sampling_options,
    unique_name,
    write_adapter,
)
from marl_llm.sampling.vllm.local import LocalEngine
from marl_llm.sampling.vllm.server import ServerEngine
from marl_llm.types import Allowed, Completion, PictureToken, Request, Sampler, StopReason, TokenCount
from marl_llm.utils.aio import BackgroundLoop, cancel_tasks

T = TypeVar("T")
_CONNECTIONS = 512  # to a server; many systems allow a process 1,024 open files


def check_vllm(team_spec: TeamSpec) -> None:
    """Raises InputError for what would fail later, without loading any weights."""
    if team_spec.config.sampling.server:
        start_vllm(team_spec, torch.float32).close()
    else:
        settings.check_settings(team_spec)
        settings.check_memory(team_spec)
        settings.adapter_folder(team_spec.config).rmdir()


def open_vllm_sampler(
    team_spec: TeamSpec, pool: ModelPool | None = None, gpus: float | None = None
) -> Sampler:
    """Starts the vLLM sampler. The arguments are those of `open_sampler`."""
    config = team_spec.config
    dtype = pool.dtype if pool else choose_dtype(config.model.dtype, sampler_device(config, gpus))
    if gpus and gpus < 1:
        limit = {"gpu_memory_utilization": 0.9 * gpus / len(team_spec.models)}
        config = load_config(config, {"sampling.engine_args": limit | config.sampling.engine_args})
        team_spec = replace(team_spec, config=config)
    return start_vllm(team_spec, dtype, shares_gpu=None if gpus is None else False)


def start_vllm(team_spec: TeamSpec, dtype: torch.dtype, shares_gpu: bool | None = None) -> Sampler:
    """Starts a `VllmSampler`. If `shares_gpu` is given, the engine takes every visible GPU."""
    settings.check_settings(team_spec)
    sampler = VllmSampler(team_spec, dtype)
    try:
        sampler.run(sampler.start(shares_gpu))
    except BaseException:
        sampler.close()
        raise
    return sampler


class VllmSampler:
    """The `Sampler` that uses vLLM, with one engine for each base model.

    Callers come from any thread and event loop, so all its state lives on a loop of its own.
    """

    def __init__(self, team_spec: TeamSpec, dtype: torch.dtype) -> None:
        self._team_spec = team_spec
        self._dtype = dtype
        self._owner = os.getpid()
        self._models = {policy.name: policy.model for policy in team_spec.policies.values()}
        self.adapters: dict[str, Adapters] = {}  # by model
        self._newest = {policy: AdapterVersion(0, None) for policy in self._models}
        self._counts = {policy: TokenCount() for policy in self._models}
        self._sampling: set[asyncio.Task[Any]] = set()
        self._loop = BackgroundLoop("vllm")
        self._closed = False
        atexit.register(self.close)

    async def start(self, shares_gpu: bool | None) -> None:
        team_spec, config = self._team_spec, self._team_spec.config
        if url := config.sampling.server:
            ((name, info),) = team_spec.models.items()
            connections = config.sampling.max_rows or _CONNECTIONS
            server = ServerEngine(url, settings.adapter_folder(config), connections)
            self.adapters[name] = Adapters(server, sleeps=False)
            stops = max((role.stop for role in config.roles.values()), key=len, default=[])
            rank = settings.largest_rank(team_spec, name)
            await server.connect(info, settings.context_of(config, info), rank, stops)
            return
        placement = settings.Placement.of(config, shares_gpu)
        # One by one: an engine sizes its cache by how free memory changes while it starts.
        for name, arguments in settings.engine_arguments(team_spec, self._dtype, placement).items():
            engine = LocalEngine(settings.adapter_folder(config), placement.variables())
            self.adapters[name] = Adapters(engine, placement.sleeps)
            await engine.start(arguments)

    def publish(self, policy: str, weights: Mapping[str, LoraWeights], version: int) -> None:
        adapters = self.adapters[self._models[policy]]
        published = AdapterVersion(version, None)
        if weights:
            self.run(adapters.check_layers(weights))
            published.adapter = adapters.engine.folder / unique_name(f"v{version}")
            write_adapter(published.adapter, weights, self._dtype)
        self.run(self._replace(policy, published))

    async def sample(self, request: Request) -> list[Completion]:
        version, replies = await self._loop.run(self._sample(request))
        return [self._completion(request, reply, version) for reply in replies]

    def counts(self) -> dict[str, TokenCount]:
        async def take() -> dict[str, TokenCount]:
            taken, self._counts = self._counts, {policy: TokenCount() for policy in self._models}
            return taken

        return self.run(take())

    def metrics(self, since_start: bool = False) -> dict[str, dict[str, float]]:
        return {}

    def release(self) -> None:
        self.run(self._release())

    def close(self) -> None:
        if self._closed or os.getpid() != self._owner:  # a fork must not end our engines
            return
        self._closed = True
        atexit.unregister(self.close)
        try:
            self.run(self._close())
        finally:
            self._loop.close(wait=True)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._loop.submit(coroutine).result()

    async def _replace(self, policy: str, published: AdapterVersion) -> None:
        adapters = self.adapters[self._models[policy]]
        adapters.retire(self._newest[policy])
        self._newest[policy] = published
        if self._sampling:
            await adapters.remove_retired()
        else:  # checking the adapter woke the engine, and the learner may need the memory
            await adapters.release()

    async def _sample(self, request: Request) -> tuple[int, list[Generated]]:
        """Returns the number of the version that was sampled, and its replies."""
        model = self._models[request.policy]
        version = self._newest[request.policy]
        adapters = self.adapters[model]
        info = self._team_spec.models[model]
        generate = partial(adapters.engine.generate, version.adapter, _prompt_of(request, info))
        options = _options_of(request, info)
        task = asyncio.current_task()
        assert task is not None
        self._sampling.add(task)
        version.users += 1
        try:
            if not adapters.is_ready(version):
                await asyncio.shield(adapters.prepare(version))  # other requests rely on it too
            async with asyncio.TaskGroup() as group:
                seeded = [options | {"seed": seed} for seed in request.seeds]
                tasks = [group.create_task(generate(arguments)) for arguments in seeded]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            version.users -= 1
            self._sampling.remove(task)
        replies = [task.result() for task in tasks]
        count = self._counts[request.policy]
        for reply in replies:
            tokens = len(request.prompt_ids) + len(reply.token_ids) - 1
            count.represented += tokens
            count.computed += tokens - reply.cached
        return version.number, replies

    async def _release(self) -> None:
        await cancel_tasks(self._sampling)
        for adapters in self.adapters.values():
            await adapters.release()

    async def _close(self) -> None:
        await cancel_tasks(self._sampling)
        for policy, version in self._newest.items():
            if adapters := self.adapters.get(self._models[policy]):
                adapters.retire(version)
        for adapters in self.adapters.values():
            if isinstance(adapters.engine, ServerEngine):  # which goes on without us
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(adapters.remove_retired(), 30)
            await adapters.engine.close()
            shutil.rmtree(adapters.engine.folder, ignore_errors=True)

    def _completion(self, request: Request, reply: Generated, version: int) -> Completion:
        if not all(map(math.isfinite, reply.logprobs)):
            raise TrainingError("The model's logits are not finite. Start a new run with a lower train.lr.")
        info = self._team_spec.models[self._models[request.policy]]
        reason: StopReason = "stop" if reply.stopped else "length"
        if reply.token_ids[-1] in info.eos_ids and not request.params.ignore_eos:
            reason = "eos"
        completion = info.chat.completion(request, reply.token_ids, reply.logprobs, reason, version)
        if not request.grammar:
            return completion
        return replace(completion, allowed=_allowed_in(reply, Guide(info.tokenizer, request.grammar)))


def _allowed_in(reply: Generated, guide: Guide) -> tuple[Allowed, ...]:
    """Works out the masks that vLLM drew by. Raises TrainingError if the reply shows other ones."""
    allowed = []
    for place, (token, logprob) in enumerate(zip(reply.token_ids, reply.logprobs, strict=True)):
        tokens = guide.allowed_after(reply.token_ids[:place])
        is_allowed = tokens[token // 8] >> token % 8 & 1 if isinstance(tokens, bytes) else token in tokens
        if not is_allowed or (len(tokens) == 1 and logprob < -1e-3):
            raise TrainingError(
                "vLLM did not keep a reply to its format as the learner would. Start a server with "
                "--structured-outputs-config.backend guidance and no reasoning parser, and "
                "install the version of llguidance that it has."
            )
        allowed.append(tokens)
    return tuple(allowed)


def _prompt_of(request: Request, info: ModelInfo) -> VllmPrompt:
    ids = request.prompt_ids
    if info.pictures and (pictures := PictureToken.pictures(ids)):
        return PicturePrompt(info.pictures.unexpanded(ids), pictures, PictureToken.plain(ids))
    return list(ids)


def _options_of(request: Request, info: ModelInfo) -> dict[str, Any]:
    params = request.params
    options = sampling_options(
        temperature=params.temperature,
        top_p=params.top_p,
        top_k=params.top_k or 0,
        max_tokens=request.max_new_tokens,
        stop=list(params.stop),
        stop_token_ids=[] if params.ignore_eos else sorted(info.eos_ids),
    )
    if request.allowed:
        options["allowed_token_ids"] = list(request.allowed)
    if request.grammar:
        # A server tries XGrammar first, which allows other tokens. With this unused line it takes the
        # grammar for EBNF and fails, so the server goes on to llguidance.
        options["structured_outputs"] = {"grammar": f'{request.grammar}\nNOT_FOR_XGRAMMAR: "::="\n'}
    if info.pictures:  # a reply cannot hold a picture; this is the lowest bias that vLLM takes
        options["logit_bias"] = {info.pictures.placeholder: -100.0}
    return options
