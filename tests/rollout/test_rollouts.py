import asyncio
import pickle
import sqlite3
import threading
import time
from dataclasses import dataclass
from typing import ClassVar

import pytest
from scripted import TOKENIZER, ScriptedSampler, by_trajectory, in_order, play, rollout
from toy_envs import AtOnce, LateReward, Relay

from marl_llm import InputError, ScoringError, TextEnv, Transition
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.config.schema import EnvSettings
from marl_llm.env.text_game import TextEnvironment
from marl_llm.learning.batch import rows_by_policy
from marl_llm.methods.at_grpo import branching
from marl_llm.monitoring.metrics import outcome_metrics, reply_metrics
from marl_llm.rollout.expansion import RolloutContext
from marl_llm.rollout.role_client import RoleClient
from marl_llm.rollout.runner import RolloutRequest, play_episodes
from marl_llm.types import Reward, SamplingParams


class Digits(TextEnv):
    """A reply is its own local reward, and the state is every reply so far."""

    metadata: ClassVar = {"rewards_each_reply": True}

    def __init__(self, turns=3, agents="ab"):
        self.possible_agents, self.max_turns = list(agents), turns

    def start(self, seed, split):
        return f"{seed}:"

    def prompt(self, state, agent):
        return f"[{state}]"

    def advance(self, state, agent, reply):
        if reply == "!":
            raise ScoringError("the judge is down")
        return Transition(state + reply, local=float(reply))


def cycle(replies):
    return lambda prompt, place: replies[place]


def test_a_group_is_one_problem_role_and_turn():
    episodes = play(Digits(), cycle("0123"), seeds=[0, 1])
    decisions = [decision for episode in episodes for decision in episode.played()]
    assert [(d.turn, d.role, len(d.candidates)) for d in decisions] == 2 * [
        (t, r, 4) for t in range(3) for r in "ab"
    ]
    assert {policy: len(rows) for policy, rows in rows_by_policy(episodes).items()} == {"a": 24, "b": 24}
    assert len(rows_by_policy(play(Digits(), cycle("0123"), seeds=[0, 1], shared=True))["shared"]) == 48
    evaluation = play(Digits(), cycle("0"), seeds=[0, 1], name="grpo", group_size=1)
    assert sum(episode.sampled_tokens for episode in evaluation) == 12


def test_the_best_branch_goes_on_and_the_losers_leave_no_trace():
    (episode,) = play(Digits(), cycle("1277"))
    assert [d.prompt for d in episode.played()] == [f"<s>u:[0:{'7' * n}]</s>a:" for n in range(6)]
    assert all(chosen is decision.candidates[2] for decision, chosen in episode.trajectories[0].moves)
    assert [d.parent for d in episode.played()[1:]] == [d.candidates[2] for d in episode.played()[:-1]]


def test_boards_are_kept_where_an_environment_draws_them_and_reach_no_prompt():
    class Drawn(Digits):
        def draw(self, state):
            return f"secret {state}"

    (drawn,), (plain,) = (play(kind(turns=1), cycle("0123")) for kind in (Drawn, Digits))
    assert [each.board for each in drawn.played() + drawn.trajectories] == [
        "secret 0:",
        "secret 0:3",
        "secret 0:33",
    ]
    assert {each.board for each in plain.decisions + plain.trajectories} == {None}
    assert [d.prompt for d in drawn.decisions] == [d.prompt for d in plain.decisions]


def test_a_random_branch_is_seeded_and_not_always_the_best():
    def path():
        (episode,) = play(Digits(turns=6), cycle("0123"), branch="random")
        return [move.candidate.completion.text for move in episode.trajectories[0].moves]

    assert path() == path()
    assert len(set(path())) > 2


def test_training_rows_hold_the_sampled_ids_not_a_new_encoding():
    (episode,) = play(Relay(turns=1), cycle(["ab"] * 4))
    assert len(TOKENIZER.encode("ab", add_special_tokens=False)) == 1
    row = rows_by_policy([episode])["first"][0]
    assert TOKENIZER.convert_ids_to_tokens(
        [row.sequence.ids[place] for place in row.sequence.loss_positions]
    ) == [
        "a",
        "b",
    ]


def test_thinking_is_trained_on_but_hidden_from_the_environment():
    sampler = ScriptedSampler(cycle(["<think>9</think>1"] * 4))
    (episode,) = play(Digits(turns=1), sampler)
    assert episode.decisions[1].prompt == "<s>u:[0:1]</s>a:"
    for request, row in zip(
        sampler.requests, (own[0] for own in rows_by_policy([episode]).values()), strict=True
    ):
        assert row.sequence.ids[: len(request.prompt_ids)] == request.prompt_ids
        assert len(row) == len("<think>9</think>1")


def test_an_unscorable_reply_is_masked_and_counted(caplog):
    episodes = play(Digits(turns=1, agents="a"), cycle("!10"), group_size=3, divide_by_std=False)
    assert [candidate.advantage for _, candidate in episodes[0].moves()] == [None, 0.5, -0.5]
    assert outcome_metrics(episodes)["unscored"] == 1
    assert "the judge is down" in caplog.text
    nothing_scored = play(Digits(), cycle("!!!!"))
    assert nothing_scored[0].trajectories[0].ending == "unscored"
    assert "success_rate" not in outcome_metrics(nothing_scored)


