"""Turns a configuration into vLLM's arguments, and refuses one that vLLM would get wrong."""

import ast
import contextlib
import functools
import json
import logging
import os
import tempfile
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from marl_llm.config.schema import Config
from marl_llm.errors import InputError, NotOnThisMachine, suggest
from marl_llm.model.backbone import ADAPTER_CONFIG
from marl_llm.model.hardware import SamplerMemory, choose_device, choose_dtype, gpu_memory, learner_device
from marl_llm.model.loading import Targets, Weights, skeleton
from marl_llm.policies.model_info import ModelInfo
from marl_llm.policies.policy import Policy, distinct
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.sampling.vllm.engine import unique_name
from marl_llm.utils.importing import require

log = logging.getLogger("marl_llm")
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM reserves for an adapter
_OF_THE_MODEL = (
    "model model_weights hf_config_path hf_overrides revision tokenizer tokenizer_revision "
    "skip_tokenizer_init tokens_only runner convert"
)
_OF_THE_DISTRIBUTION = (
    "logprobs_mode logits_processors generation_config override_generation_config watermark_config "
    "structured_outputs_config reasoning_parser"
)
_OF_THE_DEVICES = "device_ids tensor_parallel_size pipeline_parallel_size data_parallel_size"
_OF_THE_MEMORY = {"gpu_memory_utilization", "quantization", "cpu_offload_gb"}
# vLLM's arguments that the run sets itself, by the reason that a user is given.
_RESERVED = {
    "the engine must hold the learner's model; set model.name": _OF_THE_MODEL,
    "set model.context": "max_model_len",
    "set sampling.devices": _OF_THE_DEVICES,
    "log-probs must be those of the learner's distribution": _OF_THE_DISTRIBUTION,
    "it follows from the policies and lora.targets": "enable_lora lora_target_modules",
    "it follows from the devices and train.max_staleness": "enable_sleep_mode",
}


@dataclass(frozen=True)
class Placement:
    """The GPUs of the engines, and how they share them with the learner."""

    gpus: list[int]  # as torch counts them here; none on a CPU
    shared: bool  # with the learner
    sleeps: bool  # while the learner trains

    @classmethod
    def of(cls, config: Config, shares_gpu: bool | None) -> "Placement":
        if shares_gpu is None:
            device = choose_device(config.model.device)
            learner = config.train.devices or ([device.index or 0] if device.type == "cuda" else [])
            first_gpu = [0] if torch.cuda.device_count() else []
            gpus = config.sampling.devices or learner[:1] or first_gpu
            shares_gpu = bool(set(gpus) & set(learner))
        else:  # the caller has placed this process
            gpus = list(range(torch.cuda.device_count()))
        return cls(gpus, shares_gpu, shares_gpu and not config.train.max_staleness)

    def variables(self) -> dict[str, str]:
        if not self.gpus:
            return {}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [visible.split(",")[gpu].strip() if visible else str(gpu) for gpu in self.gpus]
        return {"CUDA_VISIBLE_DEVICES": ",".join(names)}

    def memory(self) -> float:
        """The share of each card for all engines. The learner plans on 0.6 of the free memory."""
        if not (self.shared and self.gpus):
            return 0.9
        torch.cuda.empty_cache()
        free = min(free / total for free, total in map(torch.cuda.mem_get_info, self.gpus))
        return free * _share_of_free_memory(self.sleeps)


def _share_of_free_memory(sleeps: bool) -> float:
    """Returns what the engines take of the memory that the learner's weights leave on its GPU."""
    return 0.75 if sleeps else 0.35


def memory_beside_learner(team_spec: TeamSpec, free: int) -> SamplerMemory:
    """Returns what the engines take of the `free` bytes that the learner's weights leave on its GPU."""
    config = team_spec.config
    learner = config.train.devices or [int(config.model.device.partition(":")[2] or 0)]
    devices = config.sampling.devices or learner
    if config.sampling.server or config.ray.in_use or not set(devices) & set(learner):
        return SamplerMemory()
    sleeps = not config.train.max_staleness
    # In 16 bits, whatever the learner's format and `model.quantize` are.
    as_stored = (replace(info, quantize=None) for info in team_spec.models.values())
    weights = sum(Weights.of(info, torch.bfloat16).nbytes for info in as_stored) // len(devices)
    return SamplerMemory(weights, int(free * _share_of_free_memory(sleeps)) - weights, sleeps)


