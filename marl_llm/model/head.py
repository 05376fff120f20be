"""Log-probs from hidden states, without ever holding all the logits."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from marl_llm.model.cpu import project
from marl_llm.model.hardware import layer_kernels, to_device
from marl_llm.model.trie import ScoredSequence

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
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(layer.weight, layer.bias, scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, hidden: Tensor, product: Any = project) -> Tensor:
        """Returns the logits of `hidden` states in float32, with the matrix `product` given."""
        logits = product(hidden, self.weight, self.bias).float()
        if self.softcap:
            return (logits * (self.scale / self.softcap)).tanh_() * self.softcap
        return logits if self.scale == 1 else logits * self.scale


def logprobs_of(
    sequences: Sequence[ScoredSequence], hidden: Tensor, nodes: Sequence[int], head: Head, with_entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the log-probs at the loss positions of `sequences`, which these `nodes` of `hidden` predict."""
    temperatures = [sequence.temperature for sequence in sequences for _ in sequence.loss_positions]
    targets = [sequence.ids[place] for sequence in sequences for place in sequence.loss_positions]
    allowed = [own for s in sequences for own in s.allowed or [()] * len(s.loss_positions)]
    free, listed = ([n for n, own in enumerate(allowed) if bool(own) == kind] for kind in (False, True))

    def tensor(values: Sequence[float], dtype: type = np.int64) -> Tensor:
        return to_device(np.array(values, dtype=dtype), hidden.device)

    parts: list[Any] = []
    if free:
        # Candidates of one prompt predict their first token from one node, which needs the head only once.
        distinct: dict[tuple[int, float], int] = {}
        rows = [distinct.setdefault((nodes[n], temperatures[n]), len(distinct)) for n in free]
        states = hidden.index_select(0, tensor([node for node, _ in distinct]))
        own = tensor([temperature for _, temperature in distinct], np.float32)
        parts.append(
            token_logprobs(states, head, own, tensor(rows), tensor([targets[n] for n in free]), with_entropy)
        )
        if not listed:
            return parts[0]
    states = hidden.index_select(0, tensor([nodes[n] for n in listed]))
    own = tensor([temperatures[n] for n in listed], np.float32)
    parts.append(
        choice_logprobs(states, head, own, [allowed[n] for n in listed], [targets[n] for n in listed])
    )
    order = tensor(np.argsort(free + listed).tolist())
    logprobs, entropy = zip(*parts, strict=True)
    return torch.cat(logprobs)[order], torch.cat(entropy)[order] if with_entropy else None


def token_logprobs(
    hidden: Tensor, head: Head, temperatures: Tensor, rows: Tensor, targets: Tensor, with_entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the log-probs of `targets`, and their distributions' entropies if `with_entropy`.

    Where the head is frozen, a chunk's derivative by its hidden states is only one vector a token. It is
    worked out while the chunk's logits exist, and the backward pass needs none of them.

    Args:
        hidden: [states, hidden], the distinct states that predict a token.
        head: the output layer.
        temperatures: [states].
        rows: [tokens], the state that predicts each target.
        targets: [tokens].
        with_entropy: also compute the entropies.
    """
    weight = head.weight
    size = max(1, (_CPU_CHUNK_LOGITS if hidden.is_cpu else _GPU_CHUNK_LOGITS) // len(weight))
    if torch.is_grad_enabled() and weight.requires_grad:
        chunks = zip(
            hidden[rows].split(size), temperatures[rows].split(size), targets.split(size), strict=True
        )
        parts = [checkpoint(_trained_head, head, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.cat([p[0] for p in parts]), torch.cat([p[1] for p in parts]) if with_entropy else None
    with_grad = torch.is_grad_enabled() and hidden.requires_grad
    states = hidden.detach()
    logprobs = torch.empty(len(rows), device=hidden.device)
    entropy = torch.zeros(len(hidden), device=hidden.device)
    target_slope = torch.ones_like(logprobs)
    expected, entropy_slope = (torch.zeros_like(states, dtype=torch.float32) for _ in range(2))

    def weighted_rows(factors: Tensor, slope: Tensor | None) -> Tensor:
        return project((factors if slope is None else factors * slope).to(weight.dtype), weight.T)

    kernels = None if head.softcap or with_entropy else layer_kernels(hidden.device)
    for start in range(0, len(hidden), size):
        part = slice(start, start + size)
        # Indexing by `here` would wait for the device.
        here = (rows >= start) & (rows < start + size)
        cells = (rows - start).clamp_(0, len(states[part]) - 1), targets
        slope = None  # of the soft cap's tanh
        if kernels:
            probs, factors = project(states[part], weight, head.bias), head.scale / temperatures[part]
            chosen = probs[cells] * factors[cells[0]]
            chosen -= kernels.softmax_in_place(probs, factors)[cells[0]]
        else:
            logits = head.logits(states[part])
            if head.softcap and with_grad:
                slope = 1 - (logits / head.softcap).square_()
                target_slope = torch.where(here, slope[cells], target_slope)
            logits = logits.div_(temperatures[part, None]).log_softmax(-1)
            chosen = logits[cells]
            if with_entropy or with_grad:
                probs = logits.exp() if with_entropy else logits.exp_()
        logprobs = torch.where(here, chosen, logprobs)
        if with_entropy:
            entropy[part] = -(probs * logits).sum(-1)
            if with_grad:
                entropy_slope[part] = -weighted_rows(logits.add_(entropy[part, None]).mul_(probs), slope)
        if with_grad:
            expected[part] = weighted_rows(probs, slope)
    if with_grad:
        change = (hidden - states).float() * (
            head.scale / temperatures[:, None]
        )  # zero, with the right gradient
        slopes = weight[targets].float() * target_slope[:, None] - expected[rows]
        logprobs = logprobs + (change.index_select(0, rows) * slopes).sum(-1)
        if with_entropy:
            entropy = entropy + (change * entropy_slope).sum(-1)
    return logprobs, entropy.index_select(0, rows) if with_entropy else None


def restricted(logits: Tensor, allowed: Mapping[int, Sequence[int]]) -> Tensor:
    """Returns `logits` in which each row of `allowed` gives all other tokens the probability 0."""
    cells = np.array([(row, token) for row, tokens in allowed.items() for token in tokens], dtype=np.int64)
    rows, tokens = to_device(cells, logits.device).T
    barred = torch.zeros_like(logits, dtype=torch.bool).index_fill_(0, rows, True)
    barred[rows, tokens] = False
    return logits.masked_fill(barred, NEVER)


def choice_logprobs(
    hidden: Tensor, head: Head, temperatures: Tensor, allowed: Sequence[Sequence[int]], targets: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Returns the log-probs of `targets` among the `allowed` tokens of each state, and the entropies."""
    tokens = sorted(set().union(*allowed))
    column = {token: number for number, token in enumerate(tokens)}
    chosen, columns = (
        to_device(np.array(own, dtype=np.int64), hidden.device)
        for own in (tokens, [column[t] for t in targets])
    )
    bias = None if head.bias is None else head.bias[chosen]
    logits = (
        head._replace(weight=head.weight[chosen], bias=bias).logits(hidden, linear) / temperatures[:, None]
    )
    by_row = {row: [column[token] for token in own] for row, own in enumerate(allowed)}
    logprobs = restricted(logits, by_row).log_softmax(-1)
    return logprobs.gather(1, columns[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


def _trained_head(head: Head, hidden: Tensor, temperatures: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    logprobs = (head.logits(hidden) / temperatures[:, None]).log_softmax(-1)
    return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)
