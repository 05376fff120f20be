"""The tree as a user's rollout strategy meets it."""

import asyncio
from typing import ClassVar

import pytest
from scripted import TOKENIZER, completion

from marl_llm import InputError, ScoringError, TextEnv, Transition
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.config.schema import EnvSettings
from marl_llm.env.isolation.guard import GuardedEnvironment
from marl_llm.env.text_game import TextEnvironment
from marl_llm.gateway.program import Program
from marl_llm.rollout.expansion import RolloutContext
from marl_llm.rollout.players import ScriptedClient
from marl_llm.rollout.role_client import RoleClient
from marl_llm.rollout.runner import RolloutRequest, play_episodes, play_once
from marl_llm.rollout.tree import ForcedPrefix
from marl_llm.types import SamplingParams
from marl_llm.utils.aio import run_sync


class Sum(TextEnv):
    """Three agents each say a number, and the team is paid the sum at the end."""

    possible_agents: ClassVar = ["a", "b", "c"]

    def __init__(self, simultaneous=False, choices=None):
        self.simultaneous, self.listed = simultaneous, choices

    def start(self, seed, split):
        return ()

    def prompt(self, state, agent):
        return [{"role": "user", "content": f"{agent} after {state}"}]

    def choices(self, state, agent):
        return self.listed

    def advance(self, state, agent, reply):
        state = (*state, int(reply))
        done = len(state) == 3
        return Transition(state, sum(state) if done else 0, done=done, success=done)


class SeedSampler:
    """Replies with a number that only the seed decides."""

    def __init__(self):
        self.replies = 0

    async def sample(self, request):
        self.replies += len(request.seeds)
        return [completion(str(seed % 10**6)) for seed in request.seeds]


def grow(strategy, env=None, sampler=None, client=RoleClient, context=4096, prefixes=None):
    environment = env if isinstance(env, Program) else TextEnvironment(env or Sum())
    clients = {
        role: client(role, role, TOKENIZER, context, SamplingParams(), 16) for role in environment.roles
    }
    guarded = GuardedEnvironment(environment, 60)
    where = RolloutContext(guarded, clients, sampler or SeedSampler(), EnvSettings())
    request = RolloutRequest(
        [(0, 0)], "train", (0, 1), strategy, AlgorithmSettings(), prefixes=prefixes or {}
    )
    (episode,) = run_sync(play_episodes(where, request))
    return episode


def said(trajectory):
    return [int(move.candidate.completion.text) for move in trajectory.moves]


async def four_plays(tree, settings):
    (root,) = await tree.begin(1)
    return await tree.gather(tree.play_out(root) for _ in range(4))


async def two_by_two(tree, settings):
    (root,) = await tree.begin(1)
    children = [*await tree.expand(root, 1), *await tree.expand(root, 1)]
    return await tree.gather(tree.play_out(child) for child in children for _ in range(2))


@pytest.mark.parametrize("simultaneous", [False, True])
@pytest.mark.parametrize(("strategy", "distinct"), [(four_plays, 12), (two_by_two, 10)])
def test_every_call_samples_new_replies_and_the_seed_repeats_them(strategy, distinct, simultaneous):
    sampler = SeedSampler()
    plays = [said(play) for play in grow(strategy, Sum(simultaneous), sampler).trajectories]
    assert len({number for play in plays for number in play}) == distinct == sampler.replies
    assert plays == [said(play) for play in grow(strategy, Sum(simultaneous)).trajectories]


def test_a_reply_gets_the_mean_of_the_finished_plays_below_it():
    async def strategy(tree, settings):
        (root,) = await tree.begin(1)
        first, _ = await tree.expand(root, 2)
        return [await tree.play_out(first), await tree.play_out(first)]

    episode = grow(strategy)
    one, other = episode.trajectories
    played, unplayed = episode.decisions[0].candidates
    assert played.reward.team == (sum(said(one)) + sum(said(other))) / 2
    assert unplayed.reward is None
    assert [move.candidate.reward.team for move in other.moves[1:]] == [sum(said(other))] * 2


