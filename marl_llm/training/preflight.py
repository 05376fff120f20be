"""Everything about a run that can be settled, and refused, before weights are loaded."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from marl_llm.algorithms import Algorithm, choose_algorithm, dynamic_sampling
from marl_llm.cluster.layout import check_placement
from marl_llm.config.limits import check_limits
from marl_llm.config.loading import dump_config, load_config
from marl_llm.config.schema import Config
from marl_llm.env.game import Environment
from marl_llm.env.isolation.environment import start_environment
from marl_llm.env.problem_check import check_problems
from marl_llm.env.splits import SPLITS
from marl_llm.errors import InputError, NotOnThisMachine
from marl_llm.monitoring.trackers import find_trackers
from marl_llm.policies.opponents import spare_policies
from marl_llm.policies.policy import assign_policies, distinct
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout import strategies
from marl_llm.training.first_prompts import check_first_prompts, probe
from marl_llm.training.idle_settings import check_effects
from marl_llm.training.validation import check_best_by, check_sampling, evaluation_seeds
from marl_llm.utils.aio import run_sync

if TYPE_CHECKING:
    from marl_llm.recipes.base import Recipe

log = logging.getLogger("marl_llm")


@dataclass(frozen=True)
class RunSpec:
    """A run that has passed `preflight`: all of it that needs no weights."""

    config: Config
    environment: Environment
    algorithm: Algorithm
    team_spec: TeamSpec
    recipes: Mapping[str, "Recipe"]  # by name, in the order in which they act

    def summary(self) -> str:
        """Describes the method and the policies in one line, for the log."""
        settings = self.algorithm.settings
        method = f"{settings.name} with K={settings.group_size}"
        if self.algorithm.strategy is strategies.branching:
            method += f", lookahead: {strategies.lookahead(settings, self.environment.rewards_each_reply)}"
        if self.algorithm.strategy is strategies.joint:
            turns = strategies.branched_turns(settings)
            method += f", which branches and so trains in the first {turns} turns"
        if settings.game:
            method += f" for a game ({_game_defaults(self.algorithm)})"
        if settings.dynamic_sampling:
            method += f", dynamic sampling with up to {settings.max_refills} refills"
        if warm := self.config.supervised.steps:
            only = ", which is all that train.steps allows" if warm >= self.config.train.steps else ""
            method += f", after {warm} supervised steps{only}"
        roles = ", ".join(f"{role} -> {policy.name}" for role, policy in self.team_spec.roles.items())
        return f"{method}; policies: {roles}"


@contextlib.contextmanager
def preflight(config: Config, for_here: bool = True, resumed: bool = False) -> Iterator[RunSpec]:
    """Checks `config` as far as possible without weights. The environment is open within the block.

    Unless the run is `for_here`, a library or a GPU that this machine lacks is only warned of. The
    problems of a run that is `resumed` were accepted when it began.
    """
    dump_config(config)  # refuses what a run could not store
    if not resumed:
        check_limits(config)
    if config.kvcomm:
        raise InputError(
            "kvcomm: it is approximate, so the learner would score other log-probs than were sampled. Leave "
            "it out of training, and give it to eval, serve or load_team, or under a sweep's `test`."
        )
    algorithm = _checked_algorithm(config)
    with contextlib.closing(start_environment(config.env)) as environment:
        if not resumed:
            check_problems(environment, config.env, SPLITS)
        team_spec = _checked_team(config, environment, resumed)
        if (
            config.algorithm.game is None
            and environment.agents[1:]
            and run_sync(probe(config, environment)).is_game
        ):
            # Only the team's copy, so that the run stores what it was given.
            team_spec = replace(team_spec, config=load_config(config, {"algorithm.game": True}))
            algorithm = choose_algorithm(team_spec.config.algorithm)

        # These import torch, which is slow, so the checks above come first.
        from marl_llm.learning.losses import choose_loss
        from marl_llm.model.loading import check_libraries
        from marl_llm.recipes.context import RecipeContext
        from marl_llm.recipes.registry import build_recipes
        from marl_llm.sampling.factory import check_sampler

        choose_loss(config.algorithm)
        try:
            find_trackers(config.trackers)
            check_sampler(team_spec)
            for info in team_spec.models.values():
                check_libraries(info)
        except NotOnThisMachine as error:
            if for_here:
                raise
            log.warning("It would not run on this machine. %s", error)
        with contextlib.closing(RecipeContext(team_spec)) as context:
            yield RunSpec(config, environment, algorithm, team_spec, build_recipes(context))


def _game_defaults(algorithm: Algorithm) -> str:
    parts = ["each agent has its own payoff"]
    if algorithm.strategy is strategies.branching:
        parts.append("play goes on from a random reply and not the best")
    if algorithm.critic:
        parts.append("the critic has a value for each role")
    elif not algorithm.settings.divide_by_std:
        parts.append("advantages are not divided by their deviation")
    return ", ".join(parts)


def _checked_algorithm(config: Config) -> Algorithm:
    algorithm = choose_algorithm(config.algorithm)
    needs_no_group = algorithm.critic or algorithm.running_baseline or config.algorithm.advantage
    if config.algorithm.group_size == 1 and not needs_no_group:
        raise InputError(
            f"algorithm.group_size: {config.algorithm.name} compares replies, so give 2 or more."
        )
    if algorithm.settings.dynamic_sampling:
        dynamic_sampling.check_recipes(config)
    return algorithm


def _checked_team(config: Config, environment: Environment, resumed: bool) -> TeamSpec:
    if config.eval.every:
        check_sampling(config.eval)
        check_best_by(config.eval, {agent: environment.role(agent) for agent in environment.agents})
        evaluation_seeds(environment, config.eval, "validation")
    policies = assign_policies(config, environment.roles)
    if not any(policy.trained for policy in policies.values()):
        raise InputError("policies: every role is frozen. Give at least one a policy name.")
    check_placement(config, sum(policy.trained for policy in distinct(policies)))
    team_spec = TeamSpec.load(config, policies | spare_policies(config, policies))
    check_effects(team_spec, resumed)
    for info in team_spec.models.values():
        if info.quantized and config.train.ranks > 1:
            raise InputError(
                f"train.shards: '{info.name}' is quantised to {info.quantized}, and cannot be sharded. "
                "Take the model that is not quantised, or use ray.data_parallel."
            )
    run_sync(check_first_prompts(team_spec, environment, "train"))
    if config.eval.every:
        run_sync(check_first_prompts(team_spec, environment, "validation"))
    return team_spec
