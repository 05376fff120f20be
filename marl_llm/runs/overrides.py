"""Overrides of a stored run's configuration, for whatever plays it: each is applied or refused."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from marl_llm.config.loading import Overrides, flatten, load_config, override_pairs
from marl_llm.config.roles import RoleSettings
from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.runs.redaction import WITHHELD

_TRAINING = "It is for training only."
_ADAPTERS = "A saved adapter keeps its own."
_TEMPERATURES = ("sampling.temperature", "roles.*.temperature")
# By pattern, why a key has no effect. The first pattern that fits decides, and None means that it has one.
_ALWAYS: dict[str, str | None] = {
    "policies*": "A run's adapters are fixed to its roles.",
    "lora.*": _ADAPTERS,
    "roles.*.rank": _ADAPTERS,
    "roles.*.lr": _TRAINING,
    "trackers.*": _TRAINING,
    "ray.*": "The team plays in this process, without Ray.",
    **dict.fromkeys(("train.start_from", "train.start_step", "train.devices", "train.token_budget")),
    **dict.fromkeys(
        ("train.*", "algorithm.*", "supervised.*", "recipes.*", "eval.every", "eval.best_by"), _TRAINING
    ),
    "env.read_as": "A run's own files are read as in its training, and all others as today.",
    "env.levels.*": "Levels are for training. Give the arguments in env.args.",
}
IN_EVALUATION = _ALWAYS | {
    "seed": "Set eval.seed.",
    **dict.fromkeys(_TEMPERATURES, "Set eval.temperature."),
}
IN_TEAM = _ALWAYS | {
    **dict.fromkeys(("seed", "eval.seed"), "Give `seed` to reply or play."),
    **dict.fromkeys((*_TEMPERATURES, "eval.temperature"), "Give `temperature` to reply or play."),
    **dict.fromkeys(("eval.episodes", "eval.samples", "eval.problems.*"), "It is for `marl-llm eval`."),
}
IN_SERVER = IN_TEAM | {
    **dict.fromkeys(("seed", "eval.seed"), "Give `seed` in a request."),
    **dict.fromkeys(_TEMPERATURES, "Set eval.temperature."),
    "eval.temperature": None,
    "env.*": "A server plays no environment.",
}


def overridden(
    stored: Config, overrides: Overrides, roles: Collection[str], unused: Mapping[str, str | None]
) -> tuple[Config, dict[str, Any]]:
    """The configuration to play with, and the keys that `overrides` changed, with their values.

    Its `start_from` keys are those of the overrides alone: the stored ones live on in the run's adapters.

    Args:
        stored: the run's configuration.
        overrides: what the user gave.
        roles: the run's roles.
        unused: `IN_EVALUATION`, `IN_TEAM` or `IN_SERVER`.
    """
    pairs = dict[str, Any]()
    for key, value in override_pairs(overrides):
        if value is None and key.endswith(".start_from") and flatten(stored.model_dump()).get(key):
            raise InputError(
                f"{key}: a role's start is part of its saved adapter, and cannot be taken away. Name a run "
                "or an adapter to play it from, or score the untrained roles with --base."
            )
        pairs.pop(key, None)  # the last value counts, in the last place
        pairs[key] = value
    plain = _without_starts(stored)
    config = load_config(plain, pairs)
    before = flatten(plain.model_dump())
    changed = {key: value for key, value in flatten(config.model_dump()).items() if before.get(key) != value}
    changed.pop("accept_changed", None)  # it changes nothing that is played
    reasons = {**unused, **_overruled(config, roles)}
    for key in sorted(changed, key=lambda key: key.startswith("algorithm.clip")):  # these follow the name
        reason = next((text for pattern, text in reasons.items() if fnmatchcase(key, pattern)), None)
        is_argument = key.startswith("roles.") and ".chat_template_args." in key
        is_unset = changed[key] is None and key != "env.read_as"
        if reason and not (is_unset or is_argument or before.get(key) == WITHHELD):
            raise InputError(f"{key} would have no effect here. {reason}")
    return config, changed


def _without_starts(config: Config) -> Config:
    values = config.model_dump()
    for section in (values["train"], *values["roles"].values()):
        section["start_from"] = None
    values["train"]["start_step"] = None
    return load_config(values)


def _overruled(config: Config, roles: Collection[str]) -> dict[str, str]:
    """The keys in whose place this configuration has others."""
    found = {}
    for key, own in (("model.name", "model"), ("sampling.max_new_tokens", "max_new_tokens")):
        if all(getattr(config.roles.get(role, RoleSettings()), own) for role in roles):
            found[key] = f"Every role has its own: set roles.ROLE.{own}."
    if all(config.roles.get(role, RoleSettings()).start_from for role in roles):
        found["train.start_from"] = "Every role has its own."
    if not (config.train.start_from or any(own.start_from for own in config.roles.values())):
        found["train.start_step"] = "It is for a run that start_from names. Give --step."
    if config.eval.problems:
        found["env.args.problems*"] = "eval.problems takes its place. Give only one, or eval.problems={}."
    return found
