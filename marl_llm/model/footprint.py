"""A model's memory, estimated without loading it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from marl_llm.model.loading import Targets, skeleton
from marl_llm.policies.model_info import ModelInfo

_BYTES = {
    "nf4": 0.5625,
    "fp4": 0.5625,
    "gptq": 0.53,
    "awq": 0.53,
    "int8": 1,
    "fp8": 1,
}  # a weight, with scales


@dataclass(frozen=True)
class Footprint:
    """The bytes that one token takes."""

    cache_per_token: int
    activations_per_token: int
    logits_per_token: int = 0  # on the plain path: logits, log-probs and their gradients, in float32
    products_per_token: int = 0  # the outputs of all linear layers

    @classmethod
    def of(cls, info: ModelInfo, dtype: torch.dtype) -> "Footprint":
        """Estimates the model of `info`, computing in `dtype`."""
        config = info.text_config

        def first(*keys: str) -> Any:
            """The largest value in any layer, of the first key that has one."""
            values = ([getattr(layer, key, None) or 0 for layer in info.layer_configs] for key in keys)
            return next((int(np.max(own)) for own in values if any(own)), 0)

        hidden, layers, heads = (
            config.hidden_size,
            config.num_hidden_layers,
            first("num_attention_heads") or 1,
        )
        head = first("head_dim") or hidden // heads
        query, key = heads * head, (first("num_key_value_heads") or heads) * head
        inner = first("intermediate_size") or 4 * hidden
        if experts := first("num_experts_per_tok", "top_k_experts"):  # each also gets a copy of the token
            inner = experts * ((first("moe_intermediate_size") or inner) + hidden)
        return cls(
            cache_per_token=layers * 2 * key * dtype.itemsize,
            activations_per_token=layers * (4 * hidden + 3 * query + 6 * key + 3 * inner) * dtype.itemsize,
            logits_per_token=4 * 4 * config.vocab_size,
            products_per_token=layers
            * (2 * hidden + query + 2 * key + 2 * inner * (not experts))
            * dtype.itemsize,
        )


@dataclass(frozen=True)
class Weights:
    """A model's weights, counted in its modules."""

    count: int
    nbytes: int
    adapter_per_rank: int  # parameters, with the default targets
    remark: str | None  # on those targets

    @classmethod
    def of(cls, info: ModelInfo, dtype: torch.dtype) -> "Weights":
        """Counts the model of `info`, held in `dtype` where it is not quantised."""
        model = skeleton(info)
        targets = Targets(model)
        count = sum(weight.numel() for weight in model.parameters())
        linear = sum(layer.weight.numel() for layer in targets.linear.values())
        nbytes = (count - linear) * dtype.itemsize + linear * _BYTES.get(info.quantized or "", dtype.itemsize)
        per_rank = sum(sum(targets.linear[name].weight.shape) for name in targets.default)
        return cls(count, round(nbytes), per_rank, targets.remark(targets.default))
