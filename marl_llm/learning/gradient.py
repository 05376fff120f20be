"""The forward and backward pass: one policy's loss and gradient on one mini-batch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from marl_llm.algorithms import Loss
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.errors import TrainingError
from marl_llm.learning.batch import (
    SINGLE_LEARNER,
    DataParallelGroup,
    TokenWeights,
    TrainSample,
    forward_each,
    tensor_like,
    token_weights,
    tokens_of,
    within_memory,
)
from marl_llm.learning.losses import CLIPPED_LOSS, importance_weights, kl_estimate, log_ratio
from marl_llm.learning.teaching import with_teaching
from marl_llm.model.plain import Scorer, Scores
from marl_llm.model.trie import ScoredSequence
from marl_llm.types import SftBatch

_NO_SFT = SftBatch()
_ROUNDING_REPLIES = 32  # on which `UpdateGate` measures rounding
_STANDARD_ERRORS = 4


def _zeros() -> dict[str, float]:
    return defaultdict(float)


@dataclass
class LossStats:
    """A mini-batch's statistics. `sums` holds sums over tokens, by role and name.

    There, `tokens` counts the trained ones, `scored` those that went through the model, and `fresh`
    those of them that are not replayed. A role's `loss` is its part of the policy's.
    """

    sums: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(_zeros))
    computed: int = 0  # tokens that went through the model, prompts included
    reused: int = 0  # of those, the ones whose forward products came from the sampler
    has_gradient: bool = False
    sft_loss: float = 0.0  # before its weight

    def total(self, name: str) -> float:
        """Returns the statistic `name`, summed over all roles."""
        return sum(sums[name] for sums in self.sums.values())

    def add(self, other: "LossStats") -> None:
        """Adds the statistics of another learner's share."""
        self.computed += other.computed
        self.reused += other.reused
        self.sft_loss += other.sft_loss
        for role, sums in other.sums.items():
            for name, value in sums.items():
                self.sums[role][name] += value


class _PendingStats(NamedTuple):
    """A micro-batch's statistics, which a GPU may still be computing."""

    rows: list[TrainSample]
    names: list[str]
    sums: Tensor  # [names, rows]
    loss_is_finite: Tensor


