"""The one way to open a run or an exported team. Each override is applied or refused."""

import contextlib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marl_llm.cluster.layout import check_placement
from marl_llm.config.fields import Unused, Use, is_within, setting_at
from marl_llm.config.loading import Overrides, flatten, load_config, override_pairs
from marl_llm.config.schema import Config, RoleSettings
from marl_llm.config.tagged import portable, references, standalone, starts, with_values
from marl_llm.errors import WITHHELD, InputError
from marl_llm.policies.policy import Policy, saved_policies
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.runs.best import has_succeeded, leading_measure
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.steps import Step, adapters_at, checked_step, unpack
from marl_llm.runs.team_folder import TeamFolder, find_team, withheld_keys
from marl_llm.training.changed_files import changed_models, changed_problems, check_accepted, refuse_changes
from marl_llm.training.idle_settings import model_mistakes

if TYPE_CHECKING:
    from marl_llm.sampling.runtime import LocalRuntime

Reasons = Mapping[str, str]  # by a pattern of keys, why an override of them has no effect


@dataclass(frozen=True)
class StoredTeam:
    """A run or an exported team with the settings to play with. `at` and `untrained` add players."""

    folder: RunFolder
    config: Config
    overrides: Mapping[str, Any]  # the keys that differ from the stored ones
    changed_files: list[str] = field(default_factory=list)  # the keys of those that were let through
    policies: Mapping[str, Policy] = field(default_factory=dict)  # by role
    step: int | None = None  # that the adapters are from, if it is known

    def at(self, step: Step, resources: contextlib.ExitStack) -> "StoredTeam":
        """Returns the team with the adapters of `step`. Their files last as long as `resources`."""
        folder = self.folder
        if isinstance(folder, TeamFolder):
            exported = folder.description().get("step")
            if checked_step(step) not in (None, exported):
                raise InputError(
                    f"--step {step}: an exported team holds only the step that it was exported at. "
                    "Leave it out, or name the run."
                )
            return replace(self, policies=saved_policies(folder, self.config), step=exported)
        weights = adapters_at(folder, step)
        # A copy, since a run that still trains replaces its adapters one by one.
        copy = RunFolder(Path(resources.enter_context(unpack(weights))))
        places = {policy: copy.adapter(policy) for policy in weights.adapters}
        policies = saved_policies(folder, self.config, locate=places.get)
        return replace(self, policies=policies, step=weights.step)

    def untrained(self) -> "StoredTeam":
        """Returns the team without the adapters of the roles that were trained."""
        return replace(self, policies=saved_policies(self.folder, self.config, base=True))

    def guest(self, folder: RunFolder) -> "StoredTeam":
        """Opens another run to play this one's problems, so its own may have changed."""
        accepted = {"accept_changed": self.config.accept_changed}
        config, _ = overridden(folder.config(), accepted, folder.policies(), "evaluation")
        return StoredTeam(folder, config, overrides={})

    def plays_a_game(self) -> bool:
        """Whether the run trained as a game, in the environment that it plays now."""
        return "env.id" not in self.overrides and self.folder.is_game()

    def measure(self, figures: Mapping[str, Any]) -> str:
        """Returns the measure that leads a test's `figures`, which are keyed by measure."""
        has_success = bool(figures["success_rate"]) or has_succeeded(self.folder)
        measure = leading_measure(self.config.eval.best_by, has_success)
        return measure if measure in figures else leading_measure("success_rate", has_success)

    def checked_against(self, team_spec: TeamSpec) -> "StoredTeam":
        """Refuses a changed base model, and overrides that `team_spec`'s models cannot take."""
        for key, mistake in model_mistakes(team_spec):
            if key in self.overrides:
                raise InputError(f"{key}: {mistake}")
        changes = changed_models(self.folder, self.config)
        accepted = refuse_changes(self.folder, self.config, changes)
        return replace(self, changed_files=[*self.changed_files, *accepted])


def open_team(
    folder: RunFolder, overrides: Overrides, use: Use, refused: Reasons | None = None
) -> StoredTeam:
    """Applies `overrides` to a stored team, and refuses files that have changed since training.

    An override is refused if it has no effect in this `use`, or is among the `refused`.
    """
    config, changed = overridden(folder.config(), overrides, folder.policies(), use, refused)
    check_accepted(config)
    changes = changed_problems(folder, config, with_code=use == "evaluation")
    if use == "export":  # which loads no model, so it compares those that are here
        changes = changed_models(folder, config) | changes
        accepted = refuse_changes(folder, config, changes, option="--accept-changed")
    else:
        check_placement(config, trained_policies=0)
        accepted = refuse_changes(folder, config, changes)
    return StoredTeam(folder, config, changed, accepted)


