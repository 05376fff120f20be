"""A team's weights on one device: one copy of each base model, and the adapters on it."""

import gc
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.utils.logging import disable_progress_bar

from marl_llm.errors import InputError
from marl_llm.model import hardware
from marl_llm.model.attention import BlockAttention, LayerShape, Weighting
from marl_llm.model.backbone import Backbone, PolicyWeights
from marl_llm.model.footprint import Footprint
from marl_llm.model.hardware import Budget
from marl_llm.model.packed import PackedModel
from marl_llm.model.plain import PlainModel, Scorer, ShardedScorer
from marl_llm.model.projection import Projection
from marl_llm.model.sharding import local
from marl_llm.model.trie import Trie
from marl_llm.policies.policy import Policy, distinct
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.utils.seeding import derive_seed

# In the tree the second branch follows the first, so any layer that reads its neighbours shows.
_SEQUENCES = ((5, 9, 14, 7, 21, 11, 6), (5, 9, 14, 18, 8, 23, 12))
_EXACT, _ROUNDED = 1e-4, 0.1  # in the logits, relative to their spread


@torch.no_grad()
def try_packing(backbone: Backbone, budget: Budget) -> PackedModel | str:
    """Returns the packed path on `backbone`, which has all its adapters; or else the reason against it."""
    if reason := backbone.info.why_not_packed:
        return reason
    if backbone.adapts_experts:
        return "an adapter changes its experts"
    backbone.activate(None)
    with backbone.autocast():
        expected = backbone.model(torch.tensor(_SEQUENCES, device=backbone.device), use_cache=False).logits
    model = None
    try:
        model = PackedModel(backbone, budget)
        _compare(_logits(model), expected.float(), backbone)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if model:
            model.unpack()
        return f"on a trial of the packed path, {error!s:.200}"
    return model


def _logits(model: PackedModel) -> Tensor:
    """The logits of the sequences. It notes the layers' shapes, and refuses what a tree cannot show."""
    trie, info = Trie(), model.backbone.info
    nodes = [trie.add(sequence) for sequence in _SEQUENCES]
    blocks = BlockAttention(trie.visible, len(trie))

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, weighting: Weighting) -> Tensor:
        if layer in model.shapes or key.shape != value.shape or key.shape[2] != len(trie):
            raise ValueError("its keys and values did not fit the sampler's cache")
        if weighting.window != info.window(layer):
            raise ValueError(f"layer {layer} had another window than its configuration gives")
        _, window, softcap, sinks = weighting
        heads = query.shape[1], key.shape[1]
        model.shapes[layer] = LayerShape(*heads, key.shape[3], window, softcap, sinks is not None)
        return blocks(layer, query, key, value, weighting)

    def apply(projection: Projection, x: Tensor) -> Tensor:
        if len(x) != len(trie) and not info.recurrent_layers:
            raise ValueError(f"{next(iter(projection.sizes))} did not read one row for each token")
        return projection(x, None)

    logits = model.logits(model.run_tree(trie, attend, apply))
    if not model.shapes:
        raise ValueError("it did not use Transformers' attention interface")
    return logits[torch.tensor(nodes, device=logits.device)]


def _compare(logits: Tensor, expected: Tensor, backbone: Backbone) -> None:
    errors = (logits - expected).std(-1) / expected.std(-1).clamp(min=1e-9)
    exact = backbone.is_exact
    # Rounding can send a token to other experts, so there the worst few do not count.
    error = errors.max() if exact else errors.quantile(0.8)
    if error > (_EXACT if exact else _ROUNDED):
        raise ValueError(f"its logits differed by {error:.2g}")


log = logging.getLogger("marl_llm")
_SHORT_OF_MEMORY = ("cuda", "mps")
_CopyKey = tuple[str, str | None]  # a model, and the policy that has this copy of it to itself


