"""Losses as plain functions. They see sampled tokens only, never prompts, padding or tool output.

A function of your own, named in `algorithm.loss`, has the signature of `clipped_loss`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from marl_llm.config.algorithm import RENAMED_RATIOS, AlgorithmSettings
from marl_llm.errors import InputError
from marl_llm.utils.importing import import_callable

_MAX_LOG_RATIO = 20.0  # exp overflows before the ratio is clipped


@dataclass(frozen=True)
class Tokens:
    """A loss function's input: the sampled tokens of some whole replies, concatenated.

    Attributes:
        logprobs: `[tokens]`, under the policy being trained. It carries the gradient.
        old_logprobs: `[tokens]`, under the policy as it was before this step.
        advantages: `[tokens]`.
        reply: `[tokens]`, the number of each token's reply, from 0.
        words: `[replies]`, each reply's count of whitespace-separated words, at least 1.
    """

    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    reply: Tensor
    words: Tensor

    def sum_by_reply(self, values: Tensor) -> Tensor:
        """Adds up a value per token into a value per reply.

        Args:
            values: `[tokens]`.

        Returns:
            `[replies]`. Index it with `reply` to give each token its reply's sum.
        """
        return values.new_zeros(len(self.words)).index_add(0, self.reply, values)


Loss = Callable[[Tokens, AlgorithmSettings], Tensor]  # one value per token; the learner averages them


def log_ratio(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    """Returns each token's log probability ratio: its own, or its reply's, as `settings.ratio` says."""
    change = tokens.logprobs - tokens.old_logprobs
    ratio = settings.ratio or "per_token"
    if ratio != "per_token":
        lengths = tokens.sum_by_reply(torch.ones_like(change))
        divisors = {"sequence_mean": lengths, "sequence_word_mean": tokens.words}
        divisor = divisors.get(RENAMED_RATIOS.get(ratio, ratio), 1)
        change = (tokens.sum_by_reply(change) / divisor).index_select(0, tokens.reply)
    return change.clamp(max=_MAX_LOG_RATIO)


def clipped_loss(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    """PPO's clipped surrogate loss, and the default.

    Args:
        tokens: one micro-batch, so a loss must take no statistics across replies.
        settings: the `algorithm` section, with the algorithm's defaults filled in. Its `ratio` is spelled
            `per_token`, `sum`, `token` or `word`, for `per_token`, `sequence_sum`, `sequence_mean` and
            `sequence_word_mean`.

    Returns:
        `[tokens]`. The learner applies importance weights, adds the KL and entropy terms, and averages.
    """
    ratio = log_ratio(tokens, settings).exp()
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    return -torch.minimum(ratio * tokens.advantages, clipped * tokens.advantages)


def cispo_loss(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    """CISPO's loss: REINFORCE with the clipped ratio as a weight, so that every token keeps a gradient.

    Args:
        tokens: one micro-batch.
        settings: gives the ratio and the clip range.
    """
    weight = log_ratio(tokens, settings).exp().clamp(1 - settings.clip_low, 1 + settings.clip_high)
    return -weight.detach() * tokens.advantages * tokens.logprobs


LOSSES: dict[str, Loss] = {"clipped": clipped_loss, "cispo": cispo_loss}  # each is 0 without an advantage


def choose_loss(settings: AlgorithmSettings) -> Loss:
    """Returns the built-in or user's function that `settings.loss` names."""
    name = settings.loss or "clipped"
    if name not in LOSSES and ":" not in name:
        raise InputError(f"algorithm.loss: give {', '.join(LOSSES)} or file.py:function, not '{name}'.")
    return LOSSES.get(name) or import_callable(name, "algorithm.loss")


def is_clipped(tokens: Tokens, settings: AlgorithmSettings) -> Tensor:
    """Returns, for each token, whether the clip acts on it."""
    ratio = log_ratio(tokens, settings).exp()
    above, below = ratio > 1 + settings.clip_high, ratio < 1 - settings.clip_low
    if settings.loss == "cispo":
        return (above | below) & (tokens.advantages != 0)
    return (above & (tokens.advantages > 0)) | (below & (tokens.advantages < 0))


def importance_weights(old_logprobs: Tensor, sampled_logprobs: Tensor, cap: float) -> Tensor:
    """Returns truncated importance weights, which correct for a sampler that is not quite the policy."""
    return (old_logprobs - sampled_logprobs).exp().clamp(max=cap)


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """Returns the k3 estimate of KL(sampled || other) from `log other - log sampled`; never negative."""
    bounded = log_ratio.clamp(max=_MAX_LOG_RATIO)
    return bounded.expm1() - bounded


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """PPO's clipped value loss, with a Huber loss in place of the square."""

    def huber(predicted: Tensor) -> Tensor:
        return torch.nn.functional.huber_loss(predicted, returns, reduction="none", delta=10.0)

    return torch.maximum(huber(values), huber(old_values + (values - old_values).clamp(-clip, clip)))
