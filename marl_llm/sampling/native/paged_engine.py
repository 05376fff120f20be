"""The engine of the packed path: continuous batching over a paged cache, with all policies in one batch."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from marl_llm.model.attention import BlockAttention, Weighting
from marl_llm.model.hardware import layer_kernels, to_device
from marl_llm.model.packed import PackedModel
from marl_llm.model.projection import AdapterStack, joined
from marl_llm.sampling.native import decode
from marl_llm.sampling.native.decode import DecodeGraphs, Decoder, LaunchedStep
from marl_llm.sampling.native.kv_cache import KvCache, PagePool
from marl_llm.sampling.native.sampler import SequenceState, Version
from marl_llm.sampling.native.scheduler import Row, Scheduler
from marl_llm.types import PictureToken

log = logging.getLogger("marl_llm")
ReadCache = Callable[[int, Tensor, Weighting], Tensor]  # attention, from a layer's number and its queries


@dataclass(frozen=True)
class Prompt:
    """A sequence to prefill, of which the first `stored` tokens are in the cache or in an earlier prompt."""

    tokens: Sequence[int]
    slots: np.ndarray  # where each token is read, or is to be written
    nodes: Sequence[int]  # of each token, in the model's forward cache
    stored: int
    adapter: int  # its number in the stack


class Prefiller:
    """Runs the new tokens of prompts through `model`, end to end, and those of all policies together.

    Where Triton runs, its kernels do the work. Their first pass is compared with that of torch's own.
    """

    def __init__(self, model: PackedModel) -> None:
        self._model = model
        self._uses_kernels = layer_kernels(model.backbone.device) is not None
        self._is_checked = False

    def __call__(self, cache: KvCache, stack: AdapterStack, prompts: Sequence[Prompt]) -> None:
        """Writes the keys and values of `prompts` to `cache`."""
        prompts = sorted(prompts, key=lambda prompt: prompt.adapter)  # so that a pass has few adapters
        new = np.concatenate([_new_tokens(prompt, number) for number, prompt in enumerate(prompts)], axis=1)
        size = self._model.budget.train_tokens
        for start in range(0, new.shape[1], size):
            self._run(_Pass(self._model, cache, stack, prompts, new[:, start : start + size]))

    def _run(self, one: "_Pass") -> None:
        if not self._uses_kernels:
            one.by_torch()
        elif self._is_checked:
            one.by_kernels()
        else:
            self._check(one)

    def _check(self, one: "_Pass") -> None:
        try:
            if not self._model.agree(one.by_kernels(), one.by_torch()):
                raise ValueError("they differ from torch's")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._uses_kernels = False
            one.by_torch()
            log.warning("Triton's kernels cannot prefill here, so sampling is slower: %.300s", error)
        self._is_checked = True


def _new_tokens(prompt: Prompt, number: int) -> np.ndarray:
    """[6, tokens]: the id, position, slot, adapter and node of each new token, and its prompt's `number`."""
    new = slice(prompt.stored, len(prompt.tokens))
    positions = np.arange(len(prompt.tokens))[new]
    adapters, numbers = np.full_like(positions, prompt.adapter), np.full_like(positions, number)
    rows = prompt.tokens[new], positions, prompt.slots[new], adapters, prompt.nodes[new], numbers
    return np.array(rows, dtype=np.int64)


