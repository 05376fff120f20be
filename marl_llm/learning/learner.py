"""The policy update: epochs and mini-batches over a step's rows, and their metrics."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from marl_llm.config.schema import Config
from marl_llm.learning.batch import TrainSample, minibatches, rows_by_policy, tokens_of
from marl_llm.learning.gradient import LossStats, Objective, not_finite
from marl_llm.learning.losses import kl_estimate, log_ratio
from marl_llm.learning.optimizer import Optimizer, lr_factor
from marl_llm.types import SftBatch, SftExample, TrainBatch
from marl_llm.utils.seeding import derive_seed

_REPLIES = 32  # on which rounding is measured
_STANDARD_ERRORS = 4


class UpdateGate:
    """Tells whether one policy's measured KL passes the limit by more than rounding explains.

    In bfloat16 the least change of the weights changes how every later layer rounds. A ratio that sums over
    a long reply makes a KL of that noise, which can be far above the limit.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._settings = objective.settings
        self._rounding = 0.0  # the KL that it causes
        self._replies = 1  # on which that was measured

    def measure_rounding(self, rows: Sequence[TrainSample]) -> None:
        """Measures the KL between the unmoved policy's old log-probs of `rows`, and others rounded anew."""
        backbone = self._objective.scorer.backbone
        sample = [row for row in rows if row.old_logprobs and not row.replayed][:_REPLIES]
        if self._settings.max_update_kl is None or backbone.is_exact or not sample:
            return
        with backbone.rounding_anew():
            found = self._objective.logprobs(sample)
        tokens = tokens_of(sample, torch.cat([found[row] for row in sample]))
        self._rounding = kl_estimate(log_ratio(tokens, self._settings)).mean().item()
        self._replies = len(sample)

    def is_open(self, stats: LossStats) -> bool:
        """Whether the mini-batch with these `stats` may be applied."""
        limit, tokens = self._settings.max_update_kl, stats.total("fresh")
        if limit is None or not tokens:
            return True
        # Each figure is a mean of squares, one for each reply, so its relative variance is 2 / replies.
        error = math.sqrt(2 / stats.total("replies") + 2 / self._replies)
        return stats.total("update_kl") / tokens <= limit + self._rounding * (1 + _STANDARD_ERRORS * error)


log = logging.getLogger("marl_llm")


