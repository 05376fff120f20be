"""Finds the settings that would have no effect on a run.

A new run is refused for one. It gets only a warning where the user has switched the feature off,
as `supervised.steps=0` does to a preset's `supervised.lr`. A resume is never refused.
"""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from jinja2 import Environment

from marl_llm.config.fields import Section, is_within
from marl_llm.config.loading import flatten
from marl_llm.config.schema import Config, RaySettings, RoleSettings
from marl_llm.config.tagged import starts
from marl_llm.errors import InputError
from marl_llm.methods import idle_keys
from marl_llm.policies.model_info import ModelInfo
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.training import recipe_set
from marl_llm.types import is_measure

log = logging.getLogger("marl_llm")
_RAY_GPUS = ("sampler_gpus", "learner_gpus")
_STARTS_RAY = tuple(f"ray.{name}" for name in RaySettings.model_fields if name not in _RAY_GPUS)
# One configuration often serves models of several families, so these are no misspellings.
_USUAL_TEMPLATE_ARGUMENTS = ("enable_thinking", "reasoning_effort", "thinking")


@dataclass(frozen=True)
class Idle:
    """A setting that has no effect."""

    key: str
    reason: str  # as the end of a sentence
    switches: tuple[str, ...] = ()  # the keys that turn its feature off on purpose

    def __str__(self) -> str:
        return f"{self.key} has no effect {self.reason}."


def refuse_idle_settings(config: Config) -> None:
    """Refuses a setting without effect. `config` must come straight from `load_config`."""
    given = flatten(config.model_dump(exclude_unset=True))
    for idle in _idle_settings(config):
        if not any(is_within(key, switch) for key in given for switch in idle.switches):
            fix = f", or set {idle.switches[0]}" if idle.switches else ""
            raise InputError(f"{idle} Leave it out{fix}.")


def check_effects(team_spec: TeamSpec, resumed: bool = False) -> None:
    """Warns of every setting without effect, and refuses in a new run what no model takes."""
    for key, mistake in model_mistakes(team_spec):
        if not resumed:
            raise InputError(f"{key}: {mistake}")
        log.warning("%s: %s", key, mistake)
    for idle in (*_idle_settings(team_spec.config), *_idle_for_team(team_spec)):
        log.warning("%s", idle)


def model_mistakes(team_spec: TeamSpec) -> Iterator[tuple[str, str]]:
    """Yields each key whose value the team's models cannot take, with the reason."""
    config = team_spec.config
    longest = max(info.context for info in team_spec.models.values())
    if (config.model.context or 0) > longest:
        yield "model.context", f"the model takes only {longest:,} tokens. Give that or less, or leave it out."
    for role, name, known in _unread_template_arguments(team_spec):
        if name not in _USUAL_TEMPLATE_ARGUMENTS:
            key = f"roles.{role}.chat_template_args.{name}"
            close = get_close_matches(name, {*known, *_USUAL_TEMPLATE_ARGUMENTS}, n=1)
            advice = f"Did you mean '{close[0]}'?" if close else "Leave it out."
            yield key, f"the model's chat template has no such argument. {advice}"


def _idle_settings(config: Config) -> Iterator[Idle]:
    for key, reason, switches in idle_keys(config.algorithm):
        yield Idle(key, reason, switches)
    yield from _idle_in_placement(config)
    supervised = _changed(config.supervised)
    if not config.supervised.steps:
        for name in supervised:
            yield Idle(f"supervised.{name}", "without supervised steps", ("supervised.steps",))
    elif config.supervised.source == "scripted" and "observation_tags" in supervised:
        yield Idle("supervised.observation_tags", "without a file of chats", ("supervised.source",))
    ranks_only = "best_by" in _changed(config.eval) and not is_measure(config.eval.best_by.removeprefix("-"))
    if ranks_only and not config.eval.every:
        yield Idle("eval.best_by", "without validation", ("eval.every",))
    if config.train.start_step not in (None, "last") and not starts(config):
        yield Idle("train.start_step", "without a start_from", ("train.start_from",))
    for key, reason, switch in recipe_set.idle_settings(config):
        yield Idle(key, reason, (switch,))
    for role, settings in config.roles.items():
        if not settings.teacher:
            for name in _changed(settings, ("teacher_weight", "teacher_prompt")):
                yield Idle(f"roles.{role}.{name}", "without a teacher", (f"roles.{role}.teacher",))
        if settings.endpoint and settings.chat_template_args:
            switches = (f"roles.{role}.endpoint.url",)
            yield Idle(f"roles.{role}.chat_template_args", "on an endpoint", switches)


