"""A team's models and its sampler in this process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from marl_llm.config.schema import EvalSettings
from marl_llm.env.game import Environment
from marl_llm.model.hardware import learner_device, shares_weights
from marl_llm.model.pool import ModelPool
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout.runner import LocalRolloutRunner, Player, RolloutRequest
from marl_llm.sampling.backends import backend_of, open_sampler
from marl_llm.types import Episode, Split
from marl_llm.utils.aio import run_sync


class LocalRuntime:
    """Loads a team's models and starts its sampler. With `overlap`, that may run during an update."""

    def __init__(self, team_spec: TeamSpec, overlap: bool = False) -> None:
        config = team_spec.config
        backend = backend_of(config)
        backend.check(team_spec)
        device = learner_device(config)
        shared = shares_weights(config)
        self.team_spec = team_spec
        self.pool = ModelPool(team_spec, device, overlap=overlap and shared)
        self.sampler = open_sampler(team_spec, self.pool)
        # On a CPU, a fixed order of requests makes a run repeatable. An approximate back end needs
        # that on any device, since its replies depend on what it has read before.
        repeatable = shared and device.type == "cpu" and not overlap
        self._in_order = repeatable or not backend.exact
        self.publish(0)

    def publish(self, version: int) -> None:
        """Gives the sampler every policy's current weights, numbered `version`."""
        for policy, weights in self.pool.adapters().items():
            self.sampler.publish(policy, weights, version)

    def runner(self, environment: Environment) -> LocalRolloutRunner:
        """Returns a runner that plays `environment` with this team."""
        return LocalRolloutRunner(self.team_spec, environment, self.sampler, self._in_order)

    def play(
        self,
        environment: Environment,
        seeds: Sequence[int],
        split: Split,
        settings: EvalSettings,
        on_episode: Callable[[], object] = lambda: None,
        seats: Mapping[str, Player] | None = None,
    ) -> list[Episode]:
        """Plays the problems that `seeds` pick from `split`, as an evaluation with `settings`.

        `seats` names the agents that are played by others than their roles' own policies.
        """
        request = RolloutRequest.evaluation(seeds, split, settings)
        request = replace(request, seats={index: seats or {} for index, _ in request.problems})
        try:
            return run_sync(self.runner(environment).play(request, on_episode))
        finally:
            self.sampler.release()
