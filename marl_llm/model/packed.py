"""The packed path: a stock model run on one row of tokens, with tree attention and per-token adapters."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from marl_llm.model.attention import (
    FLEX_BLOCK,
    Attend,
    BlockAttention,
    LayerShape,
    SparseAttention,
    Weighting,
    sparse_kernel_works,
)
from marl_llm.model.backbone import Backbone
from marl_llm.model.cpu import project_thin
from marl_llm.model.forward_cache import ForwardCache
from marl_llm.model.fused_layers import FusedDecoder, Linear, fused_forwards
from marl_llm.model.hardware import Budget, release_freed_memory, to_device
from marl_llm.model.head import Head, logprobs_of
from marl_llm.model.plain import PlainModel, Scores
from marl_llm.model.projection import Apply, MatrixProjection, Projection, RowAdapters
from marl_llm.model.trie import ScoredSequence, Trie, cut_by_paths, cut_into_packs
from marl_llm.model.vision import has_pictures
from marl_llm.types import PictureToken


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


log = logging.getLogger("marl_llm")
# FlexAttention's backward pass visits all the queries of a block of keys in turn. A root that a whole pack
# shares would keep one of the GPU's processors at work long after the others are done.
_TREE_SIZES = {"cuda": 1024}
_TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 0.1}  # in the hidden states, relative to their norm


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **kwargs: Any
) -> tuple[Tensor, None]:
    weighting = Weighting(*map(kwargs.get, ("scaling", "sliding_window", "softcap", "s_aux")))
    return attend(module.layer_idx, query, key, value, weighting), None


AttentionInterface.register("marl_llm_tree", _attention)


class PackedModel:
    """The `Scorer` that computes each shared prefix once. `trial.try_packing` makes and checks one."""

    def __init__(self, backbone: Backbone, budget: Budget) -> None:
        self.backbone = backbone
        self.budget = budget
        self.shapes: dict[int, LayerShape] = {}  # by attention layer, as the trial finds them
        self.projections: list[Projection] = []
        self.forward_cache = ForwardCache((), (), 0)
        self.plain: PlainModel | None = None  # once set, it does all the work
        self._apply: Apply | None = None
        self._paths: Paths | None = None
        self._stock_attention = backbone.decoder.config._attn_implementation
        self._forwards = dict(fused_forwards(backbone, self._join))
        joined = {name for projection in self.projections for name in projection.sizes}
        for name, layer in backbone.lora_layers().items():
            if name not in joined and name.startswith(f"{backbone.decoder_name}."):
                self._forwards[layer] = self._join(name)
        for layer in recurrent_layers(backbone):
            self._forwards[layer] = partial(self._recurrent, layer.forward)
        self._fused = FusedDecoder(backbone, self.projections) if FusedDecoder.fits(backbone) else None
        self._pack()
        release_freed_memory()  # the weights as they were before they were joined

    def unpack(self) -> PlainModel:
        """Gives the backbone its stock layers back, and returns the plain path on it."""
        for module in self._forwards:
            del module.forward
        self.backbone.decoder.set_attn_implementation(self._stock_attention)
        return PlainModel(self.backbone, self.budget)

    def unpack_for_pictures(self, sequences: Iterable[Sequence[int]]) -> PlainModel | None:
        """Returns `plain`, which is set for good if `sequences` hold pictures that this path cannot take."""
        pictures = self.backbone.info.pictures
        if not self.plain and pictures and pictures.why_not_packed and has_pictures(sequences):
            name = self.backbone.info.name
            log.warning("With pictures, '%s' takes the slower plain path: %s.", name, pictures.why_not_packed)
            self.plain = self.unpack()
        return self.plain

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the logits of a few `hidden` states, with no gradient."""
        with self.backbone.autocast():
            return Head.of(self.backbone.model).logits(hidden, project_thin)

    def keep_forward_passes(self, policies: Collection[str], tokens: int) -> None:
        """Lets the learner reuse up to so many `tokens` of what the sampler computes for `policies`."""
        if self.backbone.info.recurrent_layers:
            return
        # The last layer is always computed again, so that `logprob_gap` still compares two computations.
        last = f".{max(self.shapes)}."
        matrices = [one for one in self.projections if isinstance(one, MatrixProjection)]
        kept = [one for one in matrices if last not in next(iter(one.sizes))]
        self.forward_cache = ForwardCache(kept, policies, tokens)

    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        apply: Apply,
        pictures: Sequence[PictureToken] = (),
    ) -> Tensor:
        """Runs the decoder on one row, and returns each token's last hidden state: [tokens, hidden].

        Args:
            tokens: their ids.
            positions: each token's position in its own sequence.
            attend: computes each layer's attention.
            apply: computes each linear layer, with the tokens' adapters.
            pictures: those of the tokens that belong to pictures.
        """
        return self.call(apply, tokens[None], None, pictures, position_ids=positions[None], attend=attend)[0]

    def run_fused(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        adapters: RowAdapters,
        pictures: Sequence[PictureToken] = (),
    ) -> Tensor:
        """`run` with no gradient, in fewer kernels if the model allows. Check a first result by `agree`."""
        if self._fused and not pictures:
            return self._fused(tokens, positions, attend, adapters)
        return self.run(tokens, positions, attend, adapters, pictures)

    def agree(self, hidden: Tensor, expected: Tensor) -> bool:
        """Whether two computations of the same hidden states differ by no more than rounding."""
        errors = (hidden - expected).float().norm(dim=1) / expected.float().norm(dim=1)
        return bool(errors.mean() < _TOLERANCE[self.backbone.compute_dtype])

    def run_tree(self, trie: Trie, attend: Attend, apply: Apply) -> Tensor:
        """`run`, for the nodes of `trie`. Past the token budget the backward pass recomputes each layer."""
        device = self.backbone.device
        tokens, positions = to_device(np.array([trie.tokens, trie.depths]), device)
        paths = Paths(trie, device) if self.backbone.info.recurrent_layers else None
        route = partial(self._route, apply, paths)
        distinct = len(trie) - trie.padding - trie.repeated
        with self.backbone.checkpointing(distinct > self.budget.train_tokens, route):
            pictures = PictureToken.among(trie.tokens)
            return self.call(
                apply, tokens[None], paths, pictures, position_ids=positions[None], attend=attend
            )[0]

    def call(
        self,
        apply: Apply,
        ids: Tensor,
        paths: Paths | None = None,
        pictures: Sequence[PictureToken] = (),
        **arguments: Any,
    ) -> Tensor:
        """Returns the decoder's last hidden states for `ids` [rows, tokens] and its other `arguments`."""
        self._route(apply, paths)
        decoder = self.backbone.decoder
        if pictures:
            arguments["inputs_embeds"] = self.backbone.vision.embeddings(decoder, ids, pictures)
        with self.backbone.autocast():
            return decoder(None if pictures else ids, **{"use_cache": False} | arguments).last_hidden_state

    def split(self, sequences: Sequence[ScoredSequence]) -> list[list[int]]:
        return self.micro_batches(sequences)

    def micro_batches(self, sequences: Sequence[ScoredSequence]) -> list[list[int]]:
        if plain := self.unpack_for_pictures(sequence.ids for sequence in sequences):
            return plain.micro_batches(sequences)
        cut = cut_by_paths if self.backbone.info.recurrent_layers else cut_into_packs
        return cut(sequences, self.budget.train_tokens)

    def score(
        self, adapter: str | None, sequences: Sequence[ScoredSequence], with_entropy: bool = False
    ) -> Scores:
        if plain := self.unpack_for_pictures(sequence.ids for sequence in sequences):
            return plain.score(adapter, sequences, with_entropy)
        hidden, nodes, reused = self._hidden(adapter, sequences)
        with self.backbone.autocast():
            logprobs, entropy = logprobs_of(
                sequences, hidden, nodes, Head.of(self.backbone.model), with_entropy
            )
        return Scores(logprobs, entropy, len(hidden), reused)

    def features(self, sequences: Sequence[ScoredSequence]) -> Tensor:
        if plain := self.unpack_for_pictures(sequence.ids for sequence in sequences):
            return plain.features(sequences)
        hidden, nodes, _ = self._hidden(None, sequences)
        return hidden[nodes]

    def _hidden(
        self, policy: str | None, sequences: Sequence[ScoredSequence]
    ) -> tuple[Tensor, list[int], int]:
        """The trie's hidden states, the node that predicts each scored token, and the tokens reused."""
        device, dtype = self.backbone.device, self.backbone.compute_dtype
        trie, inputs = Trie(), sorted({sequence.inputs for sequence in sequences})
        tree_size = _TREE_SIZES.get(device.type, math.inf)
        paths = dict(zip(inputs, trie.add_sorted(inputs, tree_size), strict=True))
        nodes: list[int] = []
        for sequence in sequences:
            path = paths[sequence.inputs]
            nodes += [path[place - 1] for place in sequence.loss_positions]
        works = partial(sparse_kernel_works, device, dtype)
        sparse = len(trie) > FLEX_BLOCK and all(map(works, self.shapes.values()))
        if sparse:
            trie.pad(FLEX_BLOCK)
        attend = SparseAttention(trie) if sparse else BlockAttention(trie.visible, len(trie))
        adapter = self.backbone.adapter(policy)
        project, reused = self.forward_cache.recall(policy, adapter, trie)

        def apply(projection: Projection, x: Tensor) -> Tensor:
            return projection.with_gradient(x, projection.factors(adapter), partial(project, projection))

        return self.run_tree(trie, attend, apply)[: len(trie) - trie.padding], nodes, reused

    def _pack(self) -> None:
        self.backbone.decoder.set_attn_implementation("marl_llm_tree")
        for module, forward in self._forwards.items():
            module.forward = forward

    def _route(self, apply: Apply, paths: Paths | None) -> None:
        self._apply, self._paths = apply, paths

    def _recurrent(
        self, stock: Any, *inputs: Tensor, attend: Attend | None = None, **arguments: Any
    ) -> Tensor:
        return (
            self._paths.through(stock, *inputs, **arguments) if self._paths else stock(*inputs, **arguments)
        )

    def _join(self, *names: str, gated: bool = False) -> Linear:
        layers = {name: self.backbone.model.get_submodule(name) for name in names}
        # A policy's own weights are trained, swapped and saved one by one, and shards are gathered so.
        as_matrix = MatrixProjection.fits(layers) and not (self.backbone.owner or self.backbone.root)
        self.projections.append(
            (MatrixProjection if as_matrix else Projection)(layers, self.backbone.dtype, gated)
        )
        return partial(self._linear, self.projections[-1])

    def _linear(self, projection: Projection, x: Tensor) -> Tensor:
        assert self._apply is not None
        return self._apply(projection, x.flatten(0, -2)).view(*x.shape[:-1], -1)
