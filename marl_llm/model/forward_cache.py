"""The outputs of the sampler's linear layers, kept so that the learner need not compute them again."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from marl_llm.model.backbone import Adapter
from marl_llm.model.projection import Apply, Factors, MatrixProjection, Projection
from marl_llm.model.trie import Trie

NOT_KEPT = 2**62  # in place of a node


class ForwardCache:
    """Keeps the outputs of `projections` for a rollout's first `capacity` distinct tokens.

    A token's outputs serve only the same tokens before it, under an adapter with the same numbers in it.

    Args:
        projections: those whose outputs are kept.
        policies: those that are trained.
        capacity: in tokens.
    """

    def __init__(
        self, projections: Sequence[MatrixProjection], policies: Collection[str], capacity: int
    ) -> None:
        self._policies = policies
        self._capacity = capacity
        # One more row takes the tokens that do not fit.
        self._outputs: dict[Projection, Tensor] = {
            one: one.weight.new_empty(capacity + 1, len(one.weight)) for one in projections
        }
        self.clear()

    def clear(self) -> None:
        self._trie = Trie()  # a node's number is its row
        self._roots: dict[str, int] = {}
        self._adapters: dict[str, Tensor] = {}

    def root(self, policy: str, adapter: Adapter) -> int:
        """Returns the node before the first token of every sequence that `adapter` samples from now on."""
        if policy not in self._policies or not (adapter and self._outputs):
            return NOT_KEPT
        self._roots[policy] = min(self._roots.values(), default=0) - 1
        self._adapters[policy] = self._flat(adapter)
        return self._roots[policy]

    def extend(self, node: int, tokens: Sequence[int]) -> list[int]:
        """Returns the nodes of `tokens`, which follow `node`. New ones must be recorded next."""
        nodes = []
        for token in tokens:
            if node != NOT_KEPT:
                has_room = len(self._trie) < self._capacity
                node = self._trie.child(node, token) if has_room else self._trie.find(node, token, NOT_KEPT)
            nodes.append(node)
        return nodes

    def recording(self, apply: Apply, nodes: Sequence[int]) -> Apply:
        """Wraps `apply`, whose rows are `nodes`, so that its outputs are kept."""
        if min(nodes) == NOT_KEPT:
            return apply
        rows = torch.tensor(nodes).clamp_(max=self._capacity)
        in_a_row = list(nodes) == list(range(nodes[0], nodes[0] + len(nodes)))

        def record(projection: Projection, x: Tensor) -> Tensor:
            output = apply(projection, x)
            if (kept := self._outputs.get(projection)) is None:
                return output
            if in_a_row:
                kept[nodes[0] : nodes[-1] + 1] = output
            else:
                kept.index_copy_(0, rows, output.contiguous())
            return output

        return record

    def recall(
        self, policy: str | None, adapter: Adapter, trie: Trie
    ) -> tuple[Callable[[Projection, Tensor, Factors | None], Tensor], int]:
        """Returns a function that projects the nodes of `trie`, and how many of them it finds kept."""
        if policy not in self._roots or not torch.equal(self._adapters[policy], self._flat(adapter)):
            return Projection.__call__, 0
        nodes: list[int] = []
        for token, parent in zip(trie.tokens, trie.parents, strict=True):
            nodes.append(
                self._trie.find(nodes[parent] if parent >= 0 else self._roots[policy], token, NOT_KEPT)
            )
        rows = torch.tensor(nodes).clamp_(max=self._capacity)
        missing = torch.from_numpy(np.flatnonzero(np.array(nodes) == NOT_KEPT))
        if 4 * len(missing) > 3 * len(rows):  # moving the rows would cost what it saves
            return Projection.__call__, 0

        def project(projection: Projection, x: Tensor, factors: Factors | None) -> Tensor:
            if projection not in self._outputs:
                return projection(x, factors)
            output = self._outputs[projection].index_select(0, rows)
            if len(missing):
                output.index_copy_(0, missing, projection(x.index_select(0, missing), factors))
            return output

        return project, len(rows) - len(missing)

    def _flat(self, adapter: Adapter) -> Tensor:
        """The adapter's numbers as the products see them, which is rounded to the weights' format."""
        dtype = next(iter(self._outputs)).dtype
        return torch.cat(
            [side.detach().flatten().to(dtype) for pair in adapter.values() for side in pair[:2]]
        )
