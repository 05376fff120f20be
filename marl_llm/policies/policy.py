"""Which policy plays which role, and which weights it starts from."""

import functools
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

from marl_llm.config.schema import Config, RoleSettings
from marl_llm.config.tagged import run_and_step
from marl_llm.errors import InputError, suggest
from marl_llm.runs.folder import RunFolder, files_in, run_of_adapter
from marl_llm.runs.steps import Step, adapters_at, checked_step, default_is_last, unpack
from marl_llm.runs.team_folder import TeamFolder, open_saved
from marl_llm.types import ADAPTER_FILES, FULL_FILES
from marl_llm.utils.seeding import with_digest

FROZEN = "frozen"
_LONGEST_NAME = 245  # bytes of a policy's folder; most file systems take 255


@dataclass(frozen=True)
class Policy:
    """A base model with the weights that some roles play with: a LoRA adapter, or all of them.

    Attributes:
        name: also that of its folder in a run.
        model: the base model.
        trained: the run changes it.
        start: the folder of the weights to begin with.
        full: it has a whole model's weights in place of an adapter.
        lr: its learning rate, if that differs from `train.lr`.
        rank: its adapter's rank, if that differs from `lora.rank`.
        added_by: for an extra policy, such as an opponent, what added it. An extra policy is no
            role's own, and is not saved.
        peft_overrides: fields of PEFT's `LoraConfig` for its new adapter, from a checkpoint.
    """

    name: str
    model: str
    trained: bool
    start: Path | None = None
    full: bool = False
    lr: float | None = None
    rank: int | None = None
    added_by: str | None = None
    peft_overrides: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def has_adapter(self) -> bool:
        """Whether it has weights of its own, unlike the plain base model."""
        return self.trained or self.start is not None or self.rank is not None


def assign_policies(config: Config, roles: list[str]) -> dict[str, Policy]:
    """Returns the policy of each of the environment's `roles`, as `config` assigns them."""
    _check_named_roles(config, roles)
    folders = _folder_names(roles)
    policies = {}
    for role in roles:
        make_policy = _frozen_policy if is_frozen(config, role) else _trained_policy
        policies[role] = make_policy(config, role, folders[role])
    _check_shared_policies(policies)
    if config.train.start_from and all(_settings(config, role).start_from for role in roles):
        overrides = " ".join(f"roles.{role}.start_from=null" for role in roles)
        raise InputError(
            f"train.start_from would reach no role, since each has its own. Leave it out, or add {overrides}."
        )
    if isinstance(config.train.full, list):
        trained = {policy.name for policy in policies.values() if policy.trained}
        for name in config.train.full:
            if name not in trained:
                raise InputError(f"train.full: '{name}' is no trained policy. {suggest(name, trained)}")
    return policies


def assign_teachers(config: Config, policies: Mapping[str, Policy]) -> dict[str, Policy]:
    """Returns the teacher of each role that has one. Roles with the same teacher share its policy."""
    teachers = {}
    shared: dict[tuple[str, Path | None], Policy] = {}
    for role, student in policies.items():
        source, key = _settings(config, role).teacher, f"roles.{role}.teacher"
        if not source:
            continue
        if not student.trained:
            raise InputError(f"{key}: this role is frozen. Leave the key out.")
        model, start = _teachers_weights(source, key, role, student)
        teacher = Policy(f"teacher:{len(shared)}", model, False, start, is_full(start), added_by=key)
        teachers[role] = shared.setdefault((model, start), teacher)
    return teachers


def _teachers_weights(source: str, key: str, role: str, student: Policy) -> tuple[str, Path | None]:
    """Returns the base model and the adapter that `source` gives the teacher of `role`."""
    path = Path(run_and_step(source)[0]).expanduser()
    is_saved_team = RunFolder(path).exists or TeamFolder(path).exists
    if not (is_saved_team or (path / ADAPTER_FILES[0]).is_file()):
        return source, None
    start = adapter_in(source, key, role, any_role=True, step=None)
    if not is_saved_team:
        return student.model, start
    saved = open_saved(path)
    their_role = role if role in saved.policies() else next(iter(saved.policies()))
    return model_of(saved.config(), their_role), start


def with_frozen_roles(config: Config, roles: list[str], frozen: Collection[str]) -> Config:
    """Returns `config` with these roles frozen, unless it names each role's policy itself."""
    if not frozen or isinstance(config.policies, dict):
        return config
    folders = _folder_names(roles)
    names = {role: _policy_name(config, role, folders[role]) for role in roles}
    return config.model_copy(update={"policies": names | dict.fromkeys(frozen, FROZEN)})


