"""One decode step: each row reads its last token, and each of its replies draws the next."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from marl_llm.model.adapter_stack import AdapterStack
from marl_llm.model.attention import Weighting
from marl_llm.model.hardware import to_device
from marl_llm.model.packed import PackedModel
from marl_llm.model.projection import Apply
from marl_llm.sampling.native import graphs
from marl_llm.sampling.native.draw import TokenDraw
from marl_llm.sampling.native.kv_cache import KvCache
from marl_llm.sampling.native.paged_attention import FlexPagedAttention, GatheredAttention
from marl_llm.sampling.native.scheduler import Row
from marl_llm.sampling.native.sequence import Version

log = logging.getLogger("marl_llm")
_EAGER_STEPS = 2  # of a shape, before it is worth a graph
_TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 0.1}  # in the hidden states, relative to their norm


class Decoder:
    """Decodes rows of any of `versions` together. Where it can, it captures each shape's step as a graph.

    Args:
        model: the base model.
        cache: holds the rows' keys and values.
        versions: the policies' adapters.
    """

    def __init__(self, model: PackedModel, cache: KvCache, versions: Sequence[Version]) -> None:
        self.numbers = {version: number for number, version in enumerate(versions)}
        self.stack = AdapterStack(model.projections, [version.adapter for version in versions])
        self._model = model
        self._cache = cache
        self._recorder = graphs.recorder(cache.device)
        self._graphs: dict[Hashable, graphs.Graph] = {}
        self._uses: Counter[Hashable] = Counter()

    def step(self, rows: Sequence[Row]) -> None:
        """Appends a token to every reply of `rows`. Each row has a place for the token that it reads."""
        replies = [row.replies for row in rows]
        among_choices = any(row[0].request.allowed for row in replies)  # their lists have no fixed shape
        if self._recorder is None or not self._recorder.works or among_choices:
            draw = TokenDraw(replies)
            drawn, _ = self._eager(rows, draw, *self._describe(rows, len(rows)))
        else:
            # A few more draws cost nothing, so most steps of one number of rows share a graph.
            shape = bucket(len(rows)), max(1024, bucket(sum(map(len, replies))))
            draw = TokenDraw(replies, shape)
            drawn = self._graphed(rows, draw, (shape, draw.greedy, draw.truncated))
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
        model = self._model
        for row in rows:
            (row.node,) = model.forward_cache.extend(row.node, [row.last_token()])
        attention = GatheredAttention(self._cache, table, state[1] + 1)
        inputs = (to_device(array, self._cache.device) for array in (state, *draw.inputs))
        recording = partial(model.forward_cache.recording, nodes=[row.node for row in rows])
        return self._compute(attention, recording, draw, *inputs)

    def _fixed(self, draw: TokenDraw, table: Tensor, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The step that is captured. Its operations and shapes do not depend on what the tensors hold."""
        attention = FlexPagedAttention(self._cache, table, state[1], state[2])
        return self._compute(attention, lambda apply: apply, draw, state, *inputs)

    def _compute(
        self,
        attention: Callable[[int, Tensor, Weighting], Tensor],
        recording: Callable[[Apply], Apply],
        draw: TokenDraw,
        state: Tensor,
        *inputs: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The drawn tokens with their log-probs, and the hidden states that they came from."""
        tokens, positions, slots, adapters = state.unbind()

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, weighting: Weighting) -> Tensor:
            self._cache.write(layer, slots, key, value)
            return attention(layer, query, weighting)

        apply = recording(self.stack.by_row(adapters, self._model.backbone.dtype))
        hidden = self._model.run(tokens, positions, attend, apply)
        return draw(self._model.logits(hidden), *inputs), hidden

    def _graphed(self, rows: Sequence[Row], draw: TokenDraw, key: Hashable) -> Tensor:
        assert self._recorder is not None
        state, table = self._describe(rows, len(draw.inputs[0]))
        inputs = table, state, *draw.inputs
        self._uses[key] += 1
        if self._uses[key] > _EAGER_STEPS + 1:
            return self._graphs[key](inputs)[0]
        replayed = None
        try:
            if self._uses[key] == _EAGER_STEPS:
                longest = min(self._cache.slots, self._model.backbone.info.context)
                widest = np.pad(table, ((0, 0), (0, longest // self._cache.page_size + 1 - table.shape[1])))
                self._graphs[key] = self._recorder.capture(partial(self._fixed, draw), (widest, *inputs[1:]))
            elif key in self._graphs:  # its first use, on other inputs than it was captured with
                replayed = self._graphs[key](inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._give_way(error)
        drawn, hidden = self._eager(rows, draw, state, table)  # last, so that its keys and values stay
        if replayed and not self._agrees(replayed, hidden[: len(rows)], draw):
            self._give_way("it differs from the eager step")
        return drawn

    def _agrees(self, replayed: Sequence[Tensor], expected: Tensor, draw: TokenDraw) -> bool:
        drawn, hidden = replayed
        errors = (hidden[: len(expected)] - expected).float().norm(dim=1) / expected.float().norm(dim=1)
        # Rounding may tip a draw to the next token, so the draw is compared on the graph's own states.
        inputs = (to_device(array, self._cache.device) for array in draw.inputs)
        again = draw(self._model.logits(hidden), *inputs)
        same = torch.isclose(drawn, again, rtol=0, atol=0.1).all(0).float().mean() > 0.9
        return bool(same and errors.mean() < _TOLERANCE[self._model.backbone.compute_dtype])

    def _give_way(self, reason: object) -> None:
        assert self._recorder is not None
        self._recorder.works = False
        self._graphs.clear()
        log.warning("The decode step cannot run as a graph here, so sampling is slower: %.300s", reason)


def bucket(count: int) -> int:
    """Rounds `count` up to one of a few sizes: powers of two from 8, and multiples of 128 above that."""
    return max(8, min(1 << (count - 1).bit_length(), -(-count // 128) * 128))
