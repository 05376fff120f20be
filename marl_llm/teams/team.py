"""A trained team, for use outside training."""

import asyncio
import contextlib
import re
import secrets
import weakref
from collections.abc import Coroutine, Mapping, Sequence
from functools import lru_cache, partial
from os import PathLike
from typing import Any, TypeVar

from marl_llm.config.loading import Overrides
from marl_llm.config.schema import EvalSettings
from marl_llm.env.game import (
    Reply,
    check_one_rule,
    checked_choices,
    checked_format,
    checked_prompt,
    format_in,
    too_large,
)
from marl_llm.env.isolation.environment import start_environment
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.splits import check_split
from marl_llm.errors import InputError, TrainingError, suggest
from marl_llm.learning.batch import forward_each
from marl_llm.model.trie import ScoredSequence
from marl_llm.policies.policy import check_roles
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout.choices import allowed_after
from marl_llm.rollout.players import EndpointClient
from marl_llm.rollout.role_client import Encoded, RoleClient
from marl_llm.rollout.runner import RolloutRequest, role_client
from marl_llm.runs.steps import Step
from marl_llm.sampling.backends import require_exact
from marl_llm.sampling.runtime import LocalRuntime
from marl_llm.teams.stored_team import check_supplied, load_runtime
from marl_llm.types import Episode, Prompt
from marl_llm.utils.aio import BackgroundLoop
from marl_llm.utils.seeding import derive_seed

T = TypeVar("T")


class SharedRuntime:
    """Runs all work with the models on one event loop, where requests that overlap share batches.

    The sampler keeps its cache for `keep_cache` seconds once nothing runs.
    """

    def __init__(self, local: LocalRuntime, keep_cache: float = 0) -> None:
        self._sampler = local.sampler
        self._keep_cache = keep_cache
        self._loop = BackgroundLoop("team")
        self._running = 0
        self._releasing: asyncio.TimerHandle | None = None
        weakref.finalize(self, self._loop.close)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await self._loop.run(self._counted(work))

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        return self._loop.wait(self._counted(work))

    async def _counted(self, work: Coroutine[Any, Any, T]) -> T:
        if self._releasing:
            self._releasing.cancel()
        self._running += 1
        try:
            return await work
        finally:
            self._running -= 1
            if not self._running and self._keep_cache:
                loop = asyncio.get_running_loop()
                self._releasing = loop.call_later(self._keep_cache, self._sampler.release)
            elif not self._running:
                self._sampler.release()


