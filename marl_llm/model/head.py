"""Log-probs from hidden states, without ever holding all the logits.

The output layer runs in chunks, and only where a loss is due. Its derivative is taken while a
chunk's logits exist, so none are kept for the backward pass.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from marl_llm.model.cpu import project
from marl_llm.model.hardware import triton_kernels
from marl_llm.model.tensors import to_device
from marl_llm.model.trie import ScoredSequence
from marl_llm.types import Allowed

_CPU_CHUNK_LOGITS, _GPU_CHUNK_LOGITS = 6 * 2**20, 2**27
NEVER = -1e30  # finite, so that an entropy has no 0 times infinity


class Head(NamedTuple):
    """The output layer, and what a model does to its products to make logits of them."""

    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: Any) -> "Head":
        """Reads the head of a language model of Transformers."""
        layer = model.get_output_embeddings()
        config = model.config.get_text_config()
        factor = getattr(config, "logit_scale", None) or 1
        divisor = getattr(config, "logits_scaling", None) or 1
        softcap = getattr(config, "final_logit_softcapping", None)
        return cls(layer.weight, layer.bias, factor / divisor, softcap)

    def among(self, tokens: Sequence[int]) -> "Head":
        """Returns the head that has a logit for each of `tokens`, and for no other."""
        rows = _tensor(tokens, self.weight.device)
        return self._replace(weight=self.weight[rows], bias=None if self.bias is None else self.bias[rows])

    def logits(self, hidden: Tensor, product: Any = project) -> Tensor:
        """Returns the logits of `hidden` states in float32, with the matrix `product` given."""
        return self.finished(product(hidden, self.weight, self.bias))

    def finished(self, products: Tensor) -> Tensor:
        """Returns the logits of which the output layer has given the `products`."""
        logits = products.float()
        if self.softcap:
            return (logits * (self.scale / self.softcap)).tanh_() * self.softcap
        return logits if self.scale == 1 else logits * self.scale


class _Target(NamedTuple):
    """A token whose log-prob is wanted."""

    token: int
    node: int  # whose hidden state predicts it
    temperature: float
    allowed: Allowed


def logprobs_of(
    sequences: Sequence[ScoredSequence], hidden: Tensor, nodes: Sequence[int], head: Head, with_entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the log-probs at the loss positions of `sequences`, and their entropies if asked.

    `nodes` holds the row of `hidden` that predicts each of those tokens.
    """
    targets: list[_Target] = []
    for sequence in sequences:
        for place, allowed in zip(sequence.loss_positions, sequence.allowed_tokens, strict=True):
            targets.append(_Target(sequence.ids[place], nodes[len(targets)], sequence.temperature, allowed))
    free = [number for number, target in enumerate(targets) if not target.allowed]
    if len(free) == len(targets):
        return _wide_logprobs(hidden, head, targets, with_entropy)
    masked = [number for number, target in enumerate(targets) if isinstance(target.allowed, bytes)]
    listed = sorted(set(range(len(targets))).difference(free, masked))
    parts: list[Any] = []
    for numbers in filter(None, (free, masked)):  # apart, since only free ones have a kernel
        parts.append(_wide_logprobs(hidden, head, [targets[n] for n in numbers], with_entropy))
    if listed:
        parts.append(_listed_logprobs(hidden, head, [targets[n] for n in listed]))
    order = to_device(np.argsort(free + masked + listed), hidden.device)
    logprobs, entropies = zip(*parts, strict=True)
    return torch.cat(logprobs)[order], torch.cat(entropies)[order] if with_entropy else None


