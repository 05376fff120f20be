"""A team's weights on one device: one copy of each base model, and the adapters on it.

A model takes the packed path only if, on a trial at load, that gives the stock model's logits.
"""

import gc
import logging
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.logging import disable_progress_bar

from marl_llm.errors import InputError
from marl_llm.model import hardware
from marl_llm.model.attention import AttentionOptions, BlockAttention, LayerShape
from marl_llm.model.backbone import Backbone, PolicyWeights
from marl_llm.model.cpu import keep_freed_memory
from marl_llm.model.hardware import Budget
from marl_llm.model.loading import Footprint
from marl_llm.model.packed import PackedModel
from marl_llm.model.plain import PlainModel, Scorer
from marl_llm.model.projection import Projection
from marl_llm.model.sharding import Ranks, ShardedRoot, ShardedScorer
from marl_llm.model.tensors import local
from marl_llm.model.trie import Trie
from marl_llm.policies.policy import Policy, distinct
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.utils.seeding import derive_seed

log = logging.getLogger("marl_llm")
_SHORT_OF_MEMORY = ("cuda", "mps")
# In the tree the second branch follows the first, so a layer that reads its neighbours fails.
_SEQUENCES = ((5, 9, 14, 7, 21, 11, 6), (5, 9, 14, 18, 8, 23, 12))
# The largest error in the logits, relative to their spread.
_EXACT_TOLERANCE = 1e-4
_ROUNDED_TOLERANCE = 0.1
_BARRED = -1e20  # a logit below this is `NEVER`, times the head's scale


class _Copy(NamedTuple):
    """Names one copy of a base model's weights."""

    model: str
    owner: str | None = None  # the policy that has it to itself; None if adapters share it

    @classmethod
    def of(cls, policy: Policy) -> "_Copy":
        return cls(policy.model, policy.name if policy.full else None)