def saved_policies(
    folder: RunFolder, config: Config, base: bool = False, locate: Callable[[str], Path | None] | None = None
) -> dict[str, Policy]:
    """Returns a finished or running run's policies by role, for use and not for training.

    Args:
        folder: the run or the exported team.
        config: with the user's overrides, so a role with a `start_from` is played from there.
        base: leave out the adapters of the roles that were trained.
        locate: gives the folder of a policy's adapter; by default the run's latest.
    """
    names = folder.policies()
    _check_named_roles(config, list(names))
    policies = {}
    for role, name in names.items():
        settings = _settings(config, role)
        start = _starting_weights(config, role)
        if settings.start_from or config.train.start_from:
            if settings.endpoint:
                key = f"roles.{role}"
                raise InputError(f"{key}: a server plays this role. Add {key}.endpoint=null.")
            name = f"{role}:start_from"  # no saved policy's name has a colon
        elif not base or is_frozen(config, role):
            start = (locate or folder.saved_adapter)(name)
        model = model_of(config, role)
        policies[role] = Policy(name, model, trained=False, start=start, full=is_full(start))
    _check_shared_policies(policies)
    return policies


def distinct(policies: Mapping[str, Policy]) -> list[Policy]:
    """Returns each of `policies` once, however many roles share it."""
    return list(dict.fromkeys(policies.values()))


def model_of(config: Config, role: str) -> str:
    """Returns the name of the base model of `role`."""
    return _settings(config, role).model or config.model.name


def is_frozen(config: Config, role: str) -> bool:
    """Whether `config` leaves `role` untrained."""
    return isinstance(config.policies, dict) and config.policies.get(role) == FROZEN


def is_full(adapter: Path | None) -> bool:
    """Whether the folder `adapter` has a whole model's weights."""
    return adapter is not None and files_in(adapter) == FULL_FILES


def folder_name(name: str) -> str:
    """Returns `name` with only the characters that every file system takes."""
    return re.sub(r"[^\w. -]|^[. ]|^$", "_", name)[:100]


def check_roles(roles: list[str], policies: Mapping[str, Policy]) -> None:
    """Raises InputError unless `policies` has one for each of `roles`."""
    for role in roles:
        if role not in policies:
            raise InputError(f"env: the team has no policy for the role '{role}'. {suggest(role, policies)}")


def adapter_in(source: str, key: str, role: str, any_role: bool, step: Step) -> Path | None:
    """Returns the folder of the weights of `role`; None if it is the bare base model.

    Args:
        source: a run or `RUN@STEP`, an exported team, or an adapter's folder.
        key: the configuration key that named it.
        role: the role to take.
        any_role: the weights of a run with one role serve whatever that role is called.
        step: of a run that names none, as `adapters_at` takes it.
    """
    source, named_step = run_and_step(source)
    latest = _latest_adapter(Path(source).expanduser(), key, role, any_role)
    run = run_of_adapter(latest) if latest else None
    if latest and named_step and not run:
        raise InputError(f"{key}: only a run has steps to choose from. Leave out '@{named_step}'.")
    option = f"{key}'s step" if named_step else "train.start_step"
    if named_step:
        step = checked_step(named_step, option)
    if latest is None or run is None:
        return latest
    if step == "last" or (step is None and default_is_last(run)):
        return latest
    files = (*run.checkpoints().values(), *run.best().values())
    unpacked = _unpacked(run, step, option, tuple((path, path.stat().st_mtime_ns) for path in files))
    return RunFolder(Path(unpacked.name)).adapter(latest.name)


def _latest_adapter(path: Path, key: str, role: str, any_role: bool) -> Path | None:
    if (path / files_in(path)[0]).is_file():
        return path
    if not (RunFolder(path).exists or TeamFolder(path).exists):
        kinds = "a run folder nor a PEFT adapter folder, nor an exported team"
        raise InputError(f"{key}: {path} is neither {kinds}.")
    saved = open_saved(path)
    names = saved.policies()
    if role in names:
        return saved.saved_adapter(names[role])
    if any_role and len(names) == 1:
        return saved.saved_adapter(*names.values())
    raise InputError(f"{key}: the run {path} has no role '{role}'. {suggest(role, names)}")


