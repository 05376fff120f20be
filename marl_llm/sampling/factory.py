"""Chooses and opens the sampler that `sampling.backend` names."""

import logging
from dataclasses import replace

from marl_llm.config.loading import load_config
from marl_llm.config.schema import Config
from marl_llm.model.hardware import actor_device, choose_dtype, learner_device, sampler_device
from marl_llm.model.packed import PackedModel
from marl_llm.model.plain import PlainModel
from marl_llm.model.pool import ModelPool
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.sampling.kvcomm.sampler import KvcommSampler, check_kvcomm, kvcomm_engines
from marl_llm.sampling.native.paged_engine import packed_engine
from marl_llm.sampling.native.plain_engine import PlainEngine
from marl_llm.sampling.native.sampler import Engine, FullWeightEngine, TorchSampler
from marl_llm.sampling.native.self_check import disagreement
from marl_llm.sampling.native.switching_engine import SwitchingEngine
from marl_llm.sampling.vllm.sampler import check_vllm, open_vllm_sampler
from marl_llm.types import Sampler

log = logging.getLogger("marl_llm")
_SELF_CHECKED = ("mps",)


def shares_weights(config: Config) -> bool:
    """Whether a run in one process samples from the learner's own copy of the base model."""
    return config.sampling.backend == "torch" and sampler_device(config) == learner_device(config)


def check_sampler(team_spec: TeamSpec) -> None:
    """Raises InputError for sampler settings that would fail later. It loads no weights."""
    check_kvcomm(team_spec)
    if team_spec.config.sampling.backend == "vllm":
        check_vllm(team_spec)


def open_sampler(team_spec: TeamSpec, pool: ModelPool | None = None, gpus: float | None = None) -> Sampler:
    """Starts the configured sampler. Publish each policy's weights to it before use, and close it after.

    Args:
        team_spec: the team to sample.
        pool: the learner's models, if it is in this process.
        gpus: if Ray placed this process, how many GPUs it gave it, which may be a fraction of one.
    """
    config = team_spec.config
    device = sampler_device(config) if gpus is None else actor_device(config, gpus)
    share = min(gpus or 1, 1)
    if config.sampling.backend == "vllm":
        if share < 1:
            limit = {"gpu_memory_utilization": 0.9 * share / len(team_spec.models)}
            config = load_config(config, {"sampling.engine_args": limit | config.sampling.engine_args})
        dtype = pool.dtype if pool else choose_dtype(config.model.dtype, device)
        shares_gpu = None if gpus is None else False
        return open_vllm_sampler(replace(team_spec, config=config), dtype, shares_gpu=shares_gpu)
    if pool and shares_weights(config):
        return native_sampler(pool, live=not pool.overlap)
    return native_sampler(ModelPool(team_spec, device, share, learns=False), live=False)


def native_sampler(pool: ModelPool, live: bool) -> TorchSampler:
    """Builds the torch sampler, with one engine for each copy of a base model.

    Args:
        pool: the models to sample from.
        live: use published parameters as they are, without a copy. They must not change during a rollout.
    """
    engines: dict[int, Engine] = {}
    if pool.device.type in _SELF_CHECKED:
        _check_packed_path(pool)
    settings = pool.team_spec.config.kvcomm
    reusing = kvcomm_engines(pool, settings) if settings else {}
    for policy in pool.policies:
        model = pool.sampling_models[policy.name]
        if id(model) not in engines:
            engine = reusing.get(model) or _engine(model, live)
            pictures = model.backbone.info.pictures
            if isinstance(model, PackedModel) and pictures and pictures.why_not_packed:
                engine = SwitchingEngine(engine, model, live)
            engines[id(model)] = FullWeightEngine(engine) if policy.full and not live else engine
    by_policy = {name: engines[id(model)] for name, model in pool.sampling_models.items()}
    return KvcommSampler(by_policy, live, [*reusing.values()]) if reusing else TorchSampler(by_policy, live)


def _engine(model: PackedModel | PlainModel, live: bool) -> Engine:
    return packed_engine(model) if isinstance(model, PackedModel) else PlainEngine(model, live)


def _check_packed_path(pool: ModelPool) -> None:
    """Moves `pool` to the plain path if one of its packed models differs from that."""
    for model, policy in {model: name for name, model in pool.sampling_models.items()}.items():
        if isinstance(model, PackedModel) and (fault := disagreement(model, policy)):
            log.warning(
                "The packed path fails on %s, so the slower plain one is taken: %s.", pool.device, fault
            )
            pool.unpack()
            return