class _Pass:
    """One pass through the model, over `new` tokens of `prompts`. Both ways return their hidden states."""

    def __init__(
        self,
        model: PackedModel,
        cache: KvCache,
        stack: AdapterStack,
        prompts: Sequence[Prompt],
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

        def read(layer: int, query: Tensor, weighting: Weighting) -> Tensor:
            return blocks(layer, query, cache.keys[layer], cache.values[layer], weighting)

        apply = self._model.forward_cache.recording(self._adapters, self._nodes.tolist())
        return self._model.run(*self._inputs, partial(self._attend, read), apply, self._pictures)

    def by_kernels(self) -> Tensor:
        from marl_llm.sampling.native.paged_kernel import attend_to_slots  # Triton comes with CUDA alone

        owners, starts, lengths = np.unique(self._owners, return_index=True, return_counts=True)
        sequences = [self._prompts[owner].slots for owner in owners]
        offsets = np.cumsum([0, *map(len, sequences[:-1])])
        slots, runs = (
            to_device(array.astype(np.int32), self._cache.device)
            for array in (
                np.concatenate(sequences),
                np.stack([starts, lengths, self._positions[starts], offsets], 1),
            )
        )
        longest = int(lengths.max())

        def read(layer: int, query: Tensor, weighting: Weighting) -> Tensor:
            return attend_to_slots(self._cache.layers[layer], slots, runs, longest, query, weighting)

        return self._model.run_fused(
            *self._inputs, partial(self._attend, read), self._adapters, self._pictures
        )

    def _attend(
        self, read: ReadCache, layer: int, query: Tensor, key: Tensor, value: Tensor, weighting: Weighting
    ) -> Tensor:
        self._cache.write(layer, self._slots, key, value)
        return read(layer, query, weighting)

    def _visible(self, start: int, end: int, window: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The slots that any of the tokens `start:end` attends to, and the mask between the two."""
        prompts, positions, owners = self._prompts, self._positions[start:end], self._owners[start:end]
        queries = {owner: np.flatnonzero(owners == owner) for owner in set(owners)}
        seen = {}  # the positions that each prompt's queries see
        for owner, places in queries.items():
            first = max(0, positions[places[0]] + 1 - window) if window else 0
            seen[owner] = np.arange(first, positions[places[-1]] + 1)
        keys = np.unique(np.concatenate([prompts[owner].slots[places] for owner, places in seen.items()]))
        mask = np.empty((end - start, len(keys)), dtype=bool)
        for owner, places in queries.items():
            key_positions = np.full(len(keys), seen[owner][-1] + 1)
            key_positions[np.searchsorted(keys, prompts[owner].slots[seen[owner]])] = seen[owner]
            distances = positions[places, None] - key_positions
            mask[places] = (distances >= 0) & (distances < (window or np.inf))
        return keys, mask


# Not cuDNN's, which plans anew for each shape, and the shape changes with every token.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_PAGE_SIZE, _CUDA_PAGE_SIZE = 16, 64  # the second is a tile of the decoding kernel
_CUDA_PREFILL_STEPS = 3  # a prefill launches its kernels one by one, where a decode step is a graph


class PagedEngine:
    """At each step, prefills the replies that the scheduler admits, and adds a token to those running.

    Where steps are graphs, it launches the next one before it waits for the tokens of the last.
    """

    def __init__(self, model: PackedModel) -> None:
        self.backbone = model.backbone
        self.budget = model.budget
        self.computed: Counter[str] = Counter()
        self._model = model
        recorder = decode.recorder(model.backbone.device)
        self._graphs = DecodeGraphs(recorder, max(model.shapes) + 1) if recorder else None
        self._prefiller = Prefiller(model)
        self.clear()

    def clear(self) -> None:
        self._scheduler = Scheduler(_CUDA_PREFILL_STEPS if self.backbone.device.type == "cuda" else 0)
        self._cache: KvCache | None = None
        self._decoder: Decoder | None = None
        self._launched: LaunchedStep | None = None
        self._open: Counter[Version] = Counter()  # unfinished replies
        self._roots: dict[Version, int] = {}  # in the forward cache
        self._longest = 0

    def submit(self, reply: SequenceState) -> None:
        self._scheduler.submit(reply)
        self._open[reply.version] += 1
        self._longest = max(self._longest, len(reply.request.prompt_ids) + reply.request.max_new_tokens)

    @torch.inference_mode()
    @sdpa_kernel(_KERNELS)
    def step(self) -> list[SequenceState]:
        """Adds a token to every reply that has a seat, and returns those that finished."""
        if not self._open:
            return []
        scheduler = self._scheduler
        cache = self._fitting_cache()
        decoder = self._fitting_decoder(cache)
        with scheduler.copying():
            if admitted := scheduler.admit(self.budget.rows):
                cache.prepare(scheduler.pool.highest)
                origins, targets = self._origins(cache)
                self._prefill(cache, decoder, admitted, origins)
                cache.copy(origins[targets], targets)
        with scheduler.copying():
            batch = scheduler.next_batch(self.budget.rows)
            cache.prepare(scheduler.pool.highest)
            if scheduler.copies:
                cache.copy(*cache.copied_slots(scheduler.copies))
        launched = decoder.launch(batch, self._launched) if batch else None
        self.computed.update(row.version.policy for row in batch)
        if self._graphs is None:
            return self._finish(launched)
        previous, self._launched = self._launched, launched
        return self._finish(previous)

    def _finish(self, step: LaunchedStep | None) -> list[SequenceState]:
        """Waits for the tokens of `step`, and returns the replies that they finished."""
        if step is None:
            return []
        step.finish()
        finished = self._scheduler.regroup(step.rows)
        self._open -= Counter(reply.version for reply in finished)
        return finished

    def _fitting_cache(self) -> KvCache:
        """The cache, which passes its budget only for a single sequence that would not fit."""
        size = _CUDA_PAGE_SIZE if self.backbone.device.type == "cuda" else _PAGE_SIZE
        needed = self._longest // size + 4  # with a part of a page, a copy of one and the padding's
        if self._cache is None or self._scheduler.pool.count < needed:
            if self._cache is None:
                self._model.forward_cache.clear()
            pages = max(self.budget.cache_tokens // size, needed if self._cache is None else needed * 3 // 2)
            self._cache = self._decoder = None  # frees the old one first
            self._cache = KvCache(self._model, pages, size)
            self._scheduler.use(PagePool(pages, size))
        return self._cache

    def _fitting_decoder(self, cache: KvCache) -> Decoder:
        """The decoder. It keeps idle policies' adapters, so that it lasts from turn to turn."""
        if self._decoder and self._decoder.numbers.keys() >= self._open.keys():
            return self._decoder
        versions = self._decoder.versions() if self._decoder else {}
        playing = {version.policy for version in self._open}
        for version in list(versions):
            if version.policy in playing and version not in self._open:  # a newer one has taken its place
                self._scheduler.pool.forget_version(version)
                del versions[version], self._roots[version]
        for version in self._open:
            if version not in versions:
                versions[version] = joined(self._model.projections, version.adapter)
            if version not in self._roots:
                self._roots[version] = self._model.forward_cache.root(version.policy, version.adapter)
        self._decoder = Decoder(self._model, cache, versions, self._graphs)
        return self._decoder

    def _origins(self, cache: KvCache) -> tuple[np.ndarray, np.ndarray]:
        """For each slot, the one to read in its place during a prefill; and the slots that copies will fill.

        A new row may copy part of a page that the same prefill computes, so the copies are made after it.
        """
        sources, targets = cache.copied_slots(self._scheduler.copies)
        origins = np.arange((self._scheduler.pool.highest + 1) * cache.page_size)
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            origins[target] = origins[source]
        return origins, targets

    def _prefill(
        self, cache: KvCache, decoder: Decoder, admitted: list[tuple[Row, int]], origins: np.ndarray
    ) -> None:
        """Computes the `admitted` rows' tokens that are not stored. `origins` redirects their slots."""
        prompts = []
        for row, stored in admitted:
            tokens, root = row.history(), self._roots[row.version]
            nodes = self._model.forward_cache.extend(root, tokens)
            row.node = nodes[-1] if nodes else root
            slots = origins[cache.slots_of(row.pages, row.length)]
            prompts.append(Prompt(tokens, slots, nodes, stored, decoder.numbers[row.version]))
            self.computed[row.version.policy] += len(tokens) - stored
        self._prefiller(cache, decoder.stack, prompts)