def test_the_own_play_is_not_the_one_that_a_strategy_selected():
    async def greedy(tree, settings):
        (node,) = await tree.begin(1)
        while children := await tree.expand(node, 8):
            node = max(children, key=lambda child: int(child.reply))
        return [node]

    episode = grow(greedy)
    (own,) = episode.own_plays()
    assert all(candidate is decision.candidates[0] for decision, candidate in own.moves)
    assert own.ending == "terminated" and sum(said(own)) < sum(said(episode.trajectories[0]))
    assert all(move.candidate.reward is not None for move in episode.trajectories[0].moves)


def test_a_given_reply_is_played_but_is_in_no_group_and_no_earlier_reward():
    async def strategy(tree, settings):
        (root,) = await tree.begin(1)
        (first,) = await tree.expand(root, 1)
        actual = await tree.play_out(first)
        given = await tree.substitute(first, "7")
        assert (given.parent, given.reply, given.agent, given.turn) == (first, "7", "c", 0)
        assert given.prompt == [{"role": "user", "content": f"c after ({first.reply}, 7)"}]
        end = await tree.play_out(given)
        assert end.done and end.success and end.agent is None and root.parent is None
        assert end.reward() == int(first.reply) + 7 + int(end.reply)
        assert await tree.substitute(end, "7") is end
        return [actual, end]

    episode = grow(strategy)
    actual, counterfactual = episode.trajectories
    decision, given = counterfactual.moves[1]
    assert decision.substitute and decision.frozen and decision in episode.decisions
    assert decision.candidates == [given] and not any(given.completion.loss_mask)
    assert given.reward.team == sum(said(counterfactual))
    assert actual.moves[0].candidate.reward.team == sum(said(actual))
    assert [said(play) for play in episode.own_plays()] == [said(actual)]


def test_a_strategy_may_catch_an_error_of_its_own_and_go_on():
    async def strategy(tree, settings):
        (root,) = await tree.begin(1)

        async def fails():
            await tree.expand(root, 1)
            raise KeyError

        with pytest.raises(KeyError):
            await tree.gather([fails(), tree.play_out(root)])
        return await tree.gather([tree.play_out(root), tree.play_out(root)])

    assert len(grow(strategy).trajectories) == 2


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda tree, root: asyncio.gather(tree.play_out(root), tree.play_out(root)), "tree.gather"),
        (lambda tree, root: tree.expand(root, 2), "play_out"),
        (lambda tree, root: tree.play_out(root), "must return a list"),
        (lambda tree, root: tree.play_out([root]), "lists of nodes"),
        (lambda tree, root: tree.expand(root, 0), "above 0"),
        (lambda tree, root: tree.substitute(root, None), "needs a string"),
    ],
)
def test_a_mistake_in_a_strategy_is_named(misuse, message):
    async def strategy(tree, settings):
        (root,) = await tree.begin(1)
        return await misuse(tree, root)

    with pytest.raises(InputError, match=message):
        grow(strategy)


def test_a_given_reply_must_be_one_of_the_choices():
    async def strategy(tree, settings):
        (root,) = await tree.begin(1)
        await tree.substitute(root, "3")

    with pytest.raises(InputError, match="'3' is not among"):
        grow(strategy, Sum(choices=["1", "2"]))


def test_plays_of_a_program_stay_independent_after_equal_replies():
    class FirstRoleRepeats(SeedSampler):
        async def sample(self, request):
            replies = await super().sample(request)
            return [completion("0")] * len(replies) if request.policy == "first" else replies

    program = Program(run="programs:relay", roles=["first", "second"])
    try:
        episode = grow(four_plays, program, FirstRoleRepeats())
    finally:
        program.close()
    assert len({said(play)[1] for play in episode.trajectories}) == 4


def test_a_forced_reply_that_cannot_be_scored_fails_the_problem_with_the_reason():
    class Unscored(Sum):
        def advance(self, state, agent, reply):
            raise ScoringError("The judge is down.")

    episode = grow(play_once, Unscored(), prefixes={0: ForcedPrefix(["1"])})
    assert episode.failure == "A hint could not be scored: The judge is down."


def test_a_scripted_player_replies_to_a_prompt_beyond_the_models_context():
    class Scripted(Sum):
        def scripted_reply(self, state, agent):
            return "2"

    (play,) = grow(play_once, Scripted(), client=ScriptedClient, context=2).trajectories
    assert play.success and play.rewards["a"].team == 6
