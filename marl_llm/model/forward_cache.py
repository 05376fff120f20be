"""The outputs of the sampler's linear layers, kept so that the learner need not compute them again.

Without overlap, the learner's forward pass repeats products that the sampler has just computed with
the same weights. On a CPU it is faster to keep them. Tokens are found again through a prefix tree,
whose node numbers are the rows of the kept outputs.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_llm.model.backbone import Adapter
from marl_llm.model.projection import Apply, LoraFactors, MatrixProjection, Projection
from marl_llm.model.trie import Trie

NOT_KEPT = 2**62  # in place of a node
_MOST_MISSING = 0.75  # of a pack's tokens; past that, moving the rows would cost what it saves
Project = Callable[[Projection, Tensor, LoraFactors | None], Tensor]


class _Root(NamedTuple):
    """Where the sequences of one policy begin in the tree."""

    node: int
    adapter: Adapter  # that samples them
    weights: Tensor  # a flat copy of it


class ForwardCache:
    """Keeps the outputs of `projections` for the first `capacity` distinct tokens that `policies` read.

    A token's outputs serve only behind the same tokens, and under an adapter with equal weights.
    """

    def __init__(
        self, projections: Sequence[MatrixProjection] = (), policies: Collection[str] = (), capacity: int = 0
    ) -> None:
        self._policies = policies
        self._capacity = capacity
        # One more row takes the tokens that are not kept.
        self._outputs: dict[Projection, Tensor] = {
            projection: projection.weight.new_empty(capacity + 1, len(projection.weight))
            for projection in projections
        }
        self.clear()

    def clear(self) -> None:
        self._trie = Trie()
        self._roots: dict[str, _Root] = {}
        self._last_nodes: dict[Hashable, int] = {}  # by reply

    def begin(
        self, replies: Sequence[Hashable], policy: str, adapter: Adapter, tokens: Sequence[int]
    ) -> list[int]:
        """Returns the nodes of the `tokens` with which `replies` begin. Record the new ones next."""
        if policy not in self._policies or not adapter or not self._outputs:
            return [NOT_KEPT] * len(tokens)
        node = self._root(policy, adapter)
        nodes = []
        for token in tokens:
            node = self._child(node, token)
            nodes.append(node)
        self._last_nodes.update(dict.fromkeys(replies, node))
        return nodes

    def advance(self, replies: Sequence[Hashable], token: int) -> int:
        """Returns the node of the next `token` of `replies`, which have been equal so far."""
        if replies[0] not in self._last_nodes:
            return NOT_KEPT
        node = self._child(self._last_nodes[replies[0]], token)
        self._last_nodes.update(dict.fromkeys(replies, node))
        return node

    def recording(self, apply: Apply, nodes: list[int]) -> Apply:
        """Wraps `apply`, whose rows are `nodes`, so that its outputs are kept."""
        if min(nodes) == NOT_KEPT:
            return apply
        rows = torch.tensor(nodes).clamp_(max=self._capacity)
        consecutive = nodes == list(range(nodes[0], nodes[0] + len(nodes)))

        def record(projection: Projection, x: Tensor) -> Tensor:
            output = apply(projection, x)
            kept = self._outputs.get(projection)
            if kept is None:
                return output
            if consecutive:
                kept[nodes[0] : nodes[-1] + 1] = output
            else:
                kept.index_copy_(0, rows, output.contiguous())
            return output

        return record

    def recall(self, policy: str | None, adapter: Adapter, trie: Trie) -> tuple[Project, int]:
        """Returns a function that projects the nodes of `trie`, and how many of them are kept."""
        root = self._roots.get(policy) if policy else None
        if root is None or not torch.equal(root.weights, self._flat(adapter)):
            return Projection.__call__, 0
        nodes: list[int] = []
        for token, parent in zip(trie.tokens, trie.parents, strict=True):
            parent_node = nodes[parent] if parent >= 0 else root.node
            nodes.append(self._trie.find(parent_node, token, NOT_KEPT))
        rows = torch.tensor(nodes).clamp_(max=self._capacity)
        missing = torch.from_numpy(np.flatnonzero(np.array(nodes) == NOT_KEPT))
        if len(missing) > _MOST_MISSING * len(rows):
            return Projection.__call__, 0

        def project(projection: Projection, x: Tensor, factors: LoraFactors | None) -> Tensor:
            if projection not in self._outputs:
                return projection(x, factors)
            output = self._outputs[projection].index_select(0, rows)
            if len(missing):
                output.index_copy_(0, missing, projection(x.index_select(0, missing), factors))
            return output

        return project, len(rows) - len(missing)

    def _root(self, policy: str, adapter: Adapter) -> int:
        """The node before every sequence of `adapter`. A policy's new adapter gets a new one."""
        if policy not in self._roots or self._roots[policy].adapter is not adapter:
            node = min((root.node for root in self._roots.values()), default=0) - 1
            self._roots[policy] = _Root(node, adapter, self._flat(adapter))
        return self._roots[policy].node

    def _child(self, node: int, token: int) -> int:
        if node == NOT_KEPT:
            return NOT_KEPT
        if len(self._trie) < self._capacity:
            return self._trie.child(node, token)
        return self._trie.find(node, token, NOT_KEPT)

    def _flat(self, adapter: Adapter) -> Tensor:
        """The adapter's weights as the products see them, which is in the base weights' dtype."""
        dtype = next(iter(self._outputs)).dtype
        matrices = [matrix for pair in adapter.values() for matrix in (pair.down, pair.up)]
        return torch.cat([matrix.detach().flatten().to(dtype) for matrix in matrices])
