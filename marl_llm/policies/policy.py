"""Which policy plays which role."""

import functools
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from marl_llm.config.roles import RoleSettings
from marl_llm.config.schema import Config
from marl_llm.errors import InputError, suggest
from marl_llm.runs.folder import RunFolder, files_in, run_of_adapter
from marl_llm.runs.steps import Step, adapters_at, default_is_last, unpack
from marl_llm.runs.team_folder import TeamFolder, open_saved
from marl_llm.types import FULL_FILES
from marl_llm.utils.seeding import with_digest

_OPTION = "train.start_step"


def adapter_in(source: str, key: str, role: str, any_role: bool, step: Step) -> Path | None:
    """Returns the folder of the weights of `role`; None if it is the bare base model.

    Args:
        source: a run, an exported team or an adapter's folder.
        key: the configuration key that named it.
        role: the role to take.
        any_role: the weights of a run with one role serve whatever that role is called.
        step: of a run, as `adapters_at` takes it.
    """
    latest = _latest_adapter(Path(source).expanduser(), key, role, any_role)
    run = latest and run_of_adapter(latest)
    if not (latest and run) or step == "last" or (step is None and default_is_last(run)):
        return latest
    kept = (*run.checkpoints().values(), *run.best().values())
    copy = _unpacked(run, step, tuple((path, path.stat().st_mtime_ns) for path in kept))
    return RunFolder(Path(copy.name)).adapter(latest.name)


def _latest_adapter(path: Path, key: str, role: str, any_role: bool) -> Path | None:
    if (path / files_in(path)[0]).is_file():
        return path
    if not (RunFolder(path).exists or TeamFolder(path).exists):
        raise InputError(
            f"{key}: {path} is neither a run folder nor a PEFT adapter folder, nor an exported team."
        )
    run = open_saved(path)
    theirs = run.policies()
    if role not in theirs and not (any_role and len(theirs) == 1):
        raise InputError(f"{key}: the run {path} has no role '{role}'. {suggest(role, theirs)}")
    return run.saved_adapter(theirs.get(role) or next(iter(theirs.values())))


@functools.cache
def _unpacked(run: RunFolder, step: Step, version: object) -> tempfile.TemporaryDirectory[str]:
    """The run's adapters of `step`, read once for each `version` of its files.

    The cache keeps the folder until the process ends, since samplers may load from it late.
    """
    weights = adapters_at(run, step, _OPTION)
    return unpack(weights, prefix=f"{run.path.name[:60]}-step{weights.step}-")


FROZEN = "frozen"


@dataclass(frozen=True)
class Policy:
    """A base model with the weights that one or more roles play with: a LoRA adapter, or all of them."""

    name: str
    model: str
    trained: bool
    start: Path | None = None  # a PEFT adapter to begin with
    full: bool = False  # it has a whole model's weights in place of an adapter
    lr: float | None = None  # these two where they differ from train.lr and lora.rank
    rank: int | None = None
    earlier: str | None = None  # in a resumed run, its adapter_config.json: defaults may have changed since
    spare: bool = False
    added_by: str | None = None  # for one that has no role of its own, and is not saved

    @property
    def has_adapter(self) -> bool:
        """Whether it has weights of its own, unlike the plain base model."""
        return self.trained or self.start is not None or self.rank is not None


def assign_policies(config: Config, roles: list[str]) -> dict[str, Policy]:
    """Returns the policy of each of the environment's `roles`, as `config` assigns them."""
    _check_named_roles(config, roles)
    policies = _consistent({role: _policy(config, role, own) for role, own in _own_names(roles).items()})
    if config.train.start_from and all(config.roles.get(role, RoleSettings()).start_from for role in roles):
        raise InputError(
            "train.start_from would reach no role, since each has its own. Leave it out, or add "
            f"{' '.join(f'roles.{role}.start_from=null' for role in roles)}."
        )
    trained = {policy.name for policy in policies.values() if policy.trained}
    for name in set(config.train.full if isinstance(config.train.full, list) else ()) - trained:
        raise InputError(f"train.full: '{name}' is no trained policy. {suggest(name, trained)}")
    return policies


def distinct(policies: Mapping[str, Policy]) -> list[Policy]:
    """Returns each of `policies` once, however many roles share it."""
    return list(dict.fromkeys(policies.values()))


def model_of(config: Config, role: str) -> str:
    """Returns the name of the base model of `role`."""
    return config.roles.get(role, RoleSettings()).model or config.model.name


def _own_names(roles: list[str]) -> dict[str, str]:
    """Returns a folder name for each role. Names that would be alike, or too long, get a digest."""
    names = {role: folder_name(role) for role in roles}
    counts = Counter(name.casefold() for name in names.values())
    return {
        role: name if counts[name.casefold()] == 1 and len(name.encode()) <= 245 else with_digest(name, role)
        for role, name in names.items()
    }


