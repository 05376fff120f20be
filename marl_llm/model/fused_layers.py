"""Attention, MLP and norm layers that take fewer operations, and keep less for the backward pass.

They serve the families that are built like Llama. On CUDA, Triton's kernels do the SwiGLU in one
pass, and the norms and rotation of queries and keys in another. For sampling there, `FusedDecoder`
has one small kernel between any two matrix products. Elsewhere it saves the sampler the calls of
Transformers' modules.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from marl_llm.model.attention import Attend, AttentionOptions
from marl_llm.model.backbone import Backbone
from marl_llm.model.hardware import triton_kernels
from marl_llm.model.projection import Apply, Projection, RowAdapters

# The families whose attention, MLP and norm are written as the functions below assume.
_KINDS = {
    family + kind: kind
    for family in ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "Granite")
    for kind in ("MLP", "Attention", "RMSNorm")
}
Linear = Callable[[Tensor], Tensor]


def fused_forwards(backbone: Backbone, join: Callable[..., Linear]) -> Iterator[tuple[nn.Module, Any]]:
    """Yields the decoder's layers of known families, each with a faster forward pass.

    `join` turns the names of linear layers into one function, with their outputs side by side.
    """
    info = backbone.info
    for name, module in backbone.decoder.named_modules(prefix=backbone.decoder_name):
        kind = _KINDS.get(type(module).__name__)
        if kind == "MLP" and info.text_config.hidden_act == "silu":
            gate_up = join(f"{name}.gate_proj", f"{name}.up_proj")
            yield module, partial(_gated_mlp, gate_up, join(f"{name}.down_proj", gated=True))
        elif kind == "Attention":
            qkv = join(f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj")
            options = AttentionOptions(module.scaling, info.window(module.layer_idx))
            yield module, partial(_rotary_attention, module, options, qkv, join(f"{name}.o_proj"))
        elif kind == "RMSNorm":
            yield module, partial(_rms_norm, module)


def _rotary_attention(
    layer: Any,
    options: AttentionOptions,
    qkv: Linear,
    out: Linear,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    *,
    attend: Attend,
    **_: Any,
) -> tuple[Tensor, None]:
    heads = qkv(hidden_states).contiguous().unflatten(2, (-1, layer.head_dim))
    key_heads = heads.shape[2] // (layer.num_key_value_groups + 2)
    sizes = [heads.shape[2] - 2 * key_heads, key_heads]
    norms = (layer.q_norm, layer.k_norm) if hasattr(layer, "q_norm") else ()
    trains_norms = torch.is_grad_enabled() and any(norm.weight.requires_grad for norm in norms)
    cos, sin = position_embeddings
    kernels = triton_kernels(heads.device)
    if kernels and not trains_norms:
        heads = kernels.NormAndRotate.apply(heads, cos, sin, key_heads, norms)
        parts = heads.split_with_sizes([*sizes, key_heads], 2)
        query, key, value = (part.transpose(1, 2) for part in parts)
    else:
        query, key, value = _normed_and_rotated(heads.transpose(1, 2), sizes, norms, cos, sin)
    return out(attend(layer.layer_idx, query, key, value, options).flatten(2)), None


def _normed_and_rotated(
    heads: Tensor, sizes: list[int], norms: Sequence[nn.Module], cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    """The queries, keys and values in `heads`, of which `sizes` counts the first two."""
    query_key, value = heads.split_with_sizes([sum(sizes), sizes[1]], 1)
    if norms:
        query, key = query_key.transpose(1, 2).split_with_sizes(sizes, 2)
        query_key = torch.cat([norms[0](query), norms[1](key)], 2).transpose(1, 2)
    if cos.dtype != heads.dtype:  # under autocast
        query_key, cos, sin = (x.to(heads.dtype) for x in (query_key, cos, sin))
    if heads.requires_grad:
        query_key = _Rotate.apply(query_key, cos, sin)
        value = value.clone()  # a view would keep the queries and keys from before the rotation
    else:
        query_key = _rotated(query_key, cos, sin, 1)
    return *query_key.split_with_sizes(sizes, 1), value


def _gated_mlp(gate_up: Linear, down: Linear, x: Tensor) -> Tensor:
    return down(gate_up(x))


def _rms_norm(layer: Any, x: Tensor) -> Tensor:
    weight, epsilon = layer.weight, layer.variance_epsilon
    if not x.is_cpu or x.dtype != torch.float32 or weight.requires_grad:
        # One kernel on a GPU, if the formats are equal, but many on a CPU.
        return torch.rms_norm(x.to(weight.dtype), weight.shape, weight, epsilon)
    if x.requires_grad:
        return _RmsNorm.apply(x, weight, epsilon)
    return (x * _inverse_rms(x, epsilon)).mul_(weight)


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(_scalar(epsilon), norm, norm, value=1 / x.shape[-1]).rsqrt_()


@cache
def _scalar(value: float) -> Tensor:
    return torch.tensor(value)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    output = x * cos
    first, second = x.chunk(2, -1)
    new_first, new_second = output.chunk(2, -1)
    sin = sin[..., : first.shape[-1]]  # its halves are equal
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return output


class _Rotate(torch.autograd.Function):
    """RoPE, whose gradient is the opposite rotation. So no activation is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (grad,), (cos, sin) = grads, ctx.saved_tensors
        return _rotated(grad, cos, sin, -1), None, None


