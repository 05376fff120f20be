"""One decode step: each row reads its last token, and each of its replies draws the next."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from marl_llm.model.adapter_stack import AdapterStack
from marl_llm.model.attention import Weighting
from marl_llm.model.hardware import to_device
from marl_llm.model.packed import PackedModel
from marl_llm.sampling.native.decode_graphs import DecodeGraphs
from marl_llm.sampling.native.draw import TokenDraw
from marl_llm.sampling.native.gathered_attention import GatheredAttention
from marl_llm.sampling.native.kv_cache import KvCache
from marl_llm.sampling.native.scheduler import Row
from marl_llm.sampling.native.sequence import Version

log = logging.getLogger("marl_llm")
_EAGER_STEPS = 2  # of a shape, before it is worth a graph
_TABLE_WIDTH = 1024  # pages; a graph takes rows of up to so many, or a multiple
_TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 0.1}  # in the hidden states, relative to their norm


class Decoder:
    """Decodes rows of any of `versions` together. Where it can, it captures each shape's step as a graph.

    Args:
        model: the base model.
        cache: holds the rows' keys and values.
        versions: the policies' adapters.
        graphs: those of earlier decoders of `model`, which it takes over; None if the device has none.
    """

    def __init__(
        self, model: PackedModel, cache: KvCache, versions: Sequence[Version], graphs: DecodeGraphs | None
    ) -> None:
        self.numbers = {version: number for number, version in enumerate(versions)}
        self.stack = AdapterStack(model.projections, [version.adapter for version in versions])
        self._model = model
        self._cache = cache
        self._graphs = graphs
        if graphs:
            graphs.read_from(self.stack, versions)

    def step(self, rows: Sequence[Row]) -> None:
        """Appends a token to every reply of `rows`. Each row has a place for the token that it reads."""
        replies = [row.replies for row in rows]
        among_choices = any(row[0].request.allowed for row in replies)  # their lists have no fixed shape
        if self._graphs is None or not self._graphs.recorder.works or among_choices:
            draw = TokenDraw(replies)
            drawn, _ = self._eager(rows, draw, *self._describe(rows, len(rows)))
        else:
            # A few more draws cost nothing, so most steps of one number of rows share a graph.
            shape = bucket(len(rows)), max(1024, bucket(sum(map(len, replies))))
            draw = TokenDraw(replies, shape)
            drawn = self._graphed(self._graphs, rows, draw, shape)
        draw.append(drawn)

    def _describe(self, rows: Sequence[Row], count: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's token, position, slot and adapter as [4, count], and the page table. Padding is 0."""
        size = self._cache.page_size
        state = np.zeros((4, count), dtype=np.int64)
        table = np.zeros((count, max(len(row.pages) for row in rows)), dtype=np.int32)
        for number, row in enumerate(rows):
            slot = row.pages[-1] * size + (row.length - 1) % size
            state[:, number] = row.last_token(), row.length - 1, slot, self.numbers[row.version]
            table[number, : len(row.pages)] = row.pages
        return state, table

    def _eager(
        self, rows: Sequence[Row], draw: TokenDraw, state: np.ndarray, table: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        model, cache = self._model, self._cache
        for row in rows:
            (row.node,) = model.forward_cache.extend(row.node, [row.last_token()])
        attention = GatheredAttention(cache, table, state[1] + 1)
        on_device, *inputs = (to_device(array, cache.device) for array in (state, *draw.inputs))
        tokens, positions, slots, adapters = on_device.unbind()

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, weighting: Weighting) -> Tensor:
            cache.write(layer, slots, key, value)
            return attention(layer, query, weighting)

        apply = self.stack.by_row(adapters, model.backbone.dtype)
        apply = model.forward_cache.recording(apply, [row.node for row in rows])
        hidden = model.run(tokens, positions, attend, apply)
        return draw(model.logits(hidden), *inputs), hidden

    def _fixed(
        self, graphs: DecodeGraphs, draw: TokenDraw, table: Tensor, state: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The step that is captured. Its operations and shapes do not depend on what the tensors hold."""
        from marl_llm.sampling.native.paged_kernel import attend_in_pages  # Triton comes with CUDA alone

        model, size = self._model, self._cache.page_size
        tokens, positions, _, adapters = state.unbind()

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, weighting: Weighting) -> Tensor:
            address = graphs.addresses[layer : layer + 1]
            return attend_in_pages(address, size, table, positions, query, key, value, weighting)

        apply = graphs.stack.by_row(adapters, model.backbone.dtype, graphs.recorder.branch)
        hidden = model.run(tokens, positions, attend, apply)
        return draw(model.logits(hidden), *inputs), hidden

    def _graphed(
        self, graphs: DecodeGraphs, rows: Sequence[Row], draw: TokenDraw, shape: tuple[int, int]
    ) -> Tensor:
        state, table = self._describe(rows, shape[0])
        inputs = table, state, *draw.inputs
        spare = -table.shape[1] % _TABLE_WIDTH
        key = shape, table.shape[1] + spare, draw.greedy, draw.truncated
        graphs.point_at(self._cache)
        graphs.uses[key] += 1
        if graphs.uses[key] > _EAGER_STEPS + 1:
            return graphs.by_shape[key](inputs)[0]
        replayed = None
        try:
            if graphs.uses[key] == _EAGER_STEPS:
                widest = np.pad(table, ((0, 0), (0, spare))), *inputs[1:]
                step = partial(self._fixed, graphs, draw)
                graphs.by_shape[key] = graphs.recorder.capture(step, widest, graphs.pool)
            elif key in graphs.by_shape:  # its first use, on other inputs than it was captured with
                replayed = graphs.by_shape[key](inputs)
        except torch.OutOfMemoryError:
            graphs.forget()
            raise
        except Exception as error:
            _give_way(graphs, error)
        drawn, hidden = self._eager(rows, draw, state, table)  # last, so that its keys and values stay
        if replayed and not self._agrees(replayed, hidden[: len(rows)], draw):
            _give_way(graphs, "it differs from the eager step")
        return drawn

    def _agrees(self, replayed: Sequence[Tensor], expected: Tensor, draw: TokenDraw) -> bool:
        drawn, hidden = replayed
        errors = (hidden[: len(expected)] - expected).float().norm(dim=1) / expected.float().norm(dim=1)
        # Rounding may tip a draw to the next token, so the draw is compared on the graph's own states.
        inputs = (to_device(array, self._cache.device) for array in draw.inputs)
        again = draw(self._model.logits(hidden), *inputs)
        same = torch.isclose(drawn, again, rtol=0, atol=0.1).all(0).float().mean() > 0.9
        return bool(same and errors.mean() < _TOLERANCE[self._model.backbone.compute_dtype])


def _give_way(graphs: DecodeGraphs, reason: object) -> None:
    graphs.recorder.works = False
    graphs.forget()
    log.warning("The decode step cannot run as a graph here, so sampling is slower: %.300s", reason)


def bucket(count: int) -> int:
    """Rounds `count` up to one of a few sizes: powers of two from 8, and multiples of 128 above that."""
    return max(8, min(1 << (count - 1).bit_length(), -(-count // 128) * 128))
