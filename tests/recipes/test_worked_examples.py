"""The figures that each recipe's formulas must give."""

import math
import random
from statistics import fmean

import numpy as np
import pytest
import torch

from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.config.schema import TrainSettings
from marl_llm.learning.losses import Tokens, clipped_loss
from marl_llm.learning.optimizer import Optimizer
from marl_llm.recipes import chain_of_agents, dots, l2t, progsearch, relift, sec, sparse, uft
from marl_llm.recipes.chain_of_agents import ChainSettings
from marl_llm.recipes.sec import SecSettings
from marl_llm.recipes.supervised import Said, Transcript


def near(expected):
    return pytest.approx(expected, abs=1e-4)


def test_chain_of_agents_filters():
    def copies(roles, success=True, calls=(), seed=0):
        transcript = Transcript(seed, success, tuple(Said(role, ("x",), calls) for role in roles))
        return chain_of_agents.copies(transcript, ChainSettings(reflection_roles=["r"]))

    assert [copies("aaar"), copies("aaaaar", success=False), copies("aaaar"), copies("aarar")] == [0, 0, 1, 2]
    assert copies("aaaar", calls=(("search", "same"),)) == 0
    assert fmean(copies("aaaaa", seed=seed) for seed in range(1000)) == pytest.approx(0.5, abs=0.05)


def test_uft():
    assert [uft.hint_probability(t, 300, 0.05, 0.95) for t in (0, 75, 150, 300, 301)] == near(
        [0.95, 0.8182, 0.5, 0.05, 0]
    )
    assert (uft.allowed_cuts(10, 5), uft.allowed_cuts(2, 5)) == ([0, 2, 4, 6, 8, 10], [0, 1, 2])
    rng = random.Random(0)
    drawn = [uft.draw_cut(rng, range(6), 0.5) for _ in range(20_000)]
    assert (fmean(drawn), drawn.count(0) / len(drawn)) == pytest.approx((2.5, 1 / 32), rel=0.1)


def test_relift():
    assert relift.take_batch([], [1], 2) == ([], [1])
    assert relift.take_batch([1], [3, 4], 2) == ([3, 4], [1])


def test_sec():
    papers = SecSettings(keep_absent=False)
    values = sec.updated([0, 0], {0: 0, 1: 1}, papers)
    assert (values, sec.probabilities(values, 1)) == ([0, 0.5], near([0.3775, 0.6225]))
    assert (sec.updated(values, {0: 0}, papers), sec.updated(values, {0: 0}, SecSettings())) == (
        [0, 0.25],
        [0, 0.5],
    )
    assert sec.probabilities([900, 900], 0.01) == [0.5, 0.5]


def test_dots():
    assert dots.predicted_difficulty(np.array([[math.log(3), 0]]), [1, 0]) == near([0.75])
    assert np.exp(dots.log_chances(np.array([0.5, 0.25, 1.0]), 0.5, 0.25)) == near([0.6652, 0.2447, 0.0900])
    one = torch.ones(1)
    replayed = Tokens((0.3 * one).log(), (0.2 * one).log(), one, torch.zeros(1).long(), one)
    assert -clipped_loss(replayed, AlgorithmSettings()).item() == near(1.2)


def test_l2t():
    chances = [0.1, 0.4, 0.3, 0.8]
    rewards = l2t.step_rewards(chances, 1, 0.8)
    assert (rewards, sum(rewards)) == (near([0.5733, 0.2533, 0.7333]), near(1.56))
    assert l2t.shared_out(0.6, [1, 2, 3]) == near([0.1, 0.2, 0.3])
    assert l2t.token_advantages([[0.1, 0.2, 0.3], [-0.1]], True) == [
        near([0.3536, 0.7071, 1.0607]),
        near(-0.7071),
    ]


def test_l2t_prefers_the_shorter_of_equal_replies_and_a_long_right_one_to_both():
    short, long, right = [0.0] * 10, [0.0] * 30, [1 / 50] * 50
    assert l2t.token_advantages([short, long], False, token_cost=0.01) == near([0.005, -0.005])
    first, second, third = l2t.token_advantages([short, long, right], False, token_cost=0.0008)
    assert second < first < min(third)


def test_l2t_does_not_divide_by_gains_that_cancel():
    assert l2t.token_advantages([[0.4, -0.399], [0.0, 0.0]], True) == pytest.approx([0.707, -0.707], abs=0.01)


def test_progsearch():
    def search(solves):
        asked = []
        found = progsearch.harden(
            [7], 5, lambda seeds: asked.extend(seeds) or [solves(s % 5 + 1) for s in seeds]
        )
        return [seed % 5 + 1 for seed in found], len(asked)

    assert search(lambda paths: paths <= 2) == ([3], 3)
    assert search(lambda paths: True) == ([], 5)
    assert search(lambda paths: None) == ([], 1)


def test_sparse():
    assert sparse.changed(torch.tensor([0, 5e-6, 2e-5, -0.1]), 1e-5).tolist() == [False, False, True, True]
    first, second = ({"w": torch.tensor([n in own for n in range(6)])} for own in ({1, 2}, {2, 3, 4}))
    assert sparse.overlap(first, second) == {"overlap": 0.5, "chance": 0.5}
    assert sparse.overlap(second, first)["overlap"] == near(0.3333)


def test_a_masked_update_is_adamw_inside_the_mask_and_nothing_outside():
    start, mask = torch.tensor([1.0, -2.0, 3.0]), torch.tensor([True, False, True])
    ours, theirs = start.clone().requires_grad_(), start.clone().requires_grad_()
    optimizer = Optimizer({"w": ours}, TrainSettings(weight_decay=0.1, max_grad_norm=99), {"w": mask})
    adamw = torch.optim.AdamW([theirs], lr=0.1, weight_decay=0.1)
    for _ in range(3):
        (ours**3 + theirs**3).sum().backward()
        optimizer.clip()
        optimizer.step(0.1)
        adamw.step()
        adamw.zero_grad()
    assert ours[1] == start[1] and ours[mask].tolist() == near(theirs[mask].tolist())
