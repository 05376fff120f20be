"""A model's weights sharded over the ranks of torch's default process group, by FSDP2."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.distributed import DistributedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from marl_llm.model.plain import Scorer, Scores
from marl_llm.model.trie import ScoredSequence

T = TypeVar("T")
_HOOK = "maybe_distribute_model"  # called between building a model and reading its weights
_FILLER = ScoredSequence((1, 1, 1), (2,))


class ShardedRoot(nn.Module):
    """FSDP's root module. It gathers each layer while that runs, and all else during `forward`.

    The packed path reads the output layer without calling it, so the model itself cannot be the
    root. Adapters are added later, and so stay whole on every rank.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))

    def forward(self, work: Callable[[], T]) -> T:
        return work()

    def load(self, from_pretrained: Callable[..., T]) -> T:
        """Has `from_pretrained` shard the empty model, and then read this rank's part alone.

        Transformers' own plan names the modules of few families, and has the model as its root.
        """
        setattr(PreTrainedModel, _HOOK, staticmethod(lambda model, *_: self._shard(model)))
        try:
            return from_pretrained(distributed_config=DistributedConfig())
        finally:
            delattr(PreTrainedModel, _HOOK)

    def _shard(self, model: Any) -> Any:
        from torch.distributed.fsdp import fully_shard

        self.model = model
        model.tie_weights()
        layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
        for module in (*reversed(layers), self):
            sharded = fully_shard(module, mesh=self._mesh, reshard_after_forward=True)
            # A rank's loss is its part of the whole, so gradients are added and not averaged.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        return model


class _Pass(NamedTuple):
    """What another rank must know to take part in a pass through a model."""

    scorer: int  # its place in `Ranks.scorers`
    adapter: str | None
    with_gradient: bool


class Ranks:
    """Keeps the ranks of a sharded learner in step when some have more micro-batches than others.

    Every pass needs the weights of all ranks. So from the moment that one rank has run out, the
    others announce each of their passes, and it repeats them on a filler sequence.
    """

    def __init__(self) -> None:
        self.scorers: list[ShardedScorer] = []  # of one pool, in the same order on every rank
        self._some_are_idle = False

    def in_step(self, micro_batches: list[list[int]]) -> Iterator[list[int]]:
        """Yields this rank's `micro_batches`, and ends only when all ranks have done theirs."""
        counts = _all_gather(len(micro_batches))
        fewest = min(counts)
        yield from micro_batches[:fewest]
        if fewest == max(counts):
            return
        self._some_are_idle = True
        try:
            yield from micro_batches[fewest:]
        finally:
            self._some_are_idle = False
        while announced := next(filter(None, _all_gather(None)), None):
            scorer = self.scorers[announced.scorer]
            with torch.set_grad_enabled(announced.with_gradient):
                logprobs = scorer.score(announced.adapter, [_FILLER]).logprobs
                if logprobs.requires_grad:
                    (0 * logprobs.sum()).backward()  # takes part, and adds nothing to the gradient

    def announce(self, scorer: "ShardedScorer", adapter: str | None) -> None:
        """Tells any idle ranks of the pass that `scorer` is about to make."""
        if self._some_are_idle:
            _all_gather(_Pass(self.scorers.index(scorer), adapter, torch.is_grad_enabled()))


class ShardedScorer:
    """The `Scorer` that runs `inner` within FSDP's root.

    All `ranks` must loop over `micro_batches` together, make the same passes for each micro-batch,
    and follow each pass that has a gradient with its backward pass.
    """

    def __init__(self, inner: Scorer, ranks: Ranks) -> None:
        self.backbone = inner.backbone
        self.budget = inner.budget
        self.inner = inner
        self._ranks = ranks
        ranks.scorers.append(self)

    def micro_batches(self, sequences: Sequence[ScoredSequence]) -> Iterator[list[int]]:
        return self._ranks.in_step(list(self.inner.micro_batches(sequences)))

    def score(
        self, adapter: str | None, sequences: Sequence[ScoredSequence], with_entropy: bool = False
    ) -> Scores:
        self._ranks.announce(self, adapter)
        return self.backbone.root(lambda: self.inner.score(adapter, sequences, with_entropy))

    def features(self, sequences: Sequence[ScoredSequence]) -> Tensor:
        self._ranks.announce(self, None)
        return self.backbone.root(lambda: self.inner.features(sequences))


def _all_gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