class Learner:
    """Owns the optimizers of some policies, and updates those policies.

    Args:
        objectives: one for each policy that this learner trains.
        trained: all the run's trained policies, those of other learners too.
        config: the run's settings.
        idle_steps: the first steps, without a policy gradient: the warm start and a critic's warm-up.
        masks: for a policy with a sparsity mask, which entries of each weight may change.
        rates: each policy's learning rate, before the schedule.
    """

    def __init__(
        self,
        objectives: Sequence[Objective],
        trained: Sequence[str],
        config: Config,
        idle_steps: int,
        masks: Mapping[str, Mapping[str, Tensor]],
        rates: Mapping[str, float],
    ) -> None:
        self._objectives = {objective.policy: objective for objective in objectives}
        self._trained = list(trained)
        self._config = config
        self._rates = rates
        self._idle_steps = idle_steps
        self._gates = {objective.policy: UpdateGate(objective) for objective in objectives}
        self._has_warned = False
        parameters = {
            each.policy: each.scorer.backbone.trained_parameters(each.policy) for each in objectives
        }
        # A supervised gradient is of another size, and would spoil the other optimizer's moments.
        self._optimizers, self._sft_optimizers = (
            {policy: Optimizer(own, config.train, masks.get(policy)) for policy, own in parameters.items()}
            for _ in range(2)
        )
        for optimizer in self._optimizers.values():
            optimizer.reserve()

    def update(self, batch: TrainBatch, step: int) -> dict[str, float]:
        """Trains on the candidates of `batch` that have an advantage, and returns the metrics of `step`."""
        settings = self._config.algorithm
        factor = lr_factor(self._config.train, step)
        found = rows_by_policy(batch.episodes, batch.replayed)
        sft_examples = self._by_policy(batch.sft)
        rows = {
            policy: found.get(policy, []) for policy in (*found, *sft_examples) if policy in self._objectives
        }
        plans = {policy: self._plan(policy, rows[policy], step) for policy in rows}
        updates: Counter[str] = Counter()
        history: dict[str, list[LossStats]] = defaultdict(list)
        norms: dict[str, list[float]] = defaultdict(list)
        for update in range(settings.epochs * settings.minibatches):
            # Every gradient is checked before any adapter moves.
            ready = []
            for policy, plan in plans.items():
                minibatch = plan[update]
                examples = sft_examples.get(policy, [])[update % settings.minibatches :: settings.minibatches]
                if minibatch or examples:
                    sft = replace(batch.sft, examples=examples)
                    stats = self._objectives[policy].backward(minibatch, policy in self.learning(step), sft)
                    history[policy].append(stats)
                    norms[policy].append(_clip_gradient(self._optimizers[policy], policy))
                    if stats.has_gradient and self._gates[policy].is_open(stats):
                        ready.append(policy)
            for policy, optimizer in self._optimizers.items():
                optimizer.step(factor * self._rates[policy]) if policy in ready else optimizer.discard()
            updates.update(ready)

        metrics = {"train/lr": factor * self._config.train.lr}
        for policy in rows:
            metrics[f"policy/{policy}/lr"] = factor * self._rates[policy]
            metrics |= self._metrics(policy, rows[policy], history[policy]) if rows[policy] else {}
            metrics[f"policy/{policy}/grad_norm"] = fmean(norms[policy])
            metrics[f"policy/{policy}/updates"] = updates[policy]
            self._warn_if_mostly_skipped(policy, updates[policy], history[policy])
        for policy in sft_examples:
            metrics[f"policy/{policy}/hint_loss"] = fmean(stats.sft_loss for stats in history[policy])
        gaps = [gap for policy in rows if (gap := metrics.get(f"policy/{policy}/logprob_gap")) is not None]
        return metrics | ({"logprob_gap": max(gaps)} if gaps else {})

    def sft_step(self, sft: SftBatch, lr: float | None) -> dict[str, float]:
        """Makes one supervised update of each policy with examples in `sft`, at `lr` or its own rate."""
        metrics = {}
        own = self._by_policy(sft)
        for policy, examples in own.items():
            stats = self._objectives[policy].backward([], sft=replace(sft, examples=examples))
            _clip_gradient(self._sft_optimizers[policy], policy)
            metrics[f"policy/{policy}/supervised_loss"] = stats.sft_loss
        for policy in own:
            self._sft_optimizers[policy].step(lr or self._rates[policy])
        return metrics

    def learning(self, step: int) -> list[str]:
        """Returns the policies that `step` updates. With `algorithm.update_interval` they take turns."""
        if step <= self._idle_steps:
            return []
        interval = self._config.algorithm.update_interval
        return [self._trained[(step - 1) // interval % len(self._trained)]] if interval else self._trained

    def state(self) -> dict[str, Tensor]:
        """Returns the weights and the optimizers' moments, for a checkpoint."""
        states = (optimizer.state(f"policy/{policy}") for policy, optimizer in self._optimizers.items())
        moments = (each.moments(f"supervised/{policy}") for policy, each in self._sft_optimizers.items())
        return {name: tensor for state in (*states, *moments) for name, tensor in state.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Loads what `state` returned."""
        for policy, optimizer in self._optimizers.items():
            optimizer.restore(f"policy/{policy}", state)
            self._sft_optimizers[policy].restore_moments(f"supervised/{policy}", state)

    def _by_policy(self, sft: SftBatch) -> dict[str, list[SftExample]]:
        examples = defaultdict(list)
        for example in sft.examples:
            if example.policy in self._objectives:
                examples[example.policy].append(example)
        return examples

    def _plan(self, policy: str, rows: list[TrainSample], step: int) -> list[list[TrainSample]]:
        """The mini-batch of each of the step's updates, with its old log-probs."""
        objective, settings = self._objectives[policy], self._config.algorithm

        def split(epoch: int) -> list[list[TrainSample]]:
            seed = derive_seed(self._config.seed, "minibatches", step, epoch)
            return minibatches(rows, settings.minibatches, seed)

        if objective.trusts_sampler:
            return [minibatch for epoch in range(settings.epochs) for minibatch in split(epoch)]
        # Old log-probs are rounded as their own mini-batch rounds them, so every epoch keeps this split.
        epoch = [
            objective.with_old_logprobs(minibatch, policy in self.learning(step)) for minibatch in split(0)
        ]
        self._gates[policy].measure_rounding([row for minibatch in epoch for row in minibatch])
        return epoch * settings.epochs

    def _warn_if_mostly_skipped(self, policy: str, updates: int, history: list[LossStats]) -> None:
        possible = sum(stats.has_gradient for stats in history)
        if 2 * updates < possible and not self._has_warned:
            self._has_warned = True
            log.warning(
                "algorithm.max_update_kl skipped %d of the %d updates of '%s' in this step. "
                "If policy/%s/updates stays so low, lower train.lr or raise the limit.",
                possible - updates,
                possible,
                policy,
                policy,
            )

    def _metrics(self, policy: str, rows: list[TrainSample], history: list[LossStats]) -> dict[str, float]:
        roles = list(dict.fromkeys(row.decision.role for row in rows))
        metrics = self._summary(f"policy/{policy}", roles, history)
        for role in roles:
            metrics |= self._summary(f"role/{role}", [role], history)
        represented = self._config.algorithm.epochs * sum(len(row.sequence.inputs) for row in rows)
        return metrics | {
            f"policy/{policy}/learner_tokens_computed": sum(stats.computed for stats in history),
            f"policy/{policy}/learner_tokens_reused": sum(stats.reused for stats in history),
            f"policy/{policy}/learner_tokens_represented": represented,
        }

    def _summary(self, scope: str, roles: list[str], history: list[LossStats]) -> dict[str, float]:
        def total(name: str, among: list[LossStats] = history) -> float:
            return sum(stats.sums[role][name] for stats in among for role in roles)

        metrics = {"loss": total("loss") / len(history), "clip_fraction": total("clipped") / total("tokens")}
        if self._config.algorithm.kl and total("scored"):
            metrics["kl"] = total("kl") / total("scored")
        if fresh := total("fresh", history[:1]):  # after the first update the two should differ
            metrics["logprob_gap"] = total("gap", history[:1]) / fresh
            metrics["importance_capped"] = total("capped", history[:1]) / total("scored", history[:1])
        return {f"{scope}/{name}": value for name, value in metrics.items()}


def _clip_gradient(optimizer: Optimizer, policy: str) -> float:
    """Clips the gradient, and returns the norm that it had. One that is not finite stops the run."""
    if not math.isfinite(norm := optimizer.clip()):
        raise not_finite("gradient", policy)
    return norm
