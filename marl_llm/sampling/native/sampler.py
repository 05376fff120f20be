"""The torch sampler: gathers the episodes' requests, and drives an engine for each base model."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from marl_llm.errors import TrainingError
from marl_llm.model.backbone import Adapter, Backbone, LoraWeights, PolicyWeights, converted
from marl_llm.model.hardware import Budget
from marl_llm.policies.grammar import Guide
from marl_llm.policies.model_info import ModelInfo
from marl_llm.types import Allowed, Completion, Request, StopReason, TokenCount

log = logging.getLogger("marl_llm")
_UNIFORMS_AT_ONCE = 32


@dataclass(frozen=True, eq=False)
class PolicyVersion:
    """One published state of a policy. Cached keys and values belong to exactly one of these."""

    policy: str
    number: int
    adapter: Adapter
    full_weights: Mapping[str, Tensor] = field(default_factory=dict)  # in place of an adapter


@dataclass(eq=False)
class SequenceState:
    """One reply in progress: its tokens so far and its random stream."""

    request: Request
    version: PolicyVersion
    seed: int
    model: ModelInfo
    token_ids: list[int] = field(init=False)
    logprobs: list[float] = field(init=False)
    stop_reason: StopReason | None = field(init=False)
    abandoned: bool = False  # nobody waits for it, so its next token is its last
    listener: Callable[[int], None] | None = None  # gets each token once

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.seed)  # its own stream, whatever batch it is in
        self._uniforms: list[float] = []
        self._told = 0  # tokens that the listener has got
        self.restart()

    @property
    def longest(self) -> int:
        """The most tokens that its prompt and it can have together."""
        return len(self.request.prompt_ids) + self.request.max_new_tokens

    def restart(self) -> None:
        """Forgets the tokens so far, so that the same reply is sampled again."""
        self.token_ids, self.logprobs = [], []
        self.stop_reason = None
        self.allowed: list[Allowed] = []  # at each place, under a grammar
        grammar = self.request.grammar
        self.guide = Guide(self.model.tokenizer, grammar) if grammar else None

    def uniform(self, ahead: int = 0) -> float:
        """Returns the random number that draws its next token, or the one `ahead` tokens later."""
        place = len(self.token_ids) + ahead
        while place >= len(self._uniforms):
            self._uniforms += self._random.random(_UNIFORMS_AT_ONCE).tolist()
        return self._uniforms[place]

    def append(self, token: int, logprob: float) -> None:
        """Adds a sampled `token` and its `logprob`, and sets `stop_reason` if it is the last."""
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if self.listener and len(self.token_ids) > self._told:
            self._told += 1
            self.listener(token)
        if token in self.model.eos_ids and not self.request.params.ignore_eos:
            self.stop_reason = "eos"
        elif self.request.params.stop and self._reached_stop_string():
            self.stop_reason = "stop"
        elif self.abandoned or len(self.token_ids) >= self.request.max_new_tokens:
            self.stop_reason = "length"

    def completion(self) -> Completion:
        assert self.stop_reason is not None
        completion = self.model.chat.completion(
            self.request, self.token_ids, self.logprobs, self.stop_reason, self.version.number
        )
        allowed = tuple(self.allowed[: len(self.token_ids)])
        return replace(completion, allowed=allowed) if allowed else completion

    def _reached_stop_string(self) -> bool:
        stops = self.request.params.stop
        # Decoding is slow, and most tokens cannot be the end of any stop string.
        text = " " + self.model.token_text(self.token_ids[-1])
        is_part_of_character = "\N{REPLACEMENT CHARACTER}" in text
        if not is_part_of_character and not any(stop[-1:] in text for stop in stops):
            return False
        # A token is at least a byte. One more, since some tokenizers drop the first token's space.
        window = max(len(stop.encode()) for stop in stops) + 1
        tail = self.model.tokenizer.decode(self.token_ids[-window:], clean_up_tokenization_spaces=False)
        return any(stop in tail for stop in stops)


def allowed_in(row: Sequence[SequenceState]) -> Allowed:
    """Returns the tokens that may come next in `row`, whose replies share their logits.

    Under a grammar each reply notes them. One that has just parted from the first reply draws this
    token again in a row of its own, and notes them anew.
    """
    first = row[0]
    if first.guide is None:
        return first.request.allowed
    allowed = first.guide.allowed_after(first.token_ids)
    for reply in row:
        reply.allowed[len(reply.token_ids) :] = [allowed]
    return allowed


def forced_token(row: Sequence[SequenceState]) -> int | None:
    """Returns the next token of `row`, if its grammar allows only one."""
    allowed = allowed_in(row) if row[0].guide else ()
    return allowed[0] if isinstance(allowed, tuple) and len(allowed) == 1 else None


def append_forced(row: list[SequenceState]) -> list[SequenceState]:
    """Adds the tokens that the grammar of `row` forces, and returns the replies that go on."""
    while row and (token := forced_token(row)) is not None:
        for reply in row:
            reply.append(token, 0.0)
        row = [reply for reply in row if not reply.stop_reason]
    return row


class Engine(Protocol):
    """Samples the replies of all policies that share one copy of a base model."""

    backbone: Backbone
    budget: Budget
    computed: Counter[str]  # tokens per policy

    def submit(self, reply: SequenceState) -> None:
        """Takes on a reply, which later steps write."""

    def step(self) -> list[SequenceState]:
        """Does a little work, and returns the replies that it finished."""

    def clear(self) -> None:
        """Drops all unfinished replies, and frees its cache."""


class TorchSampler:
    """The `Sampler` that runs on torch in this process, with `engines` by policy.

    If published weights are `live`, they never change during a rollout, and so need no copy.
    """

    def __init__(self, engines: Mapping[str, Engine], live: bool = False) -> None:
        self._engines = engines
        self._live = live
        self._distinct_engines = list(dict.fromkeys(engines.values()))
        self._versions = {policy: PolicyVersion(policy, 0, {}) for policy in engines}
        self._unfinished: dict[SequenceState, asyncio.Future[Completion]] = {}
        self._driver: asyncio.Task[None] | None = None
        self._represented: Counter[str] = Counter()

    def publish(self, policy: str, weights: PolicyWeights, version: int) -> None:
        backbone = self._engines[policy].backbone

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().to(backbone.device, backbone.dtype, copy=not self._live)

        copies = converted(weights, copy)
        if all(isinstance(weight, LoraWeights) for weight in copies.values()):
            self._versions[policy] = PolicyVersion(policy, version, adapter=copies)
        else:
            self._versions[policy] = PolicyVersion(policy, version, {}, full_weights=copies)

    async def sample(self, request: Request) -> list[Completion]:
        loop = asyncio.get_running_loop()
        engine = self._engines[request.policy]
        version = self._versions[request.policy]
        replies = [SequenceState(request, version, seed, engine.backbone.info) for seed in request.seeds]
        for number, reply in enumerate(replies):
            reply.listener = partial(request.listener, number) if request.listener else None
            self._unfinished[reply] = loop.create_future()
            engine.submit(reply)
        if self._driver is None or self._driver.done():
            # It starts after the tasks that are ready now, so their requests join this batch.
            self._driver = loop.create_task(self._drive())
        try:
            return await asyncio.gather(*(self._unfinished[reply] for reply in replies))
        except asyncio.CancelledError:
            for reply in replies:
                reply.abandoned = True
            raise

    def counts(self) -> dict[str, TokenCount]:
        return {
            policy: TokenCount(engine.computed.pop(policy, 0), self._represented.pop(policy, 0))
            for policy, engine in self._engines.items()
        }

    def metrics(self, since_start: bool = False) -> dict[str, dict[str, float]]:
        return {}

    def release(self) -> None:
        for engine in self._distinct_engines:
            engine.clear()
        for future in self._unfinished.values():
            future.cancel()
        self._unfinished.clear()
        self._driver = None

    def close(self) -> None:
        self.release()

    async def _drive(self) -> None:
        try:
            while self._unfinished:
                for engine in self._distinct_engines:
                    for reply in self._step(engine):
                        self._deliver(reply)
                await asyncio.sleep(0)  # finished replies go to their graders while the rest decode
        except Exception as error:
            for future in self._unfinished.values():
                if not future.done():
                    future.set_exception(error)
            self.release()

    def _deliver(self, reply: SequenceState) -> None:
        request = reply.request
        self._represented[request.policy] += len(request.prompt_ids) + len(reply.token_ids) - 1
        future = self._unfinished.pop(reply)
        if not future.done():
            future.set_result(reply.completion())

    def _step(self, engine: Engine) -> list[SequenceState]:
        """Steps `engine`. If that runs out of memory, it starts over with half its budget."""
        budget = engine.budget
        try:
            return engine.step()
        except torch.OutOfMemoryError:
            if budget.rows == 1:
                raise TrainingError("Out of memory while sampling one reply. Use a smaller model.") from None
        # Not in the handler, where the traceback still holds the failed step's tensors.
        budget.rows //= 2
        budget.cache_tokens = max(budget.cache_tokens // 2, 1)
        log.warning(
            "Out of memory while sampling: trying again with sampling.cache_tokens=%d.", budget.cache_tokens
        )
        engine.clear()
        for reply in self._unfinished:
            if self._engines[reply.request.policy] is engine:
                reply.restart()
                engine.submit(reply)
        return []
