"""The trainer's interface to the learners, and its implementation in one process."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from marl_llm.algorithms import choose_algorithm
from marl_llm.learning.critic import Critic, GroupBaseline, RoleBaseline
from marl_llm.learning.data_parallel import SINGLE_LEARNER, DataParallelGroup
from marl_llm.learning.gradient import Objective
from marl_llm.learning.learner import Learner
from marl_llm.learning.losses import choose_loss
from marl_llm.learning.passes import forward_each
from marl_llm.learning.sparsity import load_mask
from marl_llm.model.backbone import PolicyWeights
from marl_llm.model.hardware import keep_freed_memory, keeps_forward_passes, samples_with_learners_weights
from marl_llm.model.plain import Scorer
from marl_llm.model.pool import ModelPool, reference_of
from marl_llm.model.trie import ScoredSequence
from marl_llm.runs.folder import Adapters
from marl_llm.types import Episode, SftBatch, SftExample, TrainBatch


class LearnerGroup(Protocol):
    """All the learners of a run. `LocalLearnerGroup` runs here, and `RemoteLearnerGroup` elsewhere."""

    def compute_advantages(self, episodes: list[Episode]) -> dict[str, float]:
        """Stores an advantage on the candidates of `episodes`, and returns a critic's metrics."""

    def update(self, batch: TrainBatch, step: int) -> dict[str, float]:
        """Makes the policy-gradient updates of `step` on `batch`, and returns their metrics."""

    def sft_step(self, sft: SftBatch, lr: float | None) -> dict[str, float]:
        """Makes a supervised update with separate optimizers. Without `lr`, each policy takes its own."""

    def logprobs(self, examples: Sequence[SftExample]) -> list[float]:
        """Returns each example's summed log-prob under its policy's current weights."""

    def embed(self, examples: Sequence[SftExample]) -> np.ndarray:
        """Returns the base model's hidden state before each example's only loss position."""

    def adapters(self) -> Mapping[str, PolicyWeights]:
        """Returns each policy's weights, to publish to the samplers."""

    def adapter_files(self) -> Adapters:
        """Returns each policy's weights as the files that a run stores."""

    def state(self) -> dict[str, Tensor]:
        """Returns all the tensors that a resume needs: weights, optimizer moments and any critic."""

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Loads what `state` returned."""

    def hardware(self) -> dict[str, Any]:
        """Describes the device, the dtype and the threads, for `run.json`."""


class LocalLearnerGroup:
    """A `LearnerGroup` in this process. Each rank of a `RemoteLearnerGroup` has one too.

    Args:
        pool: the loaded models.
        trained: all the run's trained policies.
        own: the policies that this process holds; by default all.
        data_parallel: this process's rank among those that train the same policies.
        with_critic: this process holds the critic, if the algorithm has one. On Ray only one group does.
    """

    def __init__(
        self,
        pool: ModelPool,
        trained: Sequence[str],
        own: Collection[str] | None = None,
        data_parallel: DataParallelGroup = SINGLE_LEARNER,
        with_critic: bool = True,
    ) -> None:
        self.pool = pool
        self._data_parallel = data_parallel
        config = pool.team_spec.config
        self._own = [policy for policy in pool.policies if own is None or policy.name in own]
        algorithm = choose_algorithm(config.algorithm)
        settings = algorithm.settings
        loss = choose_loss(settings)
        learning = [policy for policy in self._own if policy.trained]
        same_policy = samples_with_learners_weights(config)
        if pool.device.type == "cpu":
            keep_freed_memory()
        if keeps_forward_passes(config, pool.device):
            pool.keep_forward_passes()
        objectives = [
            Objective(
                pool.scorers[policy.name],
                policy.name,
                reference_of(policy),
                settings,
                loss,
                same_policy=same_policy,
                data_parallel=data_parallel,
                start=pool.starts[policy.name],
            )
            for policy in learning
        ]
        self._estimator = (RoleBaseline if algorithm.running_baseline else GroupBaseline)(algorithm)
        if algorithm.critic and with_critic:
            self._estimator = Critic(
                algorithm, pool.scorers, config, list(pool.team_spec.roles), data_parallel
            )
        idle_steps = config.supervised.steps + (settings.critic.warmup_steps if algorithm.critic else 0)
        sparse = config.recipes.sparse
        masks = {
            name: load_mask(
                sparse.mask, name, pool.scorers[name].backbone.trained_parameters(name), sparse.tolerance
            )
            for name in (policy.name for policy in learning if policy.full)
            if sparse and sparse.mask
        }
        rates = {policy.name: config.train.lr if policy.lr is None else policy.lr for policy in learning}
        self._learner = Learner(objectives, trained, config, idle_steps, masks, rates)

    def compute_advantages(self, episodes: list[Episode]) -> dict[str, float]:
        return self._estimator.compute_advantages(episodes)

    def update(self, batch: TrainBatch, step: int) -> dict[str, float]:
        return self._learner.update(batch, step)

    def sft_step(self, sft: SftBatch, lr: float | None) -> dict[str, float]:
        return self._learner.sft_step(sft, lr)

    def logprobs(self, examples: Sequence[SftExample]) -> list[float]:
        parts = self._forward(examples, lambda scorer, policy, batch: scorer.score(policy, batch).logprobs)
        return [part.sum().item() for part in parts]

    def embed(self, examples: Sequence[SftExample]) -> np.ndarray:
        states = self._forward(examples, lambda scorer, _, batch: scorer.features(batch))
        return torch.cat(states).float().cpu().numpy()

    def adapters(self) -> Mapping[str, PolicyWeights]:
        live = self.pool.adapters()
        return {policy.name: live[policy.name] for policy in self._own}

    def adapter_files(self) -> Adapters:
        names = [policy.name for policy in self._own if policy.has_adapter and not policy.spare]
        return {name: self.pool.scorers[name].backbone.adapter_files(name) for name in names}

    def state(self) -> dict[str, Tensor]:
        return self._learner.state() | self._estimator.state()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._learner.restore(state)
        self._estimator.restore(state)

    def hardware(self) -> dict[str, Any]:
        return self.pool.hardware()

    def _forward(
        self, examples: Sequence[SftExample], forward: Callable[[Scorer, str, list[ScoredSequence]], Tensor]
    ) -> list[Tensor]:
        """Returns the output of `forward` for each of `examples`, which may belong to several policies."""
        found: dict[SftExample, Tensor] = {}
        for policy in dict.fromkeys(example.policy for example in examples):
            scorer = self.pool.scorers[policy]
            sequences = {e: ScoredSequence(e.ids, e.loss_positions) for e in examples if e.policy == policy}
            found |= forward_each(scorer, sequences, partial(forward, scorer, policy), self._data_parallel)
        return [found[example] for example in examples]
