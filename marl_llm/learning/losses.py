"""Losses as plain functions. They see sampled tokens only, never prompts, padding or tool output.

They use only the tensors' own methods, so that choosing a loss does not import torch.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from marl_llm.algorithms import Loss
from marl_llm.config.algorithm import AlgorithmSettings

if TYPE_CHECKING:
    from torch import Tensor

_MAX_LOG_RATIO = 20.0  # exp would overflow before the ratio is clipped


@dataclass(frozen=True)
class Tokens:
    """A loss function's input: the sampled tokens of some whole replies, concatenated.

    Attributes:
        logprobs: `[tokens]`, under the policy being trained. It carries the gradient.
        old_logprobs: `[tokens]`, under the policy as it was before this step.
        advantages: `[tokens]`.
        reply: `[tokens]`, the number of each token's reply, from 0.
        words: `[replies]`, each reply's count of whitespace-separated words, at least 1.
        reply_ids: each reply's sampled token ids. `ids` has them as a tensor.
        roles: each reply's role.
    """

    logprobs: "Tensor"
    old_logprobs: "Tensor"
    advantages: "Tensor"
    reply: "Tensor"
    words: "Tensor"
    reply_ids: tuple[tuple[int, ...], ...] = ()
    roles: tuple[str, ...] = ()

    @property
    def ids(self) -> "Tensor":
        """`[tokens]`, the id of each token."""
        return self.reply.new_tensor([token for ids in self.reply_ids for token in ids])

    def of_role(self, role: str) -> "Tensor":
        """Returns `[tokens]`: whether each token is of a reply of that role.

        Args:
            role: its name. Roles that share a policy share its batches.
        """
        return self.reply.new_tensor([name == role for name in self.roles]).bool()[self.reply]

    def sum_by_reply(self, values: "Tensor") -> "Tensor":
        """Adds up a value per token into a value per reply.

        Args:
            values: `[tokens]`.

        Returns:
            `[replies]`. Index it with `reply` to give each token its reply's sum.
        """
        return values.new_zeros(len(self.words)).index_add(0, self.reply, values)


def log_ratio(tokens: Tokens, settings: AlgorithmSettings) -> "Tensor":
    """Returns each token's log probability ratio: its own or its reply's, by `settings.ratio`."""
    change = tokens.logprobs - tokens.old_logprobs
    if settings.ratio not in (None, "per_token"):
        by_reply = tokens.sum_by_reply(change)
        if settings.ratio == "sequence_mean":
            by_reply = by_reply / tokens.sum_by_reply(change.new_ones(change.shape))
        elif settings.ratio == "sequence_word_mean":
            by_reply = by_reply / tokens.words
        change = by_reply.index_select(0, tokens.reply)
    return change.clamp(max=_MAX_LOG_RATIO)


def clipped_loss(tokens: Tokens, settings: AlgorithmSettings) -> "Tensor":
    """PPO's clipped surrogate loss for each token, and the default."""
    ratio = log_ratio(tokens, settings).exp()
    clipped = ratio.clamp(*settings.ratio_bounds())
    return -(ratio * tokens.advantages).minimum(clipped * tokens.advantages)


def is_clipped(tokens: Tokens, settings: AlgorithmSettings) -> "Tensor":
    """Returns, for each token, whether the clip of `clipped_loss` takes its gradient away."""
    ratio = log_ratio(tokens, settings).exp()
    lowest, highest = settings.ratio_bounds()
    rose_too_far = (ratio > highest) & (tokens.advantages > 0)
    fell_too_far = (ratio < lowest) & (tokens.advantages < 0)
    return rose_too_far | fell_too_far


CLIPPED_LOSS = Loss(clipped_loss, is_clipped)


def importance_weights(old_logprobs: "Tensor", sampled_logprobs: "Tensor", cap: float) -> "Tensor":
    """Returns truncated importance weights, for a sampler that is not quite the policy."""
    return (old_logprobs - sampled_logprobs).exp().clamp(max=cap)


def kl_estimate(log_ratio: "Tensor") -> "Tensor":
    """Returns the k3 estimate of KL(sampled || other), from `log other - log sampled`."""
    bounded = log_ratio.clamp(max=_MAX_LOG_RATIO)
    return bounded.expm1() - bounded
