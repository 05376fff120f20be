"""The packed path: a stock model run on one row of tokens, with tree attention.

In a team's rollouts most tokens are repeats: several replies share a prompt, and many prompts share
a system message. So a policy's sequences go into a prefix tree, and each distinct prefix runs once
through the Transformers model. Its attention function and its linear layers are replaced by those
of `attention.py` and `projection.py`. The results must equal those of `plain.py`.
"""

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
    AttentionOptions,
    BlockAttention,
    LayerShape,
    SparseAttention,
    Tiles,
    fitting_tiles,
)
from marl_llm.model.backbone import Backbone
from marl_llm.model.cpu import FrozenMatrix, project_thin, release_freed_memory
from marl_llm.model.forward_cache import ForwardCache
from marl_llm.model.fused_layers import FusedDecoder, Linear, fused_forwards
from marl_llm.model.hardware import Budget, triton_kernels
from marl_llm.model.head import Head, logprobs_of
from marl_llm.model.plain import PlainModel, Scores
from marl_llm.model.projection import Apply, MatrixProjection, Projection, RowAdapters
from marl_llm.model.tensors import to_device
from marl_llm.model.trie import ScoredSequence, Trie, cut_by_paths, cut_into_packs
from marl_llm.model.vision import has_pictures
from marl_llm.types import PictureToken

log = logging.getLogger("marl_llm")
# FlexAttention's backward pass visits all the queries of a block of keys in turn. A root that a
# whole pack shares would keep one of the GPU's processors at work long after the others are done.
_TREE_SIZES = {"cuda": 1024}
# The mean error in the hidden states, relative to their norm.
_TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 0.1}


def recurrent_layers(backbone: Backbone) -> Iterator[nn.Module]:
    """Yields the modules that mix tokens by other means than attention."""
    for module in backbone.decoder.modules():
        number = getattr(module, "layer_idx", None)
        has_inner_layer = any(hasattr(child, "layer_idx") for child in module.children())
        if number in backbone.info.recurrent_layers and not has_inner_layer:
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
        self._nodes = to_device(nodes, device)
        self._cells = to_device(cells, device)

    def through(self, layer: Callable[..., Tensor], hidden_states: Tensor, **arguments: Any) -> Tensor:
        """Runs the stock `layer` over each path of `hidden_states` [1, nodes, hidden]."""
        rows = hidden_states[0].index_select(0, self._nodes.flatten())
        rows = rows.unflatten(0, self._nodes.shape)
        return layer(rows, **arguments).flatten(0, 1).index_select(0, self._cells)[None]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **kwargs: Any
) -> tuple[Tensor, None]:
    options = AttentionOptions(
        scale=kwargs.get("scaling"),
        window=kwargs.get("sliding_window"),
        softcap=kwargs.get("softcap"),
        sinks=kwargs.get("s_aux"),
    )
    return attend(module.layer_idx, query, key, value, options), None


AttentionInterface.register("marl_llm_tree", _attention)


