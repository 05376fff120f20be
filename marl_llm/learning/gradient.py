"""The forward and backward pass: one policy's loss and gradient on one mini-batch."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.errors import InputError, TrainingError
from marl_llm.learning.batch import TokenWeights, TrainSample, tensor_like, token_weights, tokens_of
from marl_llm.learning.data_parallel import SINGLE_LEARNER, DataParallelGroup
from marl_llm.learning.losses import (
    LOSSES,
    Loss,
    clipped_loss,
    importance_weights,
    is_clipped,
    kl_estimate,
    log_ratio,
)
from marl_llm.learning.passes import FILLER, forward_each, within_memory
from marl_llm.model.plain import Scorer, Scores
from marl_llm.model.trie import ScoredSequence
from marl_llm.types import SftBatch

_NO_SFT = SftBatch()


def _zeros() -> dict[str, float]:
    return defaultdict(float)


@dataclass
class LossStats:
    """A mini-batch's statistics, summed by role. A role's `loss` is its part of the policy's."""

    sums: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(_zeros))
    computed: int = 0  # tokens that went through the model
    reused: int = 0  # of those, the ones whose forward products came from the sampler
    has_gradient: bool = False
    sft_loss: float = 0.0  # before its weight

    def total(self, name: str) -> float:
        """Returns the statistic `name`, summed over all roles."""
        return sum(sums[name] for sums in self.sums.values())

    def add(self, other: "LossStats") -> None:
        self.computed += other.computed
        self.reused += other.reused
        self.sft_loss += other.sft_loss
        for role, sums in other.sums.items():
            for name, value in sums.items():
                self.sums[role][name] += value


class _Measured(NamedTuple):
    """A micro-batch's statistics, which may still be on their way through the device."""

    rows: list[TrainSample]
    names: list[str]
    sums: Tensor  # [names, rows]
    is_finite: Tensor  # of the loss


