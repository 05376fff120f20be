"""One copy of a base model, and the PEFT LoRA adapters on it."""

import contextlib
import copy
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer, ParamWrapper
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from marl_llm.config.schema import LoraSettings
from marl_llm.errors import InputError
from marl_llm.model.loading import EXPERT_TARGETS, Targets, load_model
from marl_llm.model.tensors import WeightFiles, copy_local_rows, local
from marl_llm.model.vision import Vision, has_pictures
from marl_llm.policies.model_info import ModelInfo
from marl_llm.types import ADAPTER_FILES, FULL_FILES

log = logging.getLogger("marl_llm")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = ADAPTER_FILES
_NOT_PLAIN_LORA = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "alora_invocation_tokens",
    "trainable_token_indices",
    "layer_replication",
)


class LoraWeights(NamedTuple):
    """One layer's LoRA matrices, which add `scale * x @ down.T @ up.T` to its output."""

    down: Tensor
    up: Tensor
    scale: float


Adapter = dict[str, LoraWeights]  # by layer name; empty for the base model
PolicyWeights = Mapping[str, LoraWeights | Tensor]  # an adapter, or all of a model's weights


def converted(weights: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Returns a policy's `weights` with `convert` applied to each tensor."""
    result = {}
    for name, weight in weights.items():
        if isinstance(weight, LoraWeights):
            result[name] = LoraWeights(convert(weight.down), convert(weight.up), weight.scale)
        else:
            result[name] = convert(weight)
    return result


class Backbone:
    """A base model's weights on one device, with the adapters of the policies that share them.

    The weights are in `dtype`, and matrix products in `compute_dtype`. With a `ShardedRoot` as `root`,
    this process holds only its part of the base weights.
    """

    def __init__(
        self,
        info: ModelInfo,
        device: torch.device,
        dtype: torch.dtype,
        compute_dtype: torch.dtype | None = None,
        root: Any = None,
    ) -> None:
        self.info = info
        self.device = device
        self.dtype = dtype
        self.compute_dtype = compute_dtype or dtype
        self.root = root
        load = partial(load_model, info, device, dtype)
        self.model = self.root.load(load) if self.root else load()
        self.targets = Targets(self.model)
        self.decoder_name = self.targets.decoder_name
        self.decoder = self.model.get_submodule(self.decoder_name)
        self._vision = Vision(self.model, info.pictures) if info.pictures else None
        self._peft: Any = None
        # By policy. PEFT makes attributes of its adapters' names, so users' names stay out of it.
        self._peft_names: dict[str, str] = {}
        self.lora_layers: dict[str, Any] = {}  # PEFT's, that hold any adapter
        self._adapters: dict[str, Adapter] = {}
        self._states: dict[str, dict[str, Tensor]] = {}  # what `_state` has found
        self._active: str | None = None
        self.owner: str | None = None  # the policy that has all the weights to itself

    def add_adapter(
        self, name: str, lora: LoraSettings, seed: int, overrides: Mapping[str, Any], trained: bool
    ) -> None:
        """Adds a new adapter for the policy `name`. `overrides` sets fields of PEFT's `LoraConfig`."""
        try:
            self._inject(name, self.targets.config(lora, overrides), seed, trained)
            adapted = [*self._adapters[name], *(EXPERT_TARGETS if self.adapts_experts else ())]
            listed = lora.targets if isinstance(lora.targets, list) else []
            for target in listed:  # PEFT lets one pass that matches nothing
                if not any(f".{layer}".endswith(f".{target}") for layer in adapted):
                    raise ValueError(f"no layer is named {target}")
        except (ValueError, re.error) as error:
            linear = sorted({layer.rpartition(".")[2] for layer in self.targets.linear})
            raise InputError(
                f"lora.targets: {lora.targets!r} does not name linear layers of the decoder. "
                f"Use 'all-linear', or a list from {linear}."
            ) from error

    @property
    def is_exact(self) -> bool:
        """Whether any two ways to compute a token agree to the rounding of float32."""
        return self.compute_dtype == torch.float32 and self.info.quantized in (None, "nf4", "fp4")

    @property
    def adapts_experts(self) -> bool:
        """Whether an adapter changes weights outside linear layers, which only PEFT can apply."""
        return any(isinstance(layer, ParamWrapper) for layer in self.lora_layers.values())

    @property
    def vision(self) -> Vision:
        """The vision tower of a model that takes pictures. All policies must share it."""
        assert self._vision is not None
        if self.root:
            raise InputError("train.shards: a sharded learner takes no pictures. Use ray.data_parallel.")
        for name, adapter in self._adapters.items():
            if not all(layer.startswith(f"{self.decoder_name}.") for layer in adapter):
                raise InputError(
                    f"The adapter of '{name}' changes the vision tower, so it takes no pictures."
                )
        return self._vision

    def stock_inputs(self, sequences: Sequence[Sequence[int]], ids: Tensor) -> dict[str, Any]:
        """Returns the stock model's arguments for `sequences`, which `ids` holds padded."""
        if has_pictures(sequences):
            return self.vision.arguments(sequences, ids)
        return {"input_ids": ids}

    def load_adapter(self, name: str, folder: Path, trained: bool) -> None:
        """Loads the PEFT adapter in `folder` for the policy `name`, frozen unless `trained`."""
        try:
            config = LoraConfig.from_pretrained(str(folder))
            weights = load_file(folder / ADAPTER_WEIGHTS)
            _require_plain_lora(config)
            made_for = config.base_model_name_or_path
            if made_for not in (None, self.info.name):
                log.warning(
                    "The adapter in %s was made for '%s', not '%s'.", folder, made_for, self.info.name
                )
            config.init_lora_weights = True
            config.base_model_name_or_path = None
            self._inject(name, config, 0, trained)
            if weights.keys() != self._state(name).keys():
                raise ValueError("its tensors are named for other layers")
            peft_name = self._peft_names[name]
            with self._showing_only(peft_name):
                set_peft_model_state_dict(self._peft, weights, adapter_name=peft_name)
        except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
            reason = str(error).splitlines()[0]
            raise InputError(
                f"The adapter in {folder} cannot be used with '{self.info.name}': {reason}"
            ) from error

    def give_weights_to(self, name: str, folder: Path | None, trained: bool) -> None:
        """Makes the base weights the policy `name`'s alone, and loads them from any `folder`."""
        self.owner = name
        if self._vision:  # the tower stays frozen
            self.decoder.requires_grad_(trained)
            self.model.get_output_embeddings().requires_grad_(trained)
        else:
            self.model.requires_grad_(trained)
        if folder is None:
            return
        try:
            with safe_open(folder / FULL_FILES[1], "pt") as file:
                stored = set(file.keys())
                if not stored >= self.parameters(name).keys():
                    raise ValueError("some of the model's weights are missing")
                for key, weight in self.model.state_dict().items():
                    if key in stored:
                        copy_local_rows(file.get_tensor(key), weight)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise InputError(
                f"The weights in {folder} do not fit '{self.info.name}': {error!s:.200}"
            ) from error

    def twin(self) -> "Backbone":
        """Returns a copy for another thread, with its own modules and the same frozen weights."""
        shared: list[Any] = [self.info, self._vision]
        for name, parameter in self.model.named_parameters():
            if "lora_" not in name and not parameter.requires_grad:
                shared.append(parameter)
        # bitsandbytes keeps its int8 weights in `state`.
        shared += [module.state for module in self.model.modules() if hasattr(module, "state")]
        return copy.deepcopy(self, memo={id(value): value for value in shared})

    def adapter_files(self, name: str) -> Mapping[str, bytes]:
        """Returns the files of the policy `name`: a PEFT adapter folder's, or a whole model's."""
        if name == self.owner:
            weights = converted(self.parameters(name), lambda x: local(x).cpu().contiguous())
            contents = self.model.config.to_json_string().encode(), save(weights, {"format": "pt"})
            return dict(zip(FULL_FILES, contents, strict=True))
        config = self._peft.peft_config[self._peft_names[name]].to_dict()
        config |= {"base_model_name_or_path": self.info.name, "inference_mode": True}
        text = json.dumps(config, indent=2, sort_keys=True, default=sorted)
        return WeightFiles(ADAPTER_FILES, text.encode(), self._state(name))

    def adapter(self, name: str | None) -> Adapter:
        """Returns the live LoRA parameters of the policy `name`; none for the bare base model."""
        return self._adapters.get(name, {}) if name else {}

    def published(self, name: str) -> PolicyWeights:
        """Returns the live parameters that a sampler needs for policy `name`, beyond the base."""
        return self.trained_parameters(name) if name == self.owner else self.adapter(name)

    def trained_parameters(self, name: str) -> dict[str, Tensor]:
        """Returns those `parameters` that get a gradient, which a vision tower does not."""
        return {key: value for key, value in self.parameters(name).items() if value.requires_grad}

    def parameters(self, name: str) -> dict[str, Tensor]:
        """Returns the parameters of the policy `name`, under the keys that checkpoints use."""
        if name == self.owner:
            return dict(self.model.named_parameters())
        return {
            f"{layer}.{side}": getattr(pair, side)
            for layer, pair in self.adapter(name).items()
            for side in ("down", "up")
        }

    def activate(self, name: str | None) -> None:
        """Makes PEFT's own layers apply the adapter of the policy `name`, or none."""
        name = name if name in self._peft_names else None
        if self._peft is None or name == self._active:
            return
        self._active = name
        # PEFT would freeze every adapter but the active one, so it is shown none.
        with self._showing_only(None):
            self._peft.base_model.set_adapter([self._peft_names[name]] if name else [])

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which products are computed in `compute_dtype`."""
        if self.compute_dtype == self.dtype:
            return contextlib.nullcontext()
        # Each weight is read once in a pass, and a graph cannot capture the cache.
        return torch.autocast(self.device.type, self.compute_dtype, cache_enabled=False)

    @contextlib.contextmanager
    def rounding_anew(self) -> Iterator[None]:
        """Changes the last bit of some embeddings' numbers, so that every layer rounds anew."""

        def nudge(module: Any, inputs: Any, embeddings: Tensor) -> None:
            embeddings[..., ::16] *= 1 + torch.finfo(self.compute_dtype).eps

        with self.decoder.get_input_embeddings().register_forward_hook(nudge):
            yield

    @contextlib.contextmanager
    def checkpointing(self, enabled: bool, restore: Callable[[], object]) -> Iterator[None]:
        """Has the backward pass recompute each decoder layer, if `enabled`.

        `restore` puts the pass's adapter back first, since another may be active by then.
        Transformers' own switch needs training mode, which turns dropout on.
        """

        def recomputable(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            restore()
            return forward(*args, **kwargs)

        layers = []
        if enabled and torch.is_grad_enabled():
            layers = [m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer)]
        for layer in layers:
            layer.forward = partial(checkpoint, recomputable, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward

    @contextlib.contextmanager
    def _showing_only(self, peft_name: str | None) -> Iterator[None]:
        """Hides every other adapter from PEFT. One that is added within the block stays.

        Whatever PEFT does for one adapter, it walks the modules of all. So a team's cost would grow
        with the square of its roles.
        """
        children = [child for layer in self.lora_layers.values() for child in layer.children()]
        tables = [child for child in children if isinstance(child, nn.ModuleDict)]
        originals = [table._modules for table in tables]
        for table in tables:
            table._modules = {peft_name: table[peft_name]} if peft_name and peft_name in table else {}
        try:
            yield
        finally:
            for table, modules in zip(tables, originals, strict=True):
                modules.update(table._modules)
                table._modules = modules

    def _inject(self, name: str, config: Any, seed: int, trained: bool) -> None:
        peft_name = f"adapter{len(self._peft_names)}"
        self._peft_names[name] = peft_name
        with self._showing_only(peft_name), torch.random.fork_rng(devices=[]):
            config.fan_in_fan_out = any(isinstance(m, Conv1D) for m in self.model.modules())
            torch.default_generator.manual_seed(seed)
            if self._peft is None:
                self._peft = get_peft_model(self.model, config, adapter_name=peft_name)
                self._active = name
            else:
                self._peft.add_adapter(peft_name, config)
            self.model.eval()
            modules = self.model.named_modules()
            self.lora_layers = {key: module for key, module in modules if isinstance(module, LoraLayer)}
        self._adapters[name] = self._weights_of(peft_name)
        for parameter in self.parameters(name).values():
            parameter.requires_grad_(trained)

    def _weights_of(self, peft_name: str) -> Adapter:
        """The matrices of one of PEFT's adapters, which it turns to float32."""
        head = self.model.get_output_embeddings()
        adapter = {}
        for layer_name, layer in self.lora_layers.items():
            if peft_name not in layer.scaling:
                continue
            if layer is head or peft_name not in layer.lora_A:
                raise ValueError("it adapts the embeddings or the output head")
            down, up = layer.lora_A[peft_name].float(), layer.lora_B[peft_name].float()
            adapter[layer_name] = LoraWeights(down.weight, up.weight, layer.scaling[peft_name])
        if not adapter:
            raise ValueError("it adapts no layer of this model")
        return adapter

    def _state(self, name: str) -> dict[str, Tensor]:
        """The adapter's weights under PEFT's keys. They take long to find, so they are kept."""
        state = self._states.get(name)
        if state is None:
            peft_name = self._peft_names[name]
            with self._showing_only(peft_name):
                state = get_peft_model_state_dict(
                    self._peft, self._peft.state_dict(keep_vars=True), peft_name, save_embedding_layers=False
                )
            is_live = all(isinstance(tensor, nn.Parameter) for tensor in state.values())
            if is_live:  # copies would go stale
                self._states[name] = state
        return {key: tensor.detach() for key, tensor in state.items()}


def _require_plain_lora(config: Any) -> None:
    has_extras = any(getattr(config, name, None) for name in _NOT_PLAIN_LORA)
    if config.peft_type != "LORA" or config.bias != "none" or has_extras:
        raise ValueError("it is not plain LoRA")
    start = config.init_lora_weights
    if start not in (True, False, "gaussian", "eva", "orthogonal"):
        raise ValueError(f"'{start}' changes the base weights; convert it to plain LoRA first")
