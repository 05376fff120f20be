"""A trained team, for use outside training."""

import contextlib
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from marl_llm.cluster.layout import check_placement
from marl_llm.config.loading import Overrides, load_config
from marl_llm.config.placement import unplaced
from marl_llm.config.schema import Config, EvalSettings
from marl_llm.env.game import checked_choices, checked_prompt
from marl_llm.env.isolation.environment import start_environment
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.splits import check_split
from marl_llm.env.thinking import visible_text
from marl_llm.errors import InputError, TrainingError, suggest
from marl_llm.learning.passes import forward_each
from marl_llm.model.trie import ScoredSequence
from marl_llm.policies.policy import check_roles, saved_policies
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout.choices import allowed_after
from marl_llm.rollout.endpoint_client import EndpointClient
from marl_llm.rollout.role_client import Encoded, RoleClient
from marl_llm.rollout.runner import role_client
from marl_llm.runs.overrides import IN_TEAM, overridden
from marl_llm.runs.redaction import WITHHELD, withheld_keys
from marl_llm.runs.team_folder import find_team
from marl_llm.training.fingerprints import warn_of_moved_models
from marl_llm.training.local import LocalRuntime
from marl_llm.types import Episode, Prompt
from marl_llm.utils.aio import run_sync
from marl_llm.utils.seeding import derive_seed


class Team:
    """A loaded team, which answers prompts and plays episodes. `load_team` makes one."""

    def __init__(self, runtime: LocalRuntime) -> None:
        self._runtime = runtime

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
        seed: int = 0,
        choices: Sequence[str] | None = None,
    ) -> str:
        """Returns one role's reply, without its thinking.

        Args:
            role: one of `roles`.
            prompt: a text, a list of chat messages, or an environment's observation.
            temperature: 0 takes the likeliest token.
            seed: fixes the reply at a temperature above 0.
            choices: the only replies allowed; by default those of the observation, if it has any.
        """
        client, asked, encoded, listed = self._prepared(role, prompt, temperature, choices)
        sampler, request = self._runtime.sampler, client.request(encoded, (derive_seed(seed),))
        try:
            if listed:
                return run_sync(client.choose(sampler, request, asked, listed))[0].text
            return visible_text(encoded.text, run_sync(client.sample(sampler, request, asked))[0].text)
        except Failure as failure:
            raise TrainingError(str(failure)) from None
        finally:
            sampler.release()

    def probabilities(
        self,
        role: str,
        prompt: Prompt | dict[str, Any],
        choices: Sequence[str] | None = None,
        *,
        temperature: float = 1.0,
    ) -> dict[str, float]:
        """Returns how likely `reply` is to give each choice.

        Args:
            role: one of `roles`.
            prompt: as for `reply`.
            choices: as for `reply`.
            temperature: above 0.
        """
        client, _, encoded, listed = self._prepared(role, prompt, temperature, choices)
        if not listed or not temperature or isinstance(client, EndpointClient):
            raise InputError("probabilities needs choices, a temperature above 0, and a local model.")
        options, start = client.encode_choices(encoded.ids, listed), len(encoded.ids)
        if len(options) == 1:
            return dict.fromkeys(listed, 1.0)
        sequences = {}
        for ids, text in options.items():
            allowed = {start + place: allowed_after(options, ids[:place]) for place in range(len(ids))}
            allowed = {place: tokens for place, tokens in allowed.items() if len(tokens) > 1}
            sequences[text] = ScoredSequence(
                encoded.ids + ids, tuple(allowed), temperature, tuple(allowed.values())
            )
        scorer = self._runtime.pool.scorers[client.policy]
        found = forward_each(scorer, sequences, lambda batch: scorer.score(client.policy, batch).logprobs)
        return {text: found[text].sum().exp().item() for text in listed}

    def play(self, seed: int = 0, *, split: str = "test", temperature: float = 0.0) -> Episode:
        """Plays one episode of the run's environment, with one reply per decision.

        Args:
            seed: picks the problem.
            split: `train`, `validation` or `test`.
            temperature: 0 takes the likeliest token.
        """
        team_spec = self._runtime.team_spec
        _check_supplied(team_spec.config, "env.")
        with contextlib.closing(start_environment(team_spec.config.env)) as environment:
            check_roles(environment.roles, team_spec.policies)
            (episode,) = self._runtime.play(
                environment, [seed], check_split(split), self._sampling(temperature)
            )
        if episode.failure:
            raise TrainingError(f"The environment failed on seed {seed}: {episode.failure}")
        return episode

    def _prepared(
        self, role: str, prompt: Any, temperature: float, choices: Sequence[str] | None
    ) -> tuple[RoleClient, Prompt, Encoded, Sequence[str]]:
        if role not in self.roles:
            raise InputError(f"The team has no role '{role}'. {suggest(role, self.roles)}")
        client = role_client(self._runtime.team_spec, role, self._sampling(temperature))
        encoded = client.encode(asked := checked_prompt(role, prompt))
        if choices is None and isinstance(prompt, Mapping):
            choices = prompt.get("choices")
        listed = () if choices is None else checked_choices(role, choices)
        longest = max(map(len, client.encode_choices(encoded.ids, listed))) if listed else 1
        if not client.fits(len(encoded.ids) + longest - 1):
            raise InputError(client.too_long(encoded))
        return client, asked, encoded, listed

    def _sampling(self, temperature: float) -> EvalSettings:
        if not temperature >= 0:
            raise InputError(f"temperature must be 0 or more, not {temperature}.")
        settings = self._runtime.team_spec.config.eval
        return settings.model_copy(update={"temperature": temperature, "samples": 1})


def load_team(source: str | PathLike[str], overrides: Overrides = ()) -> Team:
    """Loads a trained team into this process.

    Nothing that the source names is imported here. `play` needs the environment's code; for an exported team
    that is a registered environment, or one that `overrides` names.

    Args:
        source: a run's folder, for its latest adapters; or an exported team, as a folder or as
            `owner/name[@revision]` on the Hugging Face Hub.
        overrides: changes to its configuration, such as `{"model.device": "cpu"}`, and any values that the
            export withheld.
    """
    folder = find_team(source)
    stored = folder.config()
    stored = load_config(unplaced(stored), {"model.device": stored.model.device, "eval.problems": {}})
    config, _ = overridden(stored, overrides, folder.policies(), IN_TEAM)
    check_placement(config, trained_policies=0)
    policies = saved_policies(folder, config)
    if any(policy.model == WITHHELD for policy in policies.values()):
        _check_supplied(config, "model.", "roles.")
    team_spec = TeamSpec.load(config, policies)
    warn_of_moved_models(folder, team_spec.models)
    return Team(LocalRuntime(team_spec))


def _check_supplied(config: Config, *sections: str) -> None:
    """Raises InputError if a key in `sections` was withheld on export and has not been supplied."""
    if keys := [key for key in withheld_keys(config) if key.startswith(sections)]:
        raise InputError(
            f"{', '.join(keys)}: an exported team brings no local files, problems or code. "
            f"Supply your own: load_team(team, {dict.fromkeys(keys, '...')})."
        )
