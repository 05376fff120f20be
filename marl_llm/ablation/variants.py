"""Reads a sweep file, and expands its variants and grids into configurations."""

import contextlib
import logging
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple

from marl_llm.config.loading import Overrides, base_beside, dotted, load_config, override_pairs, read_yaml
from marl_llm.config.privacy import grid_label
from marl_llm.config.schema import Config, RoleSettings
from marl_llm.config.tagged import references, starts, with_absolute_paths, with_values
from marl_llm.env.registry import open_environment
from marl_llm.env.splits import reading_as
from marl_llm.errors import InputError, suggest
from marl_llm.policies.policy import assign_policies

log = logging.getLogger("marl_llm")
SweepSource = Mapping[str, Any] | str | os.PathLike[str]
_KEYS = ("base", "seeds", "set", "variants", "grid", "test", "baseline", "tune")
_TUNE_KEYS = ("grid", "seeds", "set")
_TUNE_SEEDS = [1000]  # unless `tune` lists its own
TUNING = "tuning"  # the folder of the trials, within the sweep's
_MAX_RUNS = 10_000
_PREFIX = "variant:"  # of a value that names another variant
_STEP = re.compile(r"@(?:best|last|\d+)$")
_TAKEN = ("report", "tensorboard", "sweep.json")
_UNSAFE = re.compile(r'[/\\:*?"<>|]|^[. ]|[. ]$|^$')


@dataclass(frozen=True)
class Variant:
    """One named configuration of a sweep."""

    name: str
    config: Config  # its `start_from` may still name another variant
    cell: str  # the end of its name that the file's own grid gave it


@dataclass(frozen=True)
class Tune:
    """The search that each variant gets before its seeds run."""

    cells: dict[str, dict[str, Any]]  # the settings to try, by name
    seeds: list[int]
    settings: dict[str, Any]  # for the trials alone, such as a smaller budget


@dataclass(frozen=True)
class Sweep:
    """A sweep file's content, with its grids expanded into variants."""

    variants: dict[str, Variant]
    seeds: list[int]
    test: dict[str, Any]  # overrides for the test evaluation
    baseline: str
    tune: Tune | None = None
    notes: tuple[str, ...] = ()  # for the report's caption


def read_sweep(source: SweepSource, overrides: Overrides = (), stored: Iterable[str] = ()) -> Sweep:
    """Reads a sweep file. `overrides` join its `set`, but for `seeds`, `baseline` and `test.KEY`.

    A grid's value keeps the name that it has among the `stored` variants.
    """
    path = None if isinstance(source, Mapping) else Path(source).expanduser()
    file = _mapping(read_yaml(path) if path else source, "A sweep file")
    for key in file:
        if key not in _KEYS:
            raise InputError(f"{key}: a sweep file has no such key. {suggest(key, _KEYS)}")
    test = _settings(file.get("test"), "test")
    given = {}
    for key, value in override_pairs(overrides):
        if key in ("seeds", "baseline"):
            file[key] = value
        elif key.startswith("test."):
            test[key.removeprefix("test.")] = value
        else:
            given[key] = value
    seeds = _seeds(file.get("seeds"))
    shared = [_settings(file.get("set"), "set"), _settings(given, "The overrides")]
    base = base_beside(file.get("base", {}), path)
    variants: dict[str, Variant] = {}
    folders: dict[str, str] = {}
    in_use = {part for name in stored for part in name.split(",")}
    tune = _tune(file.get("tune"))
    tuned_keys = set()
    if tune:
        folders[TUNING] = "the folder of the trials"
        tuned_keys = {key for values in tune.cells.values() for key in values}
    for name, cell, settings in list(_expand(file, len(seeds), in_use)):
        _check_name(name, folders)
        for key in tuned_keys & (settings.keys() | given.keys()):
            raise InputError(f"tune.grid: {key} is set for '{name}' too. Give it in one place.")
        for key in settings.keys() & given.keys():
            log.warning("The variant '%s' keeps its own %s, which the override does not change.", name, key)
        with about(name):
            config = load_config(base, _merged(*shared, settings) | {"seed": seeds[0]})
            variants[name] = Variant(name, with_absolute_paths(config), cell)
    baseline = str(file.get("baseline", next(iter(variants))))
    if baseline not in variants:
        raise InputError(f"baseline: there is no variant '{baseline}'. {suggest(baseline, variants)}")
    if tune and not any(variant.config.train.trains for variant in variants.values()):
        raise InputError("tune: no variant trains, so there is nothing to tune.")
    return Sweep(variants, seeds, test, baseline, tune)


