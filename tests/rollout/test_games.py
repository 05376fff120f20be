"""Credit and outcomes where interests are opposed, and what long episodes cost."""

from collections import Counter

import pytest
from scripted import ScriptedSampler, by_trajectory, in_order, play, rollout
from toy_envs import Told
from toy_games import FirstMove, Long

from marl_llm import InputError, TextEnv, Transition, evaluate, load_config, load_team, train
from marl_llm.algorithms import EpisodeShape
from marl_llm.methods import ALGORITHMS, choose_algorithm
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.steps import adapters_at
from marl_llm.training.preflight import preflight
from marl_llm.utils.aio import run_sync

GAME = {"env.id": "toy_games:FirstMove"}


class FreeFirstMove(FirstMove):
    def choices(self, state, agent):
        return None


def test_a_payoff_reaches_its_agents_first_move():
    script = lambda prompt, place: str(place % 2 * ("first" in prompt))  # noqa: E731
    (episode,) = play(FreeFirstMove(), script, group_size=2, game=True)
    first = episode.decisions[0]
    assert [reply.reward.team for reply in first.candidates] == [0, 1]
    assert [reply.advantage for reply in first.candidates] == [-0.5, 0.5]
    rewards = episode.trajectories[0].rewards
    assert rewards["x"].team == -rewards["o"].team


def test_a_payoff_for_an_unknown_agent_is_refused():
    class Typo(FreeFirstMove):
        def advance(self, state, agent, reply):
            return Transition(state, {"y": 1})

    with pytest.raises(InputError, match=r"team reward names \['y'\]"):
        play(Typo(), lambda prompt, place: "1")


def test_a_game_goes_on_from_any_reply_and_a_team_from_the_best():
    def opening_moves(game):
        episodes = play(
            FreeFirstMove(), lambda _, place: str(place % 2), seeds=range(40), game=game, group_size=2
        )
        return Counter(episode.trajectories[0].moves[0].candidate.completion.text for episode in episodes)

    assert opening_moves(False) == {"1": 40} and 10 < opening_moves(True)["1"] < 30


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("spiral", "marft") else pytest.mark.slow)
        for name in ALGORITHMS
    ],
)
@pytest.mark.slow
def test_every_algorithm_learns_a_game_that_the_first_moves_decide(quick, tmp_path, name):
    settings = GAME | {"algorithm.name": name, "train.steps": 8, "train.episodes_per_step": 6}
    team = load_team(train(quick, settings, out=tmp_path))
    assert min(team.probabilities(role, f"{role} first", ["0", "1"])["1"] for role in "xo") > 0.8


def test_a_game_is_recognised_and_announced(quick):
    with preflight(load_config(quick, GAME)) as spec:
        assert "for a game" in spec.summary() and not spec.algorithm.settings.divide_by_std
    for team in GAME | {"algorithm.game": False}, {}:
        with preflight(load_config(quick, team)) as spec:
            assert "game" not in spec.summary() and spec.algorithm.settings.divide_by_std


class Longer(TextEnv):
    """The longer reply wins, and a draw is a plain 0. With `shy`, so is any play with a stand-in reply."""

    possible_agents = ("x", "o")

    def __init__(self, shy=False):
        self.shy = shy

    def start(self, seed, split):
        return None

    def prompt(self, state, agent):
        return agent

    def advance(self, state, agent, reply):
        if state is None:
            return Transition(reply)
        lead = 0 if self.shy and state in ("...", "1") else len(state.encode()) - len(reply.encode())
        return Transition(state, {"x": lead, "o": -lead} if lead else 0.0, done=True)


def test_a_game_whose_draw_is_a_plain_0_is_recognised(quick):
    with preflight(load_config(quick, {"env.id": f"{__file__}:Longer"})) as spec:
        assert "for a game" in spec.summary()


def test_a_game_that_shows_only_in_training_is_trained_as_one(start_trainer, quick):
    settings = {"env.id": f"{__file__}:Longer", "env.args.shy": True, "algorithm.name": "grpo"}
    trainer = start_trainer(quick, settings)
    assert "game" not in trainer.spec.summary()
    episodes, _ = trainer.roll_out(1)
    trainer.compute_advantages(episodes, 1)
    payoffs = [trajectory.rewards["x"].team for trajectory in episodes[0].trajectories]
    undivided = [payoff - sum(payoffs) / len(payoffs) for payoff in payoffs]
    assert any(undivided) and by_trajectory(episodes[0])[::2] == pytest.approx(undivided)
    assert trainer.checkpoint(1).notes["game"]


def test_a_game_that_shows_only_in_training_is_stored_as_one(quick, tmp_path):
    settings = {"env.id": f"{__file__}:Longer", "env.args.shy": True, "algorithm.name": "grpo"}
    train(quick, settings | {"train.steps": 0}, out=tmp_path)
    assert not RunFolder(tmp_path).description()["game"]
    train(quick, settings | {"train.steps": 1}, out=tmp_path, resume=True)
    assert RunFolder(tmp_path).description()["game"]


