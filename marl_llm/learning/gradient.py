"""One policy's gradient on one mini-batch."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from marl_llm.errors import InputError, TrainingError
from marl_llm.learning.batch import Row, token_weights, tokens_of
from marl_llm.learning.losses import Loss, clipped_loss, is_clipped, kl_estimate, log_ratio
from marl_llm.model.scorer import Scorer
from marl_llm.settings import AlgorithmSettings

log = logging.getLogger("marl_llm")


@dataclass
class Report:
    """Sums over a mini-batch, by role. A role's `loss` is its part of the policy's."""

    sums: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(float)))
    computed: int = 0
    has_gradient: bool = False

    def total(self, name: str) -> float:
        return sum(sums[name] for sums in self.sums.values())


@dataclass
class Objective:
    scorer: Scorer
    policy: str
    reference: str | None  # the adapter that the KL term holds the policy near; None is the base model
    settings: AlgorithmSettings
    loss: Loss = clipped_loss

    def anchored(self, rows: list[Row]) -> list[Row]:
        """Below float32 the sampler rounds differently, which a ratio would mistake for a changed policy."""
        if self.scorer.backbone.dtype == torch.float32:
            return rows
        if self.settings.epochs == self.settings.minibatches == 1:
            return [replace(row, old_logprobs=None) for row in rows]
        anchored = list(rows)
        for indices in self.scorer.split([row.sequence for row in rows]):
            with torch.no_grad():
                logprobs = self.scorer.score(
                    self.policy, [rows[index].sequence for index in indices]
                ).logprobs
            for index, own in zip(indices, logprobs.split([len(rows[i]) for i in indices]), strict=True):
                anchored[index] = replace(rows[index], old_logprobs=own.tolist())
        return anchored

    def backward(self, rows: Sequence[Row], learn: bool = True) -> Report:
        """Leaves the gradient on the adapter. Out of memory halves the token budget and starts again."""
        budget = self.scorer.budget
        while True:
            for parameter in self.scorer.backbone.parameters(self.policy).values():
                if parameter.grad is not None:
                    parameter.grad.zero_()
            try:
                return self._accumulate(rows, learn)
            except torch.OutOfMemoryError:
                if budget.train_tokens == 1:
                    raise TrainingError(
                        f"Out of memory on a single sequence of policy '{self.policy}'. "
                        "Shorten prompts or replies, or use a smaller model."
                    ) from None
            budget.train_tokens //= 2
            log.warning(
                "Out of memory: trying the update again with train.token_budget=%d.", budget.train_tokens
            )

    def _accumulate(self, rows: Sequence[Row], learn: bool) -> Report:
        weights = token_weights(rows, self.settings.loss_normalization)
        # Without an advantage the clipped loss is exactly zero, so such a row only counts in the weights.
        skippable = self.loss is clipped_loss and not self.settings.kl and not self.settings.entropy_bonus
        needed = [row for row in rows if learn and (any(row.advantages) or not skippable)]
        report = Report(has_gradient=bool(needed))
        for role, count in Counter(row.decision.role for row in rows for _ in row.advantages).items():
            report.sums[role]["tokens"] = count
        # A role with nothing to learn is still compared with the sampler, on one reply.
        probes = {row.decision.role: row for row in rows}
        for row in needed:
            probes.pop(row.decision.role, None)
        for chosen, with_grad in ((needed, True), (list(probes.values()), False)):
            with torch.set_grad_enabled(with_grad):
                for indices in self.scorer.split([row.sequence for row in chosen]):
                    self._micro_batch([chosen[index] for index in indices], weights, report)
        return report

    def _micro_batch(self, rows: list[Row], weights: dict[Row, float], report: Report) -> None:
        settings, sequences = self.settings, [row.sequence for row in rows]
        measured: dict[str, Tensor] = {}
        with torch.no_grad():
            reference = self.scorer.score(self.reference, sequences) if settings.kl else None
        scores = self.scorer.score(self.policy, sequences, with_entropy=settings.entropy_bonus > 0)
        tokens = tokens_of(rows, scores.logprobs)
        losses = self.loss(tokens, settings)
        if not isinstance(losses, Tensor) or losses.shape != tokens.logprobs.shape:
            raise InputError("algorithm.loss must return a tensor with one value for each token.")
        if reference is not None:
            measured["kl"] = kl_estimate(reference.logprobs - tokens.logprobs)
            losses = losses + settings.kl * measured["kl"]
        if scores.entropy is not None:
            losses = losses - settings.entropy_bonus * scores.entropy
        losses = losses * losses.new_tensor([weights[row] for row in rows])[tokens.reply]
        if not losses.isfinite().all():
            raise not_finite("loss", self.policy)
        if torch.is_grad_enabled():
            losses.sum().backward()
            measured["loss"] = losses
        with torch.no_grad():
            sampled = losses.new_tensor([value for row in rows for value in row.sampled_logprobs])
            measured |= {
                "scored": torch.ones_like(losses),
                "gap": (tokens.logprobs - sampled).abs(),
                "clipped": is_clipped(tokens, settings).float(),
                "moved": kl_estimate(log_ratio(tokens, settings)),
            }
            for name, values in measured.items():
                for row, value in zip(rows, tokens.sum_by_reply(values).tolist(), strict=True):
                    report.sums[row.decision.role][name] += value
        report.computed += scores.computed


def not_finite(what: str, policy: str) -> TrainingError:
    return TrainingError(
        f"The {what} of policy '{policy}' is not finite, so the run stops and no adapter takes this update. "
        "Check the size of the rewards, or start a new run with a lower train.lr or model.dtype=float32."
    )