def _wide_logprobs(
    hidden: Tensor, head: Head, targets: Sequence[_Target], with_entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """`logprobs_of`, for `targets` that were drawn from the vocabulary or a mask of it."""
    # The replies to one prompt predict their first token from one node, which needs the head once.
    distinct: dict[tuple[int, float, Allowed], int] = {}
    rows = [distinct.setdefault((t.node, t.temperature, t.allowed), len(distinct)) for t in targets]
    device = hidden.device
    states = hidden.index_select(0, _tensor([node for node, _, _ in distinct], device))
    temperatures = _tensor([temperature for _, temperature, _ in distinct], device, np.float32)
    tokens = _tensor([target.token for target in targets], device)
    masks = [mask for _, _, mask in distinct if mask]
    return token_logprobs(states, head, temperatures, _tensor(rows, device), tokens, with_entropy, masks)


def _listed_logprobs(hidden: Tensor, head: Head, targets: Sequence[_Target]) -> tuple[Tensor, Tensor]:
    """The log-probs of `targets` among their allowed tokens, and the entropies.

    Only the head's rows for those tokens are multiplied.
    """
    device = hidden.device
    states = hidden.index_select(0, _tensor([target.node for target in targets], device))
    temperatures = _tensor([target.temperature for target in targets], device, np.float32)
    tokens = sorted({token for target in targets for token in target.allowed})
    column = {token: number for number, token in enumerate(tokens)}
    logits = head.among(tokens).logits(states, linear) / temperatures[:, None]
    allowed = [tuple(column[token] for token in target.allowed) for target in targets]
    columns = _tensor([column[target.token] for target in targets], device)
    return _logprobs_and_entropies(restricted(logits, allowed), columns)


def token_logprobs(
    hidden: Tensor,
    head: Head,
    temperatures: Tensor,
    rows: Tensor,
    targets: Tensor,
    with_entropy: bool,
    masks: Sequence[Allowed] = (),
) -> tuple[Tensor, Tensor | None]:
    """Returns the log-probs of `targets` [tokens], and their entropies if `with_entropy`.

    `hidden`, `temperatures` and any `masks` have a row for each distinct state. `rows` names each
    target's.
    """
    size = _chunk_size(head)
    if not (torch.is_grad_enabled() and head.weight.requires_grad):
        return _through_frozen_head(hidden, head, temperatures, rows, targets, with_entropy, masks)

    def chunk_logprobs(states: Tensor, numbers: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits = head.logits(states) / temperatures[numbers, None]
        if masks:
            logits = restricted(logits, [masks[number] for number in numbers.tolist()])
        return _logprobs_and_entropies(logits, tokens)

    chunks = zip(*(x.split(size) for x in (hidden[rows], rows, targets)), strict=True)
    parts = [checkpoint(chunk_logprobs, *chunk, use_reentrant=False) for chunk in chunks]
    logprobs, entropies = zip(*parts, strict=True)
    return torch.cat(logprobs), torch.cat(entropies) if with_entropy else None


def _through_frozen_head(
    hidden: Tensor,
    head: Head,
    temperatures: Tensor,
    rows: Tensor,
    targets: Tensor,
    with_entropy: bool,
    masks: Sequence[Allowed],
) -> tuple[Tensor, Tensor | None]:
    """`token_logprobs`, where only `hidden` can need a gradient.

    A log-prob's derivative by its hidden state is one vector: the target's row of the head, minus
    the rows' mean under the distribution. It is worked out while the chunk's logits exist.
    """
    weight = head.weight
    size = _chunk_size(head)
    with_grad = torch.is_grad_enabled() and hidden.requires_grad
    states = hidden.detach()
    logprobs = torch.empty(len(rows), device=hidden.device)
    entropy = torch.zeros(len(hidden), device=hidden.device)
    target_slope = torch.ones_like(logprobs)  # of the soft cap, at each target's logit
    mean_row = torch.zeros_like(states, dtype=torch.float32)
    entropy_slope = torch.zeros_like(states, dtype=torch.float32)

    def weighted_rows(factors: Tensor, slope: Tensor | None) -> Tensor:
        return project((factors if slope is None else factors * slope).to(weight.dtype), weight.T)

    kernels = None if head.softcap or with_entropy or masks else triton_kernels(hidden.device)
    for start in range(0, len(hidden), size):
        part = slice(start, start + size)
        # All targets are looked up in each chunk: indexing by `in_chunk` would wait for the device.
        in_chunk = (rows >= start) & (rows < start + size)
        cells = (rows - start).clamp_(0, len(states[part]) - 1), targets
        slope = None  # of the soft cap's tanh
        if kernels:
            probs = project(states[part], weight, head.bias)  # until the softmax, the products
            factors = head.scale / temperatures[part]
            chosen = probs[cells] * factors[cells[0]]
            chosen -= kernels.softmax_in_place(probs, factors)[cells[0]]
        else:
            logits = head.logits(states[part])
            if head.softcap and with_grad:
                slope = 1 - (logits / head.softcap).square_()
                target_slope = torch.where(in_chunk, slope[cells], target_slope)
            logits = logits.div_(temperatures[part, None])
            logits = (restricted(logits, masks[part]) if masks else logits).log_softmax(-1)
            chosen = logits[cells]
            if with_entropy or with_grad:
                probs = logits.exp() if with_entropy else logits.exp_()
        logprobs = torch.where(in_chunk, chosen, logprobs)
        if with_entropy:
            entropy[part] = -(probs * logits).sum(-1)
            if with_grad:
                by_logit = logits.add_(entropy[part, None]).mul_(probs)
                entropy_slope[part] = -weighted_rows(by_logit, slope)
        if with_grad:
            mean_row[part] = weighted_rows(probs, slope)
    if with_grad:
        # `change` is zero, so these sums keep their values and gain the right gradients.
        change = (hidden - states).float() * (head.scale / temperatures[:, None])
        slopes = weight[targets].float() * target_slope[:, None] - mean_row[rows]
        logprobs = logprobs + (change.index_select(0, rows) * slopes).sum(-1)
        if with_entropy:
            entropy = entropy + (change * entropy_slope).sum(-1)
    return logprobs, entropy.index_select(0, rows) if with_entropy else None


def restricted(logits: Tensor, allowed: Sequence[Allowed]) -> Tensor:
    """Returns `logits` in which each row gives all but its `allowed` tokens the probability 0.

    The masks go to the device as bits, an eighth of the size, and are unpacked there.
    """
    size = logits.shape[1]
    width = -(-size // 8)
    bits = np.zeros((len(allowed), width), dtype=np.uint8)
    cells = []
    for row, tokens in enumerate(allowed):
        if not tokens:
            bits[row] = 255
        elif isinstance(tokens, bytes):  # a model may have more or fewer logits than tokens
            bits[row, : len(tokens)] = np.frombuffer(tokens[:width], np.uint8)
        else:
            cells += [(row, token) for token in tokens]
    if cells:
        rows, listed = np.array(cells).T
        np.bitwise_or.at(bits, (rows, listed // 8), (1 << listed % 8).astype(np.uint8))
    indices = to_device(bits, logits.device).flatten().int()
    barred = _barred_by_byte(logits.device).index_select(0, indices).view(torch.bool)
    return logits.masked_fill(barred.view(len(allowed), -1)[:, :size], NEVER)


@functools.cache
def _barred_by_byte(device: torch.device) -> Tensor:
    """For each byte of a mask, eight truth values in one number: whether each token is barred."""
    is_allowed = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little")
    return to_device((1 - is_allowed).view(np.int64), device)


def _logprobs_and_entropies(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logprobs = logits.log_softmax(-1)
    return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


def _chunk_size(head: Head) -> int:
    """The number of hidden states whose logits may exist at a time."""
    logits = _CPU_CHUNK_LOGITS if head.weight.is_cpu else _GPU_CHUNK_LOGITS
    return max(1, logits // len(head.weight))


def _tensor(values: Sequence[Any], device: torch.device, dtype: type = np.int64) -> Tensor:
    return to_device(np.array(values, dtype=dtype), device)
