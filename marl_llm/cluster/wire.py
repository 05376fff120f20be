"""Adapters as arrays, which the object store shares without pickling them."""

from collections.abc import Mapping

import numpy as np
import torch

from marl_llm.model.backbone import Adapter, LowRank

Arrays = dict[str, tuple[np.ndarray, np.ndarray, float]]


def to_arrays(adapter: Mapping[str, LowRank]) -> Arrays:
    return {
        layer: (down.detach().cpu().numpy(), up.detach().cpu().numpy(), scale)
        for layer, (down, up, scale) in adapter.items()
    }


def from_arrays(arrays: Arrays) -> Adapter:
    return {
        layer: LowRank(torch.tensor(down), torch.tensor(up), scale)
        for layer, (down, up, scale) in arrays.items()
    }
