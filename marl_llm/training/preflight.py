"""Everything about a run that can be settled, and refused, before weights are loaded."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from marl_llm.algorithms import Algorithm
from marl_llm.cluster.layout import check_placement
from marl_llm.config.algorithm import AUTO
from marl_llm.config.loading import dump_config, load_config
from marl_llm.config.schema import Config
from marl_llm.config.tagged import check_limits
from marl_llm.env.game import Environment
from marl_llm.env.isolation.environment import start_environment
from marl_llm.env.problem_check import check_problems
from marl_llm.env.splits import SPLITS
from marl_llm.errors import InputError, NotOnThisMachine
from marl_llm.methods import choose_algorithm, pick_method
from marl_llm.monitoring.trackers import find_trackers
from marl_llm.policies.policy import assign_policies, assign_teachers, distinct, with_frozen_roles
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.training.first_prompts import check_first_prompts, probe
from marl_llm.training.idle_settings import check_effects
from marl_llm.training.recipe_set import RecipeSet, extra_policies, open_recipes
from marl_llm.training.validation import check_best_by, check_sampling, evaluation_seeds
from marl_llm.utils.aio import run_sync

log = logging.getLogger("marl_llm")


@dataclass(frozen=True)
class RunSpec:
    """A run that has passed `preflight`: all of it that needs no weights."""

    config: Config
    environment: Environment
    algorithm: Algorithm
    team_spec: TeamSpec
    recipes: RecipeSet
    picked_since: str = ""  # why `algorithm.name: auto` picked the method, if it did

    def summary(self) -> str:
        """Describes the method and the policies in one line, for the log."""
        method = self.algorithm.summary(self.environment.rewards_each_reply)
        warm_start = self.config.supervised.steps
        if warm_start:
            method += f", after {warm_start} supervised steps"
            if self.config.train.share_done(warm_start, {}) >= 1:
                method += ", which is all that train.steps allows"
        roles = [f"{role} -> {policy.name}" for role, policy in self.team_spec.roles.items()]
        if self.picked_since:
            method = f"Since {self.picked_since}, auto picks {method}"
        return f"{method}; policies: {', '.join(roles)}"


@contextlib.contextmanager
def preflight(config: Config, for_here: bool = True, resumed: bool = False) -> Iterator[RunSpec]:
    """Checks `config` as far as possible without weights. The environment is open in the block.

    Args:
        config: the run's settings.
        for_here: the run is for this machine. If not, a missing library or GPU is only warned of.
        resumed: the run has begun already, so its problems and its sizes have been accepted.
    """
    dump_config(config)  # refuses what a run could not store
    if not resumed:
        check_limits(config)
    algorithm = _checked_algorithm(config)
    with contextlib.closing(start_environment(config.env)) as environment:
        if not resumed:
            check_problems(environment, config.env, SPLITS)
        if config.eval.best_by == AUTO:
            config = load_config(config, {"eval.best_by": environment.spec.measure})
        _check_validation(config, environment)
        config = with_frozen_roles(config, environment.roles, environment.spec.frozen_roles)
        team_spec = _checked_team(config, environment, resumed)
        turns_out_a_game = _turns_out_a_game(config, environment)
        picked_since = ""
        if config.algorithm.name == AUTO:
            is_game = turns_out_a_game or bool(config.algorithm.game)
            name, picked_since = pick_method(config, environment.rewards_each_reply, is_game)
            config = load_config(config, {"algorithm.name": name})  # the name that the run stores
            algorithm = _checked_algorithm(config)
            team_spec = replace(team_spec, config=config)
        _check_group(algorithm, team_spec)
        if turns_out_a_game:
            algorithm.treat_as_game()
            # Learners in other processes read the team's copy. The run stores what it was given.
            team_spec = replace(team_spec, config=load_config(config, {"algorithm.game": True}))
        _check_machine(team_spec, for_here)
        with open_recipes(team_spec) as recipes:
            _check_dynamic_sampling(algorithm, recipes)
            yield RunSpec(config, environment, algorithm, team_spec, recipes, picked_since)


def _checked_algorithm(config: Config) -> Algorithm:
    algorithm = choose_algorithm(config.algorithm)
    _ = algorithm.estimator  # a user's class is made now, so that its errors come early
    return algorithm


def _check_group(algorithm: Algorithm, team_spec: TeamSpec) -> None:
    """Refuses groups of one reply, unless no role learns from a comparison of rewards."""
    settings, roles = algorithm.settings, team_spec.config.roles
    trained = [role for role, policy in team_spec.roles.items() if policy.trained]
    only_taught = all(role in roles and roles[role].teachers_share == 1 for role in trained)
    if settings.group_size == 1 and algorithm.method.needs_group and not only_taught:
        raise InputError(f"algorithm.group_size: {settings.name} compares replies, so give 2 or more.")


def _check_validation(config: Config, environment: Environment) -> None:
    role_of = {agent: environment.role(agent) for agent in environment.agents}
    check_best_by(config.eval, role_of)
    if config.eval.every:
        check_sampling(config.eval)
        evaluation_seeds(environment, config.eval, "validation")


def _checked_team(config: Config, environment: Environment, resumed: bool) -> TeamSpec:
    policies = assign_policies(config, environment.roles)
    trained = [policy for policy in distinct(policies) if policy.trained]
    if not trained:
        raise InputError("policies: every role is frozen. Give at least one a policy name.")
    check_placement(config, len(trained))
    team_spec = TeamSpec.load(config, policies | extra_policies(config, policies))
    team_spec = team_spec.taught_by(assign_teachers(config, policies))
    check_effects(team_spec, resumed)
    run_sync(check_first_prompts(team_spec, environment, "train"))
    if config.eval.every:
        run_sync(check_first_prompts(team_spec, environment, "validation"))
    return team_spec


def _turns_out_a_game(config: Config, environment: Environment) -> bool:
    """Whether stand-in replies show that the agents are opponents, where `config` does not say."""
    if config.algorithm.game is not None or len(environment.agents) < 2:
        return False
    return run_sync(probe(config, environment)).is_game


def _check_machine(team_spec: TeamSpec, for_here: bool) -> None:
    """Checks that the trackers, the sampler and the models have their libraries and devices."""
    # These import torch, which is slow, so the other checks come first.
    from marl_llm.model.loading import check_models
    from marl_llm.sampling.backends import check_sampler

    try:
        check_models(team_spec)
        check_sampler(team_spec)
        find_trackers(team_spec.config.trackers)
    except NotOnThisMachine as error:
        if for_here:
            raise
        log.warning("It would not run on this machine. %s", error)


def _check_dynamic_sampling(algorithm: Algorithm, recipes: RecipeSet) -> None:
    """Refuses a recipe that changes a step's problems, since refills would bypass it."""
    changing = recipes.changing_problems()
    if algorithm.settings.dynamic_sampling and changing:
        raise InputError(
            f"recipes.{changing[0]} decides how a step's problems are played, and so does dynamic "
            "sampling. Leave the recipe out, or set algorithm.dynamic_sampling=false."
        )
