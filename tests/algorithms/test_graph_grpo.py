"""Graph credit and balancing against worked examples, and what `algorithm.name: auto` picks."""

import json
import logging
import math
from dataclasses import replace

import pytest

from marl_llm import InputError, load_config, train
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.methods import choose_algorithm, pick_method
from marl_llm.methods.graph_grpo import graph_credit, lines_of, situation_values
from marl_llm.types import Candidate, Completion, Decision, Episode, Move, Reward, Trajectory

WORDS = ("a", "b")


def move(prompt, text="", choices=None):
    decision = Decision("agent", "agent", "agent", 0, prompt, tuple(prompt.encode()), 1.0, None)
    decision.choices = choices
    decision.candidates.append(Candidate(Completion((1,), (-1.0,), text, "eos", 0), {}, None))
    return Move(decision, decision.candidates[0])


def problem(*plays):
    """An episode of `plays`, each of which is its moves and its outcome."""
    trajectories = [
        Trajectory(moves, "terminated", outcome == 1, {}, {"agent": Reward(outcome)})
        for moves, outcome in plays
    ]
    decisions = dict.fromkeys(decision for moves, _ in plays for decision, _ in moves)
    return Episode(0, "train", list(decisions), trajectories)


def walks(*plays):
    """An episode in which each letter is a situation, and no reply recurs across situations."""
    return problem(*(([move(letter, letter) for letter in path], outcome) for path, outcome in plays))


def answers(prompt, texts, right, choices=WORDS):
    """An episode with one reply in each play, where the text `right` wins."""
    return problem(*(([move(prompt, text, choices)], float(text == right)) for text in texts))


def algorithm(**settings):
    return choose_algorithm(AlgorithmSettings(name="graph_grpo", **settings))


def in_order(values, *episodes):
    plays = [play for episode in episodes for play in episode.trajectories]
    return [values[reply] for play in plays for _, reply in play.moves]


def advantages(method, *episodes):
    return in_order(method.advantages(episodes), *episodes)


def near(values):
    return pytest.approx(values, abs=1e-3)


@pytest.mark.parametrize(("lose", "win"), [(0, 1), (-1, 0), (5, 25)])
def test_a_wasted_reply_earns_less_than_a_useful_one(lose, win):
    episode = walks(("AB", win), ("AAB", win), ("A", lose))
    lines = lines_of(episode)
    assert situation_values(lines) == near({0: 0.623, 1: 1})
    assert in_order(graph_credit(lines), episode) == near([0.327, 0, 0.186, 0.327, 0, -0.623])
    assert advantages(algorithm(), episode) == near([1.581, 0.577, 1.149, 1.581, 0.577, -3.067])


def test_a_fork_is_valued_from_where_it_leaves_its_play():
    start, *rest = (move(letter) for letter in "ABC")
    episode = problem(([start, *rest], 1), ([move("A"), move("D")], 0), ([start, move("B"), move("E")], 0))
    lines = lines_of(episode)
    assert situation_values(lines) == near({0: 0.2256, 1: 0.475, 2: 1, 3: 0, 4: 0})
    credits = graph_credit(lines)
    by_line = [credits[reply] for line in lines for reply in line.replies]
    assert by_line == near([0.542, 0.475, 0, -0.226, 0, -0.475, 0])


@pytest.mark.parametrize("outcome", [-1, 0, 1])
def test_a_tie_pays_neither_for_haste_nor_for_delay(outcome):
    assert advantages(algorithm(), walks(("AB", outcome), ("AAB", outcome))) == [0] * 5


def test_an_unscored_play_is_left_out():
    episode = walks(("AB", 1), ("AAB", 1), ("A", 0), ("AB", 0))
    unscored = episode.trajectories[-1]
    unscored.ending = "unscored"
    estimated = algorithm().advantages([episode])
    assert sorted(estimated.values()) == near([-3.067, 0.577, 0.577, 1.149, 1.581, 1.581])


def test_a_game_gets_the_advantages_of_grpo():
    episode = walks(("AB", 1), ("AAB", 1), ("A", -2))
    assert advantages(algorithm(game=True), episode) == near([1, 1, 1, 1, 1, -2])


