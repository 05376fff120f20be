"""One copy of a base model, and the PEFT LoRA adapters on it.

Shows PEFT one adapter at a time.

Whatever PEFT does for one adapter, it walks the modules of all. So a team's cost would grow with the square
of its roles.
"""

import contextlib
import copy
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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


@contextlib.contextmanager
def only_adapter(layers: Iterable[Any], slot: str | None) -> Iterator[None]:
    """Hides every adapter but `slot` in PEFT's `layers`. One that is added within the block stays."""
    tables = [child for layer in layers for child in layer.children() if isinstance(child, nn.ModuleDict)]
    whole = [table._modules for table in tables]
    for table in tables:
        table._modules = {slot: table[slot]} if slot and slot in table else {}
    try:
        yield
    finally:
        for table, modules in zip(tables, whole, strict=True):
            modules.update(table._modules)
            table._modules = modules


log = logging.getLogger("marl_llm")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = ADAPTER_FILES


class LoraWeights(NamedTuple):
    """One layer's LoRA matrices, which add `scale * x @ down.T @ up.T` to its output."""

    down: Tensor
    up: Tensor
    scale: float


Adapter = dict[str, LoraWeights]  # by layer name; empty for the base model
PolicyWeights = Mapping[str, LoraWeights | Tensor]  # an adapter, or all of a model's weights by name


