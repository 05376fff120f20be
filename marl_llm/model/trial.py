"""The trial at load: a model takes the packed path only if that gives the stock model's logits."""

import torch
from torch import Tensor

from marl_llm.model.attention import AttentionOptions, BlockAttention, LayerShape
from marl_llm.model.backbone import Backbone
from marl_llm.model.hardware import Budget
from marl_llm.model.packed import PackedModel
from marl_llm.model.projection import Projection
from marl_llm.model.trie import Trie

# In the tree the second branch follows the first, so a layer that reads its neighbours fails.
_SEQUENCES = ((5, 9, 14, 7, 21, 11, 6), (5, 9, 14, 18, 8, 23, 12))
# The largest error in the logits, relative to their spread.
_EXACT_TOLERANCE = 1e-4
_ROUNDED_TOLERANCE = 0.1


@torch.no_grad()
def try_packing(backbone: Backbone, budget: Budget) -> PackedModel | str:
    """Returns the packed path on `backbone`, or the reason against it. Add all adapters first."""
    if reason := backbone.info.why_not_packed:
        return reason
    if backbone.adapts_experts:
        return "an adapter changes its experts"
    if backbone.device.type == "mps":
        return "the packed path is untested on Apple's GPUs"
    backbone.activate(None)
    with backbone.autocast():
        expected = backbone.model(torch.tensor(_SEQUENCES, device=backbone.device), use_cache=False).logits
    model = None
    try:
        model = PackedModel(backbone, budget)
        _compare(_packed_logits(model), expected.float(), backbone)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if model:
            model.unpack()
        return f"on a trial of the packed path, {error!s:.200}"
    return model


def _packed_logits(model: PackedModel) -> Tensor:
    """Runs `_SEQUENCES` as a tree, and notes each attention layer's shape in `model.shapes`.

    Raises ValueError for a layer that neither a tree nor the sampler's cache can serve.
    """
    info = model.backbone.info
    trie = Trie()
    nodes = [trie.add(sequence) for sequence in _SEQUENCES]
    blocks = BlockAttention(trie.visible, len(trie))

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        _, key_heads, tokens, dim = key.shape
        if layer in model.shapes or key.shape != value.shape or tokens != len(trie):
            raise ValueError("its keys and values did not fit the sampler's cache")
        if options.window != info.window(layer):
            raise ValueError(f"layer {layer} had another window than its configuration gives")
        model.shapes[layer] = LayerShape(
            heads=query.shape[1],
            key_heads=key_heads,
            dim=dim,
            window=options.window,
            softcap=options.softcap,
            has_sinks=options.sinks is not None,
        )
        return blocks(layer, query, key, value, options)

    def apply(projection: Projection, x: Tensor) -> Tensor:
        if len(x) != len(trie) and not info.recurrent_layers:
            raise ValueError(f"{projection.name} did not read one row for each token")
        return projection(x, None)

    logits = model.logits(model.run_tree(trie, attend, apply))
    if not model.shapes:
        raise ValueError("it did not use Transformers' attention interface")
    return logits[torch.tensor(nodes, device=logits.device)]


def _compare(logits: Tensor, expected: Tensor, backbone: Backbone) -> None:
    errors = (logits - expected).std(-1) / expected.std(-1).clamp(min=1e-9)
    if backbone.is_exact:
        error, tolerance = errors.max(), _EXACT_TOLERANCE
    else:  # rounding can send a token to other experts, so the worst few do not count
        error, tolerance = errors.quantile(0.8), _ROUNDED_TOLERANCE
    if error > tolerance:
        raise ValueError(f"its logits differed by {error:.2g}")