@pytest.mark.parametrize("name", ["at_grpo", "grpo", "magrpo"])
def test_a_frozen_opponent_plays_one_reply_and_not_its_best(start_trainer, quick, name):
    settings = {"algorithm.name": name, "policies": {"x": "x", "o": "frozen"}, "train.episodes_per_step": 8}
    episodes, _ = start_trainer(quick, GAME | settings).roll_out(1)
    widths = {(d.role, len(d.candidates)) for episode in episodes for d in episode.decisions}
    assert {width for role, width in widths if role == "o"} == {1}
    assert ("x", 1 if name == "grpo" else 4) in widths


class Loses(TextEnv):
    possible_agents = ["x", "o"]  # noqa: RUF012

    def start(self, seed, split):
        return seed

    def prompt(self, state, agent):
        return agent

    def advance(self, state, agent, reply):
        return Transition(state, {"x": -1, "o": 1}, done=True, success=True, info={"forfeit": True})


def test_a_player_who_always_loses_shows_no_success(quick, tmp_path, command):
    settings = {"env.id": f"{__file__}:Loses", "policies": {"x": "x", "o": "frozen"}, "eval.every": 1}
    run = train(quick, settings, out=tmp_path)
    result = evaluate(run)
    assert result["success_rate"] == 0 and result["game"]
    assert result["roles"] == {
        "x": {"reward": -1, "win_rate": 0, "draw_rate": 0, "forfeit_rate": 1},
        "o": {"reward": 1, "win_rate": 1, "draw_rate": 0, "forfeit_rate": 0},
    }
    assert set(run.metrics["train/role/o/win_rate"]) == set(run.metrics["eval/role/x/forfeit_rate"]) == {1}
    assert "o wins, x forfeits: x -1, o +1" in command("show", tmp_path)[1]
    assert "wins 0.0%, draws 0.0%, forfeits 100.0%" in command("eval", tmp_path)[1]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_named_metric_picks_the_best_step(quick, tmp_path, sign):
    name = "role/x/reward"
    settings = {"policies": {"x": "x", "o": "frozen"}, "train.steps": 4, "eval.temperature": 1}
    settings |= {"eval.every": 1, "eval.episodes": 30, "eval.best_by": "-" * (sign < 0) + name}
    run = train(quick, GAME | settings, out=tmp_path)
    scores = dict(zip(run.metrics["step"], sign * run.metrics[f"eval/{name}"], strict=True))
    assert len(set(scores.values())) > 1
    assert scores[adapters_at(RunFolder.open(tmp_path), "best")[0]] == max(scores.values())


def test_spiral_takes_a_running_mean_from_each_return():
    coroutine, algorithm = rollout(
        Told(), ScriptedSampler(in_order("1", "1", "-1")), name="spiral", group_size=3
    )
    (episode,) = run_sync(coroutine)
    assert algorithm.assign_advantages([episode], None) == pytest.approx({"baseline/a": 0.0426}, abs=1e-4)
    assert by_trajectory(episode) == pytest.approx([1, 0.95, -1.0975])
    restored = choose_algorithm(algorithm.settings)
    restored.restore(algorithm.state)
    assert restored.assign_advantages([episode], None) == algorithm.assign_advantages([episode], None)


@pytest.mark.parametrize(
    ("name", "expected"), [("dr_mas", [1.155, -0.577, -0.577]), ("grpo", [0.866, -0.866, -0.866])]
)
def test_dr_mas_leaves_out_a_trajectory_in_which_the_agent_was_silent(name, expected):
    (episode,) = play(Told(agents="ab"), in_order("+", "1", "+", "+", "1", "0", "0"), name=name)
    found = [reply.advantage for decision, reply in episode.moves() if decision.agent == "b"]
    assert sorted(found, reverse=True) == pytest.approx(expected, abs=1e-3)


def long_episode(turns, **settings):
    script = lambda prompt, place: str(place % 2)  # noqa: E731
    return play(Long(turns), script, limits={"max_turns": 1000}, **settings)[0]


def test_ten_times_the_turns_cost_at_most_twenty_times_the_tokens():
    short, long = (long_episode(turns) for turns in (5, 50))
    assert long.sampled_tokens <= 20 * short.sampled_tokens
    assert sum(len(decision.candidates) == 4 for decision in long.decisions) == 8
    estimate = ALGORITHMS["at_grpo"].replies(load_config({}).algorithm, EpisodeShape(100, 2, False))
    assert estimate == pytest.approx(long.sampled_tokens, rel=0.4)


def test_a_short_episode_branches_everywhere():
    default, unbounded = (long_episode(4, **more) for more in ({}, {"max_branches": None}))
    assert default.sampled_tokens == unbounded.sampled_tokens
    assert by_trajectory(default) == by_trajectory(unbounded) and all(by_trajectory(default))


@pytest.mark.slow
def test_magrpo_plays_400_turns():
    episode = long_episode(400, name="magrpo", group_size=2, max_trajectories=2)
    assert [trajectory.rewards["a"].team for trajectory in episode.trajectories] == [0, 1]
    assert [reply.advantage for reply in episode.decisions[0].candidates] == [-0.5, 0.5]