def converted(weights: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Returns a policy's `weights` with `convert` applied to each tensor."""
    return {
        name: LoraWeights(convert(own.down), convert(own.up), own.scale)
        if isinstance(own, LoraWeights)
        else convert(own)
        for name, own in weights.items()
    }


class Backbone:
    """A base model's weights on one device, with the adapters of the policies that share them.

    Args:
        info: the model.
        device: where the weights go.
        dtype: of the weights.
        compute_dtype: of the matrix products, if that is another.
        root: a `ShardedRoot`, if this process holds only its part of the base weights.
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
        self._slots: dict[str, str] = {}  # PEFT makes attributes of names, so users' names stay out of it
        self._layers: dict[str, Any] = {}
        self._adapters: dict[str, Adapter] = {}
        self._by_key: dict[str, dict[str, Tensor]] = {}
        self._active: str | None = None
        self.owner: str | None = None  # the policy that has all the weights to itself

    def add_adapter(
        self, name: str, lora: LoraSettings, seed: int, earlier: str | None = None, trained: bool = True
    ) -> None:
        """Adds a new adapter for the policy `name`.

        Args:
            name: the policy.
            lora: its rank and layers.
            seed: draws its `down` matrices; `up` is zero.
            earlier: a resumed run's adapter_config.json, whose layers it takes.
            trained: it gets a gradient.
        """
        try:
            self._inject(name, self.targets.config(lora, earlier), seed, trained)
            adapted = [*self._adapters[name], *(EXPERT_TARGETS if self.adapts_experts else ())]
            for target in lora.targets if isinstance(lora.targets, list) else ():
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
        """Whether an adapter changes weights that are in no linear layer, which only PEFT can apply."""
        return any(isinstance(layer, ParamWrapper) for layer in self.lora_layers().values())

    @property
    def vision(self) -> Vision:
        """The vision tower of a model that takes pictures. It must be the same for every policy."""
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
        return self.vision.arguments(sequences, ids) if has_pictures(sequences) else {"input_ids": ids}

    def load_adapter(self, name: str, folder: Path, trained: bool) -> None:
        """Loads the PEFT adapter in `folder` for the policy `name`, frozen unless `trained`."""
        try:
            config = LoraConfig.from_pretrained(str(folder))
            weights = load_file(folder / ADAPTER_WEIGHTS)
            _require_plain_lora(config)
            if (made_for := config.base_model_name_or_path) not in (None, self.info.name):
                log.warning(
                    "The adapter in %s was made for '%s', not '%s'.", folder, made_for, self.info.name
                )
            config.init_lora_weights, config.base_model_name_or_path = True, None
            self._inject(name, config, 0, trained)
            if weights.keys() != self._state(name).keys():
                raise ValueError("its tensors are named for other layers")
            with only_adapter(self._layers.values(), self._slots[name]):
                set_peft_model_state_dict(self._peft, weights, adapter_name=self._slots[name])
        except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
            reason = str(error).splitlines()[0]
            raise InputError(
                f"The adapter in {folder} cannot be used with '{self.info.name}': {reason}"
            ) from error

    def give_weights_to(self, name: str, folder: Path | None, trained: bool) -> None:
        """Makes the base weights themselves the policy `name`'s, loading them from `folder` if given."""
        self.owner = name
        for part in (self.decoder, self.model.get_output_embeddings()) if self._vision else (self.model,):
            part.requires_grad_(trained)
        if folder is None:
            return
        try:
            with safe_open(folder / FULL_FILES[1], "pt") as file:
                if not set(file.keys()) >= self.parameters(name).keys():
                    raise ValueError("some of the model's weights are missing")
                for key, weight in self.model.state_dict().items():
                    if key in file.keys():  # noqa: SIM118, it is no dict
                        copy_local_rows(file.get_tensor(key), weight)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise InputError(
                f"The weights in {folder} do not fit '{self.info.name}': {error!s:.200}"
            ) from error

    def twin(self) -> "Backbone":
        """Returns a copy for another thread, with its own modules and the same frozen weights."""
        base = [p for name, p in self.model.named_parameters() if "lora_" not in name and not p.requires_grad]
        int8_weights = [module.state for module in self.model.modules() if hasattr(module, "state")]
        shared = (self.info, self._vision, *base, *int8_weights)
        return copy.deepcopy(self, {id(each): each for each in shared})

    def adapter_files(self, name: str) -> Mapping[str, bytes]:
        """Returns the files of the policy `name`: a PEFT adapter folder's, or a whole model's."""
        if name == self.owner:
            weights = {key: local(value).cpu().contiguous() for key, value in self.parameters(name).items()}
            contents = self.model.config.to_json_string().encode(), save(weights, {"format": "pt"})
            return dict(zip(FULL_FILES, contents, strict=True))
        config = self._peft.peft_config[self._slots[name]].to_dict()
        config |= {"base_model_name_or_path": self.info.name, "inference_mode": True}
        text = json.dumps(config, indent=2, sort_keys=True, default=sorted)
        return WeightFiles(ADAPTER_FILES, text.encode(), self._state(name))

    def adapter(self, name: str | None) -> Adapter:
        """Returns the live LoRA parameters of the policy `name`; none for the bare base model."""
        return self._adapters.get(name, {}) if name else {}

    def published(self, name: str) -> PolicyWeights:
        """Returns the live parameters of the policy `name` that a sampler needs beyond the base model."""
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

    def lora_layers(self) -> dict[str, Any]:
        """Returns the PEFT layers that hold any adapter, by module name."""
        return self._layers

    def activate(self, name: str | None) -> None:
        """Makes PEFT's own layers apply the adapter of the policy `name`, or none."""
        name = name if name in self._slots else None
        if self._peft is None or name == self._active:
            return
        self._active = name
        # PEFT ties `requires_grad` to the active adapter, but it cannot change those that it does not see.
        with only_adapter(self._layers.values(), None):
            self._peft.base_model.set_adapter([self._slots[name]] if name else [])

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which products are computed in `compute_dtype`."""
        if self.compute_dtype == self.dtype:
            return contextlib.nullcontext()
        # Each weight is read once in a pass, and a graph cannot capture the cache.
        return torch.autocast(self.device.type, self.compute_dtype, cache_enabled=False)

    @contextlib.contextmanager
    def rounding_anew(self) -> Iterator[None]:
        """Changes the last bit of a few numbers in each embedding, so that every layer rounds differently."""

        def nudge(module: Any, inputs: Any, embeddings: Tensor) -> None:
            embeddings[..., ::16] *= 1 + torch.finfo(self.compute_dtype).eps

        with self.decoder.get_input_embeddings().register_forward_hook(nudge):
            yield

    @contextlib.contextmanager
    def checkpointing(self, enabled: bool, restore: Callable[[], object]) -> Iterator[None]:
        """Recomputes each decoder layer in the backward pass, after `restore` has put its adapter back.

        Transformers' own switch needs training mode, which turns dropout on.
        """

        def recomputable(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            restore()
            return forward(*args, **kwargs)

        modules = self.model.modules() if enabled and torch.is_grad_enabled() else ()
        layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        for layer in layers:
            layer.forward = partial(checkpoint, recomputable, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward

    def _inject(self, name: str, config: Any, seed: int, trained: bool) -> None:
        slot = self._slots[name] = f"adapter{len(self._slots)}"
        with only_adapter(self._layers.values(), slot), torch.random.fork_rng(devices=[]):
            config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in self.model.modules())
            torch.default_generator.manual_seed(seed)
            if self._peft is None:
                self._peft = get_peft_model(self.model, config, adapter_name=slot)
                self._active = name
            else:
                self._peft.add_adapter(slot, config)
            self.model.eval()
            modules = self.model.named_modules()
            self._layers = {key: module for key, module in modules if isinstance(module, LoraLayer)}
        head, adapter = self.model.get_output_embeddings(), {}
        for layer_name, layer in self.lora_layers().items():
            if slot in layer.scaling:
                if layer is head or slot not in layer.lora_A:
                    raise ValueError("it adapts the embeddings or the output head")
                down, up = layer.lora_A[slot].float(), layer.lora_B[slot].float()
                adapter[layer_name] = LoraWeights(down.weight, up.weight, layer.scaling[slot])
        if not adapter:
            raise ValueError("it adapts no layer of this model")
        self._adapters[name] = adapter
        for parameter in self.parameters(name).values():
            parameter.requires_grad_(trained)

    def _state(self, name: str) -> dict[str, Tensor]:
        """The adapter's weights under PEFT's keys, which take long to find and are wanted at every step."""
        if (state := self._by_key.get(name)) is None:
            slot = self._slots[name]
            with only_adapter(self._layers.values(), slot):
                every = self._peft.state_dict(keep_vars=True)
                state = get_peft_model_state_dict(self._peft, every, slot, save_embedding_layers=False)
            if all(isinstance(own, torch.nn.Parameter) for own in state.values()):  # a copy would go stale
                self._by_key[name] = state
        return {key: own.detach() for key, own in state.items()}


def _require_plain_lora(config: Any) -> None:
    extras = (
        "use_dora",
        "lora_bias",
        "modules_to_save",
        "alora_invocation_tokens",
        "trainable_token_indices",
        "layer_replication",
    )
    if (
        config.peft_type != "LORA"
        or config.bias != "none"
        or any(getattr(config, name, None) for name in extras)
    ):
        raise ValueError("it is not plain LoRA")
    if config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
        raise ValueError(
            f"'{config.init_lora_weights}' changes the base weights; convert it to plain LoRA first"
        )
