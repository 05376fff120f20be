"""Cross-play, and what each role contributes."""

import json
from itertools import combinations

import numpy as np
import pytest
from matplotlib.image import imread

from marl_llm import InputError, contributions, crossplay, evaluate, train
from marl_llm.teams.lineups import shapley


@pytest.mark.slow
def test_crossplay_of_a_zero_sum_game(quick, tmp_path, command):
    settings = {"env.id": "toy_games:FirstMove", "train.steps": 8, "train.checkpoint_every": 4}
    run = train(quick, settings | {"train.keep_checkpoints": 2}, out=tmp_path / "run")
    players = [str(run.path), f"{run.path}@4", "scripted", "random"]
    plot = tmp_path / "map.png"
    code, out, _ = command("crossplay", *players, "eval.episodes=60", "--json", "--plot", plot)
    result = json.loads(out)
    assert code == 0 and result["players"] == players and imread(plot).ndim == 3
    reward, wins, draws = (np.array(result[key]) for key in ("reward", "win_rate", "draw_rate"))
    assert reward == pytest.approx(-reward.T) and wins + wins.T + draws == pytest.approx(1)
    assert draws[0, 2] == 1 and reward[2, 3] == pytest.approx(0.5, abs=0.12)
    low, high = result["ci95"][2][3]
    assert 0.3 < low < reward[2, 3] < high < 0.7 and result["episodes"][2][3] == 120
    assert "scripted" in command("crossplay", run.path, "scripted")[1]
    with pytest.raises(InputError, match="needs a run"):
        crossplay(["base", "random"])


def test_shapley_values_of_a_planner_and_two_workers():
    roles = "planner", "left", "right"
    coalitions = [frozenset(some) for size in range(4) for some in combinations(roles, size)]
    values = {some: "planner" in some and len(some) > 1 for some in coalitions}
    assert [shapley(values, role) for role in roles] == pytest.approx([2 / 3, 1 / 6, 1 / 6])


@pytest.mark.slow
def test_contributions_share_out_what_training_added(quick, tmp_path, command):
    settings = {"env.id": "toy_games:Chain", "train.steps": 8, "eval.temperature": 1, "eval.episodes": 100}
    run = train(quick, settings, out=tmp_path)
    result = contributions(run)["success_rate"]
    trained, untrained = (result[key]["mean"] for key in ("trained", "untrained"))
    assert [trained, untrained] == [evaluate(run, base=base)["success_rate"] for base in (False, True)]
    shares = {role: own["shapley"]["mean"] for role, own in result["roles"].items()}
    assert sum(shares.values()) == pytest.approx(trained - untrained)
    assert max(shares, key=shares.get) == "planner" and result["roles"]["planner"]["removal"]["ci95"][0] > 0.2
    assert "Shapley" in command("contributions", tmp_path, "eval.episodes=2")[1]