@functools.cache
def _unpacked(run: RunFolder, step: Step, option: str, version: object) -> tempfile.TemporaryDirectory[str]:
    """Writes out the run's adapters of `step`, once for each `version` of its files.

    The cache keeps the folder until the process ends, since samplers may load from it late.
    """
    weights = adapters_at(run, step, option)
    return unpack(weights, prefix=f"{run.path.name[:60]}-step{weights.step}-")


def _settings(config: Config, role: str) -> RoleSettings:
    return config.roles.get(role, RoleSettings())


def _folder_names(roles: list[str]) -> dict[str, str]:
    """Returns a folder name for each role. Those that are alike, or too long, get a digest."""
    names = {role: folder_name(role) for role in roles}
    counts = Counter(name.casefold() for name in names.values())
    for role, name in names.items():
        if counts[name.casefold()] > 1 or len(name.encode()) > _LONGEST_NAME:
            names[role] = with_digest(name, role)
    return names


def _frozen_policy(config: Config, role: str, folder: str) -> Policy:
    start = _starting_weights(config, role)
    for key in ("lr", "rank"):
        if getattr(_settings(config, role), key) is not None:
            raise InputError(f"roles.{role}.{key}: this role is frozen. Leave the key out.")
    model = model_of(config, role)
    is_base = start is None and model == config.model.name
    name = FROZEN if is_base else f"{FROZEN}-{folder}"
    return Policy(name, model, trained=False, start=start, full=is_full(start))


def _trained_policy(config: Config, role: str, folder: str) -> Policy:
    name = _policy_name(config, role, folder)
    start = _starting_weights(config, role)
    full = name in config.train.full if isinstance(config.train.full, list) else config.train.full
    settings = _settings(config, role)
    _check_trainable(role, settings, start, full)
    return Policy(
        name,
        model_of(config, role),
        trained=True,
        start=start,
        full=full,
        lr=None if settings.lr == config.train.lr else settings.lr,
        rank=None if settings.rank == config.lora.rank else settings.rank,
    )


def _check_trainable(role: str, settings: RoleSettings, start: Path | None, full: bool) -> None:
    key = f"roles.{role}"
    if settings.endpoint:
        raise InputError(
            f"{key}.endpoint: such a role cannot be trained. List every role in `policies`, and "
            f"this one as frozen: {{{role}: frozen, OTHER: OTHER}}."
        )
    if settings.temperature == 0:
        raise InputError(f"{key}.temperature: a trained role must explore. Set it above 0.")
    if start and is_full(start) != full:
        kind = "a whole model" if is_full(start) else "a LoRA adapter"
        raise InputError(f"train.full: '{role}' starts from {kind}, and must go on as one. Change this key.")
    if settings.rank and (start or full):
        reason = "starts from an adapter, which keeps its own rank"
        if full:
            reason = "trains all its weights"
        raise InputError(f"{key}.rank: this role {reason}. Leave the key out.")


def _policy_name(config: Config, role: str, folder: str) -> str:
    if config.policies == "shared":
        return "shared"
    if config.policies == "per_role":
        return folder
    if role not in config.policies:
        raise InputError(f"policies: the role '{role}' is missing. Give it a policy name, or '{FROZEN}'.")
    name = config.policies[role]
    if name != folder_name(name):
        raise InputError(f"policies.{role}: '{name}' cannot name a folder. Use letters, digits, '_' and '-'.")
    return name


def _starting_weights(config: Config, role: str) -> Path | None:
    """Returns the folder of the weights that a `start_from` gives `role`, if any."""
    step = config.train.start_step
    source = _settings(config, role).start_from
    if source:
        return adapter_in(source, f"roles.{role}.start_from", role, any_role=True, step=step)
    source = config.train.start_from
    if source:
        return adapter_in(source, "train.start_from", role, any_role=False, step=step)
    return None


def _check_named_roles(config: Config, roles: list[str]) -> None:
    mapped = config.policies if isinstance(config.policies, dict) else {}
    for key, named in (("roles", config.roles), ("policies", mapped)):
        for role in named:
            if role not in roles:
                raise InputError(f"{key}.{role}: the environment has no such role. {suggest(role, roles)}")


def _check_shared_policies(policies: Mapping[str, Policy]) -> None:
    """Raises InputError unless the roles that share a policy agree on its settings."""
    for (role, policy), (other_role, other) in combinations(policies.items(), 2):
        if other.name.lower() == policy.name.lower() and other != policy:
            raise InputError(
                f"policies: '{role}' and '{other_role}' share the policy '{policy.name}', so they "
                "need the same spelling of it, and the same model, start_from, lr and rank."
            )
