import pytest
import trueskill
from finished_runs import adapters, timeless
from servers import chat_server

from marl_llm import InputError, evaluate, train
from marl_llm.recipes.self_play import match_qualities, rating_system

RATINGS = rating_system()


@pytest.fixture
def game(quick):
    quick["env"]["id"] = "toy_games:FirstMove"
    quick["train"] |= {"steps": 5, "episodes_per_step": 6}
    return quick | {"algorithm": {"name": "grpo", "group_size": 2}}


def test_ratings_have_the_published_settings():
    winner, loser = trueskill.rate_1vs1(RATINGS.create_rating(), RATINGS.create_rating(), env=RATINGS)
    assert (winner.mu, loser.mu, winner.sigma) == pytest.approx((29.424, 20.576, 7.152), abs=1e-3)
    player, *others = (RATINGS.create_rating(25 + away, 2) for away in (0, 0, 5, 10))
    qualities = match_qualities(player, others)
    assert [each / sum(qualities) for each in qualities] == pytest.approx([0.4955, 0.3625, 0.142], abs=1e-3)


@pytest.mark.parametrize("name", ["grpo", pytest.param("spiral", marks=pytest.mark.slow)])
def test_a_run_against_its_past_resumes_exactly(game, tmp_path, name):
    pool = {"opponents": {"past": 3, "current": 1}, "every": 1, "keep": 2, "draw": "matched"}
    settings = {"recipes.self_play": pool, "algorithm.name": name}
    whole = train(game, settings, out=tmp_path / "whole")
    train(game, settings | {"train.steps": 3}, out=tmp_path / "parts")
    parts = train(game, settings, out=tmp_path / "parts", resume=True)
    assert adapters(parts) == adapters(whole) and timeless(parts).equals(timeless(whole))
    rows = whole.rollouts(step=5)
    past = rows[rows["policy"].str.startswith("past")]
    assert set(past["policy_version"]) == {3, 4} and set(past["role"]) == {"x", "o"}
    assert sorted(path.name for path in (whole.path / "adapters").iterdir()) == ["o", "x"]


def test_each_kind_of_opponent_takes_either_seat(game, tmp_path):
    other = train(game, {"train.steps": 1}, out=tmp_path / "other")
    with chat_server(lambda request: "0") as (url, _):
        others = {
            "rival": {"start_from": str(other.path)},
            "served": {"endpoint": {"url": url, "model": "m"}},
        }
        pool = {"opponents": dict.fromkeys(["base", "scripted", "random", *others], 1), "others": others}
        settings = {"recipes.self_play": pool, "train.steps": 1, "train.episodes_per_step": 50}
        run = train(game, settings, out=tmp_path / "run")
    rows = run.rollouts()
    learning = rows[rows["policy"].isin(["x", "o"])].groupby("episode")["role"].unique()
    assert [list(roles) for roles in learning] == [["x"], ["o"]] * 25
    assert len(set(zip(rows["policy"], rows["role"], strict=True))) == 2 * 6
    assert set(rows[rows["policy"] == ":scripted"]["reply"]) == {"1"}
    (metrics,) = run.metrics.to_dict("records")
    assert metrics["self_play/scripted/reward"] < 0 == metrics["self_play/scripted/win_rate"]
    assert metrics["self_play/served/reward"] == metrics["self_play/served/win_rate"] > 0
    assert set(evaluate(run)["roles"]) == {"x", "o"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipes.self_play.opponents": {"nobody": 1}}, "'nobody' is none of"),
        ({"recipes.self_play": True, "policies": {"x": "x", "o": "frozen"}}, "two agents must be trained"),
        ({"recipes.self_play.opponents": {"scripted": 1}, "env.id": "toy_games:Chain"}, "no scripted_reply"),
    ],
)
def test_a_pool_that_cannot_play_is_refused(game, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train(game, settings, out=tmp_path)
