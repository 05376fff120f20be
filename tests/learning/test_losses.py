import pytest
import torch

from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.config.schema import TrainSettings
from marl_llm.learning.critic import value_loss
from marl_llm.learning.losses import Tokens, clipped_loss, is_clipped, kl_estimate, log_ratio
from marl_llm.learning.optimizer import lr_factor
from marl_llm.methods import choose_algorithm


def one_reply(changes, advantages, words=1):
    logprobs = torch.tensor(changes, requires_grad=True)
    zeros = torch.zeros(len(changes))
    return Tokens(logprobs, zeros, torch.tensor(advantages), zeros.long(), torch.tensor([words]))


@pytest.mark.parametrize(("high", "first"), [(0.2, 1.2), (0.3, 1.3)])
def test_clipping(high, first):
    settings = AlgorithmSettings(clip_high=high)
    tokens = one_reply(torch.tensor([1.5, 0.5, 1.5, 0.5]).log().tolist(), [1.0, 1.0, -1.0, -1.0])
    losses = clipped_loss(tokens, settings)
    losses.sum().backward()
    assert (-losses).tolist() == pytest.approx([first, 0.5, -1.5, -0.8])
    assert tokens.logprobs.grad.tolist() == pytest.approx([0, -0.5, 1.5, 0])
    assert is_clipped(tokens, settings).tolist() == [True, False, False, True]


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [("sequence_sum", 1.3499), ("sequence_mean", 1.1052), ("sequence_word_mean", 1.1618)],
)
def test_one_ratio_per_reply(ratio, expected):
    tokens = one_reply([0.5, -0.3, 0.1], [1.0] * 3, words=2)
    settings = choose_algorithm(AlgorithmSettings(ratio=ratio)).settings
    assert settings.ratio == ratio  # as a user's loss gets it
    assert log_ratio(tokens, settings).exp().tolist() == pytest.approx([expected] * 3, abs=1e-4)


def test_kl_estimate():
    assert kl_estimate(torch.tensor([-0.5, 0.0])).tolist() == pytest.approx([0.1065, 0], abs=1e-4)


def test_huge_log_ratios_stay_finite():
    tokens = one_reply([100.0, 1e10, -100.0], [-1.0, 1.0, 1.0])
    total = (clipped_loss(tokens, AlgorithmSettings()) + kl_estimate(-tokens.logprobs)).sum()
    total.backward()
    assert total.isfinite() and tokens.logprobs.grad.isfinite().all()


def test_value_loss():
    values, old, returns = torch.tensor([[0.9, 0, 0], [0.4, 0, 0], [1, 12, -12]])
    assert value_loss(values, old, returns, clip=0.2).tolist() == pytest.approx([0.08, 70, 70])


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_schedules(schedule, expected):
    settings = TrainSettings(steps=6, warmup_steps=2, schedule=schedule)
    assert [lr_factor(settings, step) for step in range(1, 7)] == pytest.approx([0.5, 1, *expected], abs=1e-4)