def _tune(value: Any) -> Tune | None:
    if value is None:
        return None
    tune = _mapping(value, "tune")
    for key in tune:
        if key not in _TUNE_KEYS:
            raise InputError(
                f"tune.{key}: there is no such key. Write tune: {{grid: {{train.lr: [1e-4, 4e-4]}}}}."
            )
    grid = _grid(tune.get("grid"), "tune.grid")
    if not grid or math.prod(map(len, grid.values())) > _MAX_RUNS:
        raise InputError(f"tune.grid: give 1 to {_MAX_RUNS:,} settings, such as {{train.lr: [1e-4, 4e-4]}}.")
    settings = _settings(tune.get("set"), "tune.set")
    for key in settings.keys() & grid.keys():
        raise InputError(f"tune.set: the grid sets {key} too. Give it in one place.")
    cells = {label: _settings(values, "tune.grid") for label, values in _cells(grid, ())}
    return Tune(cells, _seeds(tune.get("seeds", _TUNE_SEEDS)), settings)


@contextlib.contextmanager
def about(variant: str) -> Iterator[None]:
    """Names the variant in a message about its settings."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Variant '{variant}': {error}") from None


def _merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Joins overrides. A repeated key moves to the end, since `roles` undoes `roles.a.lr`."""
    merged: dict[str, Any] = {}
    for layer in layers:
        merged = {key: value for key, value in merged.items() if key not in layer} | dict(layer)
    return merged


def _mapping(value: Any, where: str) -> dict[Any, Any]:
    if not isinstance(value, Mapping | None):
        raise InputError(f"{where} must hold keys with values, not {value!r:.60}.")
    return dict(value or {})


def _settings(value: Any, where: str) -> dict[str, Any]:
    settings = dotted(_mapping(value, where))
    if "seed" in settings:
        raise InputError(f"{where}: leave out 'seed', and list the seeds under 'seeds'.")
    return settings


def _seeds(seeds: Any) -> list[int]:
    listed = isinstance(seeds, list | tuple | range) and 0 < len(seeds) <= _MAX_RUNS
    if not listed or any(type(seed) is not int or not 0 <= seed < 2**63 for seed in seeds):
        wanted = f"1 to {_MAX_RUNS:,} whole numbers, such as [0, 1, 2]"
        raise InputError(f"seeds: list {wanted}, not {seeds!r:.60}.")
    if len(set(seeds)) < len(seeds):
        raise InputError("seeds: a seed is given twice, and would count as two. Give each once.")
    return list(seeds)


