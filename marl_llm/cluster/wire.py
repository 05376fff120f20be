"""A policy's weights as arrays, which the object store shares without pickling them."""

from collections.abc import Mapping
from typing import Any

import torch

from marl_llm.model.backbone import PolicyWeights, converted
from marl_llm.model.sharding import local

Arrays = Mapping[str, Any]  # as `PolicyWeights`, with an array for each tensor


def to_arrays(weights: PolicyWeights) -> Arrays:
    return converted(weights, lambda tensor: local(tensor).cpu().numpy())


def from_arrays(arrays: Arrays) -> PolicyWeights:
    return converted(arrays, torch.tensor)
