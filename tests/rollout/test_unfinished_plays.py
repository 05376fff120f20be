"""A crashed play is a failure that ranks last, and one that a limit ends never outranks a finished one."""

import pytest
from scripted import ScriptedSampler, by_trajectory, in_order, play, rollout
from toy_envs import AtOnce, Told

from marl_llm import InputError, ScoringError, TrainingError, Transition, evaluate, train
from marl_llm.algorithms.unfinished import rank_unfinished
from marl_llm.methods import ALGORITHMS
from marl_llm.monitoring.alerts import CRASHES_IN_A_ROW, Alerts
from marl_llm.monitoring.metrics import outcome_metrics, reply_metrics, summarize
from marl_llm.utils.aio import run_sync

SOLO = {"a": "a"}


class Parser(Told):
    """As `Told`, where junk crashes the parser, `?` finds the grader down, and 1 is a success."""

    def advance(self, state, agent, reply):
        if reply == "?":
            raise ScoringError("the judge is down")
        return Transition(**vars(super().advance(state, agent, reply)) | {"success": reply == "1"})


class ZeroCritic:
    def critic_values(self, moves):
        return [[0.0] for _ in moves]

    def fit_critic(self, advantages):
        return {}


def first_advantages(name, openings, each_reply=False, **options):
    """By first reply. After a `+` the policy says `+` for ever. A critic values every state at 0."""
    remaining = iter(openings)
    sampler = ScriptedSampler(lambda prompt, place: "+" if "+" in prompt else next(remaining))
    coroutine, algorithm = rollout(
        Parser(each_reply), sampler, name=name, group_size=len(openings), **options
    )
    (episode,) = episodes = run_sync(coroutine)
    rank_unfinished(episodes, algorithm.settings.team_weight)
    algorithm.assign_advantages(episodes, ZeroCritic())
    return {reply.completion.text: reply.advantage for asked, reply in episode.moves() if not asked.parent}


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("finished", [("1", "0"), ("0", "0.0"), ("-0.1", "-9"), ("7", "8"), ("0/-5", "-1/2")])
@pytest.mark.parametrize("each_reply", [False, True])
def test_a_crash_ranks_below_every_finished_sibling(name, finished, each_reply):
    advantages = first_advantages(name, [*finished, "junk"], each_reply)
    assert advantages["junk"] < min(advantages[reply] for reply in finished)


@pytest.mark.parametrize(
    "settings", [{"team_weight": 0}, {"name": "marft", "credit": "per_step"}, {"game": True}]
)
def test_it_does_so_under_any_way_of_counting_rewards(settings):
    advantages = first_advantages(**{"name": "at_grpo"} | settings, openings=["-1/-1", "0/0", "junk"])
    assert advantages["junk"] < min(advantages["-1/-1"], advantages["0/0"])


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize(
    "limit", [{"limits": {"max_turns": 30}}, {"limits": {"max_tokens": 9}}, {"context": 20}]
)
def test_a_play_that_a_limit_ends_outranks_no_finished_one(name, limit):
    advantages = first_advantages(name, ["-0.1", "-1", "+"], max_trajectories=3, **limit)
    assert advantages["+"] <= advantages["-1"] < advantages["-0.1"]


def test_a_play_keeps_what_it_gained_before_a_limit():
    script = in_order("+2", "1", "+2")
    (episode,) = play(Told(), script, name="dr_grpo", group_size=2, limits={"max_turns": 2})
    assert by_trajectory(episode) == [1.5, 1.5, -1.5]


def test_the_rewards_along_a_crashed_play_add_up_to_its_worth():
    (episode,) = episodes = play(Parser(), in_order("+-1", "-3", "junk"), name="grpo", group_size=2)
    rank_unfinished(episodes, 1.0)  # again, as after a refill
    crashed = episode.trajectories[0]
    assert crashed.rewards["a"].team == -6
    assert [reply.rewards["a"].team for _, reply in crashed.moves] == [-1, -5]


def test_crashing_early_saves_no_costs():
    (episode,) = play(Parser(), in_order("junk", "+-1", "junk"), name="grpo", group_size=2)
    assert by_trajectory(episode) == [0, 0, 0]


@pytest.mark.parametrize(
    ("replies", "mean"), [(["1", "junk", "junk", "?"], 1 / 3), (["1", "-2", "junk", "?"], -1)]
)
def test_a_crash_counts_in_every_figure_and_a_broken_grader_in_none(replies, mean):
    episodes = play(Parser(), in_order(*replies), seeds=range(4), name="grpo", group_size=1)
    result = summarize(episodes, 1, SOLO)
    assert (result["episodes"], result["crashes"], result["unscored"]) == (3, replies.count("junk"), 1)
    assert result["success_rate"] == outcome_metrics(episodes)["success_rate"] == pytest.approx(1 / 3)
    # The margin that ranks a crash last is no part of a figure.
    assert result["roles"]["a"] == {"reward": pytest.approx(mean)}
    assert reply_metrics(episodes, 1.0)["role/a/team_reward"] == pytest.approx(mean)


