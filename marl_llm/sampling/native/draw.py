"""Draws each reply's next token from its row of logits, on the device and with no sync."""

import functools
import logging
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from marl_llm.errors import TrainingError
from marl_llm.model.hardware import triton_kernels
from marl_llm.model.head import restricted
from marl_llm.model.tensors import to_device
from marl_llm.sampling.native.sampler import SequenceState, allowed_in
from marl_llm.types import Request, SamplingParams

log = logging.getLogger("marl_llm")
# A draw picks a block of tokens and then one in it, so no running sum spans the vocabulary.
_BLOCK = 128
_BELOW_ONE = 1 - 2**-23
_TINY = 1e-20  # a lower temperature or top-p draws the same tokens, but overflows float32
_HUGE = 1e20  # and so does a higher temperature


class TokenDraw:
    """One token for each reply: where the cumulative distribution meets the reply's random number.

    Each of `rows` holds the replies that share a row of logits, and with it their other settings.
    `ahead` says for each row how many tokens are being drawn and not yet appended. If tokens are
    `listed`, the logits are of those alone.
    """

    def __init__(
        self,
        rows: Sequence[Sequence[SequenceState]],
        ahead: Sequence[int] | None = None,
        listed: Sequence[int] = (),
    ) -> None:
        self._rows = rows
        self._listed = listed
        requests = [row[0].request for row in rows]
        draws = [
            (number, reply.uniform(ahead[number] if ahead else 0))
            for number, row in enumerate(rows)
            for reply in row
        ]
        settings = [_settings(request.params) for request in requests]
        self.inputs = np.array(settings, dtype=np.float32), np.array(draws, dtype=np.float32)
        # These decide which operations run. All else reaches them through `inputs`.
        self._greedy = any(not request.params.temperature for request in requests)
        self._truncated = any(request.params.filters for request in requests)
        allowed = [allowed_in(row) for row in rows]
        if listed:
            column = {token: number for number, token in enumerate(listed)}
            allowed = [tuple(column[token] for token in tokens) for tokens in allowed]
        self._allowed = allowed if any(allowed) else []

    def __call__(self, logits: Tensor, settings: Tensor, draws: Tensor) -> Tensor:
        """Returns the tokens and their log-probs: [2, replies]. Pass `inputs` after `logits`."""
        kernel = _draw_kernel(logits.device)
        if kernel and not (self._allowed or self._truncated):
            return kernel(logits, settings, draws)
        temperature, top_p, top_k = settings.T[:, :, None]
        logits = logits / temperature.masked_fill(temperature == 0, 1)
        if self._allowed:
            logits = restricted(logits, self._allowed)
        if self._truncated:
            logits = _truncated(logits, top_k, top_p)
        drawn = _draw(logits, draws, temperature[:, 0] == 0 if self._greedy else None)
        if self._listed:
            tokens = to_device(np.array(self._listed, dtype=np.float32), logits.device)
            drawn[0] = tokens[drawn[0].long()]
        return drawn

    def append_from(self, logits: Tensor) -> None:
        """Draws from `logits`, waits for the tokens, and adds each to its reply."""
        drawn = self(logits, *(to_device(array, logits.device) for array in self.inputs))
        append_drawn([reply for row in self._rows for reply in row], drawn.cpu().numpy())


def listed_tokens(requests: Sequence[Request]) -> list[int]:
    """Returns the tokens that `requests` allow, if each lists some. Other logits are not needed."""
    if not all(request.allowed for request in requests):
        return []
    return sorted({token for request in requests for token in request.allowed})


def append_drawn(replies: Sequence[SequenceState], drawn: np.ndarray) -> None:
    """Adds to each of `replies` its token and log-prob in `drawn`, [2, replies]."""
    tokens, logprobs = drawn.tolist()
    if not math.isfinite(sum(logprobs)):
        raise TrainingError(
            "The model's logits are not finite. Start a new run with a lower train.lr or model.dtype=float32."
        )
    for reply, token, logprob in zip(replies, tokens, logprobs, strict=True):
        reply.append(int(token), logprob)


def _settings(params: SamplingParams) -> tuple[float, float, float]:
    temperature = min(max(params.temperature, _TINY), _HUGE) if params.temperature else 0
    return temperature, max(params.top_p, _TINY), min(params.top_k or _HUGE, _HUGE)


def _draw(logits: Tensor, draws: Tensor, is_greedy: Tensor | None) -> Tensor:
    """Draws from the softmax of `logits`. A row that `is_greedy` takes its likeliest token."""
    rows, uniform = draws[:, 0].long(), draws[:, 1:]
    probs = logits.softmax(-1)
    if short := -probs.shape[1] % _BLOCK:
        probs = pad(probs, (0, short))
    blocks = probs.unflatten(1, (-1, _BLOCK))
    block, uniform = _invert(blocks.sum(-1)[rows], uniform)
    tokens = _BLOCK * block + _invert(blocks[rows, block], uniform)[0]
    if is_greedy is not None:
        tokens = torch.where(is_greedy[rows], logits.argmax(-1)[rows], tokens)
    logprobs = probs[rows, tokens].log()
    # Even NaN logits must give a real token, since the next step may read it before we see them.
    return torch.stack([tokens.clamp(max=logits.shape[1] - 1).float(), logprobs])


@functools.cache
def _draw_kernel(device: torch.device) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
    """Triton's draw, if it runs on `device` and picks the tokens that `_draw` picks."""
    if not triton_kernels(device):
        return None
    logits = torch.full((1, 5000), -50.0, device=device)
    logits[0, [7, 2100, 2101, 4999]] = 0.0
    draws = torch.tensor([[0, 0.1], [0, 0.3], [0, 0.6], [0, 0.9]], device=device)
    try:
        from marl_llm.sampling.native.draw_kernel import draw_tokens

        drawn = draw_tokens(logits, torch.ones(1, 3, device=device), draws)
        torch.testing.assert_close(drawn, _draw(logits, draws, None))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.warning("Triton cannot draw tokens here, so sampling is slower: %.200s", error)
        return None
    return draw_tokens


def _invert(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The entry of each row that `uniform` falls in, and how far into that entry, from 0 to 1."""
    cumulative = weights.cumsum(-1)
    target = uniform.clamp(0, _BELOW_ONE) * cumulative[:, -1:]
    entry = torch.searchsorted(cumulative, target, right=True).clamp_(max=weights.shape[1] - 1)
    return entry[:, 0], 1 - (cumulative.gather(1, entry) - target) / weights.gather(1, entry)


def _truncated(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Keeps each row's `top_k` likeliest tokens, and of those the fewest that hold `top_p`."""
    ordered, order = logits.sort(dim=-1, descending=True, stable=True)
    ranks = torch.arange(logits.shape[1], device=logits.device)
    ordered = ordered.masked_fill(ranks >= top_k, -math.inf)
    probs = ordered.softmax(-1)
    mass_before = probs.cumsum(-1) - probs
    ordered = ordered.masked_fill((mass_before >= top_p) & (top_p < 1), -math.inf)
    return logits.scatter(-1, order, ordered)
