"""The learners: each policy's epochs and mini-batches over a step's rows, and their metrics."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from marl_llm.algorithms import Algorithm, CriticHost, Metrics
from marl_llm.config.schema import TrainSettings
from marl_llm.errors import InputError
from marl_llm.learning.batch import (
    SINGLE_LEARNER,
    DataParallelGroup,
    TrainSample,
    forward_each,
    minibatches,
    rows_by_policy,
)
from marl_llm.learning.critic import Critic
from marl_llm.learning.gradient import LossStats, Objective, UpdateGate, not_finite
from marl_llm.learning.optimizer import Optimizer, lr_factor
from marl_llm.learning.teaching import Teacher
from marl_llm.model.backbone import PolicyWeights
from marl_llm.model.hardware import samples_with_learners_weights
from marl_llm.model.plain import Scorer
from marl_llm.model.pool import ModelPool, reference_of
from marl_llm.model.trie import ScoredSequence
from marl_llm.runs.folder import Adapters
from marl_llm.types import Move, SftBatch, SftExample, TrainBatch
from marl_llm.utils.seeding import derive_seed


class LearnerGroup(CriticHost, Protocol):
    """All the learners of a run, in this process or in others."""

    def update(self, batch: TrainBatch, step: int, spent: float = 0.0) -> Metrics:
        """Makes the updates of `step` on `batch`, and returns their metrics. See `lr_factor` for `spent`."""

    def sft_step(self, sft: SftBatch, lr: float | None) -> Metrics:
        """Makes one supervised update of each policy in `sft`, at `lr` or else its own rate."""

    def set_mask(self, policy: str, mask: Mapping[str, Tensor]) -> None:
        """Lets only the true entries of `mask` change. A weight that it lacks stays as it is."""

    def logprobs(self, examples: Sequence[SftExample]) -> list[float]:
        """Returns each example's summed log-prob under its policy's current weights."""

    def embed(self, examples: Sequence[SftExample]) -> np.ndarray:
        """Returns the base model's hidden state before each example's only loss position."""

    def adapters(self) -> Mapping[str, PolicyWeights]:
        """Returns each policy's weights, to publish to the samplers."""

    def adapter_files(self) -> Adapters:
        """Returns each policy's weights as the files that a run stores."""

    def state(self) -> dict[str, Tensor]:
        """Returns the tensors that a resume needs: weights, optimizer moments and any critic."""

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Loads what `state` returned."""

    def hardware(self) -> dict[str, Any]:
        """Describes the device, the dtype and the threads, for `run.json`."""


class _PolicyLearner:
    """What trains one policy."""

    def __init__(self, objective: Objective, train: TrainSettings, lr: float | None) -> None:
        parameters = objective.scorer.backbone.trained_parameters(objective.policy)
        self.objective = objective
        self.lr = train.lr if lr is None else lr  # before the schedule
        self.gate = UpdateGate(objective)
        momentum = objective.settings.momentum
        assert momentum is not None  # the algorithm has filled in its default
        self.optimizer = Optimizer(parameters, train, momentum=momentum)
        # A supervised gradient is of another size, and would spoil the first optimizer's moments.
        self.sft_optimizer = Optimizer(parameters, train)
        self.optimizer.reserve()


@dataclass
class _PolicyStep:
    """One policy's part of a training step."""

    learner: _PolicyLearner
    rows: list[TrainSample]
    sft_examples: list[SftExample]
    learns: bool  # if not, its rows are only compared with the sampler
    minibatches: list[list[TrainSample]] = field(default_factory=list)  # one for each update
    stats: list[LossStats] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)
    updates: int = 0  # that were applied
    teacher_tokens: int = 0  # that its teachers computed


