"""KVCOMM as a back end: the torch sampler with reusing engines, and the checks of where it applies."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache

from marl_llm.config.schema import KvcommSettings
from marl_llm.errors import InputError
from marl_llm.model.packed import PackedModel
from marl_llm.model.pool import ModelPool
from marl_llm.policies.chat_template import encode_within
from marl_llm.policies.model_info import ModelInfo
from marl_llm.policies.policy import Policy
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.sampling.kvcomm.engine import KvcommEngine, LongText, RequestWithTexts, find_ropes
from marl_llm.sampling.kvcomm.pool import TextPool
from marl_llm.sampling.native.engines import Model, engines_by_policy, models_to_sample
from marl_llm.sampling.native.sampler import TorchSampler
from marl_llm.types import Chat, Completion, Request

log = logging.getLogger("marl_llm")
_COUNTS = "calls", "reused_calls", "prompt_tokens", "reused_tokens"
_EDGE = 4  # tokens left out at each end of a text, which its neighbours may change


class KvcommSampler(TorchSampler):
    """A `TorchSampler` whose engines reuse long texts. The texts outlive `release`."""

    def __init__(self, pool: ModelPool, live: bool, settings: KvcommSettings) -> None:
        self._settings = settings
        self._counts: Counter[str] = Counter()  # of `_COUNTS`, since it was opened
        self._reported: Counter[str] = Counter()
        self._tokens_of = lru_cache(256)(self._tokenize)  # a reply among choices asks many times
        self.reusing = self._reusing_engines(pool)
        super().__init__(engines_by_policy(pool, live, self.reusing), live)

    async def sample(self, request: Request) -> list[Completion]:
        self._counts.update(calls=1, prompt_tokens=len(request.prompt_ids))
        return await super().sample(self.with_texts(request))

    def with_texts(self, request: Request) -> Request:
        """Returns `request` with its prompt's long texts. A prompt with a picture has none."""
        ids = request.prompt_ids
        vocabulary = len(self._engines[request.policy].backbone.info.tokenizer)
        if request.chat is None or request.chat.pictures or min(ids) < 0 or max(ids) >= vocabulary:
            return request
        texts = tuple(self._find_texts(request.policy, request.chat, ids))
        return RequestWithTexts(**vars(request), texts=texts) if texts else request

    def metrics(self, since_start: bool = False) -> dict[str, dict[str, float]]:
        counts = self._counts if since_start else self._counts - self._reported
        self._reported = self._counts.copy()
        figures: dict[str, float] = {name: counts[name] for name in _COUNTS}
        figures["share_of_calls"] = counts["reused_calls"] / max(counts["calls"], 1)
        figures["share_of_tokens"] = counts["reused_tokens"] / max(counts["prompt_tokens"], 1)
        return {"kvcomm": figures}

    def close(self) -> None:
        super().close()
        if self._counts["calls"] and not self._counts["reused_calls"]:
            log.warning(
                "kvcomm reused nothing. It needs a message, or a part of one, of at least %d "
                "tokens (kvcomm.min_tokens) that is read behind different prefixes%s.",
                self._settings.min_tokens,
                ", and two earlier ones as anchors" if self._settings.offsets else "",
            )

    def _find_texts(self, policy: str, chat: Chat, ids: Sequence[int]) -> Iterator[LongText]:
        """Looks for each part's own tokens in `ids`. One that the template rewrites is not found."""
        prompt = _as_string(ids[:-1])  # the last token is always computed, for its logits
        end = 0
        for message_number, message in enumerate(chat.messages):
            for part_number, part in enumerate(message.parts):
                tokens = self._tokens_of(policy, part)
                if len(tokens) < self._settings.min_tokens:
                    continue
                inner = tokens[_EDGE:-_EDGE]
                start = prompt.find(_as_string(inner), end)
                if start >= 0:
                    end = start + len(inner)
                    yield LongText((message_number, part_number), start, end)

    def _tokenize(self, policy: str, text: str) -> list[int]:
        info = self._engines[policy].backbone.info
        valid = text.strip().encode(errors="replace").decode()
        return encode_within(info.tokenizer, valid, info.context, add_special_tokens=False)

    def _reusing_engines(self, pool: ModelPool) -> dict[Model, KvcommEngine]:
        """An engine for each model that a role samples from. They split `max_bytes` evenly."""
        policies = _local_policies(pool.team_spec)
        models = dict.fromkeys(pool.sampling_models[policy.name] for policy in policies)
        engines: dict[Model, KvcommEngine] = {}
        for model in models:
            if not isinstance(model, PackedModel):
                raise _refusal(model.backbone.info, "it takes the plain path")
            ropes = find_ropes(model)
            if isinstance(ropes, str):
                raise _refusal(model.backbone.info, ropes)
            texts = TextPool(self._settings, self._settings.max_bytes // len(models))
            engines[model] = KvcommEngine(model, ropes, texts, self._counts)
        return engines


def open_kvcomm_sampler(
    team_spec: TeamSpec, pool: ModelPool | None = None, gpus: float | None = None
) -> KvcommSampler:
    """Starts a `KvcommSampler`. The arguments are those of `open_sampler`."""
    settings = team_spec.config.kvcomm
    assert settings is not None
    pool, live = models_to_sample(team_spec, pool, gpus)
    return KvcommSampler(pool, live, settings)


def check_kvcomm(team_spec: TeamSpec) -> None:
    """Raises InputError if KVCOMM cannot apply to the team. It loads no weights."""
    config = team_spec.config
    if config.sampling.backend != "torch":
        raise InputError("kvcomm: vLLM's keys and values are out of reach. Set sampling.backend=torch.")
    if not config.model.packed:
        raise InputError("kvcomm: it needs the packed path. Set model.packed=true.")
    policies = _local_policies(team_spec)
    if not policies:
        raise InputError("kvcomm: a server plays every role, so nothing is prefilled here. Leave it off.")
    for policy in policies:
        info = team_spec.models[policy.model]
        if reason := _why_not_movable(info):
            raise _refusal(info, reason)


def _local_policies(team_spec: TeamSpec) -> list[Policy]:
    """The policies of the roles that no endpoint plays."""
    settings = team_spec.config.roles
    return [
        policy
        for role, policy in team_spec.roles.items()
        if role not in settings or not settings[role].endpoint
    ]


def _why_not_movable(info: ModelInfo) -> str | None:
    if info.recurrent_layers:
        return "it has recurrent layers"
    if not any(getattr(config, "rope_parameters", None) for config in info.layer_configs):
        return "it has no rotary positions"
    return info.why_not_packed


def _refusal(info: ModelInfo, reason: str) -> InputError:
    return InputError(f"kvcomm: the keys of '{info.name}' cannot be moved: {reason}. Leave it off.")


def _as_string(ids: Sequence[int]) -> str:
    """One character for each token, since only strings can be searched for a run of items."""
    return "".join(map(chr, ids))
