"""The decode steps that an engine has captured as graphs. They last from one rollout to the next."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from marl_llm.model.adapter_stack import AdapterStack
from marl_llm.model.hardware import to_device
from marl_llm.sampling.native.graphs import Graph, Recorder
from marl_llm.sampling.native.kv_cache import KvCache
from marl_llm.sampling.native.sequence import Version


class DecodeGraphs:
    """The graphs of one model, with the tensors through which they read the adapters and find the cache.

    Args:
        recorder: captures them.
        layers: the number of the model's layers.
    """

    def __init__(self, recorder: Recorder, layers: int) -> None:
        self.recorder = recorder
        self.stack = AdapterStack(())
        self.addresses = torch.zeros(layers, dtype=torch.int64, device=recorder.device)
        self._addresses: list[int] = []
        self._weights: list[int] = []
        self.forget()

    def forget(self) -> None:
        """Drops every graph."""
        self.by_shape: dict[Hashable, Graph] = {}
        self.uses: Counter[Hashable] = Counter()
        self.pool = self.recorder.new_pool()

    def read_from(self, stack: AdapterStack, versions: Sequence[Version]) -> None:
        """Makes the graphs compute `versions`, whose adapters are in `stack`, or else drops them."""
        weights = [tensor.data_ptr() for version in versions for tensor in version.whole.values()]
        if weights != self._weights or not self.stack.refill(stack):
            self.forget()
            self.stack, self._weights = stack, weights

    def point_at(self, cache: KvCache) -> None:
        """Makes the graphs read and write `cache`, where it is now."""
        if cache.addresses != self._addresses:
            self._addresses = cache.addresses
            self.addresses.copy_(to_device(np.array(cache.addresses), cache.device))
