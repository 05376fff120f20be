"""AdamW over named parameters, with a schedule that depends on the step alone."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from marl_llm.settings import TrainSettings

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def lr_factor(settings: TrainSettings, step: int) -> float:
    """Steps count from 1. Decay begins after the warm-up, and the last step still learns."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    done = (step - 1 - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[
        settings.schedule
    ]


class Optimizer:
    def __init__(self, parameters: Mapping[str, Tensor], settings: TrainSettings) -> None:
        self._parameters, self._max_norm = parameters, settings.max_grad_norm
        self._adamw = torch.optim.AdamW(parameters.values(), weight_decay=settings.weight_decay, fused=True)
        for parameter in parameters.values():
            # Made in the middle of a backward pass, they would split the memory that activations reuse.
            parameter.grad = torch.zeros_like(parameter)

    def clip(self) -> float:
        """Gives the gradient's norm before clipping."""
        return torch.nn.utils.clip_grad_norm_(self._parameters.values(), self._max_norm).item()

    def step(self, lr: float) -> None:
        self._adamw.param_groups[0]["lr"] = lr
        self._adamw.step()
        self.discard()

    def discard(self) -> None:
        self._adamw.zero_grad(set_to_none=False)

    def state(self, prefix: str) -> dict[str, Tensor]:
        """The parameters and their moments, flat, as safetensors stores them."""
        state = {}
        for name, parameter in self._parameters.items():
            state[f"{prefix}/{name}"] = parameter.detach()
            state |= {
                f"{prefix}/{name}/{key}": value for key, value in self._adamw.state.get(parameter, {}).items()
            }
        return state

    @torch.no_grad()
    def restore(self, prefix: str, state: Mapping[str, Tensor]) -> None:
        for name, parameter in self._parameters.items():
            parameter.copy_(state[f"{prefix}/{name}"])
            if f"{prefix}/{name}/step" in state:
                moments = {
                    key: state[f"{prefix}/{name}/{key}"].to(parameter.device, copy=True) for key in _MOMENTS
                }
                self._adamw.state[parameter] = moments