def engine_arguments(
    team_spec: TeamSpec, dtype: torch.dtype, placement: Placement
) -> dict[str, dict[str, Any]]:
    """Returns vLLM's arguments by model. It measures free memory, so no engine may run yet."""
    config = team_spec.config
    memory = placement.memory()
    sizes = {name: Weights.of(info, dtype).nbytes for name, info in team_spec.models.items()}
    common: dict[str, Any] = {
        "dtype": str(dtype).removeprefix("torch."),
        "seed": config.seed % 2**32,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        "enable_sleep_mode": placement.sleeps and bool(placement.gpus),
    }
    if placement.gpus and dtype == torch.float32 and "dtype" not in config.sampling.engine_args:
        log.warning("vLLM's LoRA kernels for GPUs take no float32, so it samples in 16 bits.")
        common["dtype"] = "auto"
    if len(placement.gpus) > 1:
        common |= {"tensor_parallel_size": len(placement.gpus), "distributed_executor_backend": "mp"}
    if config.sampling.max_rows:
        common["max_num_seqs"] = config.sampling.max_rows
    by_model = {}
    for name, info in team_spec.models.items():
        arguments = common | {"model": name, "max_model_len": context_of(config, info)}
        if info.pictures and info.image_args:
            arguments["mm_processor_kwargs"] = dict(info.image_args)
        if placement.gpus:
            arguments["gpu_memory_utilization"] = round(memory * sizes[name] / sum(sizes.values()), 3)
        adapted = [p for p in distinct(team_spec.policies) if p.has_adapter and p.model == name]
        if adapted:
            rank = largest_rank(team_spec, name)
            slots = _adapter_slots(len(adapted), config.train.max_staleness, bool(placement.gpus))
            arguments["enable_lora"] = True
            arguments["max_lora_rank"] = next(size for size in _RANKS if size >= rank)
            arguments["max_loras"] = slots
            if config.lora.targets == "all-linear" and not any(policy.start for policy in adapted):
                arguments |= _without_experts(info)
        by_model[name] = arguments | config.sampling.engine_args
    return by_model


def context_of(config: Config, info: ModelInfo) -> int:
    return min(info.context, config.model.context or info.context)


def largest_rank(team_spec: TeamSpec, model: str) -> int:
    policies = [policy for policy in team_spec.policies.values() if policy.model == model]
    return max(_rank(team_spec.config, policy) for policy in policies)


def adapter_folder(config: Config) -> Path:
    """Creates a folder for one engine's adapters. In `sampling.adapter_dir`, others can read it."""
    parent = Path(config.sampling.adapter_dir or tempfile.gettempdir()).expanduser().resolve()
    folder = parent / unique_name("marl-llm")
    try:
        folder.mkdir(mode=0o777 if config.sampling.adapter_dir else 0o700, parents=True)
    except OSError as error:
        raise InputError(f"sampling.adapter_dir: cannot write to {parent} ({error.strerror}).") from error
    return folder


def check_settings(team_spec: TeamSpec) -> None:
    config = team_spec.config
    temperatures = {"sampling": config.sampling.temperature, "eval": config.eval.temperature}
    for role, settings in config.roles.items():
        temperatures[f"roles.{role}"] = settings.temperature or 0
    for key, temperature in temperatures.items():
        if temperature and not 0.01 <= temperature <= 2:
            raise InputError(f"{key}.temperature: vLLM cannot sample at {temperature}. Use 0.01 to 2.")
    rank = max(largest_rank(team_spec, name) for name in team_spec.models)
    if rank > _RANKS[-1]:
        raise InputError(f"lora.rank: vLLM takes at most {_RANKS[-1]} for any role, not {rank}.")
    if any(info.quantize for info in team_spec.models.values()):
        _warn_of_quantize()
    for name, info in team_spec.models.items():
        _check_model(team_spec, name, info)
    if not config.sampling.server:
        _check_engine_args(config.sampling.engine_args)
        _check_devices(config)
        return
    for key in ("devices", "engine_args"):
        if getattr(config.sampling, key):
            raise InputError(f"sampling.{key}: this cannot change a running server. Give it to `vllm serve`.")
    if len(team_spec.models) > 1:
        raise InputError(
            f"sampling.server: a server holds one base model, and the roles use "
            f"{sorted(team_spec.models)}. Leave this key out to start an engine for each."
        )


def check_memory(team_spec: TeamSpec) -> None:
    """Refuses engines whose weights would not fit beside the learner's, which have yet to load."""
    config = team_spec.config
    if config.ray.in_use or config.sampling.engine_args.keys() & _OF_THE_MEMORY:
        return
    device = learner_device(config)
    if device.type != "cuda":
        return
    dtype = choose_dtype(config.model.dtype, device)
    learner = sum(Weights.of(info, dtype).nbytes for info in team_spec.learners_models.values())
    memory = memory_beside_learner(team_spec, max(gpu_memory(device) - learner, 0))
    if memory.cache < 0:
        raise NotOnThisMachine(
            f"sampling.backend: vLLM needs {memory.weights / 1e9:.1f} GB for its own copy of the weights. "
            f"Beside the learner's {learner / 1e9:.1f} GB it would get "
            f"{(memory.weights + memory.cache) / 1e9:.1f} GB of this GPU. Give it another in "
            "sampling.devices, or set sampling.backend=torch, which samples with the learner's copy."
        )


