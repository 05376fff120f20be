"""A forfeit is counted wherever it happens, and is never the cheaper way to lose."""

import pytest
from scripted import play

from marl_llm import make_env
from marl_llm.env.registry import open_environment


def junk_play(**args):
    pytest.importorskip("textarena")
    environment = open_environment("textarena", args)
    (episode,) = play(environment, lambda prompt, place: "junk", name="grpo", group_size=1, context=100_000)
    return episode.trajectories[0]


def test_a_forfeit_counts_though_the_game_goes_on():
    assert junk_play(game="LiarsDice-v0", players=3).forfeits == {"player_0", "player_1"}


@pytest.mark.parametrize("game", ["Countdown-v0", "Cryptarithm-v0", "Slitherlink-v0", "ThreeCardMonte-v0"])
def test_a_game_that_swaps_reason_and_reward_pays_for_an_invalid_move(game):
    trajectory = junk_play(game=game)
    assert (trajectory.ending, trajectory.success, trajectory.forfeits) == ("terminated", False, {"player_0"})


def test_the_bandit_pays_most_for_its_best_button():
    pytest.importorskip("textarena")
    paid = {}
    for button in "red", "blue", "green", "yellow", "purple":
        env = make_env("textarena", game="Bandit-v0")
        env.reset(seed=1)
        chance = env._game.state.game_state["ground_truth"][button]
        while not env.terminations["player_0"]:
            env.step(f"[{button}]")
        paid[chance] = env.rewards["player_0"]
    assert [paid[chance] for chance in sorted(paid)] == sorted(paid.values()) and paid[max(paid)] == 1


@pytest.mark.parametrize("game", ["leduc_holdem", "texas_holdem", "texas_holdem_no_limit"])
def test_junk_in_poker_costs_what_folding_does(game):
    pytest.importorskip("rlcard")

    def rewards(last):
        env = make_env("classic", game=game)
        env.reset(seed=1)
        for _ in range(2):
            choices = env.observe(env.agent_selection)["choices"]
            env.step(next(move for move in ("raise", "pot", "call") if move in choices))
        agent = env.agent_selection
        env.step(last)
        return env.rewards[agent], env.infos[agent].get("forfeit", False)

    folded, _ = rewards("fold")
    assert folded < -1 and rewards("Let me think.") == (folded, True)


def test_junk_in_rock_paper_scissors_loses_every_round_that_is_left():
    pytest.importorskip("pygame")
    env = make_env("classic", game="rps", options={"max_cycles": 5})
    for_one_round = "rock", "rock"
    env.reset(seed=0)
    for move in *for_one_round, "junk":
        env.step(move)
    assert env.rewards == {"player_0": -4, "player_1": 4}