def _expand(
    file: Mapping[str, Any], seeds: int, in_use: Collection[str]
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yields each variant's name, the part of it that the common grid gave, and its settings."""
    listed = _mapping(file.get("variants"), "variants")
    common = _grid(file.get("grid"), "grid")
    if not listed and not common:
        raise InputError("variants: give at least one, such as 'variants: {grpo: {algorithm.name: grpo}}'.")
    runs = 0
    for name, value in (listed or {"": {}}).items():
        if isinstance(name, bool) or name is None:
            raise InputError(f"variants: YAML reads one of the names as {name}. Put it in quotes.")
        entry = _mapping(value, f"variants.{name}")
        grid = _grid(entry.pop("grid", None), f"variants.{name}.grid")
        settings = _settings(entry, f"variants.{name}")
        for key, count in Counter([*settings, *grid, *common]).items():
            if count > 1:
                raise InputError(f"variants.{name}: a grid sets {key} too. Give it in one place.")
        runs += seeds * math.prod(map(len, [*grid.values(), *common.values()]))
        if runs > _MAX_RUNS:
            raise InputError(f"The sweep has more than {_MAX_RUNS:,} runs, which is the limit. Split it up.")
        cells = product(_cells(grid, in_use), _cells(common, in_use))
        for (label, values), (cell, shared) in cells:
            full_name = ",".join(filter(None, [str(name), label, cell]))
            yield full_name, cell, settings | _settings(values | shared, "grid")


def _grid(value: Any, where: str) -> dict[str, list[Any]]:
    grid = dotted(_mapping(value, where))
    for key, values in grid.items():
        if not isinstance(values, list | tuple | range) or not values:
            raise InputError(f"{where}.{key}: list the values to try, such as [2, 4], not {values!r:.60}.")
    return grid


def _cells(grid: Mapping[str, list[Any]], in_use: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each combination of a grid's values, with its name."""
    last_parts = Counter(key.rpartition(".")[2] for key in grid)
    axes = []
    for key, values in grid.items():
        last_part = key.rpartition(".")[2]
        name = last_part if last_parts[last_part] == 1 else key
        axis = []
        for place, value in enumerate(values):
            part = _name_part(name, str(value))
            if part not in in_use:  # a folder keeps its name, even if that shows a credential
                part = _name_part(name, grid_label(key, value, place))
            axis.append((part, key, value))
        axes.append(axis)
    for cell in product(*axes):
        yield ",".join(part for part, _, _ in cell), {key: value for _, key, value in cell}


def _name_part(name: str, label: str) -> str:
    # The end of a long value, such as a model's path, is what tells it from the others.
    word = re.sub(r"[^\w.+-]+", "_", label)[-60:].strip("_.")
    return f"{name}={word}"


def _check_name(name: str, folders: dict[str, str]) -> None:
    if _UNSAFE.search(name) or not name.isprintable() or len(name.encode()) > 200:
        raise InputError(
            f"variants: {name!r:.80} cannot name a folder. Use up to 200 bytes, none of "
            '/ \\ : * ? " < > |, and no dot or space at either end.'
        )
    folder = unicodedata.normalize("NFC", name).casefold()
    if folder in _TAKEN:
        raise InputError(f"variants: the sweep needs the name '{name}' for its own files. Choose another.")
    if folder in folders:
        raise InputError(f"variants: '{folders[folder]}' and '{name}' would share a folder. Rename one.")
    folders[folder] = name


class Link(NamedTuple):
    """The variant and role whose adapter a role starts from."""

    variant: str
    role: str
    step: str = ""  # as in "@best", if one is named


class Lineage:
    """The dependencies between a sweep's variants, and an `order` in which they can run."""

    def __init__(self, sweep: Sweep) -> None:
        self._variants = sweep.variants
        self.configs: dict[str, Config] = {}  # without the links
        self.policies = {}  # by variant and role
        self.links = {}  # by variant and role
        self.runs = {}  # by variant and key, the variant whose run folder that key names
        for name, variant in sweep.variants.items():
            with about(name):
                env = variant.config.env
                with reading_as(env.read_as):
                    roles = open_environment(env.id, env.args).roles
                self.configs[name] = unlinked(variant.config)
                # So that a start is a run's own folder. Each run chooses the step for itself.
                at_last_step = load_config(self.configs[name], {"train.start_step": "last"})
                self.policies[name] = assign_policies(at_last_step, roles)
        for name, variant in sweep.variants.items():
            with about(name):
                links = {role: self._link(variant, role) for role in self.policies[name]}
                self.links[name] = {role: link for role, link in links.items() if link}
                self.runs[name] = {
                    reference.key: self._whole_run(reference.key, reference.value, variant)
                    for reference in references(variant.config)
                    if reference.in_run and _is_link(reference.value)
                }
        graph = {name: self.sources(name) for name in sweep.variants}
        try:
            self.order = list(TopologicalSorter(graph).static_order())
        except CycleError as error:
            problem = f"variants wait for each other: {' -> '.join(error.args[1])}"
            raise InputError(f"start_from: {problem}. Remove a link.") from None
        for name in sweep.variants:
            with about(name):
                self._check_shared_policies(name)

    def sources(self, name: str) -> list[str]:
        """The variants that must have run before this one."""
        linked = [link.variant for link in self.links[name].values()]
        return list(dict.fromkeys([*linked, *self.runs[name].values()]))

    def adapter(self, name: str, role: str) -> tuple[str, str, str] | str | None:
        """What the role starts from: a variant's policy at a step, an adapter's path, or the base model."""
        if link := self.links[name].get(role):
            policy = self.policies[link.variant][link.role]
            return (
                (link.variant, policy.name, link.step)
                if policy.trained
                else self.adapter(link.variant, link.role)
            )
        start = self.policies[name][role].start
        return str(start) if start else None

    def _link(self, variant: Variant, role: str) -> Link | None:
        role_start = variant.config.roles.get(role, RoleSettings()).start_from
        key = f"roles.{role}.start_from" if role_start else "train.start_from"
        reference = role_start or variant.config.train.start_from
        if not _is_link(reference):
            return None
        name, theirs, step = self._named(key, str(reference), variant)
        policies = self.policies[name]
        if not theirs:  # the only role of a variant serves a role of any name that asks for it
            theirs = next(iter(policies)) if role_start and len(policies) == 1 else role
        if theirs not in policies:
            raise InputError(
                f"{key}: '{name}' has no role '{theirs}'. Write roles.{role}.start_from: "
                f"{_PREFIX}{name}/ROLE. {suggest(theirs, policies)}"
            )
        model = policies[theirs].model
        if model != self.policies[variant.name][role].model:
            raise InputError(f"{key}: the adapters of '{name}' are for '{model}'. Give both the same model.")
        return Link(name, theirs, step)

    def _whole_run(self, key: str, reference: str, variant: Variant) -> str:
        link = self._named(key, reference, variant)
        if link.step:
            raise InputError(f"{key}: only a start_from can name a step. Leave out '{link.step}'.")
        return link.variant

    def _named(self, key: str, reference: str, variant: Variant) -> Link:
        """The variant, and the role and step if they are given."""
        reference = reference.removeprefix(_PREFIX).strip()
        step = "" if reference in self._variants else "".join(_STEP.findall(reference))
        name, _, role = reference.removesuffix(step).partition("/")
        if f"{name},{variant.cell}" in self._variants:
            name = f"{name},{variant.cell}"
        if name not in self._variants:
            raise InputError(f"{key}: there is no variant '{name}'. {suggest(name, self._variants)}")
        return Link(name, role, step)

    def _check_shared_policies(self, name: str) -> None:
        for (role, policy), (other_role, other) in combinations(self.policies[name].items(), 2):
            shared = policy.trained and policy == other
            if shared and self.adapter(name, role) != self.adapter(name, other_role):
                raise InputError(
                    f"policies: '{role}' and '{other_role}' share the policy '{policy.name}', "
                    "but start from different adapters. Set policies: per_role."
                )


def _is_link(reference: str | None) -> bool:
    return reference is not None and reference.startswith(_PREFIX)


def unlinked(config: Config) -> Config:
    """Returns `config` without the `start_from` keys that name another variant."""
    keys = ["train.start_from", *(f"roles.{role}.start_from" for role in config.roles)]
    links = [start for start in starts(config) if start.key in keys and _is_link(start.value)]
    return with_values(config, {link.place: None for link in links})
