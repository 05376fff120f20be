"""Roles, their policies and their tokenizers: all of a team that needs no weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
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
        teachers: by the role that each one teaches. Only learners load them.
        teachers_models: as `models`, for the teachers.
    """

    config: Config
    policies: Mapping[str, Policy]
    models: Mapping[str, ModelInfo]
    teachers: Mapping[str, Policy] = field(default_factory=dict)
    teachers_models: Mapping[str, ModelInfo] = field(default_factory=dict)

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

    def taught_by(self, teachers: Mapping[str, Policy]) -> "TeamSpec":
        """Returns the team with `teachers`. Each must read token ids as its student does."""
        models: dict[str, ModelInfo] = {}
        for role, teacher in teachers.items():
            key, name = f"roles.{role}.teacher", teacher.model
            if name not in models:
                models[name] = self.models.get(name) or ModelInfo.load(name, key, self.config.model.quantize)
            _check_teacher(key, models[name], self.models[self.policies[role].model])
        return replace(self, teachers=teachers, teachers_models=models)

    @property
    def learners_models(self) -> dict[str, ModelInfo]:
        """The base models that a learner holds."""
        return {**self.models, **self.teachers_models}

    def with_only(self, names: Collection[str]) -> "TeamSpec":
        """Returns the part of the team that has the policies with these `names`."""
        policies = {role: policy for role, policy in self.policies.items() if policy.name in names}
        teachers = {role: teacher for role, teacher in self.teachers.items() if role in policies}
        models = {policy.model: self.models[policy.model] for policy in policies.values()}
        teachers_models = {one.model: self.teachers_models[one.model] for one in teachers.values()}
        return TeamSpec(self.config, policies, models, teachers, teachers_models)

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


def _check_teacher(key: str, teacher: ModelInfo, student: ModelInfo) -> None:
    if teacher is student:
        return
    if teacher.tokenizer.get_vocab() != student.tokenizer.get_vocab():
        raise InputError(
            f"{key}: '{teacher.name}' has another tokenizer than '{student.name}', so it cannot "
            "score the student's tokens. Take a model of the same family."
        )
    if teacher.text_config.vocab_size < student.text_config.vocab_size:
        raise InputError(
            f"{key}: '{student.name}' can sample token ids that '{teacher.name}' has no logits for."
        )
    if student.pictures or teacher.pictures:
        raise InputError(f"{key}: a model that takes pictures can be taught only by a run on the same model.")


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
