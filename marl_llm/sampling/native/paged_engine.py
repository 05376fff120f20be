"""The engine of the packed path: continuous batching over a paged cache, with all policies in one batch."""

from collections import Counter

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from marl_llm.model.adapter_stack import joined
from marl_llm.model.packed import PackedModel
from marl_llm.sampling.native import graphs
from marl_llm.sampling.native.decode import Decoder, LaunchedStep
from marl_llm.sampling.native.decode_graphs import DecodeGraphs
from marl_llm.sampling.native.hybrid_engine import HybridEngine
from marl_llm.sampling.native.kv_cache import KvCache
from marl_llm.sampling.native.pages import PagePool
from marl_llm.sampling.native.prefill import Prefiller, Prompt
from marl_llm.sampling.native.scheduler import Row, Scheduler
from marl_llm.sampling.native.sequence import SequenceState, Version

# Not cuDNN's, which plans anew for each shape, and the shape changes with every token.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_PAGE_SIZE, _CUDA_PAGE_SIZE = 16, 64  # the second is a tile of the decoding kernel
_CUDA_PREFILL_STEPS = 3  # a prefill launches its kernels one by one, where a decode step is a graph


def packed_engine(model: PackedModel) -> "PagedEngine | HybridEngine":
    """Returns the engine for `model`, which is the paged one unless it has recurrent layers."""
    return HybridEngine(model) if model.backbone.info.recurrent_layers else PagedEngine(model)


class PagedEngine:
    """At each step, prefills the replies that the scheduler admits, and adds a token to those running.

    Where steps are graphs, it launches the next one before it waits for the tokens of the last.
    """

    def __init__(self, model: PackedModel) -> None:
        self.backbone = model.backbone
        self.budget = model.budget
        self.computed: Counter[str] = Counter()
        self._model = model
        recorder = graphs.recorder(model.backbone.device)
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
