"""Turns a configuration into vLLM's arguments, and refuses one that vLLM would get wrong."""

import ast
import contextlib
import functools
import json
import logging
import os
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from marl_llm.config.schema import Config
from marl_llm.errors import InputError, NotOnThisMachine, suggest
from marl_llm.model.backbone import ADAPTER_CONFIG
from marl_llm.model.hardware import choose_device
from marl_llm.model.loading import Weights
from marl_llm.policies.model_info import ModelInfo
from marl_llm.policies.policy import Policy, distinct
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.sampling.vllm.engine import unique_name
from marl_llm.utils.importing import require

log = logging.getLogger("marl_llm")
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes that vLLM reserves for an adapter
_RESERVED = {
    key: reason
    for reason, keys in {
        "the engine must hold the learner's model; set model.name": "model model_weights hf_config_path "
        "hf_overrides revision tokenizer tokenizer_revision skip_tokenizer_init tokens_only runner convert",
        "set model.context": "max_model_len",
        "set sampling.devices": "device_ids tensor_parallel_size pipeline_parallel_size data_parallel_size",
        "log-probs must be those of the learner's distribution": "logprobs_mode logits_processors "
        "generation_config override_generation_config watermark_config",
        "it follows from the policies and lora.targets": "enable_lora lora_target_modules",
        "it follows from the devices and train.max_staleness": "enable_sleep_mode",
    }.items()
    for key in keys.split()
}


@dataclass(frozen=True)
class Placement:
    """The GPUs of the engines, and whether they share them with the learner and sleep while it trains."""

    gpus: list[int]  # as torch counts them here; none on a CPU
    shared: bool  # with the learner
    sleeps: bool

    @classmethod
    def of(cls, config: Config, shares_gpu: bool | None) -> "Placement":
        if shares_gpu is None:
            device = choose_device(config.model.device)
            learner = config.train.devices or ([device.index or 0] if device.type == "cuda" else [])
            gpus = config.sampling.devices or learner[:1] or [0][: torch.cuda.device_count()]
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
        """The share of each card for all engines. The learner plans on 0.6 of what its weights leave."""
        if not (self.shared and self.gpus):
            return 0.9
        torch.cuda.empty_cache()
        free = min(free / total for free, total in map(torch.cuda.mem_get_info, self.gpus))
        return free * (0.75 if self.sleeps else 0.35)


def engine_arguments(
    team_spec: TeamSpec, dtype: torch.dtype, placement: Placement
) -> dict[str, dict[str, Any]]:
    """Returns vLLM's arguments by model. It measures free memory, so call it before any engine starts."""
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
    arguments = {}
    for name, info in team_spec.models.items():
        own = common | {"model": name, "max_model_len": context_of(config, info)}
        if info.pictures and info.image_args:
            own["mm_processor_kwargs"] = dict(info.image_args)
        if placement.gpus:
            own["gpu_memory_utilization"] = round(memory * sizes[name] / sum(sizes.values()), 3)
        if adapted := sum(p.has_adapter and p.model == name for p in distinct(team_spec.policies)):
            own |= {
                "enable_lora": True,
                "max_lora_rank": next(rank for rank in _RANKS if rank >= largest_rank(team_spec, name)),
                "max_loras": _adapter_slots(adapted, config.train.max_staleness, bool(placement.gpus)),
            }
        arguments[name] = own | config.sampling.engine_args
    return arguments


def context_of(config: Config, info: ModelInfo) -> int:
    return min(info.context, config.model.context or info.context)


def largest_rank(team_spec: TeamSpec, model: str) -> int:
    return max(
        _rank(team_spec.config, policy) for policy in team_spec.policies.values() if policy.model == model
    )


def adapter_folder(config: Config) -> Path:
    """Creates a folder for one engine's adapters. A server can read it if sampling.adapter_dir is set."""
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
    temperatures |= {f"roles.{role}": own.temperature or 0 for role, own in config.roles.items()}
    for key, temperature in temperatures.items():
        if temperature and not 0.01 <= temperature <= 2:
            raise InputError(f"{key}.temperature: vLLM cannot sample at {temperature}. Use 0.01 to 2.")
    if (rank := max(largest_rank(team_spec, name) for name in team_spec.models)) > _RANKS[-1]:
        raise InputError(f"lora.rank: vLLM takes at most {_RANKS[-1]} for any role, not {rank}.")
    if any(info.quantize for info in team_spec.models.values()):
        _warn_of_quantize()
    if not config.sampling.server:
        _check_engine_args(config.sampling.engine_args)
        _check_devices(config)
        return
    for key in ("devices", "engine_args"):
        if getattr(config.sampling, key):
            raise InputError(f"sampling.{key}: this cannot change a running server. Give it to `vllm serve`.")
    if len(team_spec.models) > 1:
        raise InputError(
            f"sampling.server: a server holds one base model, and the roles use {sorted(team_spec.models)}. "
            "Leave this key out to start an engine for each."
        )


@functools.cache  # once
def _warn_of_quantize() -> None:
    log.warning(
        "model.quantize is for the learner. vLLM samples with the weights as they are stored, and importance "
        "weights make up the difference: watch logprob_gap and importance_capped."
    )


def _adapter_slots(policies: int, staleness: int, on_gpu: bool) -> int:
    if on_gpu:
        return policies * (2 if staleness else 1)  # an old and a new version side by side
    # vLLM 0.32's CPU kernels apply the last slot to requests with no adapter, so it must stay empty.
    return policies * (staleness + 2) + 1


def _rank(config: Config, policy: Policy) -> int:
    if policy.start:
        # A damaged adapter is reported when the learner loads it.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads((policy.start / ADAPTER_CONFIG).read_bytes())
            return max([saved["r"], *(saved.get("rank_pattern") or {}).values()])
    return (policy.rank or config.lora.rank) if policy.has_adapter else 0


def _check_engine_args(given: dict[str, Any]) -> None:
    for key in sorted(given.keys() & _RESERVED.keys()):
        raise InputError(f"sampling.engine_args.{key}: leave this out: {_RESERVED[key]}.")
    if given.get("load_format") == "dummy":
        raise InputError("sampling.engine_args.load_format: the engine must hold the learner's weights.")
    if (known := _known_engine_args()) and (unknown := sorted(given.keys() - known)):
        hint = suggest(unknown[0], known)
        raise InputError(
            f"sampling.engine_args.{unknown[0]}: vLLM has no such argument. "
            + (hint if hint.startswith("Did") else "See the fields of vllm.EngineArgs.")
        )


def _known_engine_args() -> set[str]:
    """Read from vLLM's source, since importing it takes many seconds and changes torch's settings."""
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        require("vllm.engine", "vllm")
        return set()
    source = Path(spec.origin).parent / "engine" / "arg_utils.py"
    return {
        ast.unparse(field.target)
        for node in (ast.parse(source.read_bytes()).body if source.is_file() else ())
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