class _RmsNorm(torch.autograd.Function):
    """An RMS norm with a frozen weight, which keeps only its input and one scale a token."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _inverse_rms(x, epsilon)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (grad,), (x, weight, scale) = grads, ctx.saved_tensors
        grad = grad * weight
        along_x = (grad * x).mean(-1, keepdim=True).mul_(scale.square())
        return grad.addcmul_(x, along_x, value=-1).mul_(scale), None, None


_DECODERS = "LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model"


class _Layer(NamedTuple):
    head_dim: int
    head_counts: list[int]  # of queries, keys and values
    head_norms: tuple[nn.Module, ...]  # of queries and keys, if it has them
    options: AttentionOptions
    qkv: Projection
    out: Projection
    mlp_norm: Any
    gate_up: Projection
    down: Projection
    next_norm: Any  # the next layer's first, or the decoder's last


class FusedDecoder:
    """Computes what the decoder of a `backbone` that `fits` does, with no gradient.

    The kernel after each product adds the adapters' term, and a norm's also adds the residual.
    """

    def __init__(self, backbone: Backbone, projections: Sequence[Projection]) -> None:
        self._kernels = triton_kernels(backbone.device)
        self._decoder = decoder = backbone.decoder
        self._layers = []
        by_first_name = {projection.name: projection for projection in projections}
        next_norms = [*(layer.input_layernorm for layer in decoder.layers[1:]), decoder.norm]
        for number, layer in enumerate(decoder.layers):
            name = f"{backbone.decoder_name}.layers.{number}"
            attention, qkv = layer.self_attn, by_first_name[f"{name}.self_attn.q_proj"]
            self._layers.append(
                _Layer(
                    head_dim=attention.head_dim,
                    head_counts=[size // attention.head_dim for size in qkv.sizes.values()],
                    head_norms=(attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else (),
                    options=AttentionOptions(attention.scaling, backbone.info.window(number)),
                    qkv=qkv,
                    out=by_first_name[f"{name}.self_attn.o_proj"],
                    mlp_norm=layer.post_attention_layernorm,
                    gate_up=by_first_name[f"{name}.mlp.gate_proj"],
                    down=by_first_name[f"{name}.mlp.down_proj"],
                    next_norm=next_norms[number],
                )
            )

    @staticmethod
    def fits(backbone: Backbone) -> bool:
        """Whether the model is of a known family, and computes in one number format."""
        return (
            type(backbone.decoder).__name__ in _DECODERS
            and backbone.info.text_config.hidden_act == "silu"
            and backbone.compute_dtype == backbone.dtype
        )

    def by_torch(self, tokens: Tensor, positions: Tensor, attend: Attend, apply: Apply) -> Tensor:
        """Returns each token's last hidden state. The arguments are those of `PackedModel.run`."""
        residual, x, cos, sin = self._embedded(tokens, positions)
        rows = len(tokens)
        for number, layer in enumerate(self._layers):
            heads = apply(layer.qkv, x).contiguous().view(1, rows, -1, layer.head_dim).transpose(1, 2)
            query, key, value = _normed_and_rotated(heads, layer.head_counts[:2], layer.head_norms, cos, sin)
            x = attend(number, query, key, value, layer.options).reshape(rows, -1)
            x = _rms_norm(layer.mlp_norm, residual.add_(apply(layer.out, x)))
            x = _rms_norm(layer.next_norm, residual.add_(apply(layer.down, apply(layer.gate_up, x))))
        return x

    def by_kernels(self, tokens: Tensor, positions: Tensor, attend: Attend, adapters: RowAdapters) -> Tensor:
        """`by_torch`, where Triton runs."""
        kernels = self._kernels
        residual, x, cos, sin = self._embedded(tokens, positions)
        for number, layer in enumerate(self._layers):
            query, key, value = self._heads(layer, x, cos, sin, adapters)
            x = attend(number, query, key, value, layer.options).reshape(len(tokens), -1)
            x = kernels.add_and_norm(residual, *adapters.in_parts(layer.out, x), layer.mlp_norm)
            x = kernels.swiglu(*adapters.in_parts(layer.gate_up, x))
            x = kernels.add_and_norm(residual, *adapters.in_parts(layer.down, x), layer.next_norm)
        return x

    def _embedded(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """The embeddings, the same after the first norm, and the cosines and sines of RoPE."""
        decoder = self._decoder
        residual = decoder.embed_tokens(tokens)
        cos, sin = decoder.rotary_emb(residual, positions[None])
        return residual, decoder.layers[0].input_layernorm(residual), cos, sin

    def _heads(
        self, layer: _Layer, x: Tensor, cos: Tensor, sin: Tensor, adapters: RowAdapters
    ) -> tuple[Tensor, ...]:
        """The queries, keys and values of `x`, as attention takes them."""
        counts = layer.head_counts
        heads, term = adapters.in_parts(layer.qkv, x)
        heads = heads.view(1, len(x), -1, layer.head_dim)
        heads = self._kernels.norm_and_rotate(heads, cos, sin, counts[1], layer.head_norms, term)
        return heads.transpose(1, 2).split_with_sizes(counts, 1)
