"""Captures a function of tensors as a CUDA graph, with fixed buffers for its inputs."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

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
