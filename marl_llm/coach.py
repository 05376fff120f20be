"""Whoever learns from the trainer's episodes: this process, or learners on a cluster."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from marl_llm.algorithms import choose_algorithm
from marl_llm.importing import import_callable
from marl_llm.learning.critic import Critic, GroupCredit
from marl_llm.learning.gradient import Objective
from marl_llm.learning.learner import Learner
from marl_llm.learning.losses import clipped_loss
from marl_llm.learning.peers import ALONE, Peers
from marl_llm.model.backbone import Adapter
from marl_llm.runs.folder import Adapters
from marl_llm.seeding import derive_seed
from marl_llm.types import Episode
from marl_llm.weights import Weights, reference_of


class Coach(Protocol):
    def assign(self, episodes: list[Episode]) -> dict[str, float]:
        """Gives the episodes their advantages."""

    def update(self, episodes: Sequence[Episode], step: int) -> dict[str, float]: ...

    def adapters(self) -> Mapping[str, Adapter]:
        """Each policy's weights, to publish."""

    def adapter_files(self) -> Adapters: ...

    def state(self) -> dict[str, Tensor]:
        """All that a resume needs."""

    def restore(self, state: Mapping[str, Tensor]) -> None: ...

    def hardware(self) -> dict[str, Any]: ...


class LocalCoach:
    def __init__(
        self,
        weights: Weights,
        trained: Sequence[str],
        own: Collection[str] | None = None,
        peers: Peers = ALONE,
        with_critic: bool = True,
    ) -> None:
        """`trained` names all the run's trained policies.

        One of several coaches looks after its `own` policies with its `peers`, and only one has the critic.
        """
        self.weights, config = weights, weights.cast.config
        self._own = [policy for policy in weights.policies if own is None or policy.name in own]
        algorithm = choose_algorithm(config.algorithm)
        settings = algorithm.settings
        loss = import_callable(settings.loss, "algorithm.loss") if settings.loss else clipped_loss
        exact = config.sampling.backend == "torch" and not config.train.max_staleness
        objectives = [
            Objective(
                weights.scorers[policy.name], policy.name, reference_of(policy), settings, loss, exact, peers
            )
            for policy in self._own
            if policy.trained
        ]
        self._credit = GroupCredit(algorithm)
        if algorithm.critic and with_critic:
            self._credit = Critic(
                algorithm, weights.scorers, config.train, derive_seed(config.seed, "critic")
            )
        idle_steps = settings.critic.warmup_steps if algorithm.critic else 0
        self._learner = Learner(objectives, trained, settings, config.train, config.seed, idle_steps)

    def assign(self, episodes: list[Episode]) -> dict[str, float]:
        return self._credit.assign(episodes)

    def update(self, episodes: Sequence[Episode], step: int) -> dict[str, float]:
        return self._learner.update(episodes, step)

    def adapters(self) -> Mapping[str, Adapter]:
        live = self.weights.adapters()
        return {policy.name: live[policy.name] for policy in self._own}

    def adapter_files(self) -> Adapters:
        names = [policy.name for policy in self._own if policy.has_adapter]
        return {name: self.weights.scorers[name].backbone.adapter_files(name) for name in names}

    def state(self) -> dict[str, Tensor]:
        return self._learner.state() | self._credit.state()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._learner.restore(state)
        self._credit.restore(state)

    def hardware(self) -> dict[str, Any]:
        return self.weights.hardware()