@dataclass
class Objective:
    """One policy's training objective: the policy loss, with the KL, entropy and supervised terms."""

    scorer: Scorer
    policy: str
    reference: str | None  # the adapter that the KL term holds the policy near; None is the base model
    settings: AlgorithmSettings
    loss: Loss = clipped_loss
    same_policy: bool = True  # replies come from these very weights, through the torch sampler
    data_parallel: DataParallelGroup = SINGLE_LEARNER
    start: Scorer | None = None  # holds the reference, if `scorer` does not

    @property
    def trusts_sampler(self) -> bool:
        """Whether the sampler's log-probs are the learner's own, to the rounding of float32."""
        return self.same_policy and self.scorer.backbone.is_exact

    def with_old_logprobs(self, rows: list[TrainSample], learn: bool = True) -> list[TrainSample]:
        """Returns the mini-batch `rows` with old log-probs from the learner, where the sampler's may differ.

        A sampler may round differently or be a few versions behind. With the ratio starting at 1, clipping
        bounds this step's change alone, and importance weights make up the difference. Rounding depends on
        what is packed together, so the rows are packed as `backward` will pack them.
        """
        if self.trusts_sampler:
            return rows
        if self.settings.epochs == self.settings.minibatches == 1:
            return [replace(row, old_logprobs=None) for row in rows]
        old: dict[TrainSample, list[float]] = {}
        for part in self._to_score(rows, learn):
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
            rows: the whole mini-batch, of which a data-parallel learner computes its shard.
            learn: if false, only measures how far the sampler's log-probs are from the learner's.
            sft: a supervised term for the same gradient.
        """
        weights = token_weights(rows, self.settings.loss_normalization)
        needed, probes = self._to_score(rows, learn)
        sft = sft if learn else _NO_SFT
        parts = self.data_parallel.shard(needed), self.data_parallel.shard(probes)
        own = within_memory(
            self.scorer.budget, lambda: self._accumulate(*parts, weights, sft), self.data_parallel
        )
        self.data_parallel.all_reduce(self._gradients())
        stats = LossStats(has_gradient=bool(needed or sft.examples))
        for part in self.data_parallel.all_gather(own):
            stats.add(part)
        for role, count in Counter(row.decision.role for row in rows for _ in row.advantages).items():
            stats.sums[role]["tokens"] = count
        return stats

    def _to_score(
        self, rows: Sequence[TrainSample], learn: bool
    ) -> tuple[list[TrainSample], list[TrainSample]]:
        """The rows that have a gradient, and those that are only compared with the sampler."""
        # Without an advantage a built-in loss is exactly zero, so such a row only counts in the weights.
        skippable = self.loss in LOSSES.values() and not self.settings.kl and not self.settings.entropy_bonus
        needed = [row for row in rows if learn and (any(row.advantages) or not skippable)]
        # A role with nothing to learn is still compared with the sampler, on one reply.
        probes = {row.decision.role: row for row in rows if not row.replayed}
        for row in needed:
            if not row.replayed:
                probes.pop(row.decision.role, None)
        return needed, list(probes.values())

    def _gradients(self) -> list[Tensor]:
        parameters = self.scorer.backbone.parameters(self.policy).values()
        return [parameter.grad for parameter in parameters if parameter.grad is not None]

    def _accumulate(
        self, needed: list[TrainSample], probes: list[TrainSample], weights: TokenWeights, sft: SftBatch
    ) -> LossStats:
        """Accumulates the gradient over micro-batches, from zero."""
        stats, measured = LossStats(), []
        for gradient in self._gradients():
            gradient.zero_()
        for chosen, with_grad in ((needed, True), (probes, False)):
            with torch.set_grad_enabled(with_grad):
                for indices in self._split([row.sequence for row in chosen]):
                    if indices:
                        measured.append(
                            self._micro_batch([chosen[index] for index in indices], weights, stats)
                        )
                    else:
                        self._reference([FILLER])
                        self._keep_step()
        # Read only now, so that the host prepares each micro-batch while a GPU computes the one before.
        for part in measured:
            self._add(part, stats)
        self._sft_backward(sft, stats)
        return stats

    def _add(self, measured: _Measured, stats: LossStats) -> None:
        if not measured.is_finite:
            raise not_finite("loss", self.policy)
        for name, by_reply in zip(measured.names, measured.sums.tolist(), strict=True):
            for row, value in zip(measured.rows, by_reply, strict=True):
                stats.sums[row.decision.role][name] += value
        for row in measured.rows:
            stats.sums[row.decision.role]["replies"] += 1

    def _split(self, sequences: list[ScoredSequence]) -> list[list[int]]:
        return self.data_parallel.in_step(self.scorer.split(sequences))

    def _keep_step(self) -> None:
        """Takes part in the other ranks' forward and backward pass, and adds nothing to the gradient."""
        logprobs = self.scorer.score(self.policy, [FILLER]).logprobs
        if torch.is_grad_enabled():
            (0 * logprobs.sum()).backward()

    @torch.no_grad()
    def _reference(self, sequences: list[ScoredSequence]) -> Scores | None:
        return (self.start or self.scorer).score(self.reference, sequences) if self.settings.kl else None

    def _sft_backward(self, sft: SftBatch, stats: LossStats) -> None:
        bonus = sft.entropy_bonus
        own = sft.examples[self.data_parallel.rank :: self.data_parallel.size]
        sequences = [ScoredSequence(example.ids, example.loss_positions) for example in own]
        for indices in self._split(sequences):
            if not indices:
                self._keep_step()
                continue
            scores = self.scorer.score(self.policy, [sequences[index] for index in indices], bonus > 0)
            gains = scores.logprobs if scores.entropy is None else scores.logprobs + bonus * scores.entropy
            loss = -gains.sum() / sft.tokens
            if not loss.isfinite():
                raise not_finite("supervised loss", self.policy)
            (sft.weight * loss).backward()
            stats.sft_loss += loss.item()

    def _micro_batch(self, rows: list[TrainSample], weights: TokenWeights, stats: LossStats) -> _Measured:
        """Computes the loss of `rows`, backpropagates it if gradients are on, and counts its tokens."""
        settings = self.settings
        sequences = [row.sequence for row in rows]
        measured: dict[str, Tensor] = {}
        reference = self._reference(sequences)
        scores = self.scorer.score(self.policy, sequences, with_entropy=settings.entropy_bonus > 0)
        tokens = tokens_of(rows, scores.logprobs)
        losses = self.loss(tokens, settings)
        if not isinstance(losses, Tensor) or losses.shape != tokens.logprobs.shape:
            raise InputError("algorithm.loss must return a tensor with one value for each token.")
        sampled = tensor_like(losses, [value for row in rows for value in row.sampled_logprobs])
        importance = importance_weights(tokens.old_logprobs, sampled, settings.importance_cap)
        losses = losses * importance
        if reference is not None:
            measured["kl"] = kl_estimate(reference.logprobs - tokens.logprobs)
            losses = losses + settings.kl * measured["kl"]
        if scores.entropy is not None:
            losses = losses - settings.entropy_bonus * scores.entropy
        losses = losses * tensor_like(losses, [weights[row] for row in rows])[tokens.reply]
        if torch.is_grad_enabled():
            losses.sum().backward()
            measured["loss"] = losses
        with torch.no_grad():
            fresh = tensor_like(losses, [not row.replayed for row in rows])[tokens.reply]
            measured |= {
                "scored": torch.ones_like(losses),
                "fresh": fresh,
                "gap": (tokens.logprobs - sampled).abs() * fresh,
                "capped": (importance >= settings.importance_cap).float(),
                "clipped": is_clipped(tokens, settings).float(),
                "update_kl": kl_estimate(log_ratio(tokens, settings)) * fresh,
            }
            sums = torch.stack([tokens.sum_by_reply(values) for values in measured.values()])
        stats.computed += scores.computed
        stats.reused += scores.reused
        return _Measured(rows, list(measured), sums, losses.isfinite().all())


def not_finite(what: str, policy: str) -> TrainingError:
    """Returns the error for a NaN or infinity in `what`, the loss or the gradient of `policy`."""
    return TrainingError(
        f"The {what} of policy '{policy}' is not finite, so the run stops and no adapter takes this update. "
        "Check the size of the rewards, or start a new run with a lower train.lr or model.dtype=float32."
    )
