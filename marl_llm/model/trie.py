"""Token sequences as a prefix tree, and how to cut them into packs.

A pack is a micro-batch of the packed path. It holds at most `train.token_budget` distinct tokens,
or twice the length of a long shared prefix.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from marl_llm.types import Allowed

_NODES_PER_REPEAT = 32  # so repeated prefixes add at most 3% to the work
_PADDING_ROOT = -2  # the trees of sequences have odd roots


@dataclass(frozen=True)
class ScoredSequence:
    """A sequence of tokens, and the positions of those whose log-probs are wanted."""

    ids: tuple[int, ...]
    loss_positions: tuple[int, ...]  # ascending, each at least 1
    temperature: float = 1.0
    allowed: tuple[Allowed, ...] = ()  # at each loss position, under choices or a format

    @property
    def allowed_tokens(self) -> Sequence[Allowed]:
        """`allowed`, with an empty entry for each loss position of a free reply."""
        return self.allowed or [()] * len(self.loss_positions)

    @property
    def inputs(self) -> tuple[int, ...]:
        """The tokens that the model reads. The last scored token is only predicted."""
        return self.ids[: self.loss_positions[-1]]


class Trie:
    """A prefix tree of tokens. Nodes are numbered as they are added, so parents come first."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []  # a negative one names a tree
        self.depths: list[int] = []
        self.padding = 0  # the last nodes, which belong to no sequence
        self.repeated = 0  # nodes that an earlier tree has too
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int) -> int:
        """Returns the node of `token` after `parent`, and adds it if it is new."""
        node = self._children.setdefault((parent, token), len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1 if parent >= 0 else 0)
        return node

    def find(self, parent: int, token: int, default: int) -> int:
        """Returns the node of `token` after `parent`, or `default`."""
        return self._children.get((parent, token), default)

    def add(self, ids: Sequence[int], root: int = -1) -> list[int]:
        """Adds `ids` to the tree of `root`, and returns each token's node."""
        return list(accumulate(ids, self.child, initial=root))[1:]

    def add_sorted(self, sequences: Sequence[Sequence[int]], tree_size: float = math.inf) -> list[list[int]]:
        """Adds `sequences`, which are in sorted order, and returns the nodes of each.

        After `tree_size` nodes it begins another tree, once the prefix to repeat is short.
        """
        paths, root, first_node = [], -1, 0
        for number, ids in enumerate(sequences):
            size = len(self) - first_node
            if size >= tree_size:
                shared = common_length(ids, sequences[number - 1])
                if shared * _NODES_PER_REPEAT <= size:
                    root -= 2
                    first_node = len(self)
                    self.repeated += shared
            paths.append(self.add(ids, root))
        return paths

    def pad(self, multiple: int) -> None:
        """Adds a tree of its own at the end, so that the number of nodes is a `multiple`."""
        self.padding = -len(self) % multiple
        node = _PADDING_ROOT
        for _ in range(self.padding):
            node = self.child(node, 0)

    def visible(self, start: int, end: int, window: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the nodes that any of `start:end` attends to, and a [end - start, nodes] mask.

        With a `window`, a node attends to only so many nodes, itself included.
        """
        parents = self.parents[start:end]
        paths = {parent: self._path(parent) for parent in set(parents) if parent < start}
        earlier = np.unique(np.concatenate(list(paths.values())))
        mask = np.zeros((end - start, len(earlier) + end - start), dtype=bool)
        for row, parent in enumerate(parents):
            if parent >= start:
                mask[row] = mask[parent - start]
            else:
                mask[row, np.searchsorted(earlier, paths[parent])] = True
            mask[row, len(earlier) + row] = True
        nodes = np.concatenate([earlier, np.arange(start, end)])
        if window is None:
            return nodes, mask
        depths = np.array(self.depths)
        mask &= depths[start:end, None] - depths[nodes] < window
        seen = mask.any(0)
        return nodes[seen], mask[:, seen]

    def paths(self) -> list[np.ndarray]:
        """Returns the nodes from the root to each leaf."""
        leaves = set(range(len(self))) - set(self.parents)
        return [self._path(leaf)[::-1] for leaf in sorted(leaves)]

    def subtree_ends(self) -> list[int]:
        """Returns `ends`. If sequences were added in order, node n's subtree is `n:ends[n]`."""
        ends = list(range(1, len(self) + 1))
        for node in reversed(range(len(self))):
            parent = self.parents[node]
            if parent >= 0:
                ends[parent] = max(ends[parent], ends[node])
        return ends

    def _path(self, node: int) -> np.ndarray:
        path = []
        while node >= 0:
            path.append(node)
            node = self.parents[node]
        return np.array(path, dtype=np.int64)


def cut_into_packs(sequences: Sequence[ScoredSequence], budget: int) -> list[list[int]]:
    """Groups the sequences' indices so that each group's trie has at most `budget` nodes.

    A new pack computes its prefix again. So a pack may grow past the budget, up to twice the prefix
    that the next one would repeat. That keeps the total cost linear when prompts are long.
    """
    inputs = [sequence.inputs for sequence in sequences]
    packs: list[list[int]] = []
    size = 0
    for index in sorted(range(len(inputs)), key=inputs.__getitem__):
        shared = common_length(inputs[index], inputs[packs[-1][-1]]) if packs else 0
        grown = size + len(inputs[index]) - shared
        if packs and grown <= max(budget, 2 * shared):
            packs[-1].append(index)
            size = grown
        else:
            packs.append([index])
            size = len(inputs[index])
    return packs


def cut_by_paths(sequences: Sequence[ScoredSequence], budget: int) -> list[list[int]]:
    """`cut_into_packs` for recurrent layers, where `budget` bounds the padded paths of a trie."""
    inputs = [sequence.inputs for sequence in sequences]
    packs: list[list[int]] = []
    longest = 0
    for index in sorted(range(len(inputs)), key=inputs.__getitem__):
        longest = max(longest, len(inputs[index]))
        if not packs or (len(packs[-1]) + 1) * longest > budget:
            packs.append([])
            longest = len(inputs[index])
        packs[-1].append(index)
    return packs


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns how many leading tokens `first` and `second` share."""
    for place, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return place
    return min(len(first), len(second))
