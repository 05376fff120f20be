"""A reply while it is being written, and the draw of its next token. Both torch engines use them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from marl_llm.errors import TrainingError
from marl_llm.model.backbone import Adapter, Backbone
from marl_llm.types import Completion, Request, StopReason


@dataclass(frozen=True, eq=False)
class Version:
    """One published state of a policy. Cached keys and values belong to exactly one of these."""

    policy: str
    number: int
    adapter: Adapter


@dataclass(eq=False)
class Reply:
    request: Request
    version: Version
    seed: int
    backbone: Backbone
    token_ids: list[int] = field(init=False)
    logprobs: list[float] = field(init=False)
    stop_reason: StopReason | None = field(init=False)

    def __post_init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.token_ids, self.logprobs, self.stop_reason = [], [], None
        self.random = np.random.default_rng(self.seed)  # its own stream, whatever batch it is in

    def append(self, token: int, logprob: float) -> None:
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if token in self.backbone.eos_ids and not self.request.ignore_eos:
            self.stop_reason = "eos"
        elif self.request.stop and self._reached_stop_string():
            self.stop_reason = "stop"
        elif len(self.token_ids) >= self.request.max_new_tokens:
            self.stop_reason = "length"

    def completion(self) -> Completion:
        """The ids keep the stop token or string, so that stopping is trained; the text does not."""
        assert self.stop_reason is not None
        text = self._decode(
            self.token_ids[:-1] if self.stop_reason == "eos" else self.token_ids, special=False
        )
        end = min((text.find(stop) for stop in self.request.stop if stop in text), default=None)
        return Completion(
            tuple(self.token_ids), tuple(self.logprobs), text[:end], self.stop_reason, self.version.number
        )

    def _reached_stop_string(self) -> bool:
        # A token is at least a byte. One more, since some tokenizers drop the first token's space.
        window = max(len(stop.encode()) for stop in self.request.stop) + 1
        tail = self._decode(self.token_ids[-window:], special=True)
        return any(stop in tail for stop in self.request.stop)

    def _decode(self, ids: list[int], special: bool) -> str:
        return self.backbone.info.tokenizer.decode(
            ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )


def draw_tokens(logits: Tensor, replies: Sequence[Reply]) -> None:
    """Appends a token to each reply from its row of `logits`, by inverting the cumulative distribution."""
    temperatures = torch.tensor(
        [[float(reply.request.temperature)] for reply in replies], device=logits.device
    )
    greedy = temperatures == 0
    logprobs = (logits.float() / temperatures.masked_fill(greedy, 1.0)).log_softmax(-1)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    if not cumulative[:, -1].isfinite().all():
        raise TrainingError(
            "The model's logits are not finite. Lower train.lr, raise the temperature, or use model.dtype=float32."
        )
    uniform = cumulative.new_tensor([[reply.random.random()] for reply in replies])
    tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    if any(reply.request.temperature == 0 for reply in replies):
        tokens = torch.where(greedy, logprobs.argmax(-1, keepdim=True), tokens)
    chosen = logprobs.gather(1, tokens)
    for reply, token, logprob in zip(replies, tokens[:, 0].tolist(), chosen[:, 0].tolist(), strict=True):
        reply.append(token, logprob)
