"""The engine of the packed path: continuous batching over a paged cache.

At each step, waiting prompts are prefilled if there is room, and every running reply gains a token.
A prefill yields the first token, and a prompt that has come before is not computed again. Without
graphs, the tokens that a format forces take no pass of their own.
All policies of a base model share each prefill and each decode step. `scheduler.py` decides what
runs, `kv_cache.py` holds the keys and values, and `decode.py` computes a decode step.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from marl_llm.model.attention import AttentionOptions, BlockAttention
from marl_llm.model.hardware import triton_kernels
from marl_llm.model.packed import PackedModel
from marl_llm.model.projection import AdapterStack, joined
from marl_llm.model.tensors import to_device
from marl_llm.sampling.native import decode
from marl_llm.sampling.native.decode import DecodeGraphs, Decoder, LaunchedStep
from marl_llm.sampling.native.kv_cache import KvCache
from marl_llm.sampling.native.sampler import PolicyVersion, SequenceState
from marl_llm.sampling.native.scheduler import DecodeRow, PagePool, Scheduler
from marl_llm.types import PictureToken

log = logging.getLogger("marl_llm")
# Not cuDNN's, which plans anew for each shape, and the shape changes with every token.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_PAGE_SIZE = 16
_CUDA_PAGE_SIZE = 64  # a tile of the decoding kernel
_CUDA_PREFILL_STEPS = 3  # a prefill launches its kernels one by one, where a decode step is a graph
# Attention over the cache, from a layer's number and its queries.
ReadCache = Callable[[int, Tensor, AttentionOptions], Tensor]


@dataclass(frozen=True)
class Admitted:
    """A row that starts now."""

    row: DecodeRow
    stored: int  # its first tokens, which are in the cache or in an earlier row's prefill
    slots: np.ndarray  # where each of its tokens is read, or is to be written


@dataclass(frozen=True)
class Prefill:
    """A sequence of which all but the first `stored` tokens are to be computed."""

    tokens: Sequence[int]
    slots: np.ndarray
    nodes: Sequence[int]  # of each token, in the model's forward cache
    stored: int
    adapter: int  # its number in the stack
    row: DecodeRow | None = None  # that draws its next token from the last of these


class Prefiller:
    """Runs the new tokens of all policies' prompts through `model`, as one row.

    Where Triton runs, its kernels do the work. Their first pass is compared with torch's.
    """

    def __init__(self, model: PackedModel) -> None:
        self._model = model
        self._uses_kernels = triton_kernels(model.backbone.device) is not None
        self._is_checked = False

    def __call__(self, cache: KvCache, stack: AdapterStack, prompts: Sequence[Prefill]) -> None:
        """Writes the keys and values of `prompts` to `cache`, and gives their rows a hidden state."""
        prompts = sorted(prompts, key=lambda prompt: prompt.adapter)  # few adapters in a pass
        new = np.concatenate([_new_tokens(prompt, number) for number, prompt in enumerate(prompts)], axis=1)
        size = self._model.budget.train_tokens
        for start in range(0, new.shape[1], size):
            forward = _Pass(self._model, cache, stack, prompts, new[:, start : start + size])
            forward.hand_over(self._run(forward))

    def _run(self, forward: "_Pass") -> Tensor:
        if not self._uses_kernels:
            return forward.by_torch()
        return forward.by_kernels() if self._is_checked else self._check(forward)

    def _check(self, forward: "_Pass") -> Tensor:
        try:
            by_kernels, hidden = forward.by_kernels(), forward.by_torch()
            if not self._model.agree(by_kernels, hidden):
                raise ValueError("they differ from torch's")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._uses_kernels = False
            hidden = forward.by_torch()
            log.warning("Triton's kernels cannot prefill here, so sampling is slower: %.300s", error)
        self._is_checked = True
        return hidden


def _new_tokens(prompt: Prefill, number: int) -> np.ndarray:
    """[6, tokens]: each new token's id, position, slot, adapter, node and prompt's `number`."""
    new = slice(prompt.stored, len(prompt.tokens))
    positions = np.arange(len(prompt.tokens))[new]
    adapters, numbers = np.full_like(positions, prompt.adapter), np.full_like(positions, number)
    rows = prompt.tokens[new], positions, prompt.slots[new], adapters, prompt.nodes[new], numbers
    return np.array(rows, dtype=np.int64)


class _Pass:
    """One pass through the model, over some `new` tokens of `prompts`, from `_new_tokens`."""

    def __init__(
        self,
        model: PackedModel,
        cache: KvCache,
        stack: AdapterStack,
        prompts: Sequence[Prefill],
        new: np.ndarray,
    ) -> None:
        self._model = model
        self._cache = cache
        self._prompts = prompts
        tokens, self._positions, _, adapters, self._nodes, self._owners = new
        on_device = to_device(np.ascontiguousarray(new[:4]), cache.device)
        self._inputs, self._slots = (on_device[0], on_device[1]), on_device[2]
        self._adapters = stack.by_row(on_device[3], range(adapters[0], adapters[-1] + 1))
        self._pictures = PictureToken.among(
            prompts[self._owners[place]].tokens[self._positions[place]]
            for place in np.flatnonzero(tokens < 0)
        )

    def by_torch(self) -> Tensor:
        cache, blocks = self._cache, BlockAttention(self._visible, len(self._owners))

        def read(layer: int, query: Tensor, options: AttentionOptions) -> Tensor:
            return blocks(layer, query, cache.keys[layer], cache.values[layer], options)

        apply = self._model.forward_cache.recording(self._adapters, self._nodes.tolist())
        return self._model.run(*self._inputs, partial(self._attend, read), apply, self._pictures)

    def by_kernels(self) -> Tensor:
        from marl_llm.sampling.native.paged_kernel import attend_to_slots  # needs Triton

        owners, starts, lengths = np.unique(self._owners, return_index=True, return_counts=True)
        sequences = [self._prompts[owner].slots for owner in owners]
        offsets = np.cumsum([0, *map(len, sequences[:-1])])
        run_table = np.stack([starts, lengths, self._positions[starts], offsets], 1)
        slots = to_device(np.concatenate(sequences).astype(np.int32), self._cache.device)
        runs = to_device(run_table.astype(np.int32), self._cache.device)
        longest = int(lengths.max())

        def read(layer: int, query: Tensor, options: AttentionOptions) -> Tensor:
            return attend_to_slots(self._cache.layers[layer], slots, runs, longest, query, options)

        attend = partial(self._attend, read)
        return self._model.run_fused(*self._inputs, attend, self._adapters, self._pictures)

    def hand_over(self, hidden: Tensor) -> None:
        """Gives each row whose last token is in this pass its state, from the pass's `hidden` ones."""
        lengths = np.array([len(prompt.tokens) for prompt in self._prompts])
        places = np.flatnonzero(self._positions == lengths[self._owners] - 1)
        states = hidden.index_select(0, to_device(places, hidden.device))
        for owner, state in zip(self._owners[places], states, strict=True):
            if row := self._prompts[owner].row:
                row.hidden = state

    def _attend(
        self,
        read: ReadCache,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
    ) -> Tensor:
        self._cache.write(layer, self._slots, key, value)
        return read(layer, query, options)

    def _visible(self, start: int, end: int, window: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The slots that any of the tokens `start:end` attends to, and the mask between the two."""
        positions, owners = self._positions[start:end], self._owners[start:end]
        queries = {owner: np.flatnonzero(owners == owner) for owner in set(owners)}
        seen = {}  # the positions that each prompt's queries see
        for owner, places in queries.items():
            first = max(0, positions[places[0]] + 1 - window) if window else 0
            seen[owner] = np.arange(first, positions[places[-1]] + 1)
        slots = {owner: self._prompts[owner].slots[seen[owner]] for owner in seen}
        keys = np.unique(np.concatenate(list(slots.values())))
        mask = np.empty((end - start, len(keys)), dtype=bool)
        for owner, places in queries.items():
            key_positions = np.full(len(keys), seen[owner][-1] + 1)  # others' keys lie ahead
            key_positions[np.searchsorted(keys, slots[owner])] = seen[owner]
            distances = positions[places, None] - key_positions
            mask[places] = (distances >= 0) & (distances < (window or np.inf))
        return keys, mask


class PagedEngine:
    """The `Engine` of the packed path.

    On CUDA the host runs one step ahead: it launches the next step before it reads the last one's
    tokens, which stay on the device.
    """

    def __init__(self, model: PackedModel) -> None:
        self.backbone = model.backbone
        self.budget = model.budget
        self.computed: Counter[str] = Counter()
        self._model = model
        self._on_cuda = model.backbone.device.type == "cuda"
        recorder = decode.recorder(model.backbone.device)
        self._graphs = DecodeGraphs(recorder, max(model.shapes) + 1) if recorder else None
        self._prefiller = Prefiller(model)
        self.clear()

    def clear(self) -> None:
        self._scheduler = Scheduler(_CUDA_PREFILL_STEPS if self._on_cuda else 0)
        self._cache: KvCache | None = None
        self._decoder: Decoder | None = None
        self._launched: LaunchedStep | None = None
        self._unfinished: Counter[PolicyVersion] = Counter()  # replies
        self._longest = 0

    def submit(self, reply: SequenceState) -> None:
        self._scheduler.submit(reply)
        self._unfinished[reply.version] += 1
        self._longest = max(self._longest, reply.longest)

    @torch.inference_mode()
    @sdpa_kernel(_KERNELS)
    def step(self) -> list[SequenceState]:
        """Adds a token to every reply that has a seat, and returns those that finished."""
        if not self._unfinished:
            return []
        scheduler = self._scheduler
        cache = self._fitting_cache()
        decoder = self._fitting_decoder(cache)
        with scheduler.copying():
            if rows := scheduler.admit(self.budget.rows):
                self._start(cache, decoder, rows)
        with scheduler.copying():
            batch = scheduler.next_batch(self.budget.rows)
            cache.prepare(scheduler.pool.highest)
            if scheduler.copies:
                cache.copy(*cache.copied_slots(scheduler.copies))
        self.computed.update(row.version.policy for row in batch if row.hidden is None)
        launched = decoder.launch(batch, self._launched) if batch else None
        if self._graphs is None:  # with graphs, a prefill costs more than the steps that it would save
            finished = self._finish(launched) + scheduler.skip_forced()
        else:
            previous, self._launched = self._launched, launched
            finished = self._finish(previous)
        self._unfinished -= Counter(reply.version for reply in finished)
        return finished

    def _finish(self, step: LaunchedStep | None) -> list[SequenceState]:
        """Waits for the tokens of `step`, and returns the replies that they finished."""
        if step is None:
            return []
        step.finish()
        return self._scheduler.regroup(step.rows)

    def _fitting_cache(self) -> KvCache:
        """The cache, which passes its budget only for a single sequence that would not fit."""
        size = _CUDA_PAGE_SIZE if self._on_cuda else _PAGE_SIZE
        needed = self._longest // size + 4  # with a part of a page, a copy of one and the padding's
        if self._cache is None:
            self._model.forward_cache.clear()  # a new rollout begins
        elif self._scheduler.pool.count >= needed:
            return self._cache
        else:
            needed = needed * 3 // 2  # so that it need not grow again soon
        pages = max(self.budget.cache_tokens // size, needed)
        self._cache = self._decoder = None  # frees the old one first
        self._cache = KvCache(self._model, pages, size)
        self._scheduler.use(PagePool(pages, size))
        return self._cache

    def _fitting_decoder(self, cache: KvCache) -> Decoder:
        """The decoder. It keeps idle policies' adapters, so that it lasts from turn to turn."""
        if self._decoder and self._decoder.numbers.keys() >= self._unfinished.keys():
            return self._decoder
        versions = self._decoder.versions() if self._decoder else {}
        playing = {version.policy for version in self._unfinished}
        for version in list(versions):
            is_replaced = version.policy in playing and version not in self._unfinished
            if is_replaced:
                self._scheduler.pool.forget_version(version)
                del versions[version]
        for version in self._unfinished:
            if version not in versions:
                versions[version] = joined(self._model.projections, version.adapter)
        self._decoder = Decoder(self._model, cache, versions, self._graphs)
        return self._decoder

    def _start(self, cache: KvCache, decoder: Decoder, rows: list[tuple[DecodeRow, int]]) -> None:
        """Prefills the `rows` that the scheduler has admitted, and makes their copies of pages.

        A row may copy part of a page that this same prefill computes. So the copies come last, and
        until then each of their slots is read at its origin.
        """
        highest = self._scheduler.pool.highest
        cache.prepare(highest)
        sources, targets = cache.copied_slots(self._scheduler.copies)
        origins = np.arange((highest + 1) * cache.page_size)
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            origins[target] = origins[source]
        admitted = [
            Admitted(row, stored, origins[cache.slots_of(row.pages, row.length)])
            for row, stored in rows
            if row.hidden is None
        ]
        if admitted:
            self._prefill(cache, decoder, admitted)
        cache.copy(origins[targets], targets)
        for row, _ in rows:
            assert row.hidden is not None
            version, tokens = row.version, row.tokens()
            self._scheduler.pool.remember_hidden(version, tokens, row.hidden)
            self._model.forward_cache.begin(row.replies, version.policy, version.adapter, tokens)

    def _prefill(self, cache: KvCache, decoder: Decoder, admitted: list[Admitted]) -> None:
        """Computes the tokens of the `admitted` rows that are not stored."""
        prefills = [self._plan(decoder, new, new.stored, new.row.length) for new in admitted]
        self._prefiller(cache, decoder.stack, prefills)

    def _plan(self, decoder: Decoder, admitted: Admitted, start: int, end: int) -> Prefill:
        """Returns the prefill of a row's tokens `start:end`, and counts them as computed."""
        row, version = admitted.row, admitted.row.version
        tokens = row.tokens()[:end]
        self.computed[version.policy] += len(tokens[start:])
        nodes = self._model.forward_cache.begin(row.replies, version.policy, version.adapter, tokens)
        drawing = row if end == row.length else None
        return Prefill(tokens, admitted.slots[:end], nodes, start, decoder.numbers[version], drawing)
