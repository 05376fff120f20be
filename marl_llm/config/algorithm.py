"""The section `algorithm`. `docs/algorithms.md` explains its keys."""

from typing import Annotated, Literal

from pydantic import Field

from marl_llm.config.fields import (
    LR_LIMIT,
    MAY_CHANGE,
    Arguments,
    Code,
    Count,
    Limit,
    NonNegative,
    Number,
    Positive,
    Section,
    Share,
    Text,
    Weight,
    Whole,
)

AUTO = "auto"  # the name for which `methods/auto.py` picks a method
Repeats = Annotated[Count, Limit(10_000)]
Horizon = Literal["none", "round", "episode"]
Normalization = Literal["token", "sequence", "sequence_sum"]
Ratio = Literal["per_token", "sequence_mean", "sequence_sum", "sequence_word_mean"]
DEFAULT_CLIP = 0.2


class CriticSettings(Section):
    """`algorithm.critic`: how a critic is trained."""

    lr: Annotated[Positive, LR_LIMIT] = 1e-4
    epochs: Repeats = 8
    clip: Positive = 0.2
    warmup_steps: Whole = 0


class AlgorithmSettings(Section):
    """`algorithm`: the rollout strategy, the advantages and the loss.

    None stands for the algorithm's own default, so that changing `name` alone is enough. Each
    method in `marl_llm/methods/` names the keys that only it reads.
    """

    name: Text = AUTO
    group_size: Annotated[Count, Field(le=1024), MAY_CHANGE] = 4
    lookahead: Horizon | Literal["auto"] = "auto"
    branch: Literal["best", "random"] = "best"
    max_branches: Count | None = 8
    game: bool | None = None
    max_trajectories: Annotated[Count, Limit(1_000_000)] = 16
    team_weight: Weight = 1.0
    divide_by_std: bool | None = None
    divide_by_mean: bool | None = None
    dynamic_sampling: bool | None = None
    max_refills: Repeats = 4
    loss_normalization: Normalization | None = None
    ratio: Ratio | None = None
    clip_low: Share | None = None
    clip_high: NonNegative | None = None
    importance_cap: Annotated[float, Field(ge=1), Number] = 2.0
    kl: Annotated[Weight, MAY_CHANGE] = 0.0
    entropy_bonus: Annotated[Weight, MAY_CHANGE] = 0.0
    epochs: Repeats = 1
    minibatches: Repeats = 1
    momentum: Annotated[Share, Field(lt=1)] | None = None
    max_update_kl: Positive | None = None
    update_interval: Whole = 0
    early_penalty: Weight = 1.0
    centering: Share = 0.95
    rare_bonus: Weight = 0.15
    baseline_decay: Share = 0.95
    gamma: Share = 0.99
    gae_lambda: Share = 0.95
    credit: Literal["equal", "step_discount", "per_step"] = "equal"
    credit_discount: Share = 1.0
    critic: CriticSettings = CriticSettings()
    rollout: Code | None = None
    advantage: Code | None = None
    loss: Code | None = None
    args: Arguments = {}

    def differs(self, key: str) -> bool:
        """Whether `key` has another value than its default."""
        return getattr(self, key) != AlgorithmSettings.model_fields[key].default

    def own_code(self) -> dict[str, str]:
        """Returns the references to the user's own functions and classes, by key."""
        references = {"rollout": self.rollout, "advantage": self.advantage}
        if self.loss and ":" in self.loss:  # any other is a built-in loss's name
            references["loss"] = self.loss
        return {key: reference for key, reference in references.items() if reference}

    def ratio_bounds(self) -> tuple[float, float]:
        """Returns the range to which the loss clips the probability ratio."""
        low = DEFAULT_CLIP if self.clip_low is None else self.clip_low
        high = DEFAULT_CLIP if self.clip_high is None else self.clip_high
        return 1 - low, 1 + high