class Team:
    """A loaded team, which answers prompts and plays episodes. `load_team` makes one.

    Attributes:
        step: the training step that its adapters are from; None if the run has no checkpoint.
    """

    def __init__(self, runtime: LocalRuntime, step: int | None = None) -> None:
        self.step = step
        self._runtime = runtime
        self._shared = SharedRuntime(runtime)
        self._clients = lru_cache(64)(partial(_client, runtime.team_spec))

    @property
    def roles(self) -> list[str]:
        """The names of the team's roles."""
        return list(self._runtime.team_spec.roles)

    def reply(
        self,
        role: str,
        prompt: Prompt | dict[str, Any],
        *,
        temperature: float = 0.0,
        seed: int | None = None,
        choices: Sequence[str] | None = None,
        format: Mapping[str, Any] | re.Pattern[str] | None = None,
        max_new_tokens: int | None = None,
    ) -> str:
        """Returns one role's reply, without its thinking. Calls from several threads share batches.

        Args:
            role: one of `roles`.
            prompt: a text, a list of chat messages, or an environment's observation.
            temperature: 0 takes the likeliest token.
            seed: fixes the reply at a temperature above 0. Without one, each call draws anew.
            choices: the only replies allowed; by default those of the observation, if it has any.
            format: a JSON schema or a compiled regular expression that the reply must fit; by
                default that of the observation. `is_cut_off` tells whether it had to be closed.
            max_new_tokens: in place of the role's own limit.
        """
        work = self._reply(role, prompt, temperature, seed, choices, format, max_new_tokens)
        return self._shared.wait(work)

    async def reply_async(
        self,
        role: str,
        prompt: Prompt | dict[str, Any],
        *,
        temperature: float = 0.0,
        seed: int | None = None,
        choices: Sequence[str] | None = None,
        format: Mapping[str, Any] | re.Pattern[str] | None = None,
        max_new_tokens: int | None = None,
    ) -> str:
        """`reply` as a coroutine, with the same arguments. It leaves the caller's loop free."""
        work = self._reply(role, prompt, temperature, seed, choices, format, max_new_tokens)
        return await self._shared.run(work)

    async def _reply(
        self,
        role: str,
        prompt: Any,
        temperature: float,
        seed: int | None,
        choices: Any,
        format: Any,
        limit: int | None,
    ) -> str:
        if limit is not None and (type(limit) is not int or limit < 1):
            raise InputError(f"max_new_tokens must be a whole number above 0, not {limit!r}.")
        client, encoded, listed = self._prepared(role, prompt, temperature, choices, format)
        if listed and limit:
            raise InputError("max_new_tokens cannot cut a choice short. Leave it out.")
        seeds = (derive_seed(secrets.randbits(63) if seed is None else seed),)
        sampler, request = self._runtime.sampler, client.request(encoded, seeds, max_new_tokens=limit)
        try:
            if listed:
                return (await client.choose(sampler, request, listed))[0].text
            (completion,) = await client.sample(sampler, request)
        except Failure as failure:
            raise TrainingError(str(failure)) from None
        return Reply.sampled(client.visible(encoded, completion), completion, encoded.ids).as_string()

    def probabilities(
        self,
        role: str,
        prompt: Prompt | dict[str, Any],
        choices: Sequence[str] | None = None,
        *,
        temperature: float = 1.0,
    ) -> dict[str, float]:
        """Returns how likely `reply` is to give each choice, at a `temperature` above 0."""
        config = self._runtime.team_spec.config
        require_exact(config, "probabilities are exact, unlike its replies. Load the team without it.")
        client, encoded, listed = self._prepared(role, prompt, temperature, choices)
        if not listed or not temperature or isinstance(client, EndpointClient):
            raise InputError("probabilities needs choices, a temperature above 0, and a local model.")
        options, start = client.encode_choices(encoded.ids, listed), len(encoded.ids)
        if len(options) == 1:
            return dict.fromkeys(listed, 1.0)
        sequences = {}
        for ids, text in options.items():
            allowed = {start + place: allowed_after(options, ids[:place]) for place in range(len(ids))}
            drawn = {place: tokens for place, tokens in allowed.items() if len(tokens) > 1}
            sequences[text] = ScoredSequence(
                encoded.ids + ids, tuple(drawn), temperature, tuple(drawn.values())
            )
        scorer = self._runtime.pool.scorers[client.policy]

        async def score() -> Any:
            return forward_each(scorer, sequences, lambda batch: scorer.score(client.policy, batch).logprobs)

        logprobs = self._shared.wait(score())
        return {text: logprobs[text].sum().exp().item() for text in listed}

    def play(self, seed: int = 0, *, split: str = "test", temperature: float = 0.0) -> Episode:
        """Plays one episode of the run's environment, with one reply per decision.

        Args:
            seed: picks the problem.
            split: `train`, `validation` or `test`.
            temperature: 0 takes the likeliest token.
        """
        team_spec = self._runtime.team_spec
        check_supplied(team_spec.config, "env.")
        with contextlib.closing(start_environment(team_spec.config.env)) as environment:
            check_roles(environment.roles, team_spec.policies)
            request = RolloutRequest.evaluation([seed], check_split(split), _sampling(team_spec, temperature))
            (episode,) = self._shared.wait(self._runtime.runner(environment).play(request))
        if episode.failure:
            raise TrainingError(f"The environment failed on seed {seed}: {episode.failure}")
        for trajectory in episode.trajectories:
            if trajectory.crash:
                raise TrainingError(
                    f"A reply crashed the environment on seed {seed}: {trajectory.crash.message}"
                )
        return episode

    def _prepared(
        self, role: str, prompt: Any, temperature: float, choices: Sequence[str] | None, format: Any = None
    ) -> tuple[RoleClient, Encoded, Sequence[str]]:
        if role not in self.roles:
            raise InputError(f"The team has no role '{role}'. {suggest(role, self.roles)}")
        client = self._clients(role, temperature)
        checked = checked_prompt(role, prompt)
        if fault := too_large(f"The prompt of '{role}'", checked):
            raise InputError(fault)
        if format is not None:
            format = checked_format(role, format)
        elif choices is None and isinstance(prompt, Mapping):
            choices, format = prompt.get("choices"), format_in(role, prompt)
        check_one_rule(role, choices is not None, format is not None)
        encoded = client.encode(checked, format)
        listed = () if choices is None else checked_choices(role, choices)
        if not client.has_room(encoded, listed):
            raise InputError(client.too_long(encoded))
        return client, encoded, listed


def _client(team_spec: TeamSpec, role: str, temperature: float) -> RoleClient:
    return role_client(team_spec, role, _sampling(team_spec, temperature))


def _sampling(team_spec: TeamSpec, temperature: float) -> EvalSettings:
    if not temperature >= 0:
        raise InputError(f"temperature must be 0 or more, not {temperature}.")
    return team_spec.config.eval.model_copy(update={"temperature": temperature, "samples": 1})


def load_team(
    source: str | PathLike[str], overrides: Overrides = (), *, step: Step = None, trust_code: bool = False
) -> Team:
    """Loads a trained team into this process.

    Nothing that the source names is imported here. `play` needs the environment's code. For an
    exported team that is a registered environment, one that `overrides` names, or with `trust_code`
    the one that it brings.

    Args:
        source: a run's folder, or an exported team: a folder, or the Hub's `owner/name[@revision]`.
        overrides: changes to its configuration, such as `{"model.device": "cpu"}`, and any values
            that the export withheld.
        step: of a run: "last", "best" or the step of a kept checkpoint. By default the last, unless
            validation shows it worse than the best beyond noise.
        trust_code: lets `play` run the code in an export's `environment/`, with your rights.
    """
    return Team(*load_runtime(source, overrides, "team", step, trust_code))
