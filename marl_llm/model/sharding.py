"""A model's weights sharded over the ranks of torch's default process group, by FSDP2."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.distributed import DistributedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

T = TypeVar("T")
_HOOK = "maybe_distribute_model"  # called between building a model and reading its weights


class ShardedRoot(nn.Module):
    """FSDP's root module. Each layer is gathered while it runs, and all other weights during `forward`.

    The packed path reads the output layer without calling it, so the model itself cannot be the root.
    Adapters are added later, and so stay whole on every rank.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))

    def forward(self, work: Callable[[], T]) -> T:
        return work()

    def load(self, from_pretrained: Callable[..., T]) -> T:
        """Calls `from_pretrained` so that it shards the empty model, and then reads this rank's part alone.

        Transformers' own plan names the modules of few families, and has the model as its root.
        """
        setattr(PreTrainedModel, _HOOK, staticmethod(lambda model, *_: self._shard(model)))
        try:
            return from_pretrained(distributed_config=DistributedConfig())
        finally:
            delattr(PreTrainedModel, _HOOK)

    def _shard(self, model: Any) -> Any:
        from torch.distributed.fsdp import fully_shard

        self.model = model
        model.tie_weights()
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        for module in (*reversed(layers), self):
            sharded = fully_shard(module, mesh=self._mesh, reshard_after_forward=True)
            # A rank's loss is its part of the whole, so gradients are added and not averaged.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        return model


def is_sharded(tensor: Tensor) -> bool:
    """Whether this rank holds only some rows of `tensor`."""
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> Tensor:
    """Returns the rows of `tensor` that this rank holds, as a view without a gradient."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def rows_of(rank: int, ranks: int, shape: Sequence[int]) -> slice:
    """Returns the rows that FSDP gives to `rank`, of a weight of this `shape`."""
    size = -(-shape[0] // ranks)
    return slice(min(rank * size, shape[0]), min((rank + 1) * size, shape[0]))


def copy_own_rows(whole: Tensor, weight: Tensor) -> None:
    """Copies into `weight` as much of `whole` as this rank holds. Raises ValueError if the shapes differ."""
    if whole.shape != weight.shape:
        raise ValueError(f"a weight has the shape {list(whole.shape)}, and not {list(weight.shape)}")
    rows = rows_of(dist.get_rank(), dist.get_world_size(), whole.shape) if is_sharded(weight) else ...
    local(weight).copy_(whole[rows])
