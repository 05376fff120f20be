"""KVCOMM's arithmetic: how far a text is from anchors, whether they can stand for it, and the estimate."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Kv = Mapping[int, Tensor]  # by layer, each [tokens, 2, key heads, dim]: a token's keys, then its values
_COUNTED_WEIGHT = 0.9


class Distance(NamedTuple):
    """How far the base of a text is from that of an anchor, cut to the text's length."""

    total: float  # the L2 norm of the values' difference, over all layers, heads and tokens
    by_token: Tensor  # [tokens, 2], the mean absolute difference of the keys and of the values


def distance(base: Kv, anchor: Kv) -> Distance:
    """Compares `base` with the first tokens of `anchor`."""
    norms, means = [], []
    for layer, own in base.items():
        difference = (own - anchor[layer][: len(own)]).flatten(2).float()
        norms.append(torch.linalg.vector_norm(difference[:, 1]))
        means.append(difference.abs_().mean(-1))
    return Distance(torch.stack(norms).norm().item(), torch.stack(means).mean(0))


def anchor_weights(totals: Sequence[float]) -> Tensor:
    """Returns the softmax of the negated distances `totals`."""
    return torch.tensor(totals, dtype=torch.float64).neg().softmax(0)


def entropy(weights: Tensor) -> float:
    """Returns the entropy of `weights`, in bits."""
    return torch.special.entr(weights).sum().item() / math.log(2)


def is_shareable(weights: Tensor, gamma: float) -> bool:
    """The entropy test: whether there are several anchors, and few of them hold most of the `weights`."""
    # Rounding must not fail equal weights at gamma 1, which turns the test off.
    return len(weights) >= 2 and (gamma == 1 or entropy(weights) <= gamma * math.log2(len(weights)))


def heaviest(weights: Tensor) -> list[int]:
    """Returns the fewest anchors that hold 0.9 of the `weights`. These count as used."""
    ordered, numbers = weights.sort(descending=True, stable=True)
    return numbers[ordered.cumsum(0) - ordered < _COUNTED_WEIGHT].tolist()


def token_weights(distances: Sequence[Distance]) -> Tensor:
    """Returns each anchor's weight for each token's keys and values: [anchors, tokens, 2]."""
    return torch.stack([own.by_token for own in distances]).neg().softmax(0)


def corrected(base: Tensor, offsets: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """Returns one layer's `base` plus the anchors' weighted `offsets`, in float32."""
    total = base.to(torch.float32, copy=True)
    for offset, weight in zip(offsets, weights, strict=True):
        total.addcmul_(offset[: len(base)], weight[:, :, None, None])
    return total
