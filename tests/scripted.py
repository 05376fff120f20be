"""Rollouts whose replies come from a function instead of a model."""

import asyncio

from tiny_models import tiny_tokenizer

from marl_llm.algorithms.unfinished import rank_unfinished
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.config.schema import EnvSettings
from marl_llm.env.isolation.guard import GuardedEnvironment
from marl_llm.env.replay import ReplayEnvironment
from marl_llm.env.text_env import TextEnv
from marl_llm.env.text_game import TextEnvironment
from marl_llm.methods import choose_algorithm
from marl_llm.rollout.expansion import RolloutContext
from marl_llm.rollout.role_client import RoleClient
from marl_llm.rollout.runner import RolloutRequest, play_episodes
from marl_llm.types import Completion, SamplingParams
from marl_llm.utils.aio import run_sync

TOKENIZER = tiny_tokenizer()


class ScriptedSampler:
    """`script(prompt, place)` gives the reply at that place of a request. One token per character."""

    def __init__(self, script):
        self.script, self.requests, self.batches, self._open = script, [], [], False

    async def sample(self, request):
        self.requests.append(request)
        if not self._open:
            self._open = True
            self.batches.append([])
        self.batches[-1].append(request)
        await asyncio.sleep(0)
        self._open = False
        prompt = TOKENIZER.decode(request.prompt_ids)
        return [completion(self.script(prompt, place)) for place in range(len(request.seeds))]


def completion(text, logprob=-1.0):
    ids = [token for char in text for token in TOKENIZER.encode(char, add_special_tokens=False)] or [2]
    return Completion(tuple(ids), (logprob,) * len(ids), text, "eos", 0)


def rollout(
    env,
    sampler,
    seeds=(0,),
    shared=False,
    context=4096,
    rollout_options=None,
    limits=None,
    max_new_tokens=16,
    **settings,
):
    """The coroutine that plays `env`, a TextEnv, Environment or other class, and the algorithm."""
    limits, environment = EnvSettings(**limits or {}), env
    if not hasattr(env, "begin"):
        bare = TextEnvironment(env) if isinstance(env, TextEnv) else ReplayEnvironment(env, env())
        environment = GuardedEnvironment(bare, limits.step_timeout)
    clients = {
        role: RoleClient(
            role, "shared" if shared else role, TOKENIZER, context, SamplingParams(), max_new_tokens
        )
        for role in environment.roles
    }
    algorithm = choose_algorithm(AlgorithmSettings(**settings))
    where = RolloutContext(environment, clients, sampler, limits, **rollout_options or {})
    request = RolloutRequest(list(enumerate(seeds)), "train", (0, 1), algorithm.strategy, algorithm.settings)
    return play_episodes(where, request), algorithm


def play(env, script, **options):
    sampler = script if isinstance(script, ScriptedSampler) else ScriptedSampler(script)
    coroutine, algorithm = rollout(env, sampler, **options)
    episodes = run_sync(coroutine)
    rank_unfinished(episodes, algorithm.settings.team_weight)
    if not algorithm.critic:
        algorithm.assign(episodes, algorithm.advantages(episodes))
    return episodes


def in_order(*replies):
    """A script that hands out these replies one after the other."""
    remaining = iter(replies)
    return lambda prompt, place: next(remaining)


def by_trajectory(episode):
    return [move.candidate.advantage for trajectory in episode.trajectories for move in trajectory.moves]