def test_a_loss_is_blamed_for_ending_before_any_win_could_but_not_paid_for_stalling():
    first, method = algorithm(), algorithm()
    losses = walks(("A", 0), ("AB", 0), ("ABC", 0), ("ABCD", 0))
    assert not any(advantages(first, losses))
    first.assign_advantages([walks(("ABC", 1), ("ABCDE", 1))], None)
    method.restore(first.state)
    # The first replies' blames are 1, 0.7, 0 and 0, and the second ones' 1, 0 and 0.
    stalling = [0.425, 1 / 3, 0, 0]
    assert advantages(method, losses) == near([-0.575, -0.275, -2 / 3, *stalling[:3], *stalling])


def test_early_endings_count_no_more_once_wins_are_common():
    losses = walks(("A", 0), ("AB", 0))
    assert advantages(algorithm(), losses, walks(("ABC", 1), ("ABC", 1))) == [0] * 9


def test_centering_keeps_what_depends_on_the_prompt():
    full = 0.5**0.5 + 1  # of the play, and of the graph
    opposed = advantages(algorithm(), answers("x", "ab", "a"), answers("y", "ab", "b"))
    assert opposed == near([full, -full, -full, full])
    alike = advantages(algorithm(), answers("x", "ab", "a"), answers("y", "ab", "a"))
    assert alike == near([0.05 * full, -0.05 * full] * 2)


def test_free_text_that_never_recurs_is_not_centered():
    episodes = answers("x", ["1", "2"], "1", None), answers("y", ["3", "4"], "3", None)
    assert advantages(algorithm(), *episodes) == near([1.707, -1.707] * 2)


@pytest.mark.parametrize(("rights", "centering"), [("a" * 9, 0), ("ab" * 4, 0.95)])
def test_centering_gives_way_only_to_a_steady_preference(rights, centering):
    method = algorithm()
    for right in rights:
        metrics = method.assign_advantages([answers(prompt, "ab", right) for prompt in "xy"], None)
    assert metrics["algorithm/centering/agent"] == centering


@pytest.mark.parametrize("choices", [WORDS, None])
def test_a_collapsed_role_that_always_loses_is_drawn_to_its_rare_reply(choices):
    episodes = answers("x", "aaaa", "", choices), answers("y", "aaab", "", choices)
    # b has 1/8 of the replies, half of the 1/4 below which it is rare. Its bonus is 1, less the mean.
    assert advantages(algorithm(), *episodes) == near([-0.15 / 8] * 7 + [0.15 * 7 / 8])


def test_the_bonus_for_one_stray_reply_is_bounded():
    episodes = answers("x", "a" * 50, ""), answers("y", "a" * 49 + "b", "")
    assert advantages(algorithm(), *episodes)[-1] == near(0.15 * 3 * 99 / 100)


def test_a_tie_moves_no_role_that_has_not_collapsed():
    three = ("a", "b", "c")
    assert (
        advantages(algorithm(), answers("x", "aaaa", "", three), answers("y", "bbbc", "", three)) == [0] * 8
    )


def test_a_team_at_its_best_gets_no_bonus_though_it_reports_no_success():
    def step(outcome):
        return [problem(*(([move("x", text, WORDS)], outcome) for text in "aaaaaaab"))]

    method = algorithm()
    assert any(advantages(method, *step(2)))
    assert not any(advantages(method, *step(3)))


def with_chance(chance, *episodes):
    for episode in episodes:
        for _, reply in episode.moves():
            reply.completion = replace(reply.completion, logprobs=(math.log(chance),))
    return episodes


def after_a_collapse():
    """The method after a step in which its role gave one reply to all prompts, and lost."""
    method = algorithm()
    advantages(method, answers("x", "aaaa", ""), answers("y", "aaaa", ""))
    return method


def test_a_role_whose_prompts_decide_its_replies_is_left_alone_until_it_collapses():
    method = algorithm()
    informed = with_chance(0.9, answers("x", "a" * 14, ""), answers("y", "bb", ""))
    for _ in range(12):
        metrics = method.assign_advantages(informed, None)
        assert not any(reply.advantage for episode in informed for _, reply in episode.moves())
    entropy = -7 / 8 * math.log(7 / 8) - 1 / 8 * math.log(1 / 8)
    assert metrics["algorithm/information/agent"] == near(entropy + math.log(0.9))
    collapsed = with_chance(0.9, answers("x", "aaaa", ""), answers("y", "aaaa", ""))
    assert not any(advantages(method, *collapsed))  # one step may be chance
    assert any(advantages(method, *collapsed))
    for _ in range(3):
        assert any(advantages(method, *informed))


