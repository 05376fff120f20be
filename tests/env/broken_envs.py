"""Environments with one fault each, and valid ones that resemble them."""

import asyncio
import contextlib
import math
import random
import threading

from plain_envs import Double, Relay, Vote

from marl_llm import TextEnv, Transition


class Sum(TextEnv):
    """Valid: the speaker passes a sum on, and the listener must say its value."""

    possible_agents = ("speaker", "listener")
    max_turns = 2

    def start(self, seed, split):
        return random.Random(seed).randrange(10, 10**6), ""

    def prompt(self, state, agent):
        return f"[bold]Add\t1 to {state[0]}.\x1b[2J" if agent == "speaker" else f"Heard: {state[1]}"

    def advance(self, state, agent, reply):
        won = agent == "listener" and self.right(state, reply)
        return Transition((state[0], reply), float(won), 0.25, won, won)

    def right(self, state, reply):
        return reply == str(state[0] + 1)

    def scripted_reply(self, state, agent):
        return str(state[0] + 1)


class Forfeit(Sum):
    """Valid: a bad reply hands the win to the opponent."""

    def advance(self, state, agent, reply):
        return Transition(state, local={"speaker": -1, "listener": 1}, done=True, success=True)


class EmptyWins(Sum):
    def right(self, state, reply):
        return reply in str(state[0] + 1)


class JunkWins(Sum):
    def right(self, state, reply):
        return reply == "banana"


class EchoWins(Sum):
    def right(self, state, reply):
        return str(state[0]) in reply


class Crashes(Sum):
    def right(self, state, reply):
        return int(reply) == state[0] + 1


class Exits(Sum):
    def right(self, state, reply):
        raise SystemExit(0)


class NotFinite(Sum):
    def advance(self, state, agent, reply):
        return Transition(state, math.nan)


class Endless(Sum):
    max_turns = None


class Blocks(Sum):
    def right(self, state, reply):
        threading.Event().wait()


class BlocksTheLoop(Sum):
    async def advance(self, state, agent, reply):
        threading.Event().wait()


class IgnoresCancellation(Sum):
    async def advance(self, state, agent, reply):
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(60)


class HidesChoices(Sum):
    choices = ("1", "2")


class BlocksWhenBuilt(Sum):
    def __init__(self):
        threading.Event().wait()


class HoldsTheInterpreter(Sum):
    def right(self, state, reply):
        return sum(range(10**15))


class ChangesState(Sum):
    def start(self, seed, split):
        return [seed + 10, ""]

    def advance(self, state, agent, reply):
        state[1] += reply[:3] + "."
        return Transition(state)


class KeepsStateOnSelf(Sum):
    def start(self, seed, split):
        self.number = seed
        return super().start(seed, split)

    def prompt(self, state, agent):
        return f"Add 1 to {self.number}"


class SeededWhenBuilt(Sum):
    def __init__(self):
        self.offset = random.getrandbits(64)

    def start(self, seed, split):
        return super().start(seed + self.offset, split)


class DropsSeedZero(Relay):
    def draw(self, seed):
        return random.Random(seed or None).getrandbits(64)


class SharedGenerator(Double):
    shared = random.Random()

    def reset(self, *, seed=None, options=None):
        self.shared.seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        return str(self.shared.random()), *super().step(action)[1:]


class NeverAccumulates(Relay):
    def _accumulate_rewards(self):
        pass


class SuccessAsText(Double):
    def step(self, action):
        return *super().step(action)[:4], {"success": ""}


class KeepsTheFinished(Vote):
    def step(self, actions):
        result = super().step(actions)
        self.agents = self.agents or [1, 2]
        return result


class NoEnvironment:
    pass
