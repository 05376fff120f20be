"""One decode step: each row reads its last token, and each of its replies draws the next.

On CUDA a step is replayed as a graph, one for each bucket of batch sizes, in which a Triton kernel
reads the pages in place. The graphs last from rollout to rollout: new adapters are copied into
their tensors, and the kernel looks up the cache's address. The draw is outside the graph, so
formats, top-k and top-p need no other one. Each graph is compared with torch's own kernels at its
first use. If they differ, sampling goes on with those, with a warning.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_llm.model.attention import AttentionOptions
from marl_llm.model.packed import PackedModel
from marl_llm.model.projection import AdapterStack, JoinedAdapter
from marl_llm.model.tensors import HostCopy, to_device
from marl_llm.sampling.native.draw import TokenDraw, append_drawn, listed_tokens
from marl_llm.sampling.native.kv_cache import GatheredAttention, KvCache
from marl_llm.sampling.native.sampler import PolicyVersion
from marl_llm.sampling.native.scheduler import DecodeRow

log = logging.getLogger("marl_llm")
_EAGER_STEPS = 2  # of a shape, before it is worth a graph
_TABLE_WIDTH = 1024  # pages; a graph takes rows of up to so many, or a multiple
Graph = Callable[[Sequence[Tensor]], Tensor]  # its output holds until a graph of its pool runs


class Recorder:
    """Captures graphs on one `device`. `works` is set to False when one of them fails."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.works = True
        # A capture has the first stream, and may run work beside it on the second. There are no
        # more, since cuBLAS keeps a workspace for each.
        self._stream, self.branch = (
            torch.cuda.Stream(device) if device.type == "cuda" else None for _ in range(2)
        )

    def new_pool(self) -> Any:
        """Returns a pool of memory, for graphs that never run at the same time."""
        return torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[..., Tensor], examples: Sequence[Tensor], pool: Any) -> Graph:
        """Captures `function` in `pool`, on inputs like `examples` or with fewer columns."""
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
    """The graphs of one model, with the tensors through which they find adapters and cache."""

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

    def read_from(self, stack: AdapterStack, versions: Sequence[PolicyVersion]) -> None:
        """Makes the graphs compute `versions`, whose adapters are in `stack`, or else drops them."""
        tensors = [tensor for version in versions for tensor in version.full_weights.values()]
        weights = [tensor.data_ptr() for tensor in tensors]
        if weights != self._weights or not self.stack.refill(stack):
            self.forget()
            self.stack, self._weights = stack, weights

    def point_at(self, cache: KvCache) -> None:
        """Makes the graphs read and write `cache`, where it is now."""
        if cache.addresses != self._addresses:
            self._addresses = cache.addresses
            self.addresses.copy_(to_device(np.array(cache.addresses), cache.device))


class LaunchedStep:
    """A decode step that the device may still be computing. `drawn` is [2, replies]: tokens, log-probs."""

    def __init__(self, rows: list[DecodeRow], drawn: Tensor) -> None:
        self.rows = rows
        self.tokens = drawn[0]
        replies = [reply for row in rows for reply in row.replies]
        self.places = {reply: place for place, reply in enumerate(replies)}  # in `tokens`
        self._drawn = HostCopy(drawn)
        self._is_finished = False

    def finish(self) -> None:
        """Waits for the tokens, and adds them to the replies that are still in their rows."""
        if self._is_finished:
            return
        self._is_finished = True
        replies = [reply for row in self.rows for reply in row.replies]
        places = [self.places[reply] for reply in replies]
        append_drawn(replies, self._drawn.wait().numpy()[:, places])