def _policy(config: Config, role: str, own_name: str) -> Policy:
    settings = config.roles.get(role, RoleSettings())
    name = _policy_name(config, role, own_name)
    model = model_of(config, role)
    start = _starting_adapter(config, role, settings)
    if is_frozen(config, role):
        for key in ("lr", "rank"):
            if getattr(settings, key) is not None:
                raise InputError(f"roles.{role}.{key}: this role is frozen. Leave the key out.")
        is_base = start is None and model == config.model.name
        name = FROZEN if is_base else f"{FROZEN}-{own_name}"
        return Policy(name, model, trained=False, start=start, full=is_full(start))
    if settings.endpoint:
        raise InputError(
            f"roles.{role}.endpoint: such a role cannot be trained. List every role in `policies`, and this "
            f"one as frozen: {{{role}: frozen, OTHER: OTHER}}."
        )
    if settings.temperature == 0:
        raise InputError(f"roles.{role}.temperature: a trained role must explore. Set it above 0.")
    full = name in config.train.full if isinstance(config.train.full, list) else config.train.full
    if start and is_full(start) != full:
        kind = "a whole model" if is_full(start) else "a LoRA adapter"
        raise InputError(f"train.full: '{role}' starts from {kind}, and must go on as one. Change this key.")
    if settings.rank and (start or full):
        reason = "trains all its weights" if full else "starts from an adapter, which keeps its own rank"
        raise InputError(f"roles.{role}.rank: this role {reason}. Leave the key out.")
    lr = None if settings.lr == config.train.lr else settings.lr
    rank = None if settings.rank == config.lora.rank else settings.rank
    return Policy(name, model, True, start, full, lr, rank)


def is_frozen(config: Config, role: str) -> bool:
    """Whether `config` leaves `role` untrained."""
    return isinstance(config.policies, dict) and config.policies.get(role) == FROZEN


def is_full(adapter: Path | None) -> bool:
    """Whether the folder `adapter` has a whole model's weights."""
    return adapter is not None and files_in(adapter) == FULL_FILES


def _policy_name(config: Config, role: str, own_name: str) -> str:
    if config.policies == "shared":
        return "shared"
    if config.policies == "per_role":
        return own_name
    if role not in config.policies:
        raise InputError(f"policies: the role '{role}' is missing. Give it a policy name, or '{FROZEN}'.")
    name = config.policies[role]
    if name != folder_name(name):
        raise InputError(f"policies.{role}: '{name}' cannot name a folder. Use letters, digits, '_' and '-'.")
    return name


def folder_name(name: str) -> str:
    """Returns `name` with only the characters that every file system takes."""
    return re.sub(r"[^\w. -]|^[. ]|^$", "_", name)[:100]


def _starting_adapter(config: Config, role: str, settings: RoleSettings) -> Path | None:
    """Returns the folder of the weights that `start_from` gives `role`, if any."""
    source = settings.start_from or config.train.start_from
    if source is None:
        return None
    key = f"roles.{role}.start_from" if settings.start_from else "train.start_from"
    return adapter_in(source, key, role, bool(settings.start_from), config.train.start_step)


def saved_policies(
    folder: RunFolder, config: Config, base: bool = False, locate: Callable[[str], Path | None] | None = None
) -> dict[str, Policy]:
    """A finished or running run's policies by role, for use and not for training.

    Args:
        folder: the run or the exported team.
        config: from `overridden`, so a role with a `start_from` is played from there.
        base: leave out the adapters of the roles that were trained.
        locate: gives the folder of a policy's adapter; by default the run's latest.
    """
    names = folder.policies()
    _check_named_roles(config, list(names))
    policies = {}
    for role, name in names.items():
        settings = config.roles.get(role, RoleSettings())
        start = _starting_adapter(config, role, settings)
        if settings.start_from or config.train.start_from:
            if settings.endpoint:
                raise InputError(f"roles.{role}: a server plays this role. Add roles.{role}.endpoint=null.")
            name = f"{role}:start_from"  # no saved policy's name has a colon
        elif not base or is_frozen(config, role):
            start = (locate or folder.saved_adapter)(name)
        policies[role] = Policy(name, model_of(config, role), False, start, is_full(start))
    return _consistent(policies)


def check_roles(roles: list[str], policies: Mapping[str, Policy]) -> None:
    """Raises InputError unless `policies` has one for each of `roles`."""
    for role in roles:
        if role not in policies:
            raise InputError(f"env: the team has no policy for the role '{role}'. {suggest(role, policies)}")


def _check_named_roles(config: Config, roles: list[str]) -> None:
    mapped = config.policies if isinstance(config.policies, dict) else {}
    for key, named in (("roles", config.roles), ("policies", mapped)):
        for role in named:
            if role not in roles:
                raise InputError(f"{key}.{role}: the environment has no such role. {suggest(role, roles)}")


def _consistent(policies: dict[str, Policy]) -> dict[str, Policy]:
    """Returns `policies`, after checking that the roles that share one agree on its settings."""
    for (role, policy), (other_role, other) in combinations(policies.items(), 2):
        if other.name.lower() == policy.name.lower() and other != policy:
            raise InputError(
                f"policies: '{role}' and '{other_role}' share the policy '{policy.name}', so they need "
                "the same spelling of it, and the same model, start_from, lr and rank."
            )
    return policies