def load_runtime(
    source: str | os.PathLike[str],
    overrides: Overrides,
    use: Use,
    step: Step = None,
    trust_code: bool = False,
) -> tuple["LocalRuntime", int | None]:
    """Loads the models of a run or an exported team, and returns them with the step taken."""
    from marl_llm.sampling.runtime import LocalRuntime  # imports torch

    with contextlib.ExitStack() as resources:
        team = open_team(find_team(source, trust_code), overrides, use).at(step, resources)
        if any(policy.model == WITHHELD for policy in team.policies.values()):
            check_supplied(team.config, "model.", "roles.")
        team_spec = TeamSpec.load(team.config, team.policies)
        team.checked_against(team_spec)
        return LocalRuntime(team_spec), team.step


def check_supplied(config: Config, *sections: str) -> None:
    """Raises InputError if a key in `sections` was withheld on export and has not been supplied."""
    keys = [key for key in withheld_keys(config) if key.startswith(sections)]
    if keys:
        raise InputError(
            f"{', '.join(keys)}: withheld from this exported team. Supply your own as overrides: "
            f"{dict.fromkeys(keys, '...')}. If the team has a folder environment/, read the code there, "
            "and let it run with --trust-code or trust_code=True."
        )


def overridden(
    stored: Config, overrides: Overrides, roles: Collection[str], use: Use, refused: Reasons | None = None
) -> tuple[Config, dict[str, Any]]:
    """Returns the configuration to play with, and the keys that `overrides` changed in it.

    An evaluation plays on the machine that trained the run. Any other use may be anywhere.
    """
    if use == "evaluation":
        placed = standalone(stored)
    else:
        placed = load_config(portable(stored), {"model.device": stored.model.device})
    plain = _without_starts(placed)
    given = _checked_pairs(overrides, stored)
    config = load_config(plain, given)
    before = flatten(plain.model_dump())
    after = flatten(config.model_dump(exclude={"accept_changed"}))  # it changes nothing in play
    changed = {key: value for key, value in after.items() if before.get(key) != value}
    # The keys that were given come first, since others may only have followed them.
    for key in sorted(changed, key=lambda key: not any(is_within(key, name) for name in given)):
        is_unset = changed[key] is None and key != "env.read_as"
        if is_unset or before.get(key) == WITHHELD:
            continue
        reason = _matching(key, refused or {}) or _why_unused(config, key, roles, use)
        if reason:
            raise InputError(f"{key} would have no effect here. {reason}")
    if _problem_files(config) != _problem_files(plain):
        config = load_config(config, {"env.read_as": None})  # it holds for the run's own files
    return config, changed


def _without_starts(config: Config) -> Config:
    """Clears the stored `start_from` keys, whose weights live on in the run's adapters."""
    places = [("train", "start_step"), *(start.place for start in starts(config))]
    return with_values(config, dict.fromkeys(places))


def _checked_pairs(overrides: Overrides, stored: Config) -> dict[str, Any]:
    started = {start.key for start in starts(stored)}
    pairs: dict[str, Any] = {}
    for key, value in override_pairs(overrides):
        if value is None and key in started:
            raise InputError(
                f"{key}: a role's start is part of its saved adapter, and cannot be taken away. "
                "Name a run or an adapter to play it from, or score the untrained roles with --base."
            )
        pairs.pop(key, None)  # the last value counts, in the last place
        pairs[key] = value
    return pairs


def _why_unused(config: Config, key: str, roles: Collection[str], use: Use) -> str | None:
    """Returns why `key` has no effect in this `use`; None if it has one."""
    tags = [tag for tag in setting_at(config, key).tags_of(Unused) if use in tag.uses]
    if tags and tags[0].reason:
        return tags[0].reason
    return _matching(key, _overruled(config, roles))


def _matching(key: str, reasons: Reasons) -> str | None:
    return next((reason for pattern, reason in reasons.items() if fnmatchcase(key, pattern)), None)


def _overruled(config: Config, roles: Collection[str]) -> Reasons:
    """Returns the keys in whose place this configuration has others."""
    settings = [config.roles.get(role, RoleSettings()) for role in roles]
    reasons = {}
    if all(role.model for role in settings):
        reasons["model.name"] = "Every role has its own: set roles.ROLE.model."
    if all(role.max_new_tokens for role in settings):
        reasons["sampling.max_new_tokens"] = "Every role has its own: set roles.ROLE.max_new_tokens."
    if all(role.start_from for role in settings):
        reasons["train.start_from"] = "Every role has its own."
    if not starts(config):
        reasons["train.start_step"] = "It is for a run that start_from names. Give --step."
    if config.eval.problems:
        reasons["env.args.problems*"] = "eval.problems takes its place. Give only one, or eval.problems={}."
    return reasons


def _problem_files(config: Config) -> set[str]:
    """Returns the absolute names of the problem files and data sets in `env.args`."""
    return {
        os.path.abspath(os.path.expanduser(reference.value))
        for reference in references(config)
        if reference.setting.key == "env.args" and "problems" in reference.place
    }