class ModelPool:
    """Loads a team's base models and adapters onto one device.

    Args:
        share: this process's part of a GPU.
        overlap: a sampler may run during an update, so it gets modules of its own.
        learns: the pool is trained, and not only sampled from.
        sharded: this process is a rank of torch's default process group, and holds its part of
            each model.

    Attributes:
        scorers: the model through which the learner reads each policy.
        sampling_models: the model from which each policy is sampled. It differs only with overlap.
        starts: for the KL term of a policy that trains all its weights, a frozen copy of its start.
        teachers: the model of each role's teacher, if the pool is trained.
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
        self.team_spec = team_spec
        self.device = device
        self.overlap = overlap
        self.sharded = sharded
        self.policies = distinct(team_spec.policies)
        self.dtype = hardware.choose_dtype(team_spec.config.model.dtype, device)
        self._learns = learns
        self._backbones: dict[_Copy, Backbone] = {}
        if device.type in _SHORT_OF_MEMORY:
            gc.collect()  # an earlier run's models are in reference cycles, and would stay
        disable_progress_bar()
        self._teachers = team_spec.teachers if learns else {}
        for policy in [*self.policies, *distinct(self._teachers)]:
            if policy.full:
                self._load_full_weights(policy)
            else:
                self._load_adapter(policy)

        self.scorers: dict[str, Scorer] = {}
        self.sampling_models: dict[str, PackedModel | PlainModel] = {}
        self.starts: dict[str, Scorer | None] = {}
        self.teachers: dict[str, Scorer] = {}
        self._choose_paths(share)

    def adapters(self) -> Mapping[str, PolicyWeights]:
        """Returns the live parameters of each policy."""
        return {name: scorer.backbone.published(name) for name, scorer in self.scorers.items()}

    def prepare_to_learn(self) -> None:
        """Sets a CPU up for updates: freed memory and the sampler's products are kept for reuse."""
        if self.device.type == "cpu":
            keep_freed_memory()
        if not hardware.keeps_forward_passes(self.team_spec.config, self.device):
            return
        algorithm = self.team_spec.config.algorithm
        updates = algorithm.epochs * algorithm.minibatches
        trained = {policy.name for policy in self.policies if policy.trained and not policy.full}
        for scorer in {self.scorers[name] for name in trained}:
            # Kept products serve only the first update, which must round as the later ones do.
            if isinstance(scorer, PackedModel) and (scorer.backbone.is_exact or updates == 1):
                scorer.keep_forward_passes(trained, scorer.budget.train_tokens)

    def hardware(self) -> dict[str, Any]:
        """Describes the device, the dtype and the threads, for `run.json`."""
        description: dict[str, Any] = {
            "device": str(self.device),
            "name": hardware.device_name(self.device),
            "dtype": str(self.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
        }
        if self.sharded:
            weights = _weights_of({scorer.backbone for scorer in self.scorers.values()})
            held = sum(local(weight).numel() for weight in weights)
            description["share_of_weights"] = round(held / sum(weight.numel() for weight in weights), 4)
        return description

    def _needs_reference(self, policy: Policy) -> bool:
        """Whether a KL term holds `policy` near its start."""
        return self._learns and policy.trained and self.team_spec.config.algorithm.kl > 0

    def _load_backbone(self, copy: _Copy, weights_dtype: torch.dtype) -> Backbone:
        info = self.team_spec.learners_models[copy.model]
        root = ShardedRoot(self.device) if self.sharded else None
        self._backbones[copy] = Backbone(info, self.device, weights_dtype, self.dtype, root)
        return self._backbones[copy]

    def _load_full_weights(self, policy: Policy) -> None:
        trained_by_owner = {policy.name: policy.trained}
        if self._needs_reference(policy):
            trained_by_owner[reference_of(policy)] = False
        for owner, trained in trained_by_owner.items():
            # The weights stay in float32: bfloat16 would round most updates away.
            backbone = self._load_backbone(_Copy(policy.model, owner), torch.float32)
            backbone.give_weights_to(owner, policy.start, trained)

    def _load_adapter(self, policy: Policy) -> None:
        config = self.team_spec.config
        copy = _Copy.of(policy)
        backbone = self._backbones.get(copy) or self._load_backbone(copy, self.dtype)
        if policy.start:
            backbone.load_adapter(policy.name, policy.start, policy.trained)
            if self._needs_reference(policy):
                backbone.load_adapter(reference_of(policy), policy.start, trained=False)
        elif policy.has_adapter:
            lora = config.lora.model_copy(update={"rank": policy.rank or config.lora.rank})
            seed = derive_seed(config.seed, "adapter", policy.name)
            backbone.add_adapter(policy.name, lora, seed, policy.peft_overrides, policy.trained)
            remark = backbone.targets.remark(list(backbone.adapter(policy.name)))
            if remark and policy.trained:
                log.info("%s: %s.", policy.name, remark)
        if backbone.adapts_experts and policy in self.policies and config.sampling.backend == "vllm":
            raise InputError(
                f"sampling.backend: the adapter of '{policy.name}' changes experts, and is not "
                "sent to vLLM. Set this to torch, or train with the default lora.targets."
            )

    def _choose_paths(self, share: float) -> None:
        """Puts each copy on the packed or the plain path, for the learner and for the sampler."""
        config = self.team_spec.config
        free = self._free_bytes(share)
        ranks = Ranks()
        scorers: dict[_Copy, Scorer] = {}
        sampling_models = {}
        for copy, backbone in self._backbones.items():
            footprint = Footprint.of(backbone.info, backbone.dtype)
            budget = Budget.plan(config, footprint, self.device, free, len(self._backbones))
            is_sampled = copy in map(_Copy.of, self.policies)
            twin = (
                backbone.twin() if self.overlap and is_sampled else None
            )  # before packing replaces any layer
            model = _on_best_path(backbone, budget, config.model.packed)
            scorers[copy] = ShardedScorer(model, ranks) if self.sharded else model
            if twin:
                model = _on_best_path(twin, budget, packed=isinstance(model, PackedModel))
            sampling_models[copy] = model
        for policy in self.policies:
            self.scorers[policy.name] = scorers[_Copy.of(policy)]
            self.sampling_models[policy.name] = sampling_models[_Copy.of(policy)]
            self.starts[policy.name] = scorers.get(_Copy(policy.model, reference_of(policy)))
        for role, teacher in self._teachers.items():
            self.teachers[role] = scorers[_Copy.of(teacher)]

    def _free_bytes(self, share: float) -> int:
        """The GPU memory that is left for activations, or for the sampler's cache."""
        copies = 0  # of each trained weight, which are yet to be allocated
        if self._learns:
            copies += 3  # its gradient and the optimizer's two moments
        if self.overlap or not self._learns:
            copies += self.team_spec.config.train.max_staleness + 1  # the versions being sampled
        weights = _weights_of(self._backbones.values())
        trained_bytes = sum(local(weight).nbytes for weight in weights if weight.requires_grad)
        free = max(0, hardware.gpu_memory(self.device, share) - copies * trained_bytes)
        return free // 2 if self.overlap else free  # with overlap, both are in use at once


def reference_of(policy: Policy) -> str:
    """Names the reference of `policy`: a frozen copy of its start, or else the base model."""
    return f"{policy.name}/start"


def _weights_of(backbones: Iterable[Backbone]) -> list[torch.Tensor]:
    return [weight for backbone in backbones for weight in backbone.model.parameters()]


@torch.no_grad()
def _on_best_path(backbone: Backbone, budget: Budget, packed: bool) -> PackedModel | PlainModel:
    if packed:
        trial = partial(try_packing, backbone, budget)
        result = backbone.root(trial) if backbone.root else trial()
        if isinstance(result, PackedModel):
            return result
        log.warning("'%s' takes the slower plain path: %s.", backbone.info.name, result)
    return PlainModel(backbone, budget)


@torch.no_grad()
def try_packing(backbone: Backbone, budget: Budget) -> PackedModel | str:
    """Returns the packed path on `backbone`, or the reason against it. Add all adapters first."""
    if reason := backbone.info.why_not_packed:
        return reason
    if backbone.adapts_experts:
        return "an adapter changes its experts"
    if backbone.device.type == "mps":
        return "the packed path is untested on Apple's GPUs"
    backbone.activate(None)
    with backbone.autocast():
        expected = backbone.model(torch.tensor(_SEQUENCES, device=backbone.device), use_cache=False).logits
    model = None
    try:
        model = PackedModel(backbone, budget)
        _compare(_packed_logits(model), expected.float(), backbone)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if model:
            model.unpack()
        return f"on a trial of the packed path, {error!s:.200}"
    return model


def _packed_logits(model: PackedModel) -> Tensor:
    """Runs `_SEQUENCES` as a tree, and notes each attention layer's shape in `model.shapes`.

    Raises ValueError for a layer that neither a tree nor the sampler's cache can serve.
    """
    info = model.backbone.info
    trie = Trie()
    nodes = [trie.add(sequence) for sequence in _SEQUENCES]
    blocks = BlockAttention(trie.visible, len(trie))

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        _, key_heads, tokens, dim = key.shape
        if layer in model.shapes or key.shape != value.shape or tokens != len(trie):
            raise ValueError("its keys and values did not fit the sampler's cache")
        if options.window != info.window(layer):
            raise ValueError(f"layer {layer} had another window than its configuration gives")
        model.shapes[layer] = LayerShape(
            heads=query.shape[1],
            key_heads=key_heads,
            dim=dim,
            window=options.window,
            softcap=options.softcap,
            has_sinks=options.sinks is not None,
        )
        return blocks(layer, query, key, value, options)

    def apply(projection: Projection, x: Tensor) -> Tensor:
        if len(x) != len(trie) and not info.recurrent_layers:
            raise ValueError(f"{projection.name} did not read one row for each token")
        return projection(x, None)

    logits = model.logits(model.run_tree(trie, attend, apply))
    if not model.shapes:
        raise ValueError("it did not use Transformers' attention interface")
    return logits[torch.tensor(nodes, device=logits.device)]


def _compare(logits: Tensor, expected: Tensor, backbone: Backbone) -> None:
    is_barred = expected[0, 0] < _BARRED  # a picture's placeholder, which would swamp the spread
    logits, expected = logits[..., ~is_barred], expected[..., ~is_barred]
    errors = (logits - expected).std(-1) / expected.std(-1).clamp(min=1e-9)
    if backbone.is_exact:
        error, tolerance = errors.max(), _EXACT_TOLERANCE
    else:  # rounding can send a token to other experts, so the worst few do not count
        error, tolerance = errors.quantile(0.8), _ROUNDED_TOLERANCE
    if not error <= tolerance:  # or is NaN
        raise ValueError(f"its logits differed by {error:.2g}")