@pytest.mark.parametrize(("chance", "odds"), [(0.9, 9), (1.0, 200), (0.8, 0)])
def test_a_certain_role_is_doubted_once_its_team_has_stalled(chance, odds):
    method = after_a_collapse()
    losses = with_chance(chance, answers("x", "aaaa", ""), answers("y", "bbbb", ""))
    for _ in range(8):
        assert not any(advantages(method, *losses))
    assert advantages(method, *losses) == near([-0.15 * 0.7 * odds] * 8)


@pytest.mark.parametrize(("rights", "doubt"), [("-----aaaaa", 0), ("aaaaaaaaaa", 1)])
def test_a_team_that_still_improves_is_not_doubted(rights, doubt):
    method = after_a_collapse()
    for right in rights:
        episodes = with_chance(0.9, answers("x", "aaaa", right), answers("y", "bbbb", right))
        metrics = method.assign_advantages(episodes, None)
    assert metrics["algorithm/doubt/agent"] == doubt


@pytest.mark.parametrize(("right", "doubt"), [("a", 1), ("", 0)])
def test_a_lost_choice_brings_doubt_only_to_a_team_that_wins_sometimes(right, doubt):
    method = algorithm()
    episodes = [answers(prompt, "ab" * 8, right, ("a", "b", "c")) for prompt in "xy"]
    for _ in range(10):
        metrics = method.assign_advantages(episodes, None)
    assert metrics["algorithm/doubt/agent"] == doubt


@pytest.mark.parametrize(("texts", "doubt"), [("aaaa", 1), ("bbbb", 0)])
def test_free_text_is_doubted_only_if_it_is_nearly_all_one_reply(texts, doubt):
    method = after_a_collapse()
    losses = with_chance(0.9, answers("x", "aaaa", "", None), answers("y", texts, "", None))
    for _ in range(10):
        metrics = method.assign_advantages(losses, None)
    assert metrics["algorithm/doubt/agent"] == doubt


def test_a_restored_estimator_goes_on_as_the_first():
    first, second = algorithm(), algorithm()
    episodes = [answers(prompt, "aaaaaaab", "a") for prompt in "xy"]
    for _ in range(4):
        first.assign_advantages(episodes, None)
    second.restore(json.loads(json.dumps(first.state)))
    assert advantages(second, *episodes) == advantages(first, *episodes) != advantages(algorithm(), *episodes)


def test_a_setting_for_plain_groups_is_refused():
    with pytest.raises(InputError, match=r"algorithm\.divide_by_std cannot be changed"):
        algorithm(divide_by_std=False)


@pytest.mark.parametrize(
    ("keys", "each_reply", "is_game", "name"),
    [
        ({}, True, False, "at_grpo"),
        ({}, True, True, "at_grpo"),
        ({}, False, False, "graph_grpo"),
        ({"env.args.outcome_only": True}, True, False, "graph_grpo"),
        ({}, False, True, "grpo"),
        ({"recipes.l2t": True}, False, False, "grpo"),
        ({"algorithm.dynamic_sampling": True}, False, False, "grpo"),
        ({"algorithm.lookahead": "round"}, False, False, "at_grpo"),
        ({"algorithm.advantage": "own.py:estimate"}, False, False, "at_grpo"),
        ({"algorithm.rare_bonus": 0.3}, True, False, "graph_grpo"),
    ],
)
def test_what_auto_picks(keys, each_reply, is_game, name):
    assert pick_method(load_config({}, keys), each_reply, is_game).name == name


@pytest.mark.parametrize(("name", "momentum"), [("graph_grpo", 0.5), ("grpo", 0.9)])
def test_the_optimizer_has_the_methods_momentum(quick, start_trainer, name, momentum):
    learners = start_trainer(quick, {"algorithm.name": name}).learners._learners.values()
    assert {learner.optimizer._adamw.defaults["betas"] for learner in learners} == {(momentum, 0.999)}


@pytest.mark.slow
@pytest.mark.parametrize(("given", "stored"), [("auto", "graph_grpo"), ("at_grpo", "at_grpo")])
def test_a_run_stores_its_method_and_resumes_with_it(quick, tmp_path, caplog, given, stored):
    caplog.set_level(logging.INFO, "marl_llm")
    quick["env"] = {"id": "plan_path", "args": {"outcome_only": True}, "isolation": "thread"}
    train(quick, {"algorithm.name": given, "train.steps": 1}, out=tmp_path / "run")
    assert ("auto picks graph_grpo" in caplog.text) == (given == "auto")
    resumed = train(quick, out=tmp_path / "run", resume=True)
    assert (resumed.config.algorithm.name, resumed.config.train.steps) == (stored, 2)
