"""An evaluation's figures, against values worked out by hand or by enumeration."""

from itertools import combinations
from statistics import fmean

import pytest

from marl_llm.monitoring.metrics import summarize, wilson_interval
from marl_llm.types import Episode, Reward, Trajectory

SOLO = {"a": "a"}


def episode(success=False, answer=None, ending="terminated", **rewards):
    earned = {agent: Reward(value) for agent, value in rewards.items()}
    return Episode(0, "test", [], [Trajectory([], ending, bool(success), {}, earned, answer=answer)])


def test_pass_at_k_is_the_mean_over_every_choice_of_k_plays():
    problems = [(1, 0, 0, 0), (0, 0, 0, 0), (1, 1, 0, 1)]
    result = summarize([episode(won) for plays in problems for won in plays], 4, SOLO)
    for k in (1, 4):
        enumerated = fmean(any(some) for plays in problems for some in combinations(plays, k))
        assert result["pass_at"][str(k)] == pytest.approx(enumerated)
    assert result["success_rate"] == pytest.approx(1 / 3)
    assert (result["episodes"], result["problems_scored"]) == (12, 3)
    assert result["ci95"] == pytest.approx(wilson_interval(1, 3))  # three trials, not twelve
    assert "majority_success_rate" not in result


def test_plays_that_were_not_scored_change_no_problems_weight():
    lost = Episode(0, "test", [], [], failure="It broke.")
    result = summarize([episode(1), lost, episode(0), episode(0), episode(ending="unscored"), lost], 2, SOLO)
    assert result["pass_at"] == {"1": 0.5, "2": 0.5}
    assert (result["problems_scored"], result["failures"]) == (2, 2)


@pytest.mark.parametrize(
    ("answers", "expected"),
    [("7755", 0.5), ("7756", 1.0), ("7555", 0.0), ("7356", 0.25), ("7---", 1.0), ("5---", 0.0)],
)
def test_the_majority_is_right_if_it_says_7(answers, expected):
    plays = [episode(answer == "7", None if answer == "-" else answer) for answer in answers]
    assert summarize(plays, 4, SOLO)["majority_success_rate"] == expected


def test_a_role_wins_only_above_every_other():
    returns = [(1, -1, 0), (1, 1, 0), (0, 0, 0), (-1, 2, 0)]
    plays = [episode(x=x, o=o, z=z) for x, o, z in returns]
    assert summarize(plays, 1, {"x": "x", "o": "o", "z": "z"})["roles"] == {
        "x": {"reward": 0.25, "win_rate": 0.25, "draw_rate": 0.5, "forfeit_rate": 0},
        "o": {"reward": 0.5, "win_rate": 0.25, "draw_rate": 0.5, "forfeit_rate": 0},
        "z": {"reward": 0.0, "win_rate": 0.0, "draw_rate": 0.25, "forfeit_rate": 0},
    }


def test_a_local_reward_decides_no_game():
    rewards = {"x": Reward(0.1 + 0.2, local=1.0), "o": Reward(0.3)}
    drawn = Episode(0, "test", [], [Trajectory([], "terminated", False, {}, rewards)])
    roles = summarize([drawn], 1, {"x": "x", "o": "o"}, game=True)["roles"]
    assert [(role["win_rate"], role["draw_rate"]) for role in roles.values()] == [(0, 1), (0, 1)]
    assert "win_rate" not in summarize([drawn], 1, {"x": "x", "o": "o"})["roles"]["x"]


def test_roles_that_share_their_reward_have_no_win_rate():
    plays = [episode(lead=reward, w1=reward, w2=reward) for reward in (1, 0)]
    roles = summarize(plays, 1, {"lead": "lead", "w1": "worker", "w2": "worker"})["roles"]
    assert roles == {"lead": {"reward": 0.5}, "worker": {"reward": 0.5}}


def test_wilson_interval():
    assert wilson_interval(8, 10) == pytest.approx([0.4902, 0.9433], abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx([0, 0.1611], abs=1e-4)
