"""AdamW over named parameters, and the schedule of the learning rate."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from marl_llm.config.schema import TrainSettings
from marl_llm.model.tensors import is_sharded, local


def lr_factor(settings: TrainSettings, step: int, spent: float = 0.0) -> float:
    """Returns the schedule's factor on the learning rate at `step`, which counts from 1.

    Decay begins after the warm-up, and the last step still learns. Under a budget of tokens, it
    follows the share of those that was `spent` before the step, if that is further on.
    """
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    progress = spent
    if settings.steps:
        progress = max(spent, (step - 1 - settings.warmup_steps) / (settings.steps - settings.warmup_steps))
    if settings.schedule == "linear":
        return 1 - progress
    if settings.schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1.0


class Optimizer:
    """AdamW with gradient clipping. Its state is a flat dict of the tensors that this rank holds.

    If it has a `mask`, only the true entries of that ever change. `momentum` is Adam's first beta.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        train: TrainSettings,
        mask: Mapping[str, Tensor] | None = None,
        momentum: float = 0.9,
    ) -> None:
        self.parameters = parameters
        self.mask = mask or {}
        self._train = train
        self._adamw = torch.optim.AdamW(
            parameters.values(), betas=(momentum, 0.999), eps=train.adam_epsilon, fused=True
        )
        for parameter in parameters.values():
            # Made in the middle of a backward pass, gradients would fragment the memory.
            parameter.grad = torch.zeros_like(parameter)

    def reserve(self) -> None:
        """Allocates the moments now. After a backward pass they would fragment the memory."""
        for parameter in self.parameters.values():
            self._adamw.state[parameter] = _zero_moments(parameter)

    def clip(self) -> float:
        """Masks and clips the gradient, and returns its norm before clipping."""
        for name, may_change in self.mask.items():
            gradient = self.parameters[name].grad
            assert gradient is not None
            gradient.mul_(may_change)
        parameters = self.parameters.values()
        norm: Any = torch.nn.utils.clip_grad_norm_(parameters, self._train.max_grad_norm)
        return (norm.full_tensor() if is_sharded(norm) else norm).item()

    def step(self, lr: float) -> None:
        """Applies the gradient at the rate `lr`, and zeroes it."""
        decay = self._train.weight_decay
        # AdamW would decay all entries, so those of a mask are decayed here.
        self._adamw.param_groups[0].update(lr=lr, weight_decay=0 if self.mask else decay)
        for name, may_change in self.mask.items():
            weight = self.parameters[name].data
            weight.addcmul_(weight, may_change.to(weight.dtype), value=-lr * decay)
        self._adamw.step()
        self.discard()

    def discard(self) -> None:
        """Zeroes the gradient."""
        self._adamw.zero_grad(set_to_none=False)

    def state(self, prefix: str) -> dict[str, Tensor]:
        """Returns the parameters and their moments, under names that begin with `prefix`."""
        weights = {f"{prefix}/{name}": local(weight) for name, weight in self.parameters.items()}
        return weights | self.moments(prefix)

    def moments(self, prefix: str) -> dict[str, Tensor]:
        """Returns the moments alone, for a second optimizer of the same parameters."""
        return {
            f"{prefix}/{name}/{key}": local(value)
            for name, parameter in self.parameters.items()
            for key, value in self._adamw.state.get(parameter, {}).items()
        }

    @torch.no_grad()
    def restore(self, prefix: str, state: Mapping[str, Tensor]) -> None:
        """Loads what `state` returned."""
        for name, parameter in self.parameters.items():
            local(parameter).copy_(state[f"{prefix}/{name}"])
        self.restore_moments(prefix, state)

    def restore_moments(self, prefix: str, state: Mapping[str, Tensor]) -> None:
        """Loads what `moments` returned."""
        for name, parameter in self.parameters.items():
            if f"{prefix}/{name}/step" not in state:  # the optimizer had not stepped yet
                continue
            if parameter not in self._adamw.state:
                self._adamw.state[parameter] = _zero_moments(parameter)
            for key, moment in self._adamw.state[parameter].items():
                local(moment).copy_(state[f"{prefix}/{name}/{key}"])


def _zero_moments(parameter: Tensor) -> dict[str, Tensor]:
    averages = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
    return {"step": local(parameter).new_zeros(()), **averages}
