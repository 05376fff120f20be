"""The torch sampler with KVCOMM, and the checks of where it can apply."""

from collections.abc import Mapping

from marl_llm.config.kvcomm import KvcommSettings
from marl_llm.config.roles import RoleSettings
from marl_llm.errors import InputError
from marl_llm.model.packed import PackedModel
from marl_llm.model.plain import PlainModel
from marl_llm.model.pool import ModelPool
from marl_llm.policies.model_info import ModelInfo
from marl_llm.policies.policy import Policy
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.sampling.kvcomm.engine import KvcommEngine, find_ropes
from marl_llm.sampling.kvcomm.pool import TextPool
from marl_llm.sampling.kvcomm.reuse import Reuse
from marl_llm.sampling.native.sampler import Engine, TorchSampler
from marl_llm.types import Completion, Request

Model = PackedModel | PlainModel


class KvcommSampler(TorchSampler):
    """A `TorchSampler` that counts what its `reusing` engines reuse. Their texts outlive `release`."""

    def __init__(self, engines: Mapping[str, Engine], live: bool, reusing: list[KvcommEngine]) -> None:
        super().__init__(engines, live)
        self.reusing = reusing
        self._asked = Reuse()

    async def sample(self, request: Request) -> list[Completion]:
        self._asked += Reuse(calls=1, prompt_tokens=len(request.prompt_ids))
        return await super().sample(request)

    def reuse(self) -> Reuse:
        """Returns the counts since it was last called."""
        asked, self._asked = self._asked, Reuse()
        return sum((engine.reuse() for engine in self.reusing), asked)


def check_kvcomm(team_spec: TeamSpec) -> None:
    """Raises InputError if `kvcomm` is on and cannot apply to the team. It loads no weights."""
    config = team_spec.config
    if config.kvcomm is None:
        return
    if config.sampling.backend != "torch":
        raise InputError("kvcomm: vLLM's keys and values are out of reach. Set sampling.backend=torch.")
    if not config.model.packed:
        raise InputError("kvcomm: it needs the packed path. Set model.packed=true.")
    if not (policies := _local_policies(team_spec)):
        raise InputError("kvcomm: a server plays every role, so nothing is prefilled here. Leave it off.")
    for policy in policies:
        if reason := _why_not_movable(info := team_spec.models[policy.model]):
            raise _refusal(info, reason)


def kvcomm_engines(pool: ModelPool, settings: KvcommSettings) -> dict[Model, KvcommEngine]:
    """Returns an engine for each model of `pool` that a role samples from. They split `max_bytes` evenly."""
    models = dict.fromkeys(pool.sampling_models[policy.name] for policy in _local_policies(pool.team_spec))
    engines: dict[Model, KvcommEngine] = {}
    for model in models:
        if not isinstance(model, PackedModel):
            raise _refusal(model.backbone.info, "it takes the plain path")
        if isinstance(ropes := find_ropes(model), str):
            raise _refusal(model.backbone.info, ropes)
        engines[model] = KvcommEngine(model, ropes, TextPool(settings, settings.max_bytes // len(models)))
    return engines


def _local_policies(team_spec: TeamSpec) -> list[Policy]:
    roles = team_spec.config.roles
    return [own for role, own in team_spec.roles.items() if not roles.get(role, RoleSettings()).endpoint]


def _why_not_movable(info: ModelInfo) -> str | None:
    if info.recurrent_layers:
        return "it has recurrent layers"
    if not any(getattr(config, "rope_parameters", None) for config in info.layer_configs):
        return "it has no rotary positions"
    return info.why_not_packed


def _refusal(info: ModelInfo, reason: str) -> InputError:
    return InputError(f"kvcomm: the keys of '{info.name}' cannot be moved: {reason}. Leave it off.")
