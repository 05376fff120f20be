"""Recurrent and convolution layers on a prefix tree, which they read one path at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl_llm.model.backbone import Backbone
from marl_llm.model.hardware import to_device
from marl_llm.model.trie import Trie


def recurrent_layers(backbone: Backbone) -> Iterator[nn.Module]:
    """Yields the modules that mix tokens by other means than attention."""
    for module in backbone.decoder.modules():
        number = getattr(module, "layer_idx", None)
        inner = any(hasattr(child, "layer_idx") for child in module.children())
        if number in backbone.info.recurrent_layers and not inner:
            yield module


class Paths:
    """The paths of `trie` from its roots to its leaves, padded on the right."""

    def __init__(self, trie: Trie, device: torch.device) -> None:
        paths = trie.paths()
        nodes = np.zeros((len(paths), max(map(len, paths))), dtype=np.int64)
        cells = np.zeros(len(trie), dtype=np.int64)  # where each node's output is read
        for row, path in enumerate(paths):
            nodes[row, : len(path)] = path
            cells[path] = row * nodes.shape[1] + np.arange(len(path))
        self._nodes, self._cells = to_device(nodes, device), to_device(cells, device)

    def through(self, layer: Callable[..., Tensor], hidden_states: Tensor, **arguments: Any) -> Tensor:
        """Runs the stock `layer` over each path of `hidden_states` [1, nodes, hidden]."""
        rows = hidden_states[0].index_select(0, self._nodes.flatten()).unflatten(0, self._nodes.shape)
        return layer(rows, **arguments).flatten(0, 1).index_select(0, self._cells)[None]