def _idle_in_placement(config: Config) -> Iterator[Idle]:
    sampling = config.sampling
    if not config.ray.in_use:
        for name in _changed(config.ray, _RAY_GPUS):
            yield Idle(f"ray.{name}", "without Ray", ("ray.rollout_workers", *_STARTS_RAY))
    elif sampling.server and config.ray.sampler_gpus:
        yield Idle("ray.sampler_gpus", "with sampling.server", ("sampling.server",))
    if sampling.server and sampling.devices:
        yield Idle("sampling.devices", "with sampling.server", ("sampling.server",))
    if sampling.backend == "vllm" and sampling.cache_tokens:
        yield Idle("sampling.cache_tokens", "on vLLM", ("sampling.backend",))


def _idle_for_team(team_spec: TeamSpec) -> Iterator[Idle]:
    config = team_spec.config
    trained = {role: policy for role, policy in team_spec.roles.items() if policy.trained}
    if _changed(config.lora) and all(policy.start or policy.full for policy in trained.values()):
        yield Idle("lora", "where no trained role begins with a new adapter")
    if config.algorithm.update_interval and len(set(trained.values())) == 1:
        yield Idle("algorithm.update_interval", "with only one trained policy")
    for section, name, roles in (
        ("train", "lr", trained),
        ("lora", "rank", trained),
        ("sampling", "temperature", team_spec.roles),
        ("sampling", "max_new_tokens", team_spec.roles),
    ):
        by_role = [getattr(config.roles.get(role, RoleSettings()), name) for role in roles]
        if _changed(getattr(config, section), [name]) and None not in by_role:
            yield Idle(f"{section}.{name}", f"where every role has its own {name}")
    for role, name, _ in _unread_template_arguments(team_spec):
        if name in _USUAL_TEMPLATE_ARGUMENTS:
            yield Idle(f"roles.{role}.chat_template_args.{name}", "on this model's chat template")
    arguments = {name for args in (config.env.args, *config.env.levels.values()) for name in args}
    for name in sorted(set(config.env.public_args) - arguments):
        yield Idle("env.public_args", f"on '{name}', which is not in env.args")


def _changed(section: Section, names: Collection[str] = ()) -> list[str]:
    """Those of `names`, or of all keys, whose value in `section` is not the default."""
    default = type(section)()
    keys = names or type(section).model_fields
    return [key for key in keys if getattr(section, key) != getattr(default, key)]


def _unread_template_arguments(team_spec: TeamSpec) -> Iterator[tuple[str, str, set[str]]]:
    """Yields each role with an argument that its template does not read, and those it reads."""
    for role, settings in team_spec.config.roles.items():
        arguments = settings.chat_template_args
        replaces_template = "chat_template" in arguments
        if arguments and not settings.endpoint and not replaces_template:
            known = _template_variables(team_spec.models[team_spec.policies[role].model])
            yield from ((role, name, known) for name in arguments if name not in known)


def _template_variables(info: ModelInfo) -> set[str]:
    """The names that the model's chat templates use."""
    names: set[str] = set()
    tokenizers = [info.tokenizer, info.pictures.tokenizer] if info.pictures else [info.tokenizer]
    for tokenizer in tokenizers:
        templates: Any = tokenizer.chat_template or {}
        if not isinstance(templates, dict):
            templates = {"default": templates}
        for template in templates.values():
            # Lexing needs none of the extensions that Transformers adds, as parsing would.
            names |= {text for _, kind, text in Environment().lex(template) if kind == "name"}
    return names
