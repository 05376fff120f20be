"""Captures decode steps as CUDA graphs, which last from one rollout to the next."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_llm.model.adapter_stack import AdapterStack
from marl_llm.model.hardware import to_device
from marl_llm.sampling.native.kv_cache import KvCache
from marl_llm.sampling.native.sequence import Version

Graph = Callable[[Sequence[Tensor]], Tensor]  # its output holds until a graph of its pool runs again


class Recorder:
    """Captures graphs on one `device`. `works` is set to False when one of them fails."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.works = True
        # A capture has the first stream, and may run work beside it on the second. There are no more, since
        # cuBLAS keeps a workspace for each.
        self._stream, self.branch = (
            torch.cuda.Stream(device) if device.type == "cuda" else None for _ in range(2)
        )

    def new_pool(self) -> Any:
        """Returns a pool of memory, for graphs that never run at the same time."""
        return torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[..., Tensor], examples: Sequence[Tensor], pool: Any) -> Graph:
        """Captures `function` in `pool`, on inputs like `examples`. A later input may have fewer columns."""
        buffers = [example.clone() for example in examples]
        replay = self._record(function, buffers, pool)

        def graph(inputs: Sequence[Tensor]) -> Tensor:
            for buffer, given in zip(buffers, inputs, strict=True):
                buffer[:, : given.shape[1]].copy_(given)
            return replay()

        return graph

    def _record(
        self, function: Callable[..., Tensor], buffers: list[Tensor], pool: Any
    ) -> Callable[[], Tensor]:
        with torch.cuda.device(self.device):
            stream = self._stream
            assert stream is not None
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                function(*buffers)  # compiles kernels and makes workspaces, which a capture cannot
            graph = torch.cuda.CUDAGraph()
            # The learner may be at work on another thread.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                output = function(*buffers)
            torch.cuda.current_stream().wait_stream(stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@cache
def recorder(device: torch.device) -> Recorder | None:
    """Returns the recorder of `device`; None if it has no graphs."""
    return Recorder(device) if device.type == "cuda" else None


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
