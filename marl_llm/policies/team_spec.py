"""Roles, their policies and their tokenizers: all of a team that needs no weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.policies.model_info import ModelInfo
from marl_llm.policies.policy import Policy
from marl_llm.types import ADAPTER_FILES


@dataclass(frozen=True)
class TeamSpec:
    """A team without its weights: each role's policy, and each base model's configuration and tokenizer."""

    config: Config
    policies: Mapping[str, Policy]  # by role, and the spare ones by their own names
    models: Mapping[str, ModelInfo]  # by name

    @classmethod
    def load(cls, config: Config, policies: Mapping[str, Policy]) -> "TeamSpec":
        """Loads the tokenizers and model configurations that `policies` need."""
        if config.sampling.backend == "vllm" and any(policy.full for policy in policies.values()):
            raise InputError(
                "train.full: vLLM takes adapters, not whole models. Set sampling.backend=torch, or use LoRA."
            )
        keys = {policy.model: f"roles.{role}.model" for role, policy in policies.items()}
        models = {
            name: ModelInfo.load(
                name, "model.name" if name == config.model.name else key, config.model.quantize
            )
            for name, key in keys.items()
        }
        if arguments := config.model.image_args:
            models = {name: replace(info, image_args=arguments) for name, info in models.items()}
            if not (processors := [info.pictures for info in models.values() if info.pictures]):
                raise InputError("model.image_args: no model of the team takes pictures. Leave the key out.")
            for processor in processors:
                processor.check_arguments()
        for policy in policies.values():
            if policy.full and (form := models[policy.model].quantized):
                raise InputError(
                    f"train.full: '{policy.model}' is quantised to {form}, so only adapters can be trained. "
                    "Leave out train.full or model.quantize, or take the model that is not quantised."
                )
        return cls(config, policies, models)

    @property
    def roles(self) -> dict[str, Policy]:
        """Each role's own policy."""
        return {
            role: policy for role, policy in self.policies.items() if not (policy.spare or policy.added_by)
        }

    def resumed(self, files: Mapping[str, Mapping[str, bytes]]) -> "TeamSpec":
        """Returns the team whose new adapters are on the layers of those in a checkpoint's `files`."""
        stored = {
            name: own[ADAPTER_FILES[0]].decode() for name, own in files.items() if ADAPTER_FILES[0] in own
        }
        policies = {
            role: replace(own, earlier=stored.get(own.name.rpartition(":")[2]))
            for role, own in self.policies.items()
        }
        return replace(self, policies=policies)

    def swapped(self) -> "TeamSpec":
        """Returns the team in which each role plays with the next role's policy."""
        policies = list(self.policies.values())
        if len(set(policies)) == 1:
            raise InputError("--swap-roles would change nothing: every role of this run has the same policy.")
        return replace(self, policies=dict(zip(self.policies, policies[1:] + policies[:1], strict=True)))
