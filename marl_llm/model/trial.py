"""Tries the packed path on a small tree, and keeps it only if it agrees with the stock model."""

import torch
from torch import Tensor

from marl_llm.model.attention import BlockAttention, LayerShape, Weighting
from marl_llm.model.backbone import Backbone
from marl_llm.model.hardware import Budget
from marl_llm.model.packed import PackedModel
from marl_llm.model.projection import Projection
from marl_llm.model.trie import Trie

# In the tree the second branch follows the first, so any layer that reads its neighbours shows.
_SEQUENCES = ((5, 9, 14, 7, 21, 11, 6), (5, 9, 14, 18, 8, 23, 12))
_EXACT, _ROUNDED = 1e-4, 0.1  # in the logits, relative to their spread


@torch.no_grad()
def try_packing(backbone: Backbone, budget: Budget) -> PackedModel | str:
    """Returns the packed path on `backbone`, which has all its adapters; or else the reason against it."""
    if reason := backbone.info.why_not_packed:
        return reason
    if backbone.adapts_experts:
        return "an adapter changes its experts"
    backbone.activate(None)
    with backbone.autocast():
        expected = backbone.model(torch.tensor(_SEQUENCES, device=backbone.device), use_cache=False).logits
    model = None
    try:
        model = PackedModel(backbone, budget)
        _compare(_logits(model), expected.float(), backbone)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if model:
            model.unpack()
        return f"on a trial of the packed path, {error!s:.200}"
    return model


def _logits(model: PackedModel) -> Tensor:
    """The logits of the sequences. It notes the layers' shapes, and refuses what a tree cannot show."""
    trie, info = Trie(), model.backbone.info
    nodes = [trie.add(sequence) for sequence in _SEQUENCES]
    blocks = BlockAttention(trie.visible, len(trie))

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, weighting: Weighting) -> Tensor:
        if layer in model.shapes or key.shape != value.shape or key.shape[2] != len(trie):
            raise ValueError("its keys and values did not fit the sampler's cache")
        if weighting.window != info.window(layer):
            raise ValueError(f"layer {layer} had another window than its configuration gives")
        _, window, softcap, sinks = weighting
        heads = query.shape[1], key.shape[1]
        model.shapes[layer] = LayerShape(*heads, key.shape[3], window, softcap, sinks is not None)
        return blocks(layer, query, key, value, weighting)

    def apply(projection: Projection, x: Tensor) -> Tensor:
        if len(x) != len(trie) and not info.recurrent_layers:
            raise ValueError(f"{next(iter(projection.sizes))} did not read one row for each token")
        return projection(x, None)

    logits = model.logits(model.run_tree(trie, attend, apply))
    if not model.shapes:
        raise ValueError("it did not use Transformers' attention interface")
    return logits[torch.tensor(nodes, device=logits.device)]


def _compare(logits: Tensor, expected: Tensor, backbone: Backbone) -> None:
    errors = (logits - expected).std(-1) / expected.std(-1).clamp(min=1e-9)
    exact = backbone.is_exact
    # Rounding can send a token to other experts, so there the worst few do not count.
    error = errors.max() if exact else errors.quantile(0.8)
    if error > (_EXACT if exact else _ROUNDED):
        raise ValueError(f"its logits differed by {error:.2g}")
