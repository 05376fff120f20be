"""Rollouts whose replies come from a function instead of a model."""

import asyncio

from tiny_models import tiny_tokenizer

from marl_llm.algorithms import choose_algorithm
from marl_llm.env.guard import GuardedEnvironment
from marl_llm.env.replay import ReplayEnvironment
from marl_llm.env.text_env import TextEnv
from marl_llm.env.text_game import TextEnvironment
from marl_llm.rollout.chat import Speaker
from marl_llm.rollout.episodes import play_episodes
from marl_llm.rollout.tree import Stage
from marl_llm.settings import AlgorithmSettings, EnvSettings
from marl_llm.types import Completion
from marl_llm.waiting import run_sync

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
    stage=None,
    limits=None,
    max_new_tokens=16,
    **settings,
):
    """The coroutine that plays `env`, a TextEnv, Environment or other class, and the algorithm."""
    limits, environment = EnvSettings(**limits or {}), env
    if not hasattr(env, "begin"):
        bare = TextEnvironment(env) if isinstance(env, TextEnv) else ReplayEnvironment(env, env())
        environment = GuardedEnvironment(bare, limits.step_timeout)
    speakers = {
        role: Speaker(role, "shared" if shared else role, TOKENIZER, context, 1.0, max_new_tokens)
        for role in environment.roles
    }
    algorithm = choose_algorithm(AlgorithmSettings(**settings))
    where = Stage(environment, speakers, sampler, limits, **stage or {})
    problems = list(enumerate(seeds))
    return play_episodes(where, algorithm.shape, algorithm.settings, problems, "train", (0, 1)), algorithm


def play(env, script, **options):
    sampler = script if isinstance(script, ScriptedSampler) else ScriptedSampler(script)
    coroutine, algorithm = rollout(env, sampler, **options)
    episodes = run_sync(coroutine)
    if not algorithm.critic:
        for candidate, advantage in algorithm.advantages(episodes).items():
            candidate.advantage = advantage
    return episodes


def in_order(*replies):
    """A script that hands out these replies one after the other."""
    remaining = iter(replies)
    return lambda prompt, place: next(remaining)


def by_trajectory(episode):
    return [move.candidate.advantage for trajectory in episode.trajectories for move in trajectory.moves]
