"""Builds the recipes that a configuration switches on, and calls their hooks for the trainer."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ValidationError

from marl_llm.algorithms.own_code import blaming
from marl_llm.config.fields import Section
from marl_llm.config.recipes import WARM_START, OwnRecipe, built_in_recipe
from marl_llm.config.schema import Config
from marl_llm.errors import InputError, suggest
from marl_llm.policies.policy import Policy, distinct
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout.runner import RolloutRequest
from marl_llm.runs.folder import RunFolder
from marl_llm.training.recipe import Recipe, RecipeContext, RecipeResult, Step
from marl_llm.types import Episode, SftBatch, TrainBatch
from marl_llm.utils.importing import import_callable

if TYPE_CHECKING:
    from torch import Tensor

    from marl_llm.learning.learner import LearnerGroup

Results = list[tuple[str, RecipeResult]]  # of a step's hooks, each with its recipe's name
_STEP_HOOKS = ("select_problems", "adjust_advantages", "extend_batch", "after_update", "after_publish")
# The parts of a `RecipeResult` that only one hook can return.
_ONLY_FROM = {"advantages": "adjust_advantages", "replayed": "extend_batch", "sft": "extend_batch"}


class _Chosen(NamedTuple):
    """A recipe that is on, before it is built."""

    kind: type[Recipe]
    settings: Section


class RecipeSet(dict[str, Recipe]):
    """A run's recipes by name, in the order in which they act. It checks what their hooks return."""

    def changing_problems(self) -> list[str]:
        """Returns the names of the recipes that every problem of a step must pass through."""
        return [name for name, recipe in self.items() if recipe.changes_problems]

    def mask_gradients(self, team_spec: TeamSpec, learners: "LearnerGroup") -> None:
        trained = [policy for policy in distinct(team_spec.roles) if policy.trained]
        for policy in trained:
            offered = {name: recipe.gradient_mask(policy) for name, recipe in self.items()}
            masks = {name: mask for name, mask in offered.items() if mask is not None}
            _allow_one(list(masks), f"mask the gradient of '{policy.name}'")
            for name, mask in masks.items():
                check_unsharded(team_spec.config, f"recipes.{name}")
                learners.set_mask(policy.name, mask)

    def problems_of(self, name: str, step: Step, request: RolloutRequest) -> RolloutRequest:
        """Returns what one recipe plays in place of `request`."""
        with blaming(f"recipes.{name}: select_problems"):
            request = self[name].select_problems(step, request)
        if not isinstance(request, RolloutRequest):
            raise InputError(
                f"recipes.{name}: select_problems must return a RolloutRequest, such as "
                "dataclasses.replace(request, problems=...)."
            )
        return request

    def call(self, name: str, hook: str, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        """Calls one of the hooks that take a step's `episodes`."""
        with blaming(f"recipes.{name}: {hook}"):
            result = getattr(self[name], hook)(step, episodes)
        if hook == "after_publish":  # now, and not many steps later at a checkpoint
            check_json(self[name].state, f"recipes.{name}: state")
        if result is None:
            return RecipeResult()
        if not isinstance(result, RecipeResult):
            raise InputError(
                f"recipes.{name}: {hook} returned a {type(result).__name__}. "
                "Return RecipeResult(metrics=...) or None."
            )
        for part, right_hook in _ONLY_FROM.items():
            if getattr(result, part) and hook != right_hook:
                raise InputError(
                    f"recipes.{name}: `{part}` has no effect in {hook}. Return it from {right_hook}."
                )
        return result

    def on_train_end(self, step: Step, folder: RunFolder) -> None:
        for name, recipe in self.items():
            with blaming(f"recipes.{name}: on_train_end"):
                recipe.on_train_end(step, folder)

    def tensors_of(self, name: str) -> "dict[str, Tensor]":
        """Returns a recipe's tensors, under their names in a checkpoint."""
        return {f"recipe/{name}/{key}": tensor for key, tensor in self[name].tensors().items()}

    def restore(self, step: Step, state: Mapping[str, Any], tensors: "Mapping[str, Tensor]") -> None:
        """Gives each recipe its `state`, and its own among a checkpoint's `tensors`."""
        for name, recipe in self.items():
            recipe.state = state[name]
            prefix = f"recipe/{name}/"
            keys = [key for key in tensors if key.startswith(prefix)]
            recipe.restore(step, {key.removeprefix(prefix): tensors[key] for key in keys})


def extended_batch(episodes: Sequence[Episode], results: Results) -> TrainBatch:
    """Returns a batch of `episodes` with what the recipes' `results` add to it."""
    replayed = [move for _, result in results for move in result.replayed]
    terms = {name: result.sft for name, result in results if result.sft}
    _allow_one(list(terms), "add a supervised term to the update")
    return TrainBatch(episodes, replayed, next(iter(terms.values()), SftBatch()))


@contextlib.contextmanager
def open_recipes(team_spec: TeamSpec) -> Iterator[RecipeSet]:
    """Builds the run's recipes, which can be used within the block. Bad settings raise InputError."""
    check_recipes(team_spec.config)
    with contextlib.closing(RecipeContext(team_spec)) as context:
        recipes = {}
        for name, (kind, settings) in _chosen(team_spec.config).items():
            with blaming(f"recipes.{name}"):
                recipes[name] = kind(context, settings)
            check_json(recipes[name].state, f"recipes.{name}: state")
        yield _in_order(recipes)


def _in_order(recipes: Mapping[str, Recipe]) -> RecipeSet:
    choosing = [name for name, recipe in recipes.items() if recipe.chooses_problems]
    _allow_one(choosing, "choose the problems")
    # A warm start takes a step's problems away, and a hint is for the problem that was chosen.
    first = [name for name, recipe in recipes.items() if recipe.is_warm_start] + choosing
    return RecipeSet({name: recipes[name] for name in (*first, *recipes)})


def check_recipes(config: Config) -> None:
    """Raises InputError for a recipe's fault that shows in `config` alone."""
    for kind, settings in _chosen(config).values():
        kind.check(config, settings)


def idle_settings(config: Config) -> Iterator[tuple[str, str, str]]:
    """Yields `Recipe.idle_settings` of every recipe, with whole dotted keys."""
    for name, (kind, settings) in _chosen(config).items():
        is_own = name in (config.recipes.model_extra or {})
        section = f"recipes.{name}.args" if is_own else f"recipes.{name}"
        for key, reason, switch in kind.idle_settings(settings):
            yield f"{section}.{key}", reason, f"{section}.{switch}"


def warm_start_keys(config: Config) -> list[str]:
    """Returns the keys to set to None, to switch the warm start off."""
    names = [name for name, chosen in _chosen(config).items() if chosen.kind.is_warm_start]
    return [WARM_START, *(f"recipes.{name}" for name in names if name != WARM_START)]


def extra_policies(config: Config, roles: Mapping[str, Policy]) -> dict[str, Policy]:
    """Returns the policies that the recipes add to those of the `roles`, by name."""
    taken = {*roles, *(policy.name for policy in roles.values())}
    extra = {}
    for name, (kind, settings) in _chosen(config).items():
        for policy in dict.fromkeys(kind.extra_policies(config, settings, roles)):
            if policy.trained or policy.name in taken:
                raise InputError(
                    f"recipes.{name}: its extra policy '{policy.name}' must not be trained, "
                    "and needs a name that no role or other policy has."
                )
            taken.add(policy.name)
            extra[policy.name] = replace(policy, added_by=f"recipes.{name}")
    return extra


def check_unsharded(config: Config, masked_by: str) -> None:
    """Refuses the gradient mask of the key `masked_by` if the learner is sharded."""
    if config.train.ranks > 1:
        key = "train.devices" if config.train.devices else "train.shards"
        raise InputError(f"{key}: {masked_by} needs whole weights. Use ray.data_parallel.")


def check_json(value: Any, what: str) -> None:
    """Raises InputError, which begins with `what`, unless `value` comes back from JSON as it is."""
    if type(value) is dict:
        for key, item in value.items():
            if not isinstance(key, str):
                raise InputError(f"{what} has the key {key!r}, and a checkpoint keeps only strings.")
            check_json(item, what)
    elif type(value) is list:
        for item in value:
            if type(item) not in (int, float):  # most are, and a call for each would be slow
                check_json(item, what)
    elif not isinstance(value, str | int | float | None):
        raise InputError(
            f"{what} holds a {type(value).__name__}, which a checkpoint cannot give back. "
            "Use only dicts, lists, strings, numbers, booleans and None."
        )


def _chosen(config: Config) -> dict[str, _Chosen]:
    """Imports the recipes that are on, and returns each with its settings."""
    chosen = {}
    for name, section in config.recipes.switched_on().items():
        if isinstance(section, OwnRecipe):
            chosen[name] = _import_own(f"recipes.{name}", section)
        else:
            chosen[name] = _Chosen(built_in_recipe(name), section)
    warm_starts = [name for name, recipe in chosen.items() if recipe.kind.is_warm_start]
    _allow_one(warm_starts, "be the warm start")
    if config.supervised.steps and not warm_starts:
        return {WARM_START: _Chosen(built_in_recipe(WARM_START), config.supervised)} | chosen
    return chosen


def _import_own(key: str, section: OwnRecipe) -> _Chosen:
    kind = import_callable(section.id, f"{key}.id")
    if not (isinstance(kind, type) and issubclass(kind, Recipe)):
        raise InputError(f"{key}.id: '{section.id}' must be a subclass of marl_llm.Recipe.")
    if not issubclass(kind.Settings, Section):
        raise InputError(f"{key}.id: derive {kind.__name__}.Settings from Recipe.Settings.")
    unused_hooks = [hook for hook in _STEP_HOOKS if getattr(kind, hook) is getattr(Recipe, hook)]
    for name in vars(kind):
        close = get_close_matches(name, unused_hooks, n=1, cutoff=0.9)
        if close and not name.startswith("_"):
            raise InputError(f"{key}.id: '{name}' is no hook. Did you mean '{close[0]}'?")
    try:
        return _Chosen(kind, kind.Settings.model_validate(section.args))
    except ValidationError as error:
        fault = error.errors()[0]
    path = [str(part) for part in fault["loc"]]
    problem = f"{fault['msg'].removeprefix('Value error, ')}."
    if fault["type"] == "extra_forbidden":
        advice = suggest(path[-1], kind.Settings.model_fields)
        problem = f"unknown key of {kind.__name__}.Settings. {advice}"
    raise InputError(f"{'.'.join([key, 'args', *path])}: {problem}")


def _allow_one(names: Sequence[str], action: str) -> None:
    if len(names) > 1:
        raise InputError(f"recipes: {' and '.join(names)} would each {action}. Keep one.")