class LocalLearnerGroup:
    """A `LearnerGroup` in this process. Each rank of a `RemoteLearnerGroup` has one too.

    Args:
        pool: the loaded models.
        trained: all the run's trained policies, those of other processes too.
        held: the policies that this process holds; by default all.
        data_parallel: this process's rank among those that train the same policies.
        with_critic: this process holds the critic, if there is one. On Ray only one group does.
        algorithm: gives the loss and its settings.
    """

    def __init__(
        self,
        pool: ModelPool,
        trained: Sequence[str],
        held: Collection[str] | None = None,
        data_parallel: DataParallelGroup = SINGLE_LEARNER,
        with_critic: bool = True,
        *,
        algorithm: Algorithm,
    ) -> None:
        self.pool = pool
        self._config = config = pool.team_spec.config
        self._settings = algorithm.settings
        self._trained = list(trained)
        self._held = [policy for policy in pool.policies if held is None or policy.name in held]
        self._saved = [policy.name for policy in self._held if policy.has_adapter and not policy.added_by]
        self._data_parallel = data_parallel
        self._idle_steps = config.supervised.steps  # the first ones, with no policy gradient

        self._critic = None
        if algorithm.critic:
            self._idle_steps += self._settings.critic.warmup_steps
            if with_critic:
                roles = list(pool.team_spec.roles)
                self._critic = Critic(algorithm, pool.scorers, config, roles, data_parallel)

        self._teachers = {
            role: Teacher(scorer, pool.team_spec.teachers[role].name, config.roles[role].teachers_share)
            for role, scorer in pool.teachers.items()
        }
        self._learners: dict[str, _PolicyLearner] = {}
        for policy in self._held:
            if policy.trained:
                objective = Objective(
                    pool.scorers[policy.name],
                    policy.name,
                    reference_of(policy),
                    algorithm.settings,
                    algorithm.loss,
                    same_policy=samples_with_learners_weights(config),
                    data_parallel=data_parallel,
                    start=pool.starts[policy.name],
                )
                self._learners[policy.name] = _PolicyLearner(objective, config.train, policy.lr)

    def update(self, batch: TrainBatch, step: int, spent: float = 0.0) -> Metrics:
        factor = lr_factor(self._config.train, step, spent)
        parts = self._plan(batch, step)
        for number in range(self._settings.epochs * self._settings.minibatches):
            # Every gradient is checked before any adapter moves.
            applies = [self._compute_gradient(part, number, batch.sft) for part in parts.values()]
            for part, is_applied in zip(parts.values(), applies, strict=True):
                if is_applied:
                    part.learner.optimizer.step(factor * part.learner.lr)
                    part.updates += 1
                else:
                    part.learner.optimizer.discard()

        metrics = {"train/lr": factor * self._config.train.lr}
        for policy, part in parts.items():
            metrics[f"policy/{policy}/lr"] = factor * part.learner.lr
            metrics |= self._metrics(policy, part)
        gap_names = [f"policy/{policy}/logprob_gap" for policy in parts]
        gaps = [metrics[name] for name in gap_names if name in metrics]
        if gaps:
            metrics["logprob_gap"] = max(gaps)
        return metrics

    def learning(self, step: int) -> list[str]:
        """Returns the policies that `step` updates. With `update_interval` they take turns."""
        if step <= self._idle_steps:
            return []
        if not self._settings.update_interval:
            return self._trained
        turn = (step - 1) // self._settings.update_interval
        return [self._trained[turn % len(self._trained)]]

    def sft_step(self, sft: SftBatch, lr: float | None) -> Metrics:
        metrics = {}
        by_policy = self._examples_by_policy(sft)
        for policy, examples in by_policy.items():
            learner = self._learners[policy]
            stats = learner.objective.backward([], sft=replace(sft, examples=examples))
            _clip_gradient(learner.sft_optimizer, policy)
            metrics[f"policy/{policy}/supervised_loss"] = stats.sft_loss
            metrics[f"policy/{policy}/supervised_tokens_computed"] = stats.computed
        for policy in by_policy:  # only once every gradient is checked
            learner = self._learners[policy]
            learner.sft_optimizer.step(lr or learner.lr)
        return metrics

    def critic_values(self, moves: Sequence[Move]) -> list[list[float]]:
        assert self._critic is not None
        return self._critic.values(moves)

    def fit_critic(self, advantages: Sequence[list[float] | None]) -> Metrics:
        assert self._critic is not None
        return self._critic.fit(advantages)

    def set_mask(self, policy: str, mask: Mapping[str, Tensor]) -> None:
        learner = self._learners[policy]
        weights = learner.optimizer.parameters
        for name, entries in mask.items():
            if name not in weights or entries.shape != weights[name].shape:
                raise InputError(f"Bad mask: the model has no weight '{name}' of {list(entries.shape)}.")
        whole = {name: torch.zeros_like(weights[name], dtype=torch.bool) for name in weights}
        for name, entries in mask.items():
            whole[name].copy_(entries)
        learner.optimizer.mask = learner.sft_optimizer.mask = whole

    def logprobs(self, examples: Sequence[SftExample]) -> list[float]:
        def score(scorer: Scorer, policy: str, batch: list[ScoredSequence]) -> Tensor:
            return scorer.score(policy, batch).logprobs

        return [logprobs.sum().item() for logprobs in self._forward(examples, score)]

    def embed(self, examples: Sequence[SftExample]) -> np.ndarray:
        states = self._forward(examples, lambda scorer, _, batch: scorer.features(batch))
        return torch.cat(states).float().cpu().numpy()

    def adapters(self) -> Mapping[str, PolicyWeights]:
        names = [policy.name for policy in self._held]
        return {name: self.pool.scorers[name].backbone.published(name) for name in names}

    def adapter_files(self) -> Adapters:
        return {name: self.pool.scorers[name].backbone.adapter_files(name) for name in self._saved}

    def state(self) -> dict[str, Tensor]:
        state = self._critic.state() if self._critic else {}
        for policy, learner in self._learners.items():
            state |= learner.optimizer.state(f"policy/{policy}")
            state |= learner.sft_optimizer.moments(f"supervised/{policy}")
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for policy, learner in self._learners.items():
            learner.optimizer.restore(f"policy/{policy}", state)
            learner.sft_optimizer.restore_moments(f"supervised/{policy}", state)
        if self._critic:
            self._critic.restore(state)

    def hardware(self) -> dict[str, Any]:
        return self.pool.hardware()

    def _plan(self, batch: TrainBatch, step: int) -> dict[str, _PolicyStep]:
        """Sorts `batch` by policy, and cuts each policy's rows into mini-batches."""
        rows = rows_by_policy(batch.episodes, batch.replayed)
        examples = self._examples_by_policy(batch.sft)
        parts = {}
        for policy in dict.fromkeys([*rows, *examples]):
            if policy in self._learners:
                learns = policy in self.learning(step)
                part = _PolicyStep(self._learners[policy], rows[policy], examples[policy], learns)
                if learns:
                    self._ask_teachers(part)
                part.minibatches = self._minibatches(part, step)
                parts[policy] = part
        return parts

    def _ask_teachers(self, part: _PolicyStep) -> None:
        for role, teacher in self._teachers.items():
            if rows := [row for row in part.rows if row.decision.role == role]:
                taught, computed = teacher.score(rows, self._data_parallel)
                part.rows = [taught.get(row, row) for row in part.rows]
                part.teacher_tokens += computed

    def _minibatches(self, part: _PolicyStep, step: int) -> list[list[TrainSample]]:
        """Returns the mini-batch of each of the step's updates, with its old log-probs."""
        objective, epochs = part.learner.objective, self._settings.epochs

        def split(epoch: int) -> list[list[TrainSample]]:
            seed = derive_seed(self._config.seed, "minibatches", step, epoch)
            return minibatches(part.rows, self._settings.minibatches, seed)

        if objective.trusts_sampler:
            return [minibatch for epoch in range(epochs) for minibatch in split(epoch)]
        # Old log-probs are rounded as their mini-batch rounds them, so all epochs keep one split.
        one_epoch = [objective.with_old_logprobs(rows, part.learns) for rows in split(0)]
        part.learner.gate.measure_rounding([row for rows in one_epoch for row in rows])
        return one_epoch * epochs

    def _compute_gradient(self, part: _PolicyStep, number: int, sft: SftBatch) -> bool:
        """Leaves the clipped gradient of an update on the weights. Returns whether to apply it."""
        count = self._settings.minibatches
        rows = part.minibatches[number]
        examples = part.sft_examples[number % count :: count]
        if not (rows or examples):
            return False
        learner = part.learner
        stats = learner.objective.backward(rows, part.learns, replace(sft, examples=examples))
        part.stats.append(stats)
        part.gradient_norms.append(_clip_gradient(learner.optimizer, learner.objective.policy))
        return stats.has_gradient and learner.gate.is_open(stats)

    def _examples_by_policy(self, sft: SftBatch) -> dict[str, list[SftExample]]:
        examples = defaultdict(list)
        for example in sft.examples:
            if example.policy in self._learners:
                examples[example.policy].append(example)
        return examples

    def _forward(
        self, examples: Sequence[SftExample], forward: Callable[[Scorer, str, list[ScoredSequence]], Tensor]
    ) -> list[Tensor]:
        """Returns the output of `forward` for each of `examples`, of whichever policy."""
        outputs: dict[SftExample, Tensor] = {}
        for policy in dict.fromkeys(example.policy for example in examples):
            scorer = self.pool.scorers[policy]
            sequences = {
                example: ScoredSequence(example.ids, example.loss_positions)
                for example in examples
                if example.policy == policy
            }
            with_policy = partial(forward, scorer, policy)
            outputs |= forward_each(scorer, sequences, with_policy, self._data_parallel)
        return [outputs[example] for example in examples]

    def _metrics(self, policy: str, part: _PolicyStep) -> Metrics:
        """Returns the metrics of one policy and of its roles."""
        metrics: Metrics = {}
        of_policy: Metrics = {"grad_norm": fmean(part.gradient_norms), "updates": part.updates}
        possible = len([stats for stats in part.stats if stats.has_gradient])
        if possible and self._settings.max_update_kl is not None:
            of_policy["skipped_updates"] = 1 - part.updates / possible
        if part.teacher_tokens:
            of_policy["teacher_tokens_computed"] = part.teacher_tokens
        if part.sft_examples:
            of_policy["hint_loss"] = fmean(stats.sft_loss for stats in part.stats)
        if part.rows:
            roles = list(dict.fromkeys(row.decision.role for row in part.rows))
            for role in roles:
                metrics |= _under(f"role/{role}", self._loss_metrics([role], part.stats))
            tokens = sum(len(row.sequence.inputs) for row in part.rows)
            of_policy |= self._loss_metrics(roles, part.stats) | {
                "learner_tokens_computed": sum(stats.computed for stats in part.stats),
                "learner_tokens_reused": sum(stats.reused for stats in part.stats),
                "learner_tokens_represented": self._settings.epochs * tokens,
            }
        return metrics | _under(f"policy/{policy}", of_policy)

    def _loss_metrics(self, roles: list[str], updates: list[LossStats]) -> Metrics:
        """Averages the statistics of `roles` over the step's `updates`."""

        def total(name: str) -> float:
            return sum(stats.sums[role][name] for stats in updates for role in roles)

        def in_first_update(name: str) -> float:
            return sum(updates[0].sums[role][name] for role in roles)

        metrics = {"loss": total("loss") / len(updates), "clip_fraction": total("clipped") / total("tokens")}
        if self._settings.kl and total("scored"):
            metrics["kl"] = total("kl") / total("scored")
        if total("taught"):
            metrics["teacher_kl"] = total("teacher_kl") / total("taught")
        # After the first update, the learner should differ from the sampler.
        if in_first_update("fresh"):
            metrics["logprob_gap"] = in_first_update("gap") / in_first_update("fresh")
            metrics["importance_capped"] = in_first_update("capped") / in_first_update("scored")
        return metrics


def _under(scope: str, metrics: Metrics) -> Metrics:
    return {f"{scope}/{name}": value for name, value in metrics.items()}


def _clip_gradient(optimizer: Optimizer, policy: str) -> float:
    """Clips the gradient, and returns the norm that it had. One that is not finite is an error."""
    norm = optimizer.clip()
    if not math.isfinite(norm):
        raise not_finite("gradient", policy)
    return norm
