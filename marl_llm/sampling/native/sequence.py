"""A reply while it is being sampled."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from marl_llm.model.backbone import Adapter
from marl_llm.policies.model_info import ModelInfo
from marl_llm.types import Completion, Request, StopReason

_UNIFORMS_AT_ONCE = 32


@dataclass(frozen=True, eq=False)
class Version:
    """One published state of a policy. Cached keys and values belong to exactly one of these."""

    policy: str
    number: int
    adapter: Adapter
    whole: Mapping[str, Tensor] = field(default_factory=dict)  # of a policy that trains all its weights


@dataclass(eq=False)
class SequenceState:
    """One reply in progress: its tokens so far and its random stream."""

    request: Request
    version: Version
    seed: int
    model: ModelInfo
    token_ids: list[int] = field(init=False)
    logprobs: list[float] = field(init=False)
    stop_reason: StopReason | None = field(init=False)
    abandoned: bool = False  # nobody waits for it, so its next token is its last

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.seed)  # its own stream, whatever batch it is in
        self._uniforms: list[float] = []
        self.restart()

    def restart(self) -> None:
        """Forgets the tokens so far, so that the same reply is sampled again."""
        self.token_ids, self.logprobs = [], []
        self.stop_reason = None

    def uniform(self, ahead: int = 0) -> float:
        """Returns the number at which its next token is drawn, or the token so many `ahead` of that."""
        place = len(self.token_ids) + ahead
        while place >= len(self._uniforms):
            self._uniforms += self._random.random(_UNIFORMS_AT_ONCE).tolist()
        return self._uniforms[place]

    def append(self, token: int, logprob: float) -> None:
        """Adds a sampled `token` with its `logprob`, and sets `stop_reason` if the reply ends there."""
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if token in self.model.eos_ids and not self.request.ignore_eos:
            self.stop_reason = "eos"
        elif self.request.stop and self._reached_stop_string():
            self.stop_reason = "stop"
        elif self.abandoned or len(self.token_ids) >= self.request.max_new_tokens:
            self.stop_reason = "length"

    def completion(self) -> Completion:
        assert self.stop_reason is not None
        return self.model.completion(
            self.request, self.token_ids, self.logprobs, self.stop_reason, self.version.number
        )

    def _reached_stop_string(self) -> bool:
        # Decoding is slow, and most tokens cannot be the end of any stop string.
        text = " " + self.model.token_text(self.token_ids[-1])
        if "\N{REPLACEMENT CHARACTER}" not in text and not any(
            stop[-1:] in text for stop in self.request.stop
        ):
            return False
        # A token is at least a byte. One more, since some tokenizers drop the first token's space.
        window = max(len(stop.encode()) for stop in self.request.stop) + 1
        tail = self.model.tokenizer.decode(self.token_ids[-window:], clean_up_tokenization_spaces=False)
        return any(stop in tail for stop in self.request.stop)
