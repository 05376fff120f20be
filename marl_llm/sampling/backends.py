"""The sampler's back ends, and which of them a configuration chooses."""

from collections.abc import Callable
from dataclasses import dataclass

from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.model.hardware import SamplerMemory
from marl_llm.model.pool import ModelPool
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.sampling.kvcomm.sampler import check_kvcomm, open_kvcomm_sampler
from marl_llm.sampling.native.engines import open_torch_sampler
from marl_llm.sampling.vllm.sampler import check_vllm, open_vllm_sampler
from marl_llm.sampling.vllm.settings import memory_beside_learner
from marl_llm.types import Sampler


@dataclass(frozen=True)
class Backend:
    """One way to sample replies."""

    name: str  # as the configuration spells it
    open: Callable[[TeamSpec, ModelPool | None, float | None], Sampler]  # see `open_sampler`
    check: Callable[[TeamSpec], None] = lambda team_spec: None  # refuses a team, before weights load
    exact: bool = True  # its log-probs are the model's own, up to rounding, as a learner needs
    # From the learner's free bytes. None if it plans its cache by the learner's `Budget`.
    own_memory: Callable[[TeamSpec, int], SamplerMemory] | None = None


TORCH = Backend("torch", open_torch_sampler)
VLLM = Backend("vllm", open_vllm_sampler, check_vllm, own_memory=memory_beside_learner)
KVCOMM = Backend("kvcomm", open_kvcomm_sampler, check_kvcomm, exact=False)


def backend_of(config: Config) -> Backend:
    """Returns the back end that `config` chooses."""
    if config.kvcomm:
        return KVCOMM
    return VLLM if config.sampling.backend == "vllm" else TORCH


def require_exact(config: Config, advice: str) -> None:
    """Raises InputError, which ends with `advice`, if the back end only approximates the model."""
    backend = backend_of(config)
    if not backend.exact:
        raise InputError(f"{backend.name}: it is approximate. {advice}")


def check_sampler(team_spec: TeamSpec) -> None:
    """Raises InputError if the team cannot be trained with its back end. It loads no weights."""
    require_exact(
        team_spec.config,
        "The learner would score other log-probs than were sampled. Leave it out of training, "
        "and give it to eval, serve or load_team, or under a sweep's `test`.",
    )
    backend_of(team_spec.config).check(team_spec)


def open_sampler(team_spec: TeamSpec, pool: ModelPool | None = None, gpus: float | None = None) -> Sampler:
    """Starts the team's sampler. Publish each policy's weights to it before use, and close it after.

    `pool` holds the learner's models, if they are in this process. `gpus` is what Ray gave this
    process, if Ray placed it, and may be a fraction.
    """
    return backend_of(team_spec.config).open(team_spec, pool, gpus)
