"""The learner's interface to a model, which the packed and the plain path both implement."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from marl_llm.model.backbone import Backbone
from marl_llm.model.hardware import Budget
from marl_llm.model.sharding import ShardedRoot
from marl_llm.model.trie import ScoredSequence


class Scores(NamedTuple):
    """The result of scoring a micro-batch."""

    logprobs: Tensor  # [loss positions of all sequences, in order]
    entropy: Tensor | None
    computed: int  # tokens that went through the model
    reused: int = 0  # of those, the ones whose forward products came from the sampler


class Scorer(Protocol):
    """Computes log-probs and hidden states with any policy of one base model."""

    backbone: Backbone
    budget: Budget

    def split(self, sequences: Sequence[ScoredSequence]) -> list[list[int]]:
        """Cuts `sequences` into micro-batches within the token budget, and returns their indices."""

    def score(
        self, adapter: str | None, sequences: Sequence[ScoredSequence], with_entropy: bool = False
    ) -> Scores:
        """Returns the log-probs at the loss positions of `sequences`, under the policy `adapter`."""

    def features(self, sequences: Sequence[ScoredSequence]) -> Tensor:
        """Returns the base model's last hidden state before each loss position: [positions, hidden]."""


class ShardedScorer:
    """Runs the scorer `inner` within FSDP's `root`. All ranks must make the same calls, in the same order."""

    def __init__(self, inner: Scorer, root: ShardedRoot) -> None:
        self.backbone, self.budget = inner.backbone, inner.budget
        self.inner = inner
        self._root = root

    def split(self, sequences: Sequence[ScoredSequence]) -> list[list[int]]:
        return self.inner.split(sequences)

    def score(
        self, adapter: str | None, sequences: Sequence[ScoredSequence], with_entropy: bool = False
    ) -> Scores:
        return self._root(lambda: self.inner.score(adapter, sequences, with_entropy))

    def features(self, sequences: Sequence[ScoredSequence]) -> Tensor:
        return self._root(lambda: self.inner.features(sequences))