@dataclass
class Objective:
    """One policy's training objective: the policy loss, with the KL, entropy and supervised terms.

    Attributes:
        reference: the adapter that the KL term holds the policy near; None is the base model.
        same_policy: the replies were sampled with these very weights, by the same code.
        start: the model that holds the reference, if `scorer` does not.
    """

    scorer: Scorer
    policy: str
    reference: str | None
    settings: AlgorithmSettings
    loss: Loss = CLIPPED_LOSS
    same_policy: bool = True
    data_parallel: DataParallelGroup = SINGLE_LEARNER
    start: Scorer | None = None

    @property
    def trusts_sampler(self) -> bool:
        """Whether the sampler's log-probs are the learner's own, to the rounding of float32."""
        return self.same_policy and self.scorer.backbone.is_exact

    def with_old_logprobs(self, rows: list[TrainSample], learn: bool = True) -> list[TrainSample]:
        """Returns the mini-batch `rows` with old log-probs that the learner has computed.

        A sampler may round differently or be a few versions behind. With the ratio starting at 1,
        clipping bounds this step's change alone, and importance weights make up the difference.
        """
        if self.settings.epochs == self.settings.minibatches == 1:
            # The policy has not moved before its only update, so that pass gives them for free.
            return [replace(row, old_logprobs=None) for row in rows]
        old: dict[TrainSample, list[float]] = {}
        # Rounding depends on what is packed together, so pack as `backward` does.
        for part in self._rows_to_score(rows, learn):
            old |= {row: logprobs.tolist() for row, logprobs in self.logprobs(part).items()}
        return [replace(row, old_logprobs=old.get(row)) for row in rows]

    def logprobs(self, rows: Sequence[TrainSample]) -> dict[TrainSample, Tensor]:
        """Returns the policy's log-probs of each of `rows`, with no gradient."""
        return forward_each(
            self.scorer,
            {row: row.sequence for row in rows},
            lambda batch: self.scorer.score(self.policy, batch).logprobs,
            self.data_parallel,
        )

    def backward(self, rows: Sequence[TrainSample], learn: bool = True, sft: SftBatch = _NO_SFT) -> LossStats:
        """Leaves a mini-batch's gradient on the policy's weights, and returns its statistics.

        Args:
            rows: the whole mini-batch, of which a data-parallel learner computes its share.
            learn: if false, only measures how far the sampler's log-probs are from the learner's.
            sft: a supervised term for the same gradient.
        """
        group = self.data_parallel
        if not learn:
            sft = _NO_SFT
        weights = token_weights(rows, self.settings.loss_normalization)
        trained, probes = self._rows_to_score(rows, learn)

        def accumulate() -> LossStats:
            return self._accumulate(group.shard(trained), group.shard(probes), weights, sft)

        share = within_memory(self.scorer.budget, accumulate, group)
        group.all_reduce(self._gradients())
        stats = LossStats(has_gradient=bool(trained or sft.examples))
        for part in group.all_gather(share):
            stats.add(part)
        for row in rows:
            stats.sums[row.decision.role]["tokens"] += len(row)
        return stats

    def _rows_to_score(
        self, rows: Sequence[TrainSample], learn: bool
    ) -> tuple[list[TrainSample], list[TrainSample]]:
        """Returns the rows that have a gradient, and the probes: one for each role that has none.

        A probe is only compared with the sampler, so that `logprob_gap` covers every role.
        """
        has_other_terms = self.settings.kl or self.settings.entropy_bonus
        if not learn:
            trained = []
        elif self.loss.needs_advantage and not has_other_terms:
            # The others' loss is exactly 0.
            trained = [row for row in rows if any(row.advantages) or row.teacher_logprobs]
        else:
            trained = list(rows)
        covered = {row.decision.role for row in trained if not row.replayed}
        last_of_role = {row.decision.role: row for row in rows if not row.replayed}
        return trained, [row for role, row in last_of_role.items() if role not in covered]

    def _gradients(self) -> list[Tensor]:
        parameters = self.scorer.backbone.parameters(self.policy).values()
        return [parameter.grad for parameter in parameters if parameter.grad is not None]

    def _accumulate(
        self, trained: list[TrainSample], probes: list[TrainSample], weights: TokenWeights, sft: SftBatch
    ) -> LossStats:
        """Accumulates the gradient over micro-batches. It starts from zero, for a retry."""
        for gradient in self._gradients():
            gradient.zero_()
        stats = LossStats()
        pending = []
        for rows, with_gradient in ((trained, True), (probes, False)):
            with torch.set_grad_enabled(with_gradient):
                for indices in self.scorer.micro_batches([row.sequence for row in rows]):
                    micro_batch = [rows[index] for index in indices]
                    pending.append(self._micro_batch(micro_batch, weights, stats))
        # Read only now, so that the host prepares each micro-batch while a GPU computes the last.
        for measured in pending:
            self._read(measured, stats)
        stats.sft_loss = self._sft_backward(sft, stats)
        return stats

    def _micro_batch(self, rows: list[TrainSample], weights: TokenWeights, stats: LossStats) -> _PendingStats:
        """Computes the loss of `rows`, and backpropagates it if gradients are on."""
        settings = self.settings
        sequences = [row.sequence for row in rows]
        reference = self._reference_scores(sequences) if settings.kl else None
        scores = self.scorer.score(self.policy, sequences, with_entropy=settings.entropy_bonus > 0)
        stats.computed += scores.computed
        stats.reused += scores.reused
        tokens, measured = with_teaching(tokens_of(rows, scores.logprobs), rows)

        def for_each_token(by_reply: Sequence[float]) -> Tensor:
            return tensor_like(tokens.logprobs, by_reply)[tokens.reply]

        sampled = tensor_like(tokens.logprobs, [p for row in rows for p in row.sampled_logprobs])
        importance = importance_weights(tokens.old_logprobs, sampled, settings.importance_cap)
        losses = self.loss.compute(tokens, settings) * importance
        if reference is not None:
            measured["kl"] = kl_estimate(reference.logprobs - tokens.logprobs)
            losses = losses + settings.kl * measured["kl"]
        if scores.entropy is not None:
            losses = losses - settings.entropy_bonus * scores.entropy
        losses = losses * for_each_token([weights[row] for row in rows])
        if torch.is_grad_enabled():
            losses.sum().backward()
            measured["loss"] = losses

        with torch.no_grad():
            fresh = for_each_token([not row.replayed for row in rows])
            measured |= {
                "scored": torch.ones_like(losses),
                "fresh": fresh,
                "gap": (tokens.logprobs - sampled).abs() * fresh,
                "capped": (importance >= settings.importance_cap).float(),
                "clipped": self.loss.is_clipped(tokens, settings).float(),
                "update_kl": kl_estimate(log_ratio(tokens, settings)) * fresh,
            }
            sums = torch.stack([tokens.sum_by_reply(values) for values in measured.values()])
        return _PendingStats(rows, list(measured), sums, losses.isfinite().all())

    @torch.no_grad()
    def _reference_scores(self, sequences: list[ScoredSequence]) -> Scores:
        return (self.start or self.scorer).score(self.reference, sequences)

    def _read(self, measured: _PendingStats, stats: LossStats) -> None:
        """Waits for a micro-batch's statistics, and adds them to `stats`."""
        if not measured.loss_is_finite:
            raise not_finite("loss", self.policy)
        for name, by_reply in zip(measured.names, measured.sums.tolist(), strict=True):
            for row, value in zip(measured.rows, by_reply, strict=True):
                stats.sums[row.decision.role][name] += value
        for row in measured.rows:
            stats.sums[row.decision.role]["replies"] += 1

    def _sft_backward(self, sft: SftBatch, stats: LossStats) -> float:
        """Adds the gradient of this learner's share of `sft`, and returns that share's loss."""
        share = sft.examples[self.data_parallel.rank :: self.data_parallel.size]
        sequences = [ScoredSequence(example.ids, example.loss_positions) for example in share]
        total = 0.0
        for indices in self.scorer.micro_batches(sequences):
            micro_batch = [sequences[index] for index in indices]
            scores = self.scorer.score(self.policy, micro_batch, sft.entropy_bonus > 0)
            stats.computed += scores.computed
            gains = scores.logprobs
            if scores.entropy is not None:
                gains = gains + sft.entropy_bonus * scores.entropy
            loss = -gains.sum() / sft.tokens
            if not loss.isfinite():
                raise not_finite("supervised loss", self.policy)
            (sft.weight * loss).backward()
            total += loss.item()
        return total