def test_unscored_counts_plays_and_not_their_replies():
    episodes = play(Parser(), in_order("+", "+", "?"), name="grpo", group_size=1)
    assert outcome_metrics(episodes)["unscored"] == 1


def test_the_search_goes_on_from_a_reply_that_did_not_crash():
    (episode,) = play(Parser(each_reply=True), in_order("junk", "+-5", "1", "0"), group_size=2)
    assert [reply.completion.text for _, reply in episode.trajectories[0].moves] == ["+-5", "1"]
    assert [each.ending for each in episode.own_plays()] == ["crashed"]


def test_a_crash_in_a_game_is_a_forfeit():
    class Match(Told):
        def advance(self, state, agent, reply):
            won = int(reply)
            return Transition(state, {"a": won, "b": -won}, done=agent == "b")

    script = in_order("0", "0", "1", "junk")
    episodes = play(Match(agents="ab"), script, seeds=range(2), name="grpo", group_size=1)
    assert summarize(episodes, 1, {"a": "a", "b": "b"})["roles"] == {
        "a": {"reward": 0.5, "win_rate": 1, "draw_rate": 0, "forfeit_rate": 0},
        "b": {"reward": -1, "win_rate": 0, "draw_rate": 0, "forfeit_rate": 0.5},
    }


def test_any_reply_of_a_joint_action_may_be_the_cause():
    class Numbers(AtOnce):
        def step(self, actions):
            return super().step({agent: str(int(said)) for agent, said in actions.items()})

    (episode,) = play(Numbers, in_order("junk", "1"), name="grpo", group_size=1)
    assert episode.trajectories[0].crash.agents == ("left", "right")


def batch(*replies):
    return play(Parser(), in_order(*replies), name="grpo", group_size=len(replies))


def test_a_run_goes_on_while_any_reply_gets_through():
    alerts, crashes = Alerts(), batch(*["junk"] * (CRASHES_IN_A_ROW - 1))
    for episodes in crashes, batch("0"), crashes:
        alerts.after_rollout(episodes)
        alerts.check_crash_streak(lambda count: pytest.fail("The streak is short."))
    alerts.check_any_reply_works(lambda count: pytest.fail("A play has got through already."))
    alerts.after_rollout(batch("junk"))
    alerts.check_crash_streak(lambda count: batch("junk", "0"))
    alerts.after_rollout(crashes * 2)
    with pytest.raises(TrainingError, match=r"(?s)whatever the reply.*Traceback.*toy_envs\.py.*ValueError"):
        alerts.check_crash_streak(lambda count: crashes)


@pytest.mark.parametrize("note", [Alerts.after_rollout, Alerts.after_evaluation])
def test_further_plays_tell_a_weak_model_from_a_broken_environment(note):
    weak, broken = Alerts(), Alerts()
    note(weak, batch("junk"))
    weak.check_any_reply_works(lambda count: batch(*["junk"] * (count - 1), "0"))
    note(broken, batch("junk"))
    with pytest.raises(TrainingError, match=r"(?s)257 plays in a row.*Traceback"):
        broken.check_any_reply_works(lambda count: batch(*["junk"] * count))


def test_a_run_stops_when_most_plays_are_left_out():
    alerts, mostly_unscored = Alerts(), batch("?", "?", "?", "1")
    alerts.after_rollout(mostly_unscored * 6)
    with pytest.raises(TrainingError, match=r"5\.25 of the last 7 episodes.*the judge is down"):
        alerts.after_rollout(mostly_unscored)


@pytest.mark.parametrize("reward", ["1e308", "-1e25"])
def test_a_reward_that_would_overflow_is_refused(reward):
    with pytest.raises(InputError, match=r"no further from 0 than 1e\+12"):
        play(Told(), lambda prompt, place: reward)


def test_a_crash_lowers_the_mean_of_a_number_that_only_finished_plays_report():
    class Reports(Parser):
        def advance(self, state, agent, reply):
            info = {"correct": reply == "1", "score": float(reply)}
            return Transition(**vars(super().advance(state, agent, reply)) | {"info": info})

    metrics = outcome_metrics(play(Reports(), in_order("1", "-3", "junk", "junk"), name="grpo"))
    assert metrics["info/correct"] == metrics["success_rate"] == 1 / 4
    assert metrics["info/score"] == (1 - 3 - 3 - 3) / 4


class Broken(Told):
    def advance(self, state, agent, reply):
        raise KeyError("door")


@pytest.mark.slow
def test_one_small_step_and_an_evaluation_stop_if_no_reply_works(quick, tmp_path):
    settings = {"env": {"id": f"{__file__}:Broken"}, "train": {"steps": 1, "episodes_per_step": 1}}
    error = r"(?s)whatever the reply.*Traceback.*in advance.*door"
    with pytest.raises(TrainingError, match=error):
        train(quick | settings, out=tmp_path)
    with pytest.raises(TrainingError, match=error):
        evaluate(tmp_path)
    assert evaluate(tmp_path, base=True)["success_rate"] == 0
