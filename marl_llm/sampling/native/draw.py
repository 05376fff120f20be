"""Draws each reply's next token from its row of logits, on the device and with no sync."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from marl_llm.errors import TrainingError
from marl_llm.model.head import restricted
from marl_llm.sampling.native.sequence import SequenceState

_BLOCK = 128  # tokens; a draw picks a block and then a token in it, so no sum runs over the whole vocabulary
_BELOW_ONE = 1 - 2**-23


class TokenDraw:
    """One token for each reply, by inverting the cumulative distribution at a number from its own stream.

    Args:
        rows: the replies that share each row of logits, and with it their other settings.
        shape: pads `inputs` to so many rows and replies.
    """

    def __init__(self, rows: Sequence[Sequence[SequenceState]], shape: tuple[int, int] | None = None) -> None:
        self.rows = rows
        requests = [row[0].request for row in rows]
        settings = [(each.temperature, each.top_p, each.top_k or math.inf) for each in requests]
        draws = [(number, reply.random.random()) for number, row in enumerate(rows) for reply in row]
        self.inputs = np.array(settings, dtype=np.float32), np.array(draws, dtype=np.float32)
        if shape:
            self.inputs = _padded(self.inputs[0], shape[0]), _padded(self.inputs[1], shape[1])
        # These decide which operations run. All else reaches them through `inputs`.
        self.greedy = any(not each.temperature for each in requests)
        self.truncated = any(each.top_k or each.top_p < 1 for each in requests)
        self._allowed = {row: each.allowed for row, each in enumerate(requests) if each.allowed}

    def __call__(self, logits: Tensor, settings: Tensor, draws: Tensor) -> Tensor:
        """Returns the tokens and their log-probs, [2, replies]. `settings` and `draws` are `inputs`."""
        temperature, top_p, top_k = settings.T[:, :, None]
        rows, uniform = draws[:, 0].long(), draws[:, 1:]
        logits = logits / temperature.masked_fill(temperature == 0, 1)
        if self._allowed:
            logits = restricted(logits, self._allowed)
        if self.truncated:
            logits = _truncated(logits, top_k, top_p)
        probs = logits.softmax(-1)
        if short := -probs.shape[1] % _BLOCK:
            probs = pad(probs, (0, short))
        blocks = probs.unflatten(1, (-1, _BLOCK))
        block, uniform = _invert(blocks.sum(-1)[rows], uniform)
        tokens = _BLOCK * block + _invert(blocks[rows, block], uniform)[0]
        if self.greedy:
            tokens = torch.where(temperature[rows, 0] == 0, logits.argmax(-1)[rows], tokens)
        return torch.stack([tokens.float(), probs[rows, tokens].log()])

    def append(self, drawn: Tensor) -> None:
        """Waits for what the call returned, and adds each token to its reply."""
        tokens, logprobs = drawn.tolist()
        if not math.isfinite(sum(logprobs)):
            raise TrainingError(
                "The model's logits are not finite. "
                "Start a new run with a lower train.lr or model.dtype=float32."
            )
        replies = (reply for row in self.rows for reply in row)
        for reply, token, logprob in zip(replies, tokens, logprobs, strict=False):
            reply.append(int(token), logprob)


def _padded(array: np.ndarray, rows: int) -> np.ndarray:
    return np.concatenate([array, array[:1].repeat(rows - len(array), 0)])


def _invert(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The entry of each row that `uniform` falls in, and how far into that entry, from 0 to 1."""
    cumulative = weights.cumsum(-1)
    target = uniform.clamp(0, _BELOW_ONE) * cumulative[:, -1:]
    entry = torch.searchsorted(cumulative, target, right=True).clamp_(max=weights.shape[1] - 1)
    return entry[:, 0], 1 - (cumulative.gather(1, entry) - target) / weights.gather(1, entry)


def _truncated(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Keeps each row's `top_k` likeliest tokens, and of those the fewest that hold `top_p`."""
    ordered, order = logits.sort(dim=-1, descending=True, stable=True)
    ordered = ordered.masked_fill(torch.arange(logits.shape[1], device=logits.device) >= top_k, -math.inf)
    probs = ordered.softmax(-1)
    ordered = ordered.masked_fill((probs.cumsum(-1) - probs >= top_p) & (top_p < 1), -math.inf)
    return logits.scatter(-1, order, ordered)
