"""Updates every trained policy from a step's episodes."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from torch import Tensor

from marl_llm.learning.batch import Row, minibatches, rows_by_policy
from marl_llm.learning.gradient import Objective, Report, not_finite
from marl_llm.learning.optimizer import Optimizer, lr_factor
from marl_llm.seeding import derive_seed
from marl_llm.settings import AlgorithmSettings, TrainSettings
from marl_llm.types import Episode


class Learner:
    def __init__(
        self,
        objectives: Sequence[Objective],
        trained: Sequence[str],
        algorithm: AlgorithmSettings,
        train: TrainSettings,
        seed: int,
        idle_steps: int = 0,
    ) -> None:
        """`trained` names other learners' policies too. A critic warms up in the first `idle_steps`."""
        self._trained = list(trained)
        self._objectives = {objective.policy: objective for objective in objectives}
        self._optimizers = {
            policy: Optimizer(objective.scorer.backbone.parameters(policy), train)
            for policy, objective in self._objectives.items()
        }
        self._algorithm, self._train, self._seed, self._idle_steps = algorithm, train, seed, idle_steps

    def update(self, episodes: Sequence[Episode], step: int) -> dict[str, float]:
        """Trains on the candidates that have an advantage, and gives the metrics."""
        settings, lr = self._algorithm, self._train.lr * lr_factor(self._train, step)
        rows = {
            policy: self._objectives[policy].anchored(own)
            for policy, own in rows_by_policy(episodes).items()
            if policy in self._objectives
        }
        updates: Counter[str] = Counter()
        reports: dict[str, list[Report]] = defaultdict(list)
        norms: dict[str, list[float]] = defaultdict(list)
        for epoch in range(settings.epochs):
            seed = derive_seed(self._seed, "minibatches", step, epoch)
            for batches in zip(
                *(minibatches(own, settings.minibatches, seed) for own in rows.values()), strict=True
            ):
                # Every gradient is checked before any adapter moves.
                ready = []
                for policy, batch in zip(rows, batches, strict=True):
                    if batch:
                        report = self._objectives[policy].backward(batch, learn=policy in self.learning(step))
                        norm = self._optimizers[policy].clip()
                        if not math.isfinite(norm):
                            raise not_finite("gradient", policy)
                        reports[policy].append(report)
                        norms[policy].append(norm)
                        if report.has_gradient and not self._moved_too_far(report):
                            ready.append(policy)
                for policy, optimizer in self._optimizers.items():
                    optimizer.step(lr) if policy in ready else optimizer.discard()
                updates.update(ready)

        metrics = {"train/lr": lr}
        for policy in rows:
            metrics |= self._metrics(policy, rows[policy], reports[policy])
            metrics[f"policy/{policy}/grad_norm"] = fmean(norms[policy])
            metrics[f"policy/{policy}/updates"] = updates[policy]
        gaps = [metrics[f"policy/{policy}/logprob_gap"] for policy in rows]
        return metrics | ({"logprob_gap": max(gaps)} if gaps else {})

    def learning(self, step: int) -> list[str]:
        """The policies that `step` updates."""
        policies, interval = self._trained, self._algorithm.update_interval
        if step <= self._idle_steps:
            return []
        return [policies[(step - 1) // interval % len(policies)]] if interval else policies

    def state(self) -> dict[str, Tensor]:
        states = (optimizer.state(f"policy/{policy}") for policy, optimizer in self._optimizers.items())
        return {name: tensor for state in states for name, tensor in state.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for policy, optimizer in self._optimizers.items():
            optimizer.restore(f"policy/{policy}", state)

    def _moved_too_far(self, report: Report) -> bool:
        limit = self._algorithm.max_update_kl
        return limit is not None and report.total("moved") / report.total("scored") > limit

    def _metrics(self, policy: str, rows: list[Row], reports: list[Report]) -> dict[str, float]:
        roles = list(dict.fromkeys(row.decision.role for row in rows))
        metrics = self._summary(f"policy/{policy}", roles, reports)
        for role in roles:
            metrics |= self._summary(f"role/{role}", [role], reports)
        represented = self._algorithm.epochs * sum(len(row.sequence.inputs) for row in rows)
        return metrics | {
            f"policy/{policy}/learner_tokens_computed": sum(report.computed for report in reports),
            f"policy/{policy}/learner_tokens_represented": represented,
        }

    def _summary(self, scope: str, roles: list[str], reports: list[Report]) -> dict[str, float]:
        def total(name: str, among: list[Report] = reports) -> float:
            return sum(report.sums[role][name] for report in among for role in roles)

        metrics = {"loss": total("loss") / len(reports), "clip_fraction": total("clipped") / total("tokens")}
        if self._algorithm.kl:
            metrics["kl"] = total("kl") / total("scored")
        if scored := total("scored", reports[:1]):  # after the first update the two should differ
            metrics["logprob_gap"] = total("gap", reports[:1]) / scored
            metrics["importance_capped"] = total("capped", reports[:1]) / scored
        return {f"{scope}/{name}": value for name, value in metrics.items()}
