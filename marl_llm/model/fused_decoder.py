"""A dense decoder that is built like Llama, for sampling on a GPU: one small kernel between two products."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from marl_llm.model.adapter_stack import RowAdapters
from marl_llm.model.attention import Attend, Weighting
from marl_llm.model.backbone import Backbone
from marl_llm.model.hardware import layer_kernels
from marl_llm.model.projection import Projection

_DECODERS = "LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model"


class _Layer(NamedTuple):
    attention: Any
    weighting: Weighting
    qkv: Projection
    out: Projection
    mlp_norm: Any
    gate_up: Projection
    down: Projection
    next_norm: Any  # the next layer's first, or the decoder's last


class FusedDecoder:
    """Computes what the decoder of `backbone` does, with no gradient.

    The kernel after each product also adds the adapters' term to it, and a norm's kernel adds the residual.

    Args:
        backbone: a model that `fits`.
        projections: its linear layers, joined as `fused_forwards` joins them.
    """

    def __init__(self, backbone: Backbone, projections: Sequence[Projection]) -> None:
        self._kernels = layer_kernels(backbone.device)
        self._decoder = decoder = backbone.decoder
        self._layers = []
        by_first_name = {next(iter(projection.sizes)): projection for projection in projections}
        next_norms = [*(layer.input_layernorm for layer in decoder.layers[1:]), decoder.norm]
        for number, layer in enumerate(decoder.layers):
            name = f"{backbone.decoder_name}.layers.{number}"
            self._layers.append(
                _Layer(
                    attention=layer.self_attn,
                    weighting=Weighting(layer.self_attn.scaling, backbone.info.window(number)),
                    qkv=by_first_name[f"{name}.self_attn.q_proj"],
                    out=by_first_name[f"{name}.self_attn.o_proj"],
                    mlp_norm=layer.post_attention_layernorm,
                    gate_up=by_first_name[f"{name}.mlp.gate_proj"],
                    down=by_first_name[f"{name}.mlp.down_proj"],
                    next_norm=next_norms[number],
                )
            )

    @staticmethod
    def fits(backbone: Backbone) -> bool:
        """Whether the model is of a known family, computes in one number format, and Triton runs."""
        return (
            type(backbone.decoder).__name__ in _DECODERS
            and backbone.info.text_config.hidden_act == "silu"
            and backbone.compute_dtype == backbone.dtype
            and layer_kernels(backbone.device) is not None
        )

    def __call__(self, tokens: Tensor, positions: Tensor, attend: Attend, adapters: RowAdapters) -> Tensor:
        """Returns each token's last hidden state. The arguments are those of `PackedModel.run`."""
        kernels, decoder = self._kernels, self._decoder
        residual = decoder.embed_tokens(tokens)
        cos, sin = decoder.rotary_emb(residual, positions[None])
        x = decoder.layers[0].input_layernorm(residual)
        for number, layer in enumerate(self._layers):
            query, key, value = self._heads(layer, x, cos, sin, adapters)
            x = attend(number, query, key, value, layer.weighting).reshape(len(tokens), -1)
            x = kernels.add_and_norm(residual, *adapters.in_parts(layer.out, x), layer.mlp_norm)
            x = kernels.swiglu(*adapters.in_parts(layer.gate_up, x))
            x = kernels.add_and_norm(residual, *adapters.in_parts(layer.down, x), layer.next_norm)
        return x

    def _heads(
        self, layer: _Layer, x: Tensor, cos: Tensor, sin: Tensor, adapters: RowAdapters
    ) -> tuple[Tensor, ...]:
        """The queries, keys and values of `x`, as attention takes them."""
        attention = layer.attention
        counts = [size // attention.head_dim for size in layer.qkv.sizes.values()]
        norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
        heads, term = adapters.in_parts(layer.qkv, x)
        heads = heads.view(1, len(x), -1, attention.head_dim)
        heads = self._kernels.norm_and_rotate(heads, cos, sin, counts[1], norms, term)
        return heads.transpose(1, 2).split_with_sizes(counts, 1)
