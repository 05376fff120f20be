"""A policy's weights as arrays, which the object store shares without pickling them."""

from collections.abc import Mapping
from typing import Any

import torch

from marl_llm.model.backbone import Published, converted

Arrays = Mapping[str, Any]  # as `Published`, with an array for each tensor


def to_arrays(weights: Published) -> Arrays:
    return converted(weights, lambda tensor: tensor.detach().cpu().numpy())


def from_arrays(arrays: Arrays) -> Published:
    return converted(arrays, torch.tensor)
