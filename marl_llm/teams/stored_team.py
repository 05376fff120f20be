"""The one way to open a run or an exported team for play."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from marl_llm.cluster.layout import check_placement
from marl_llm.config.loading import Overrides, load_config
from marl_llm.config.paths import named_problems
from marl_llm.config.placement import standalone, unplaced
from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.policies.policy import Policy, saved_policies
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.overrides import overridden
from marl_llm.runs.steps import Step, adapters_at, checked_step, unpack
from marl_llm.runs.team_folder import TeamFolder
from marl_llm.training.changed_files import changed_models, changed_problems, check_accepted, refuse_changes
from marl_llm.training.idle_settings import model_mistakes


@dataclass(frozen=True)
class StoredTeam:
    """A run or an exported team, with its adapters of one step and the settings to play with."""

    folder: RunFolder
    config: Config
    overrides: Mapping[str, Any]  # the keys that differ from the stored ones
    policies: Mapping[str, Policy]  # by role
    step: int | None  # that the adapters are from, if it is known
    changed_files: list[str]  # the keys of files that differ from those in training, and were let through

    def at(self, step: Step, resources: contextlib.ExitStack) -> "StoredTeam":
        """Returns the team with the adapters of `step`, whose files last until `resources` is closed."""
        folder, config = self.folder, self.config
        if isinstance(folder, TeamFolder):
            return replace(self, policies=saved_policies(folder, config), step=_exported_step(folder, step))
        weights = adapters_at(folder, step)
        # A copy, since a run that still trains replaces its adapters one by one.
        copy = RunFolder(Path(resources.enter_context(unpack(weights))))
        places = {policy: copy.adapter(policy) for policy in weights.adapters}
        return replace(self, policies=saved_policies(folder, config, locate=places.get), step=weights.step)

    def plays_a_game(self) -> bool:
        """Whether the run trained as a game, in the environment that it plays now."""
        # These import pandas.
        from marl_llm.runs.reading import RunRecords
        from marl_llm.runs.viewer.outcomes import is_game

        return "env.id" not in self.overrides and is_game(RunRecords(self.folder.path))

    def checked_against(self, team_spec: TeamSpec) -> "StoredTeam":
        """Refuses a changed base model, and overrides that the models of `team_spec` cannot take."""
        for mistake in model_mistakes(team_spec):
            if mistake.partition(":")[0] in self.overrides:
                raise InputError(mistake)
        accepted = refuse_changes(self.folder, self.config, changed_models(self.folder, self.config))
        return replace(self, changed_files=[*self.changed_files, *accepted])


def open_team(
    folder: RunFolder,
    overrides: Overrides,
    unused: Mapping[str, str | None],
    resources: contextlib.ExitStack,
    *,
    step: Step = None,
    base: bool = False,
    for_test: bool = True,
) -> StoredTeam:
    """Applies `overrides`, refuses changed problems and pictures, and takes the adapters of `step`.

    Args:
        folder: the run or the exported team.
        overrides: changes to its configuration.
        unused: says which overrides to refuse, as `overridden` takes it.
        resources: keeps the adapters' files, until the models have loaded.
        step: as `adapters_at` takes it.
        base: leave out the adapters of the roles that were trained.
        for_test: it plays its test problems, on the machine that trained it. Otherwise it may be anywhere.
    """
    step = checked_step(step)
    stored = folder.config()
    stored = standalone(stored) if for_test else _for_any_machine(stored)
    config, changed = overridden(stored, overrides, folder.policies(), unused)
    if named_problems(config) != named_problems(stored):  # an earlier release's reading is for its own files
        config = load_config(config, {"env.read_as": None})
    check_accepted(config)
    check_placement(config, trained_policies=0)
    changed_files = refuse_changes(folder, config, changed_problems(folder, config, with_code=for_test))
    untrained = StoredTeam(
        folder, config, changed, saved_policies(folder, config, base=True), None, changed_files
    )
    return untrained if base else untrained.at(step, resources)


def _for_any_machine(config: Config) -> Config:
    return load_config(unplaced(config), {"model.device": config.model.device, "eval.problems": {}})


def _exported_step(team: TeamFolder, wanted: Step) -> int | None:
    exported = team.description().get("step")
    if wanted not in (None, exported):
        raise InputError(
            f"--step {wanted}: an exported team holds only the step that it was exported at. Leave it out, "
            "or name the run."
        )
    return exported
