"""`algorithm.max_update_kl`: skips updates once a policy has moved too far from the one that sampled."""

import math
from collections.abc import Sequence

import torch

from marl_llm.learning.batch import TrainSample, tokens_of
from marl_llm.learning.gradient import LossStats, Objective
from marl_llm.learning.losses import kl_estimate, log_ratio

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
