"""A team's models and its sampler in this process. `cluster/launch.py` starts the same parts on Ray."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from marl_llm.cluster.rank import start_ranks
from marl_llm.config.schema import EvalSettings
from marl_llm.env.game import Environment
from marl_llm.learning.group import LearnerGroup
from marl_llm.model.hardware import learner_device, samples_with_learners_weights
from marl_llm.model.pool import ModelPool
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout.runner import LocalRolloutRunner, Player, RolloutRequest
from marl_llm.sampling.factory import open_sampler, shares_weights
from marl_llm.sampling.kvcomm.reuse import Reuse
from marl_llm.sampling.kvcomm.sampler import KvcommSampler, check_kvcomm
from marl_llm.types import Episode, Split
from marl_llm.utils.aio import run_sync


class LocalRuntime:
    """Loads a team's models and starts its sampler.

    Args:
        team_spec: the team.
        overlap: the sampler may run while the learner updates the weights.
    """

    def __init__(self, team_spec: TeamSpec, overlap: bool = False) -> None:
        check_kvcomm(team_spec)
        self.team_spec = team_spec
        device = learner_device(team_spec.config)
        shared = shares_weights(team_spec.config)
        self.pool = ModelPool(team_spec, device, overlap=overlap and shared)
        self._repeatable = shared and device.type == "cpu" and not overlap
        self.sampler = open_sampler(team_spec, self.pool)
        self.publish(0)

    def publish(self, version: int) -> None:
        """Gives the sampler every policy's current weights, numbered `version`."""
        for policy, adapter in self.pool.adapters().items():
            self.sampler.publish(policy, adapter, version)

    def reuse(self) -> Reuse | None:
        """Returns what KVCOMM reused since the last call; None if it is off."""
        return self.sampler.reuse() if isinstance(self.sampler, KvcommSampler) else None

    def runner(self, environment: Environment) -> LocalRolloutRunner:
        """Returns a runner that plays `environment` with this team."""
        # KVCOMM's replies depend on the order of requests, on any device.
        in_order = self._repeatable or self.team_spec.config.kvcomm is not None
        return LocalRolloutRunner(self.team_spec, environment, self.sampler, in_order)

    def play(
        self,
        environment: Environment,
        seeds: Sequence[int],
        split: Split,
        settings: EvalSettings,
        on_episode: Callable[[], object] = lambda: None,
        seats: Mapping[str, Player] | None = None,
    ) -> list[Episode]:
        """Plays the problems that `seeds` pick from `split` as an evaluation with these `settings`.

        `seats` names the agents that are played by others than their roles' own policies.
        """
        request = RolloutRequest.evaluation(seeds, split, settings)
        request = replace(request, seats={index: seats or {} for index, _ in request.problems})
        try:
            return run_sync(self.runner(environment).play(request, on_episode))
        finally:
            self.sampler.release()


def launch_sharded(
    team_spec: TeamSpec, environment: Environment, resources: ExitStack
) -> tuple[LocalRolloutRunner, LearnerGroup]:
    """Starts a sharded learner's ranks, and the sampler in this process. Closing `resources` ends them."""
    learners = start_ranks(team_spec, resources)
    sampler = resources.enter_context(closing(open_sampler(team_spec)))
    for policy, adapter in learners.adapters().items():
        sampler.publish(policy, adapter, 0)
    config = team_spec.config
    repeatable = samples_with_learners_weights(config) and learner_device(config).type == "cpu"
    return LocalRolloutRunner(team_spec, environment, sampler, repeatable), learners