class PackedModel:
    """The `Scorer` that computes each shared prefix once. `try_packing` makes and checks one."""

    def __init__(self, backbone: Backbone, budget: Budget) -> None:
        self.backbone = backbone
        self.budget = budget
        self.shapes: dict[int, LayerShape] = {}  # by attention layer, as the trial finds them
        self.projections: list[Projection] = []
        self.forward_cache = ForwardCache()
        self.plain: PlainModel | None = None  # once set, it does all the work
        self._apply: Apply | None = None
        self._paths: Paths | None = None
        # Weights that are trained or sharded are handled one by one, so they must stay as they are.
        self._is_frozen = not backbone.owner and not backbone.root
        self._stock_attention = backbone.decoder.config._attn_implementation
        self._forwards = dict(fused_forwards(backbone, self._join))
        joined = {name for projection in self.projections for name in projection.sizes}
        for name, layer in backbone.lora_layers.items():
            if name not in joined and name.startswith(f"{backbone.decoder_name}."):
                self._forwards[layer] = self._join(name)
        for layer in recurrent_layers(backbone):
            self._forwards[layer] = partial(self._recurrent, layer.forward)
        head = Head.of(backbone.model)
        self._frozen_head = FrozenMatrix.of(head.weight, head.bias) if self._is_frozen else None
        self._fused = None
        if FusedDecoder.fits(backbone):
            self._fused = FusedDecoder(backbone, self.projections)
        backbone.decoder.set_attn_implementation("marl_llm_tree")
        for module, forward in self._forwards.items():
            module.forward = forward
        release_freed_memory()  # the weights as they were before they were joined

    def unpack(self) -> PlainModel:
        """Gives the backbone its stock layers back, and returns the plain path on it."""
        for module in self._forwards:
            del module.forward
        self.backbone.decoder.set_attn_implementation(self._stock_attention)
        return PlainModel(self.backbone, self.budget)

    def unpack_for_pictures(self, sequences: Iterable[Sequence[int]]) -> PlainModel | None:
        """Moves to the plain path for good, if `sequences` hold pictures that only it can take.

        Returns the plain path if the model is on it, since this call or an earlier one.
        """
        info = self.backbone.info
        reason = info.pictures.why_not_packed if info.pictures else None
        if reason and not self.plain and has_pictures(sequences):
            log.warning("With pictures, '%s' takes the slower plain path: %s.", info.name, reason)
            self.plain = self.unpack()
        return self.plain

    def logits(self, hidden: Tensor, tokens: Sequence[int] = ()) -> Tensor:
        """Returns the logits of a few `hidden` states, with no gradient; only of `tokens`, if given."""
        head = Head.of(self.backbone.model)
        with self.backbone.autocast():
            if tokens or self._frozen_head is None:
                return (head.among(tokens) if tokens else head).logits(hidden, project_thin)
            return head.finished(self._frozen_head(hidden))

    def keep_forward_passes(self, policies: Collection[str], tokens: int) -> None:
        """Lets the learner reuse the sampler's products for `policies`, of so many `tokens`."""
        if self.backbone.info.recurrent_layers:
            return
        # The last layer is computed again, so that `logprob_gap` still compares two computations.
        last_layer = f".{max(self.shapes)}."
        kept = [
            projection
            for projection in self.projections
            if isinstance(projection, MatrixProjection) and last_layer not in projection.name
        ]
        self.forward_cache = ForwardCache(kept, policies, tokens)

    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        apply: Apply,
        pictures: Sequence[PictureToken] = (),
        paths: Paths | None = None,
    ) -> Tensor:
        """Runs the decoder on one row of `tokens`, each at its position in its own sequence.

        `attend` computes the attention layers, and `apply` the linear ones. Returns [tokens, hidden].
        """
        is_sampling = torch.is_inference_mode_enabled()
        if self._fused and is_sampling and tokens.is_cpu and not pictures:
            return self._fused.by_torch(tokens, positions, attend, apply)
        return self.call(apply, tokens[None], paths, pictures, position_ids=positions[None], attend=attend)[0]

    def run_fused(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        adapters: RowAdapters,
        pictures: Sequence[PictureToken] = (),
    ) -> Tensor:
        """`run` with no gradient, in fewer kernels if possible. Check a first result by `agree`."""
        if self._fused and triton_kernels(tokens.device) and not pictures:
            return self._fused.by_kernels(tokens, positions, attend, adapters)
        return self.run(tokens, positions, attend, adapters, pictures)

    def agree(self, hidden: Tensor, expected: Tensor) -> bool:
        """Whether two computations of the same hidden states differ by no more than rounding."""
        errors = (hidden - expected).float().norm(dim=1) / expected.float().norm(dim=1)
        return bool(errors.mean() < _TOLERANCE[self.backbone.compute_dtype])

    def run_tree(self, trie: Trie, attend: Attend, apply: Apply) -> Tensor:
        """`run`, for the nodes of `trie`. Past the token budget, the backward pass recomputes."""
        device = self.backbone.device
        tokens, positions = to_device(np.array([trie.tokens, trie.depths]), device)
        paths = Paths(trie, device) if self.backbone.info.recurrent_layers else None
        over_budget = len(trie) - trie.padding - trie.repeated > self.budget.train_tokens
        with self.backbone.checkpointing(over_budget, partial(self._route, apply, paths)):
            return self.run(tokens, positions, attend, apply, PictureToken.among(trie.tokens), paths)

    def call(
        self,
        apply: Apply,
        ids: Tensor,
        paths: Paths | None = None,
        pictures: Sequence[PictureToken] = (),
        **arguments: Any,
    ) -> Tensor:
        """Calls the decoder on `ids` [rows, tokens], and returns its last hidden states."""
        self._route(apply, paths)
        decoder = self.backbone.decoder
        if pictures:
            arguments["inputs_embeds"] = self.backbone.vision.embeddings(decoder, ids, pictures)
        arguments.setdefault("use_cache", False)
        with self.backbone.autocast():
            return decoder(None if pictures else ids, **arguments).last_hidden_state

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
        head = Head.of(self.backbone.model)
        with self.backbone.autocast():
            logprobs, entropy = logprobs_of(sequences, hidden, nodes, head, with_entropy)
        return Scores(logprobs, entropy, len(hidden), reused)

    def features(self, sequences: Sequence[ScoredSequence]) -> Tensor:
        if plain := self.unpack_for_pictures(sequence.ids for sequence in sequences):
            return plain.features(sequences)
        hidden, nodes, _ = self._hidden(None, sequences)
        return hidden[nodes]

    def _hidden(
        self, policy: str | None, sequences: Sequence[ScoredSequence]
    ) -> tuple[Tensor, list[int], int]:
        """The hidden states, the node that predicts each scored token, and the tokens reused."""
        device = self.backbone.device
        trie = Trie()
        inputs = sorted({sequence.inputs for sequence in sequences})
        tree_size = _TREE_SIZES.get(device.type, math.inf)
        paths = dict(zip(inputs, trie.add_sorted(inputs, tree_size), strict=True))
        nodes: list[int] = []
        for sequence in sequences:
            path = paths[sequence.inputs]
            nodes += [path[place - 1] for place in sequence.loss_positions]
        attend: Attend
        if len(trie) > FLEX_BLOCK and (tiles := self._sparse_tiles()):
            trie.pad(FLEX_BLOCK)
            attend = SparseAttention(trie, tiles)
        else:
            attend = BlockAttention(trie.visible, len(trie))
        adapter = self.backbone.adapter(policy)
        project, reused = self.forward_cache.recall(policy, adapter, trie)

        def apply(projection: Projection, x: Tensor) -> Tensor:
            return projection.with_gradient(x, projection.factors(adapter), partial(project, projection))

        return self.run_tree(trie, attend, apply)[: len(trie) - trie.padding], nodes, reused

    def _sparse_tiles(self) -> dict[int, Tiles] | None:
        """FlexAttention's options by layer; None unless it works for all layers."""
        by_layer = {}
        for layer, shape in self.shapes.items():
            tiles = fitting_tiles(self.backbone.device, self.backbone.compute_dtype, shape)
            if tiles is None:
                return None
            by_layer[layer] = tiles
        return by_layer

    def _route(self, apply: Apply, paths: Paths | None) -> None:
        """Tells the replaced layers, which the stock decoder calls, how to compute this pass."""
        self._apply, self._paths = apply, paths

    def _recurrent(
        self, stock: Any, *inputs: Tensor, attend: Attend | None = None, **arguments: Any
    ) -> Tensor:
        if self._paths:
            return self._paths.through(stock, *inputs, **arguments)
        return stock(*inputs, **arguments)

    def _join(self, *names: str, gated: bool = False) -> Linear:
        """Returns one function for the linear layers `names`, with their outputs side by side."""
        backbone = self.backbone
        layers = {name: backbone.model.get_submodule(name) for name in names}
        kind = MatrixProjection if self._is_frozen and MatrixProjection.fits(layers) else Projection
        projection = kind(layers, backbone.dtype, gated)
        self.projections.append(projection)
        return partial(self._linear, projection)

    def _linear(self, projection: Projection, x: Tensor) -> Tensor:
        assert self._apply is not None
        return self._apply(projection, x.flatten(0, -2)).view(*x.shape[:-1], -1)
