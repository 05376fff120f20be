"""Which variant's adapter each role starts from: `variant:NAME` or `variant:NAME/ROLE`, and other links."""

from graphlib import CycleError, TopologicalSorter
from itertools import combinations
from typing import NamedTuple

from marl_llm.ablation.variants import Sweep, Variant, about
from marl_llm.config.loading import flatten, load_config
from marl_llm.config.roles import RoleSettings
from marl_llm.config.schema import Config
from marl_llm.env.registry import open_environment
from marl_llm.env.splits import reading_as
from marl_llm.errors import InputError, suggest
from marl_llm.policies.policy import assign_policies

_PREFIX = "variant:"
_RUN_KEYS = ("supervised.source", "recipes.sparse.mask")


class Link(NamedTuple):
    """The variant and role whose adapter a role starts from."""

    variant: str
    role: str


class Lineage:
    """The dependencies between a sweep's variants, and an `order` in which they can run."""

    def __init__(self, sweep: Sweep) -> None:
        self._variants = sweep.variants
        self.configs: dict[str, Config] = {}  # without the links
        self.policies = {}  # by variant and role
        self.links = {}  # by variant and role
        self.runs = {}  # by variant and key, the variant whose run folder that key names
        roles = {}
        for name, variant in sweep.variants.items():
            with about(name):
                env = variant.config.env
                with reading_as(env.read_as):
                    roles[name] = open_environment(env.id, env.args).roles
                self.configs[name] = unlinked(variant.config)
                # So that a start is a run's own folder. Each run of the sweep chooses the step for itself.
                at_last_step = load_config(self.configs[name], {"train.start_step": "last"})
                self.policies[name] = assign_policies(at_last_step, roles[name])
        for name, variant in sweep.variants.items():
            with about(name):
                found = {role: self._link(variant, role) for role in roles[name]}
                self.links[name] = {role: link for role, link in found.items() if link}
                named = _run_links(variant.config).items()
                self.runs[name] = {key: self._named(key, reference, variant)[0] for key, reference in named}
        try:
            self.order = list(TopologicalSorter({name: self.sources(name) for name in roles}).static_order())
        except CycleError as error:
            circle = " -> ".join(error.args[1])
            raise InputError(f"start_from: variants wait for each other: {circle}. Remove a link.") from None
        for name in sweep.variants:
            with about(name):
                self._check_shared_policies(name)

    def sources(self, name: str) -> list[str]:
        linked = [link.variant for link in self.links[name].values()]
        return list(dict.fromkeys([*linked, *self.runs[name].values()]))

    def adapter(self, name: str, role: str) -> tuple[str, str] | str | None:
        """What the role starts from: a variant and its policy, an adapter's path, or the base model."""
        if link := self.links[name].get(role):
            policy = self.policies[link.variant][link.role]
            return (link.variant, policy.name) if policy.trained else self.adapter(*link)
        start = self.policies[name][role].start
        return str(start) if start else None

    def _link(self, variant: Variant, role: str) -> Link | None:
        own = variant.config.roles.get(role, RoleSettings()).start_from
        key = f"roles.{role}.start_from" if own else "train.start_from"
        reference = own or variant.config.train.start_from
        if not _is_link(reference):
            return None
        name, theirs = self._named(key, str(reference), variant)
        policies = self.policies[name]
        theirs = theirs or (next(iter(policies)) if own and len(policies) == 1 else role)
        if theirs not in policies:
            raise InputError(
                f"{key}: '{name}' has no role '{theirs}'. Write roles.{role}.start_from: "
                f"{_PREFIX}{name}/ROLE. {suggest(theirs, policies)}"
            )
        if (model := policies[theirs].model) != self.policies[variant.name][role].model:
            raise InputError(f"{key}: the adapters of '{name}' are for '{model}'. Give both the same model.")
        return Link(name, theirs)

    def _named(self, key: str, reference: str, variant: Variant) -> tuple[str, str]:
        """The variant, and the role if one is given."""
        name, _, role = reference.removeprefix(_PREFIX).strip().partition("/")
        if f"{name},{variant.cell}" in self._variants:
            name = f"{name},{variant.cell}"
        if name not in self._variants:
            raise InputError(f"{key}: there is no variant '{name}'. {suggest(name, self._variants)}")
        return name, role

    def _check_shared_policies(self, name: str) -> None:
        for (role, policy), (other_role, other) in combinations(self.policies[name].items(), 2):
            shared = policy.trained and policy == other
            if shared and self.adapter(name, role) != self.adapter(name, other_role):
                raise InputError(
                    f"policies: '{role}' and '{other_role}' share the policy '{policy.name}', but start "
                    "from different adapters. Set policies: per_role."
                )


def _is_link(reference: str | None) -> bool:
    return reference is not None and reference.startswith(_PREFIX)


def unlinked(config: Config) -> Config:
    keys = {f"roles.{role}.start_from": own.start_from for role, own in config.roles.items()}
    keys["train.start_from"] = config.train.start_from
    return load_config(config, {key: None for key, reference in keys.items() if _is_link(reference)})


def _run_links(config: Config) -> dict[str, str]:
    values = flatten(config.model_dump())
    return {key: values[key] for key in _RUN_KEYS if _is_link(values.get(key))}