def _check_model(team_spec: TeamSpec, name: str, info: ModelInfo) -> None:
    """Refuses a model to which vLLM cannot give adapters, or which it cannot split over its GPUs."""
    config, text_config = team_spec.config, info.text_config
    has_adapters = any(p.has_adapter and p.model == name for p in team_spec.policies.values())
    if has_adapters and text_config.model_type == "gpt2":
        raise InputError(f"sampling.backend: vLLM has no adapters for GPT-2 ('{name}'). Use torch.")
    key = "sampling.devices" if config.sampling.devices else "ray.sampler_gpus"
    gpus = len(config.sampling.devices or ()) or int(config.ray.sampler_gpus or 1)
    heads = text_config.num_attention_heads
    key_heads = getattr(text_config, "num_key_value_heads", None) or heads
    # Each GPU takes as many heads. Heads of keys are divided, or else copied, evenly.
    counts = [n for n in range(1, heads + 1) if not heads % n and not max(key_heads, n) % min(key_heads, n)]
    if gpus > 1 and gpus not in counts:
        raise InputError(
            f"{key}: vLLM cannot split the {heads} attention heads of '{name}' over {gpus} GPUs. "
            f"Give it one of these numbers: {', '.join(map(str, counts))}."
        )


@functools.cache  # once
def _warn_of_quantize() -> None:
    log.warning(
        "model.quantize is for the learner. vLLM samples with the weights as they are stored, and "
        "importance weights make up the difference: watch logprob_gap and importance_capped."
    )


def _without_experts(info: ModelInfo) -> dict[str, list[str]]:
    """Keeps vLLM from giving each expert room for adapters, which the default targets leave out."""
    targets = Targets(skeleton(info))
    kinds = {name.rpartition(".")[2] for name in targets.default}
    return {"lora_target_modules": sorted(kinds)} if targets.has_experts else {}


def _adapter_slots(policies: int, staleness: int, on_gpu: bool) -> int:
    if on_gpu:
        return policies * (2 if staleness else 1)  # an old and a new version side by side
    # vLLM 0.32's CPU kernels apply the last slot to requests with no adapter, so it stays empty.
    return policies * (staleness + 2) + 1


def _rank(config: Config, policy: Policy) -> int:
    if policy.start:
        # A damaged adapter is reported when the learner loads it.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads((policy.start / ADAPTER_CONFIG).read_bytes())
            return max([saved["r"], *(saved.get("rank_pattern") or {}).values()])
    return (policy.rank or config.lora.rank) if policy.has_adapter else 0


def _check_engine_args(given: dict[str, Any]) -> None:
    for reason, keys in _RESERVED.items():
        if reserved := given.keys() & keys.split():
            raise InputError(f"sampling.engine_args.{min(reserved)}: leave this out: {reason}.")
    if given.get("load_format") == "dummy":
        raise InputError("sampling.engine_args.load_format: the engine must hold the learner's weights.")
    known = _known_engine_args()
    unknown = sorted(given.keys() - known)
    if known and unknown:
        hint = suggest(unknown[0], known)
        if not hint.startswith("Did"):  # it would list them all
            hint = "See the fields of vllm.EngineArgs."
        raise InputError(f"sampling.engine_args.{unknown[0]}: vLLM has no such argument. {hint}")


def _known_engine_args() -> set[str]:
    """Reads them from vLLM's source, since importing it is slow and changes torch's settings."""
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        require("vllm.engine", "vllm")
        return set()
    source = Path(spec.origin).parent / "engine" / "arg_utils.py"
    if not source.is_file():
        return set()
    return {
        ast.unparse(field.target)
        for node in ast.parse(source.read_bytes()).body
        if isinstance(node, ast.ClassDef) and node.name in ("EngineArgs", "AsyncEngineArgs")
        for field in node.body
        if isinstance(field, ast.AnnAssign)
    }


def _check_devices(config: Config) -> None:
    devices = config.sampling.devices or []
    count = torch.cuda.device_count()
    if len(set(devices)) < len(devices):
        raise InputError(f"sampling.devices: {devices} names a GPU twice.")
    if devices and max(devices) >= count:
        raise NotOnThisMachine(
            f"sampling.devices: there is no GPU {max(devices)}; torch sees {count}, from 0."
        )
