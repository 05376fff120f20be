"""Roles, their policies and their tokenizers: all of a team that needs no weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.policies.model_info import ModelInfo
from marl_llm.policies.policy import Policy, is_frozen
from marl_llm.runs.folder import Adapters
from marl_llm.runs.migrate import stored_layers


@dataclass(frozen=True)
class TeamSpec:
    """A team without its weights.

    Attributes:
        config: the run's configuration.
        policies: each role's policy by the role's name, and any extra ones by their own names.
        models: each base model's configuration and tokenizer, by its name.
    """

    config: Config
    policies: Mapping[str, Policy]
    models: Mapping[str, ModelInfo]

    @classmethod
    def load(cls, config: Config, policies: Mapping[str, Policy]) -> "TeamSpec":
        """Loads the tokenizers and model configurations that `policies` need."""
        whole_models = [policy.model for policy in policies.values() if policy.full]
        if whole_models and config.sampling.backend == "vllm":
            raise InputError(
                "train.full: vLLM takes adapters, not whole models. Set sampling.backend=torch, or use LoRA."
            )
        models = _load_models(config, policies)
        for name in whole_models:
            if models[name].quantized:
                raise InputError(
                    f"train.full: '{name}' is quantised to {models[name].quantized}, so only "
                    "adapters can be trained. Leave out train.full or model.quantize, or take the "
                    "model that is not quantised."
                )
        return cls(config, policies, models)

    @cached_property
    def frozen_roles(self) -> set[str]:
        """The roles that the configuration leaves untrained."""
        return {role for role in self.policies if is_frozen(self.config, role)}

    @cached_property
    def roles(self) -> dict[str, Policy]:
        """Each role's own policy."""
        return {role: policy for role, policy in self.policies.items() if not policy.added_by}

    def resumed(self, adapters: Adapters) -> "TeamSpec":
        """Returns the team whose new adapters are on the layers of a checkpoint's `adapters`."""
        layers = stored_layers(adapters)
        policies = {}
        for key, policy in self.policies.items():
            saved_as = policy.name.rpartition(":")[2]  # an extra `X:NAME` takes weights of `NAME`
            policies[key] = replace(policy, peft_overrides=layers.get(saved_as, {}))
        return replace(self, policies=policies)

    def swapped(self) -> "TeamSpec":
        """Returns the team in which each role plays with the next role's policy."""
        policies = list(self.policies.values())
        if len(set(policies)) == 1:
            raise InputError("--swap-roles would change nothing: every role of this run has the same policy.")
        rotated = policies[1:] + policies[:1]
        return replace(self, policies=dict(zip(self.policies, rotated, strict=True)))


def _load_models(config: Config, policies: Mapping[str, Policy]) -> dict[str, ModelInfo]:
    keys = {}  # by model, the key that an error names
    for role, policy in policies.items():
        is_default = policy.model == config.model.name
        keys[policy.model] = "model.name" if is_default else policy.added_by or f"roles.{role}.model"
    models = {name: ModelInfo.load(name, key, config.model.quantize) for name, key in keys.items()}
    image_args = config.model.image_args
    if not image_args:
        return models
    models = {name: replace(info, image_args=image_args) for name, info in models.items()}
    processors = [info.pictures for info in models.values() if info.pictures]
    if not processors:
        raise InputError("model.image_args: no model of the team takes pictures. Leave the key out.")
    for processor in processors:
        processor.check_arguments()
    return models