def test_a_first_prompt_past_the_context_names_the_role_and_both_numbers():
    (episode,) = play(Relay(padding=44), cycle("0123"), context=64)
    assert "'first' has 65 tokens" in episode.failure and "context of 64" in episode.failure
    assert not episode.decisions


def test_a_prompt_that_outgrows_the_context_truncates_and_is_counted():
    sampler = ScriptedSampler(cycle(["111"] * 4))
    episodes = play(Digits(turns=9), sampler, context=18)
    assert [(len(r.prompt_ids), r.max_new_tokens) for r in sampler.requests] == [(10, 8), (13, 5), (16, 2)]
    assert outcome_metrics(episodes)["context_overflows"] == 1
    (within_the_first_turn,) = play(Digits(), cycle(["1" * 9] * 4), context=18)
    assert within_the_first_turn.trajectories[0].ending == "context"


def test_an_endless_episode_stops_at_the_turn_limit():
    (episode,) = play(Digits(turns=None), cycle("0123"), limits={"max_turns": 5})
    assert (episode.trajectories[0].ending, episode.trajectories[0].turns) == ("turn_limit", 5)


class Slow(Digits):
    """Later problems answer sooner and end sooner; the reward is the problem's number."""

    async def advance(self, state, agent, reply):
        seed = int(state.split(":")[0])
        await asyncio.sleep(0.002 * (8 - seed))
        return Transition(state + reply, local=seed, done=len(state) > 9 - seed)


def test_batches_and_rewards_do_not_depend_on_who_finishes_first():
    sampler = ScriptedSampler(cycle("0123"))
    episodes = play(Slow(turns=9), sampler, seeds=range(8))
    for seed, episode in enumerate(episodes):
        assert episode.seed == seed
        assert {candidate.reward.local for _, candidate in episode.moves()} == {seed}
    problems = [[TOKENIZER.decode(request.prompt_ids[4:5]) for request in batch] for batch in sampler.batches]
    assert problems == [list("01234567"[: min(8, 9 - turn)]) for turn in range(9)]


def test_without_lockstep_requests_go_as_they_come_with_the_same_seeds():
    eager, waiting = ScriptedSampler(cycle("0123")), ScriptedSampler(cycle("0123"))
    play(Slow(turns=9), eager, seeds=range(8), rollout_options={"lockstep": False})
    play(Slow(turns=9), waiting, seeds=range(8), rollout_options={"max_episodes": 3})
    assert max(map(len, waiting.batches)) == 3
    assert len(eager.batches) > 9
    assert set(eager.requests) == set(waiting.requests)
    seeds = [seed for request in eager.requests for seed in request.seeds]
    assert len(set(seeds)) == len(seeds)


def test_blocking_environments_wait_side_by_side():
    barrier = threading.Barrier(8, timeout=10)

    class Meeting(Digits):
        def advance(self, state, agent, reply):
            barrier.wait()
            return Transition(state, done=True, success=True)

    assert outcome_metrics(play(Meeting(), cycle("0123"), seeds=[0, 1]))["success_rate"] == 1


def test_a_broken_contract_surfaces_at_once_and_leaves_no_task():
    class Faulty(Digits):
        async def advance(self, state, agent, reply):
            if state.startswith("2"):
                raise InputError("boom")
            await asyncio.sleep(3600 if state.startswith("1") else 0)
            return Transition(state, done=True)

    async def main():
        coroutine, _ = rollout(Faulty(), ScriptedSampler(cycle("0123")), range(8), rollout_options=options)
        with pytest.raises(InputError) as raised:
            await asyncio.wait_for(coroutine, 5)
        assert "seed 2" in raised.value.__notes__[0]
        assert asyncio.all_tasks() == {asyncio.current_task()}

    options = {"max_episodes": 2, "lockstep": False}
    asyncio.run(main())
    options = {}
    asyncio.run(main())


def test_part_of_a_batch_draws_the_replies_of_the_whole():
    def seeds_of(problems):
        sampler = ScriptedSampler(cycle("0123"))
        clients = {role: RoleClient(role, role, TOKENIZER, 4096, SamplingParams(), 16) for role in "ab"}
        stage = RolloutContext(TextEnvironment(Digits(turns=1)), clients, sampler, EnvSettings())
        episodes = asyncio.run(
            play_episodes(stage, RolloutRequest(problems, "train", (0, 1), branching, AlgorithmSettings()))
        )
        assert [episode.seed for episode in episodes] == [seed for _, seed in problems]
        return set(sampler.requests)

    whole = ScriptedSampler(cycle("0123"))
    play(Digits(turns=1), whole, seeds=[7, 8, 9])
    assert seeds_of([(2, 9), (0, 7)]) | seeds_of([(1, 8)]) == set(whole.requests)


