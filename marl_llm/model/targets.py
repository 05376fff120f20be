"""Which layers of a model a new adapter changes."""

import json
import re
from typing import Any

from peft import LoraConfig
from torch import nn
from transformers.pytorch_utils import Conv1D

from marl_llm.config.schema import LoraSettings

EXPERT_TARGETS = ("gate", "gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")  # to PEFT
_TARGET_KEYS = ("target_modules", "target_parameters", "exclude_modules", "rank_pattern", "alpha_pattern")


class Targets:
    """The linear layers of the text decoder of `model`, which has no adapters yet."""

    def __init__(self, model: Any) -> None:
        decoder = model.get_decoder()
        self.decoder_name: str = next(name for name, module in model.named_modules() if module is decoder)
        self.is_multimodal = model.config.get_text_config() is not model.config
        self.has_experts = any(
            "expert" in name or "moe" in name for name, weight in model.named_parameters() if weight.ndim == 3
        )
        head = model.get_output_embeddings()
        self.linear: dict[str, Any] = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and module is not head
            if not self.is_multimodal or name.startswith(f"{self.decoder_name}.")
        }
        # Experts are no linear layers, and PEFT confuses a dense MLP beside them with them.
        self.default = [
            name for name in self.linear if not self.has_experts or re.search("attn|attention", name)
        ]

    def config(self, lora: LoraSettings, earlier: str | None = None) -> LoraConfig:
        """Returns PEFT's configuration for `lora`, on the layers of any `earlier` adapter_config.json."""
        config = LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets, task_type="CAUSAL_LM"
        )
        if lora.targets == "all-linear" and self.has_experts:
            config.target_modules = set(self.default)
        elif isinstance(lora.targets, str) and lora.targets.isidentifier():
            config.target_modules = {lora.targets}
        if self.is_multimodal:
            config.exclude_modules = rf"(?!{re.escape(self.decoder_name)}\.).*"
        stored = json.loads(earlier or "{}")
        for key in stored.keys() & _TARGET_KEYS:
            setattr(config, key, set(stored[key]) if isinstance(stored[key], list) else stored[key])
        return config

    def remark(self, adapted: list[str]) -> str | None:
        """Says what the layers `adapted` are, for a model in which `all-linear` is not everything."""
        if not (self.has_experts or self.is_multimodal):
            return None
        kinds = ", ".join(
            dict.fromkeys(name.removesuffix(".base_layer").rpartition(".")[2] for name in adapted)
        )
        return f"Adapted in the text decoder: {kinds}. All else stays frozen"
