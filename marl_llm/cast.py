"""Roles, their policies and their tokenizers: all of a team that needs no weights."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from marl_llm.env.game import Environment, Game
from marl_llm.env.guard import Failure
from marl_llm.env.splits import problem_seed
from marl_llm.errors import InputError, ScoringError, TrainingError
from marl_llm.model.info import ModelInfo
from marl_llm.policies import Policy
from marl_llm.rollout.chat import Encoded, Speaker
from marl_llm.rollout.endpoint_speaker import EndpointSpeaker
from marl_llm.runs.failures import FEWEST
from marl_llm.settings import Config, RoleSettings
from marl_llm.types import Split

log = logging.getLogger("marl_llm")
_STAND_IN_REPLY = "..."


@dataclass(frozen=True)
class Cast:
    config: Config
    policies: Mapping[str, Policy]  # by role
    models: Mapping[str, ModelInfo]  # by name

    @classmethod
    def load(cls, config: Config, policies: Mapping[str, Policy]) -> "Cast":
        if config.sampling.backend == "vllm" and any(policy.full for policy in policies.values()):
            raise InputError(
                "train.full: vLLM takes adapters, not whole models. Set sampling.backend=torch, or use LoRA."
            )
        keys = {policy.model: f"roles.{role}.model" for role, policy in policies.items()}
        models = {
            name: ModelInfo.load(name, "model.name" if name == config.model.name else key)
            for name, key in keys.items()
        }
        return cls(config, policies, models)

    def swapped(self) -> "Cast":
        """Each role plays with the next role's policy."""
        policies = list(self.policies.values())
        if len(set(policies)) == 1:
            raise InputError("--swap-roles would change nothing: every role of this run has the same policy.")
        return replace(self, policies=dict(zip(self.policies, policies[1:] + policies[:1], strict=True)))

    def speakers(self, temperature: float | None = None) -> dict[str, Speaker]:
        """`temperature` overrules the training temperatures of all roles."""
        sampling, speakers = self.config.sampling, {}
        for role, policy in self.policies.items():
            own, model = self.config.roles.get(role, RoleSettings()), self.models[policy.model]
            kind = partial(EndpointSpeaker, endpoint=own.endpoint) if own.endpoint else Speaker
            speakers[role] = kind(
                role=role,
                policy=policy.name,
                tokenizer=model.tokenizer,
                context=min(model.context, self.config.model.context or model.context),
                temperature=next(
                    t for t in (temperature, own.temperature, sampling.temperature) if t is not None
                ),
                max_new_tokens=own.max_new_tokens or sampling.max_new_tokens,
                ignore_eos=sampling.ignore_eos,
                stop=tuple(own.stop),
                system=own.system,
                chat_template_args=own.chat_template_args,
            )
        return speakers

    async def first_prompts(
        self, environment: Environment, split: Split, turns: int = 1
    ) -> dict[str, Encoded]:
        """Plays the first problem with stand-in replies, to find faults before any weights are loaded."""
        speakers, prompts = self.speakers(), {}
        seed, game = await self._first_game(environment, split)
        while game.view.prompts and game.view.turn < turns:
            for agent, prompt in game.view.prompts.items():
                if (role := environment.role(agent)) not in prompts:
                    prompts[role] = speakers[role].encode(prompt)
                    if not speakers[role].fits(len(prompts[role].ids)):
                        raise speakers[role].too_long(prompts[role])
            if len(prompts) == len(speakers):
                break
            try:
                game = await game.step(_STAND_IN_REPLY)
            except ScoringError:
                break
            except Failure as failure:
                message = (
                    f"The environment failed on the {split} problem with seed {seed} and the reply "
                    f"'{_STAND_IN_REPLY}': {failure}"
                )
                if not self.config.env.max_failures:
                    raise TrainingError(message) from failure
                log.warning(message)
                break
        return prompts

    async def _first_game(self, environment: Environment, split: Split) -> tuple[int, Game]:
        """A problem that fails is the run's to count. Only if the first few all do is there no run."""
        first = None
        for index in range(FEWEST if self.config.env.max_failures else 1):
            seed = problem_seed(split, self.config.seed, index)
            try:
                return seed, await environment.begin(seed, split)
            except Failure as failure:
                log.warning("The %s problem with seed %d did not begin: %s", split, seed, failure)
                first = first or f"seed {seed}: {failure}"
        raise TrainingError(f"The environment could not begin a {split} problem. The first had {first}")
