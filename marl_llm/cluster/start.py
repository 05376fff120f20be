"""Starts a run's sampler and learners: in this process, in child processes, or on Ray."""

from contextlib import ExitStack, closing

from marl_llm.cluster.learners import learners_here
from marl_llm.cluster.rank import start_ranks
from marl_llm.env.game import Environment
from marl_llm.learning.learner import LearnerGroup
from marl_llm.model.hardware import learner_device, samples_with_learners_weights
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout.runner import LocalRolloutRunner, RolloutRunner
from marl_llm.sampling.backends import open_sampler
from marl_llm.sampling.runtime import LocalRuntime

Workers = tuple[RolloutRunner, LearnerGroup]


def start_workers(team_spec: TeamSpec, environment: Environment, resources: ExitStack) -> Workers:
    """Returns the rollout runner and the learners of a run. Closing `resources` ends them.

    The runner's sampler has every policy's first weights, as version 0.
    """
    config = team_spec.config
    if config.ray.in_use:
        from marl_llm.cluster.launch import launch  # imports Ray, which is an extra

        return launch(team_spec, resources)
    if config.train.ranks > 1:
        return _start_sharded(team_spec, environment, resources)
    runtime = LocalRuntime(team_spec, overlap=config.train.max_staleness > 0)
    resources.callback(runtime.sampler.close)
    return runtime.runner(environment), learners_here(runtime.pool)


def _start_sharded(team_spec: TeamSpec, environment: Environment, resources: ExitStack) -> Workers:
    """The learner's ranks are child processes, and the sampler stays in this one."""
    learners = start_ranks(team_spec, resources)
    sampler = resources.enter_context(closing(open_sampler(team_spec)))
    for policy, weights in learners.adapters().items():
        sampler.publish(policy, weights, 0)
    config = team_spec.config
    repeatable = samples_with_learners_weights(config) and learner_device(config).type == "cpu"
    return LocalRolloutRunner(team_spec, environment, sampler, repeatable), learners
