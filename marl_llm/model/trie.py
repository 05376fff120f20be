"""Token sequences as a prefix tree, and how to cut one into packs. No torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

_NODES_PER_REPEAT = 32  # so repeated prefixes add at most 3% to the work


@dataclass(frozen=True)
class ScoredSequence:
    """A sequence of tokens, and the positions of those whose log-probs are wanted."""

    ids: tuple[int, ...]
    loss_positions: tuple[int, ...]  # ascending, each at least 1
    temperature: float = 1.0
    allowed: tuple[
        tuple[int, ...], ...
    ] = ()  # of a choice: the tokens that could stand at each loss position

    @property
    def inputs(self) -> tuple[int, ...]:
        """The tokens that the model reads. The last scored token is only predicted."""
        return self.ids[: self.loss_positions[-1]]


class Trie:
    """A prefix tree of tokens. Nodes are numbered as they are added, so a parent precedes its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []  # negative at a root
        self.depths: list[int] = []
        self.padding = 0  # the last nodes, which belong to no sequence
        self.repeated = 0  # nodes that an earlier tree has too
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int) -> int:
        """Returns the node of `token` after `parent`, adding it if it is new. A negative parent is a root."""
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

        After `tree_size` nodes it begins another tree, as soon as the prefix that this repeats is short.
        """
        paths, root, first_node = [], -1, 0
        for number, ids in enumerate(sequences):
            size = len(self) - first_node
            if size >= tree_size:
                shared = common_length(ids, sequences[number - 1])
                if shared * _NODES_PER_REPEAT <= size:
                    root, first_node = root - 2, len(self)  # -2 is the padding's
                    self.repeated += shared
            paths.append(self.add(ids, root))
        return paths

    def pad(self, multiple: int) -> None:
        """Adds a tree of its own at the end, so that the number of nodes is a `multiple`."""
        self.padding, node = -len(self) % multiple, -2
        for _ in range(self.padding):
            node = self.child(node, 0)

    def visible(self, start: int, end: int, window: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the nodes that any of `start:end` attends to, and a [end - start, nodes] mask.

        With a `window`, a node attends to only so many nodes, itself included.
        """
        paths = {parent: self._path(parent) for parent in set(self.parents[start:end]) if parent < start}
        earlier = np.unique(np.concatenate(list(paths.values())))
        mask = np.zeros((end - start, len(earlier) + end - start), dtype=bool)
        for row, parent in enumerate(self.parents[start:end]):
            if parent >= start:
                mask[row] = mask[parent - start]
            else:
                mask[row, np.searchsorted(earlier, paths[parent])] = True
            mask[row, len(earlier) + row] = True
        nodes = np.concatenate([earlier, np.arange(start, end)])
        if window is None:
            return nodes, mask
        mask &= np.array(self.depths[start:end])[:, None] - np.array(self.depths)[nodes] < window
        return nodes[mask.any(0)], mask[:, mask.any(0)]

    def paths(self) -> list[np.ndarray]:
        """Returns the nodes from the root to each leaf."""
        return [self._path(leaf)[::-1] for leaf in sorted(set(range(len(self))) - set(self.parents))]

    def subtree_ends(self) -> list[int]:
        """Returns `ends`, where node n's subtree is `n:ends[n]` if sequences were added in sorted order."""
        ends = list(range(1, len(self) + 1))
        for node in reversed(range(len(self))):
            if (parent := self.parents[node]) >= 0:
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

    A new pack computes its prefix again. So a pack may pass the budget up to twice the prefix that the next
    one would repeat, which keeps the total cost linear when prompts are long.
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
    """Like `cut_into_packs`, where the `budget` bounds a trie's paths once they are padded side by side."""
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
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
