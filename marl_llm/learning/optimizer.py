"""AdamW over named parameters, with a schedule that depends on the step alone."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from marl_llm.config.schema import TrainSettings
from marl_llm.model.sharding import is_sharded, local


def lr_factor(settings: TrainSettings, step: int) -> float:
    """Returns the schedule's factor on the learning rate at `step`, which counts from 1.

    Decay begins after the warm-up, and the last step still learns.
    """
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    done = (step - 1 - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return factors[settings.schedule]


class Optimizer:
    """AdamW with gradient clipping, whose state is a flat dict of the tensors that this rank holds.

    Args:
        parameters: the weights to train, by name.
        train: gives Adam's epsilon, the weight decay and the largest gradient norm.
        mask: if given, only its true entries ever change.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], train: TrainSettings, mask: Mapping[str, Tensor] | None = None
    ) -> None:
        self._parameters = parameters
        self._train = train
        self._masked = [(parameters[name], own) for name, own in (mask or {}).items()]
        decay = 0 if mask else train.weight_decay  # `step` decays a mask's entries itself
        self._adamw = torch.optim.AdamW(
            parameters.values(), eps=train.adam_epsilon, weight_decay=decay, fused=True
        )
        for parameter in parameters.values():
            # Made in the middle of a backward pass, they would split the memory that activations reuse.
            parameter.grad = torch.zeros_like(parameter)

    def reserve(self) -> None:
        """Allocates the moments now. After a backward pass they would fragment the activations' memory."""
        for parameter in self._parameters.values():
            self._adamw.state[parameter] = _zero_moments(parameter)

    def clip(self) -> float:
        """Masks and clips the gradient, and returns its norm before clipping."""
        for parameter, mask in self._masked:
            assert parameter.grad is not None
            parameter.grad.mul_(mask)
        norm: Any = torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._train.max_grad_norm)
        return (norm.full_tensor() if is_sharded(norm) else norm).item()

    def step(self, lr: float) -> None:
        """Applies the gradient at the rate `lr`, and zeroes it."""
        self._adamw.param_groups[0]["lr"] = lr
        for parameter, mask in self._masked:
            weight = parameter.data
            weight.addcmul_(weight, mask.to(weight.dtype), value=-lr * self._train.weight_decay)
        self._adamw.step()
        self.discard()

    def discard(self) -> None:
        """Zeroes the gradient."""
        self._adamw.zero_grad(set_to_none=False)

    def state(self, prefix: str) -> dict[str, Tensor]:
        """Returns the parameters and their moments, under names that begin with `prefix`."""
        values = {f"{prefix}/{name}": local(parameter) for name, parameter in self._parameters.items()}
        return values | self.moments(prefix)

    def moments(self, prefix: str) -> dict[str, Tensor]:
        """Returns the moments alone, for a second optimizer of the same parameters."""
        return {
            f"{prefix}/{name}/{key}": local(value)
            for name, parameter in self._parameters.items()
            for key, value in self._adamw.state.get(parameter, {}).items()
        }

    @torch.no_grad()
    def restore(self, prefix: str, state: Mapping[str, Tensor]) -> None:
        """Loads what `state` returned."""
        for name, parameter in self._parameters.items():
            local(parameter).copy_(state[f"{prefix}/{name}"])
        self.restore_moments(prefix, state)

    def restore_moments(self, prefix: str, state: Mapping[str, Tensor]) -> None:
        """Loads what `moments` returned."""
        for name, parameter in self._parameters.items():
            if f"{prefix}/{name}/step" in state:
                if parameter not in self._adamw.state:
                    self._adamw.state[parameter] = _zero_moments(parameter)
                for key, moment in self._adamw.state[parameter].items():
                    local(moment).copy_(state[f"{prefix}/{name}/{key}"])


def _zero_moments(parameter: Tensor) -> dict[str, Tensor]:
    averages = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
    return {"step": local(parameter).new_zeros(()), **averages}