class Decoder:
    """Decodes rows of any of `versions` together. It takes over the `graphs` of earlier decoders."""

    def __init__(
        self,
        model: PackedModel,
        cache: KvCache,
        versions: Mapping[PolicyVersion, JoinedAdapter],
        graphs: DecodeGraphs | None,
    ) -> None:
        self.numbers = {version: number for number, version in enumerate(versions)}
        self.stack = AdapterStack(list(versions.values()))
        self._model = model
        self._cache = cache
        self._graphs = graphs
        if graphs:
            graphs.read_from(self.stack, list(versions))

    def versions(self) -> dict[PolicyVersion, JoinedAdapter]:
        """Returns its `versions`, so that the next decoder need not join their adapters again."""
        return dict(zip(self.numbers, self.stack.adapters(len(self.numbers)), strict=True))

    def launch(self, rows: list[DecodeRow], previous: LaunchedStep | None) -> LaunchedStep:
        """Starts to draw a token for every reply of `rows`, which have room for the one they read.

        A row that was just prefilled has its hidden state, and takes no part in the model's pass.
        """
        unread = [row for row in rows if row.hidden is None]
        prefilled = {row: row.hidden for row in rows if row.hidden is not None}
        rows = [*unread, *prefilled]
        parts = [self._read(unread, previous)] if unread else []
        if prefilled:
            parts.append(torch.stack(list(prefilled.values())))
        for row in prefilled:
            row.hidden = None
        hidden = torch.cat(parts) if len(parts) > 1 else parts[0]
        listed = listed_tokens([row.replies[0].request for row in rows])
        logits = self._model.logits(hidden, listed)
        ahead = [row.in_flight - 1 for row in rows]
        if previous and any(row.replies[0].guide for row in rows):
            # A grammar needs the last tokens. It works on them while the device computes the logits.
            previous.finish()
            ahead = [0] * len(rows)
        draw = TokenDraw([row.replies for row in rows], ahead, listed)
        draw_inputs = [to_device(array, self._cache.device) for array in draw.inputs]
        return LaunchedStep(rows, draw(logits, *draw_inputs))

    def _read(self, rows: list[DecodeRow], previous: LaunchedStep | None) -> Tensor:
        """Runs the last token of each of `rows` through the model, and returns the hidden states.

        A row that is still in the `previous` step reads the token that its first reply draws there.
        """
        graphs = self._graphs if self._graphs and self._graphs.recorder.works else None
        state, table = self._describe(rows, bucket(len(rows)) if graphs else len(rows), previous)
        on_device = to_device(state, self._cache.device)
        if previous:
            tokens, sources = on_device[0], on_device[4]
            torch.where(sources < 0, tokens, previous.tokens[sources].long(), out=tokens)
        if graphs:
            return self._graphed(graphs, rows, on_device, table)
        return self._eager(rows, on_device, table)

    def _describe(
        self, rows: Sequence[DecodeRow], count: int, previous: LaunchedStep | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The state of `count` rows, of which those past `rows` are all 0, and their page table.

        The state is [5, count]: each row's token, position, slot and adapter, and the place of its
        token in the `previous` step, or -1 if the token is known.
        """
        size = self._cache.page_size
        table = np.zeros((count, max(len(row.pages) for row in rows)), dtype=np.int32)
        columns = []
        for number, row in enumerate(rows):
            position = row.length - 1
            slot = row.pages[-1] * size + position % size
            source = previous.places[row.replies[0]] if previous and row.in_flight > 1 else -1
            columns.append((row.last_token(), position, slot, self.numbers[row.version], source))
            table[number, : len(row.pages)] = row.pages
        state = np.zeros((5, count), dtype=np.int64)
        state.T[: len(rows)] = columns
        return state, table

    def _eager(self, rows: Sequence[DecodeRow], state: Tensor, table: np.ndarray) -> Tensor:
        """Returns the hidden states of `rows`, by torch's own kernels."""
        model, cache = self._model, self._cache
        attention = GatheredAttention(cache, table[: len(rows)], np.array([row.length for row in rows]))
        tokens, positions, slots, adapters, _ = state[:, : len(rows)].unbind()

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            cache.write(layer, slots, key, value)
            return attention(layer, query, options)

        nodes = [model.forward_cache.advance(row.replies, row.last_token()) for row in rows]
        numbers = [self.numbers[row.version] for row in rows]
        by_row = self.stack.by_row(adapters, range(min(numbers), max(numbers) + 1))
        apply = model.forward_cache.recording(by_row, nodes)
        return model.run(tokens, positions, attend, apply)

    def _fixed(self, graphs: DecodeGraphs, state: Tensor, table: Tensor) -> Tensor:
        """The step that is captured. No operation or shape depends on what the tensors hold."""
        from marl_llm.sampling.native.paged_kernel import attend_in_pages  # needs Triton

        size = self._cache.page_size
        tokens, positions, _, adapters, _ = state.unbind()

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
        ) -> Tensor:
            address = graphs.addresses[layer : layer + 1]
            return attend_in_pages(address, size, table, positions, query, key, value, options)

        apply = graphs.stack.by_row(adapters, beside=graphs.recorder.branch)
        return self._model.run_fused(tokens, positions, attend, apply)

    def _graphed(
        self, graphs: DecodeGraphs, rows: Sequence[DecodeRow], state: Tensor, table: np.ndarray
    ) -> Tensor:
        """Returns the hidden states of `rows`, from their shape's graph once that is checked."""
        inputs = state, to_device(table, self._cache.device)
        spare = -table.shape[1] % _TABLE_WIDTH
        key = len(table), table.shape[1] + spare
        graphs.point_at(self._cache)
        graphs.uses[key] += 1
        if graphs.uses[key] > _EAGER_STEPS + 1:
            return graphs.by_shape[key](inputs)[: len(rows)]
        replayed = None
        try:
            if graphs.uses[key] == _EAGER_STEPS:
                widest = state, torch.nn.functional.pad(inputs[1], (0, spare))
                graphs.by_shape[key] = graphs.recorder.capture(
                    partial(self._fixed, graphs), widest, graphs.pool
                )
            elif key in graphs.by_shape:  # its first use, on other inputs than it was captured with
                replayed = graphs.by_shape[key](inputs)[: len(rows)]
        except torch.OutOfMemoryError:
            graphs.forget()
            raise
        except Exception as error:
            _stop_using(graphs, error)
        hidden = self._eager(rows, state, table)  # last, so that its keys and values stay
        if replayed is not None and not self._model.agree(replayed, hidden):
            _stop_using(graphs, "it differs from the eager step")
        return hidden


def _stop_using(graphs: DecodeGraphs, reason: object) -> None:
    graphs.recorder.works = False
    graphs.forget()
    log.warning("The decode step cannot run as a graph here, so sampling is slower: %.300s", reason)


def bucket(count: int) -> int:
    """Rounds `count` up to a power of two from 8 to 128, or else to a multiple of 128."""
    power_of_two = 1 << (count - 1).bit_length()
    return max(8, min(power_of_two, math.ceil(count / 128) * 128))
