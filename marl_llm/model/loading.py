"""Loads a base model or only its shapes, finds the layers to adapt, and estimates its memory."""

import contextlib
import copy
import logging
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from peft import LoraConfig
from safetensors import SafetensorError
from torch import nn
from transformers import BitsAndBytesConfig, GenerationConfig, Mxfp4Config
from transformers.pytorch_utils import Conv1D

from marl_llm.config.schema import LoraSettings
from marl_llm.errors import InputError
from marl_llm.policies.model_info import ModelInfo, cannot_load
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.utils.importing import require

BITSANDBYTES = ("nf4", "fp4", "int8")
# The names by which PEFT adapts the experts of a mixture.
EXPERT_TARGETS = ("gate", "gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")
# The bytes of one quantised weight, with its share of the scales.
_BYTES = {"nf4": 0.5625, "fp4": 0.5625, "gptq": 0.53, "awq": 0.53, "int8": 1, "fp8": 1}


def load_model(info: ModelInfo, device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
    """Loads the model of `info` with `options` onto `device`, frozen and in evaluation mode."""
    # On a GPU, Transformers would download kernels for many layers, some with no backward pass.
    options |= {"use_kernels": False} | _quantization(info, dtype)
    if getattr(info.text_config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the default kernel may ignore the cap
    try:
        model = info.auto_class.from_pretrained(info.name, dtype=dtype, device_map=device, **options)
    except ImportError as error:
        raise InputError(f"model.name: '{info.name}' needs a library that is missing. {error}") from error
    except (OSError, ValueError, SafetensorError) as error:
        raise cannot_load("model.name", info.name, error) from error
    model.requires_grad_(False).eval()  # dropout would change the log-probs from pass to pass
    model.generation_config = GenerationConfig()  # its top_k and penalties are not ours
    quantizer = getattr(model, "hf_quantizer", None)
    if info.quantized in BITSANDBYTES:
        _make_repeatable(model, dtype)
    elif quantizer and not quantizer.is_trainable:
        raise InputError(
            f"model.name: no gradient passes through the {info.quantized} layers of '{info.name}'. "
            "Take the model that is not quantised, with model.quantize=nf4 if memory is short."
        )
    return model


def skeleton(info: ModelInfo) -> Any:
    """Returns the model's modules with no memory behind their weights."""
    _import_bitsandbytes()
    with torch.device("meta"):
        return info.auto_class.from_config(copy.deepcopy(info.config))


def check_models(team_spec: TeamSpec) -> None:
    """Raises InputError if the learner cannot load a model of the team. It loads no weights."""
    for info in team_spec.learners_models.values():
        if info.quantized and team_spec.config.train.ranks > 1:
            raise InputError(
                f"train.shards: '{info.name}' is quantised to {info.quantized}, and cannot be "
                "sharded. Take the model that is not quantised, or use ray.data_parallel."
            )
        _check_libraries(info)


def _check_libraries(info: ModelInfo) -> None:
    """Raises InputError if the model is to be quantised by a library that is not installed."""
    _import_bitsandbytes()
    if info.quantized in BITSANDBYTES:
        require("bitsandbytes", "quantize")


def _import_bitsandbytes() -> None:
    """Imports bitsandbytes, if it is installed, with the library `kernels` hidden from it.

    On some CPUs its import would fetch native code from the Hub, for layers that we never use. PEFT
    imports it for any model, so this must come first.
    """
    if "bitsandbytes" in sys.modules:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with contextlib.ExitStack() as undo, contextlib.suppress(ImportError):
        if "kernels" in sys.modules:
            undo.callback(sys.modules.update, kernels=sys.modules["kernels"])
        undo.callback(sys.modules.pop, "kernels")
        sys.modules["kernels"] = None  # type: ignore[assignment]
        import bitsandbytes  # noqa: F401


def _quantization(info: ModelInfo, dtype: torch.dtype) -> dict[str, Any]:
    _check_libraries(info)
    if info.quantize == "nf4":
        four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        return {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **four_bits)}
    if info.quantize == "int8":
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    if info.stored_quantization == "mxfp4":  # gpt-oss, whose kernels have no backward pass
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    return {}


def _make_repeatable(model: Any, dtype: torch.dtype) -> None:
    """Makes bitsandbytes give a token the same output in any batch, with a gradient or without."""
    layers = require("bitsandbytes.nn", "quantize")
    for module in model.modules():
        if isinstance(module, layers.Linear4bit):
            module.compute_dtype = dtype
            # Without a gradient it would repack its weights, in a form that has no backward pass.
            module.support_avx512bf16_for_cpu = False
        elif isinstance(module, layers.Linear8bitLt):
            module.state.threshold = 0.0  # one row's outliers would change all rows' rounding


class Targets:
    """The linear layers of the text decoder of `model`, which has no adapters yet."""

    def __init__(self, model: Any) -> None:
        decoder = model.get_decoder()
        names = {module: name for name, module in model.named_modules()}
        self.decoder_name: str = names[decoder]
        self.is_multimodal = model.config.get_text_config() is not model.config
        stacked = [name for name, weight in model.named_parameters() if weight.ndim == 3]
        self.has_experts = any("expert" in name or "moe" in name for name in stacked)
        head = model.get_output_embeddings()
        self.linear: dict[str, Any] = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and module is not head
            if not self.is_multimodal or name.startswith(f"{self.decoder_name}.")
        }
        # Experts are no linear layers, and PEFT confuses a dense MLP beside them with them.
        self.default = list(self.linear)
        if self.has_experts:
            self.default = [name for name in self.linear if re.search("attn|attention", name)]

    def config(self, lora: LoraSettings, overrides: Mapping[str, Any]) -> LoraConfig:
        """Returns PEFT's configuration for `lora`, with the fields in `overrides` replaced."""
        config = LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets, task_type="CAUSAL_LM"
        )
        if lora.targets == "all-linear" and self.has_experts:
            config.target_modules = set(self.default)
        elif isinstance(lora.targets, str) and lora.targets.isidentifier():
            config.target_modules = {lora.targets}
        if self.is_multimodal:
            config.exclude_modules = rf"(?!{re.escape(self.decoder_name)}\.).*"
        for field, value in overrides.items():
            setattr(config, field, value)
        return config

    def remark(self, adapted: list[str]) -> str | None:
        """Names the kinds of the `adapted` layers, if `all-linear` leaves part of the model out."""
        if not (self.has_experts or self.is_multimodal):
            return None
        names = [name.removesuffix(".base_layer").rpartition(".")[2] for name in adapted]
        kinds = ", ".join(dict.fromkeys(names))
        return f"Adapted in the text decoder: {kinds}. All else stays frozen"