class ModelPool:
    """Loads a team's base models and adapters onto one device.

    Args:
        team_spec: the team.
        device: where the weights go.
        share: this process's part of a GPU.
        overlap: a sampler may run during an update, so it gets modules of its own.
        learns: the pool is trained, and not only sampled from.
        sharded: this process is a rank of torch's default process group, and holds its part of each model.
    """

    def __init__(
        self,
        team_spec: TeamSpec,
        device: torch.device,
        share: float = 1.0,
        overlap: bool = False,
        learns: bool = True,
        sharded: bool = False,
    ) -> None:
        config = team_spec.config
        self.team_spec = team_spec
        self.device = device
        self.overlap = overlap
        self.sharded = sharded
        self.policies = distinct(team_spec.policies)
        self.dtype = hardware.choose_dtype(config.model.dtype, device)
        if device.type in _SHORT_OF_MEMORY:
            gc.collect()  # an earlier run's models are in reference cycles, and would stay beside these
        disable_progress_bar()
        backbones: dict[_CopyKey, Backbone] = {}
        for policy in self.policies:
            self._place(backbones, policy, learns and policy.trained and config.algorithm.kl > 0)
        # For each trained weight: a gradient and two moments, and the versions that are being sampled.
        copies = 3 * learns + (config.train.max_staleness + 1) * (overlap or not learns)
        state = copies * sum(
            local(p).nbytes for b in backbones.values() for p in b.model.parameters() if p.requires_grad
        )
        free = max(0, hardware.gpu_memory(device, share) - state) // (2 if overlap else 1)
        scorers: dict[_CopyKey, Scorer] = {}
        for_sampling = {}
        for key, backbone in backbones.items():
            footprint = Footprint.of(backbone.info, backbone.dtype)
            budget = hardware.Budget.plan(config, footprint, device, free, len(backbones))
            twin = backbone.twin() if overlap else None
            scorer = _scorer(backbone, budget, config.model.packed)
            scorers[key] = ShardedScorer(scorer, backbone.root) if backbone.root else scorer
            for_sampling[key] = _scorer(twin, budget, isinstance(scorer, PackedModel)) if twin else scorer
        self.scorers = {policy.name: scorers[_copy_key(policy)] for policy in self.policies}
        self.sampling_models = {policy.name: for_sampling[_copy_key(policy)] for policy in self.policies}
        # For the KL term of a policy that changes the weights themselves.
        self.starts = {
            policy.name: scorers.get((policy.model, reference_of(policy))) for policy in self.policies
        }

    def adapters(self) -> Mapping[str, PolicyWeights]:
        """Returns the live parameters of each policy."""
        return {policy: scorer.backbone.published(policy) for policy, scorer in self.scorers.items()}

    def unpack(self) -> None:
        """Moves every model to the plain path."""
        tables: list[dict[str, Any]] = [self.scorers, self.sampling_models, self.starts]
        packed = {model for table in tables for model in table.values() if isinstance(model, PackedModel)}
        plain = {model: model.unpack() for model in packed}
        for table in tables:
            table.update({name: plain.get(model, model) for name, model in table.items()})

    def keep_forward_passes(self) -> None:
        """Lets the learner reuse the sampler's products, for one token budget's worth of each rollout."""
        algorithm = self.team_spec.config.algorithm
        updates = algorithm.epochs * algorithm.minibatches
        trained = {policy.name for policy in self.policies if policy.trained and not policy.full}
        for scorer in {self.scorers[name] for name in trained}:
            # Kept products serve only the first update, whose rounding must be that of the later ones.
            if isinstance(scorer, PackedModel) and (scorer.backbone.is_exact or updates == 1):
                scorer.keep_forward_passes(trained, scorer.budget.train_tokens)

    def hardware(self) -> dict[str, Any]:
        """Describes the device, the dtype and the threads, for `run.json`."""
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None
        backbones = {scorer.backbone for scorer in self.scorers.values()}
        weights = {id(p): p for backbone in backbones for p in backbone.model.parameters()}.values()
        held = sum(local(weight).numel() for weight in weights) / sum(weight.numel() for weight in weights)
        return {
            "device": str(self.device),
            "name": name or hardware.cpu_features().get("cpu_name"),
            "dtype": str(self.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
            **({"share_of_weights": round(held, 4)} if self.sharded else {}),
        }

    def _place(self, backbones: dict[_CopyKey, Backbone], policy: Policy, with_reference: bool) -> None:
        """Loads a policy; `with_reference`, also a frozen copy of its start for the KL term."""
        config, info = self.team_spec.config, self.team_spec.models[policy.model]
        if policy.full:
            for name in (policy.name, reference_of(policy)) if with_reference else (policy.name,):
                # The weights stay in float32: bfloat16 would round most updates away.
                backbone = Backbone(info, self.device, torch.float32, self.dtype, self.sharded)
                backbones[policy.model, name] = backbone
                backbone.own(name, policy.start, trained=policy.trained and name == policy.name)
            return
        if _copy_key(policy) not in backbones:
            backbones[_copy_key(policy)] = Backbone(info, self.device, self.dtype, sharded=self.sharded)
        backbone = backbones[_copy_key(policy)]
        if policy.start:
            backbone.load_adapter(policy.name, policy.start, policy.trained)
            if with_reference:
                backbone.load_adapter(reference_of(policy), policy.start, trained=False)
        elif policy.has_adapter:
            lora = config.lora.model_copy(update={"rank": policy.rank or config.lora.rank})
            backbone.add_adapter(
                policy.name,
                lora,
                derive_seed(config.seed, "adapter", policy.name),
                policy.earlier,
                policy.trained,
            )
            if policy.trained and (remark := backbone.targets.remark(list(backbone.adapter(policy.name)))):
                log.info("%s: %s.", policy.name, remark)
        if backbone.adapts_experts and config.sampling.backend == "vllm":
            raise InputError(
                f"sampling.backend: the adapter of '{policy.name}' changes experts, and is not sent to vLLM. "
                "Set this to torch, or train with the default lora.targets."
            )


@torch.no_grad()
def _scorer(backbone: Backbone, budget: hardware.Budget, packed: bool) -> PackedModel | PlainModel:
    trial = partial(try_packing, backbone, budget)
    tried = (backbone.root(trial) if backbone.root else trial()) if packed else None
    if isinstance(tried, str):
        log.warning("'%s' takes the slower plain path: %s.", backbone.info.name, tried)
    return tried if isinstance(tried, PackedModel) else PlainModel(backbone, budget)


def _copy_key(policy: Policy) -> _CopyKey:
    return policy.model, policy.name if policy.full else None


def reference_of(policy: Policy) -> str:
    """Names the reference of `policy`: a frozen copy of its starting adapter, or else the base model."""
    return f"{policy.name}/start"