def test_a_long_episode_pickles():
    (episode,) = play(Digits(turns=100, agents="abc"), cycle("01"), group_size=2)
    copy = pickle.loads(pickle.dumps(episode))
    assert len(copy.played()) == 300
    assert copy.decisions[-1].parent is copy.trajectories[0].moves[-2].candidate


def test_without_lookahead_a_speaker_has_no_signal():
    (episode,) = play(LateReward, cycle("a1a1"), lookahead="none")
    assert [candidate.advantage for candidate in episode.decisions[0].candidates] == [0, 0, 0, 0]


@pytest.mark.parametrize("lookahead", ["auto", "round", "episode"])
def test_lookahead_scores_by_playing_on_and_the_next_group_is_all_new(lookahead):
    sampler = ScriptedSampler(in_order("a", "1", "b", "2", "c", "3", "d", "e", "f", "4", "g", "h"))
    (episode,) = play(LateReward, sampler, lookahead=lookahead)
    client, listener = episode.played()
    assert [len(request.seeds) for request in sampler.requests] == [4, 1, 1, 1, 1, 4]
    assert [candidate.reward.team for candidate in client.candidates] == [0, 2, 0, 1]
    assert [(c.completion.text, c.reward.team) for c in listener.candidates] == [
        ("f", 1),
        ("4", 2),
        ("g", 1),
        ("h", 1),
    ]
    assert episode.sampled_tokens == 12
    assert sum(map(len, rows_by_policy([episode]).values())) == 8


def test_a_round_ends_before_the_episode_does():
    def first_rewards(lookahead):
        (episode,) = play(AtOnce, cycle("1a1a"), lookahead=lookahead)
        return [candidate.reward.team for candidate in episode.decisions[0].candidates]

    assert (
        first_rewards("none") == first_rewards("round") == [2, 1, 2, 1]
    )  # a joint action is always completed
    assert first_rewards("episode") == [4, 3, 4, 3]


def test_agents_that_answer_from_one_state_are_sampled_together():
    sampler = ScriptedSampler(cycle("1a1a"))
    play(AtOnce, sampler, lookahead="round", branch="random")
    assert [[(r.policy, len(r.seeds)) for r in batch] for batch in sampler.batches] == 2 * [
        [("left", 4), ("right", 4)]
    ]


def test_looking_ahead_does_not_pay_for_wandering():
    class Standing(Digits):
        def advance(self, state, agent, reply):
            return Transition(state, team=1.0, local=0.2, done=reply == "1")

    (episode,) = play(Standing(), cycle("0100"), lookahead="episode")
    assert {candidate.reward for candidate in episode.decisions[0].candidates} == {Reward(1.0, 0.2)}


@dataclass
class Verdict(TextEnv):
    possible_agents: ClassVar = ["a"]

    def start(self, seed, split):
        return seed

    def prompt(self, state, agent):
        return str(state)

    def advance(self, state, agent, reply):
        right = int(reply) < state
        return Transition(state, team=right, local=0.5, done=True, success=right, info={"size": state})


def test_metrics_by_hand():
    episodes = play(Verdict(), cycle(["0", "1", "1", "02"]), seeds=[0, 0, 1, 9])
    metrics = reply_metrics(episodes, team_weight=1.0)
    assert {
        tag.removeprefix("role/a/"): value for tag, value in metrics.items() if tag.startswith("role")
    } == {
        "success_rate": 5 / 16,
        "team_reward": 5 / 16,
        "local_reward": 0.5,
        "group_size": 4,
        "tied_groups": 0.75,
        "tied_all_right": 0.25,
        "tied_all_wrong": 0.5,
        "with_signal": 0.25,
        "distinct_replies": 3,
        "reply_length": 1.25,
        "cut_off": 0,
        "entropy": 1,
    }
    assert outcome_metrics(episodes)["info/size"] == 2.5


def test_a_busy_sampler_does_not_use_up_the_environments_time():
    def slow(prompt, place):
        time.sleep(0.6 * ("[1:]" in prompt and place == 0))
        return "0"

    episodes = play(Slow(turns=1), slow, seeds=[0, 1], limits={"step_timeout": 0.5})
    assert [episode.trajectories[0].ending for episode in episodes] == ["truncated"] * 2


def test_an_instance_of_a_plain_environment_stays_on_one_thread():
    class WithDatabase(LateReward):
        def reset(self, seed=None, options=None):
            self.database = sqlite3.connect(":memory:")
            super().reset(seed, options)

        def step(self, action):
            super().step(action and self.database.execute("select ?", [action]).fetchone()[0])

    assert play(WithDatabase, cycle("1a1a"))[0].trajectories[0].success


def test_a_plain_environment_that_rewards_each_reply_credits_every_role():
    class OwnMove(LateReward):
        metadata: ClassVar = {"rewards_each_reply": True}

        def step(self, action):
            mover = self.agent_selection
            super().step(action)
            self.rewards = {agent: float(agent == mover and action == "1") for agent in self.agents}

    (episode,) = play(OwnMove, in_order(*"1aa1"), name="flow_grpo", group_size=2, divide_by_std=False)
    assert by_trajectory(episode) == [0.5, -0.5, -0.5, 0.5]
