"""Gives each copy of a base model the engine that suits it, and opens the torch sampler on them."""

from collections import defaultdict
from collections.abc import Mapping

from marl_llm.model.hardware import sampler_device, shares_weights
from marl_llm.model.packed import PackedModel
from marl_llm.model.plain import PlainModel
from marl_llm.model.pool import ModelPool
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.sampling.native.padded_engines import HybridEngine, PlainEngine
from marl_llm.sampling.native.paged_engine import PagedEngine
from marl_llm.sampling.native.sampler import Engine, PolicyVersion, SequenceState, TorchSampler

Model = PackedModel | PlainModel


def open_torch_sampler(
    team_spec: TeamSpec, pool: ModelPool | None = None, gpus: float | None = None
) -> TorchSampler:
    """Starts the torch sampler. The arguments are those of `open_sampler`."""
    pool, live = models_to_sample(team_spec, pool, gpus)
    return TorchSampler(engines_by_policy(pool, live, {}), live)


def models_to_sample(
    team_spec: TeamSpec, learners_pool: ModelPool | None, gpus: float | None
) -> tuple[ModelPool, bool]:
    """Returns the learner's models if the sampler can share them, and else loads its own.

    The flag says whether published weights are `live`: they never change during a rollout.
    """
    config = team_spec.config
    if learners_pool and shares_weights(config):
        return learners_pool, not learners_pool.overlap
    return ModelPool(team_spec, sampler_device(config, gpus), min(gpus or 1, 1), learns=False), False


def _engine_for(model: Model, live: bool) -> Engine:
    if isinstance(model, PlainModel):
        return PlainEngine(model, live)
    if model.backbone.info.recurrent_layers:
        return HybridEngine(model)
    return PagedEngine(model)


def engines_by_policy(pool: ModelPool, live: bool, given: Mapping[Model, Engine]) -> dict[str, Engine]:
    """Returns each policy's engine. Policies on one model share one, which may be `given`."""
    engines: dict[Model, Engine] = {}
    for policy in pool.policies:
        model = pool.sampling_models[policy.name]
        if model in engines:
            continue
        engine = given.get(model) or _engine_for(model, live)
        pictures = model.backbone.info.pictures
        if isinstance(model, PackedModel) and pictures and pictures.why_not_packed:
            engine = SwitchingEngine(engine, model, live)
        if policy.full and not live:
            engine = FullWeightEngine(engine)
        engines[model] = engine
    return {policy: engines[model] for policy, model in pool.sampling_models.items()}


class SwitchingEngine:
    """Samples a model whose text takes the packed path, and whose pictures do not.

    It uses the `packed` engine until `model` meets a picture, and the plain one from then on. A
    loaded team cannot know beforehand whether it will be shown one.
    """

    def __init__(self, packed: Engine, model: PackedModel, live: bool) -> None:
        self.backbone = packed.backbone
        self.budget = packed.budget
        self.computed = packed.computed
        self._inner = packed
        self._model = model
        self._live = live
        self._unfinished: dict[SequenceState, None] = {}  # an ordered set

    def clear(self) -> None:
        self._inner.clear()
        self._unfinished.clear()

    def submit(self, reply: SequenceState) -> None:
        self._model.unpack_for_pictures([reply.request.prompt_ids])
        self._unfinished[reply] = None
        self._inner.submit(reply)

    def step(self) -> list[SequenceState]:
        if self._model.plain and not isinstance(self._inner, PlainEngine):
            self._switch(self._model.plain)
        finished = self._inner.step()
        for reply in finished:
            del self._unfinished[reply]
        return finished

    def _switch(self, plain: PlainModel) -> None:
        self._inner.clear()
        self._inner = PlainEngine(plain, self._live)
        self._inner.computed = self.computed
        for reply in self._unfinished:
            reply.restart()
            self._inner.submit(reply)


class FullWeightEngine:
    """Wraps the engine of a policy that trains all its weights, and swaps each version into it.

    A model holds one version at a time, so a newer one's replies wait for the older one's.
    """

    def __init__(self, inner: Engine) -> None:
        self.backbone = inner.backbone
        self.budget = inner.budget
        self.computed = inner.computed
        self._inner = inner
        self._loaded: PolicyVersion | None = None
        self.clear()

    def clear(self) -> None:
        self._inner.clear()
        self._waiting: dict[PolicyVersion, list[SequenceState]] = defaultdict(list)
        self._running = 0

    def submit(self, reply: SequenceState) -> None:
        self._waiting[reply.version].append(reply)

    def step(self) -> list[SequenceState]:
        if self._waiting and not self._running:
            self._load(next(iter(self._waiting)))
        if self._loaded in self._waiting:
            for reply in self._waiting.pop(self._loaded):
                self._inner.submit(reply)
                self._running += 1
        finished = self._inner.step()
        self._running -= len(finished)
        return finished

    def _load(self, version: PolicyVersion) -> None:
        self._loaded = version
        parameters = self.backbone.parameters(version.policy)
        for name, tensor in version.full_weights.items():
            parameters[name].data = tensor  # no copy: a version never changes