@dataclass(frozen=True)
class Footprint:
    """The bytes that one token takes."""

    cache_per_token: int
    activations_per_token: int
    logits_per_token: int = 0  # on the plain path: logits, log-probs and their gradients
    products_per_token: int = 0  # the outputs of all linear layers

    @classmethod
    def of(cls, info: ModelInfo, dtype: torch.dtype) -> "Footprint":
        """Estimates the model of `info`, computing in `dtype`."""
        config = info.text_config

        def size(*keys: str) -> int:
            """The largest value in any layer, of the first of `keys` that is set; or else 0."""
            for key in keys:
                values = [getattr(layer, key, None) or 0 for layer in info.layer_configs]
                if any(values):
                    return int(np.max(values))
            return 0

        hidden = config.hidden_size
        heads = size("num_attention_heads") or 1
        head_dim = size("head_dim") or hidden // heads
        query = heads * head_dim
        key = (size("num_key_value_heads") or heads) * head_dim
        inner = size("intermediate_size") or 4 * hidden
        products = 2 * hidden + query + 2 * key
        experts = size("num_experts_per_tok", "top_k_experts")
        if experts:  # each also gets a copy of the token
            inner = experts * ((size("moe_intermediate_size") or inner) + hidden)
        else:
            products += 2 * inner
        in_all_layers = config.num_hidden_layers * dtype.itemsize  # the bytes of one number in each
        return cls(
            cache_per_token=2 * key * in_all_layers,
            activations_per_token=(4 * hidden + 3 * query + 6 * key + 3 * inner) * in_all_layers,
            logits_per_token=4 * config.vocab_size * torch.float32.itemsize,
            products_per_token=products * in_all_layers,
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
        linear_bytes = linear * _BYTES.get(info.quantized or "", dtype.itemsize)
        nbytes = linear_bytes + (count - linear) * dtype.itemsize
        per_rank = sum(sum(targets.linear[name].weight.shape) for name in targets.default)
        return cls(count, round(nbytes), per_rank, targets.remark(targets.default))