class UpdateGate:
    """Tells whether a policy has moved past `max_update_kl`, by more than rounding explains.

    In bfloat16 the least change of the weights changes how every later layer rounds. A ratio that
    sums over a long reply makes a KL of that noise, which can be far above the limit.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._settings = objective.settings
        self._rounding_kl = 0.0
        self._rounding_replies = 1  # on which that was measured

    def measure_rounding(self, rows: Sequence[TrainSample]) -> None:
        """Measures the KL between the old log-probs of `rows` and the same ones, rounded anew."""
        backbone = self._objective.scorer.backbone
        sample = [row for row in rows if row.old_logprobs and not row.replayed][:_ROUNDING_REPLIES]
        if self._settings.max_update_kl is None or backbone.is_exact or not sample:
            return
        with backbone.rounding_anew():
            logprobs = self._objective.logprobs(sample)
        tokens = tokens_of(sample, torch.cat([logprobs[row] for row in sample]))
        self._rounding_kl = kl_estimate(log_ratio(tokens, self._settings)).mean().item()
        self._rounding_replies = len(sample)

    def is_open(self, stats: LossStats) -> bool:
        """Whether the mini-batch with these `stats` may be applied."""
        limit, tokens = self._settings.max_update_kl, stats.total("fresh")
        if limit is None or not tokens:
            return True
        # Each KL is a mean of squares, one for each reply: its relative variance is 2 / replies.
        relative_error = math.sqrt(2 / stats.total("replies") + 2 / self._rounding_replies)
        explained = self._rounding_kl * (1 + _STANDARD_ERRORS * relative_error)
        return stats.total("update_kl") / tokens <= limit + explained


def not_finite(what: str, policy: str) -> TrainingError:
    """Returns the error for a NaN or infinity in `what`, the loss or the gradient of `policy`."""
    return TrainingError(
        f"The {what} of policy '{policy}' is not finite, so the run stops and no adapter takes "
        "this update. Check the size of the rewards, or start a new run with a lower train.lr or "
        "model.dtype=float32."
    )
