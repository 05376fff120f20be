"""Small games, and long episodes."""

import copy
import random
import time
from typing import ClassVar

import gymnasium
import numpy as np

from marl_llm import TextEnv, Transition


class FirstMove(TextEnv):
    """x, o, x and o move. The first moves decide: `1` beats `0`. The second ones do not matter."""

    possible_agents: ClassVar = ["x", "o"]

    def start(self, seed, split):
        return ()

    def prompt(self, state, agent):
        return f"{agent} {'again' if state[1:] else 'first'}"

    def choices(self, state, agent):
        return ["0", "1"]

    def advance(self, state, agent, reply):
        if len(state := (*state, int(reply))) < 4:
            return Transition(state)
        lead = state[0] - state[1]
        return Transition(state, {"x": lead, "o": -lead}, done=True, success=bool(lead))

    def scripted_reply(self, state, agent):
        return "1"


class Long(TextEnv):
    """Two agents take `turns` turns, and then earn the number of replies that were `1`."""

    possible_agents: ClassVar = ["a", "b"]

    def __init__(self, turns):
        self.turns = turns

    def start(self, seed, split):
        return 0, 0

    def prompt(self, state, agent):
        return agent

    def advance(self, state, agent, reply):
        replies, ones = state = state[0] + 1, state[1] + (reply == "1")
        return Transition(state, ones * (done := replies == 2 * self.turns), done=done)


class Chain(TextEnv):
    """The team succeeds if the planner says `1`, and either worker does."""

    possible_agents: ClassVar = ["planner", "left", "right"]

    def start(self, seed, split):
        return ()

    def prompt(self, state, agent):
        return "go"

    def choices(self, state, agent):
        return ["0", "1"]

    def advance(self, state, agent, reply):
        won = len(state := (*state, reply == "1")) == 3 and state[0] and any(state[1:])
        return Transition(state, won, done=len(state) == 3, success=won)


class Dice(gymnasium.Env):
    """Rolls with both global generators, and takes `pause` seconds over it."""

    pause, resets = 0.0, 0

    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        np.random.seed(seed)
        type(self).resets += 1
        self.left = 5
        return "roll", {}

    def step(self, action):
        self.left -= 1
        first = random.random()
        time.sleep(self.pause)
        return f"{first} {np.random.random()}", float(action), not self.left, False, {}


class CopiedDice(Dice):
    def copy_for_fork(self):
        return copy.copy(self)


class Masked(gymnasium.Env):
    """Actions 5, 6 and 7, of which 6 is not allowed. An action earns its number."""

    action_space = gymnasium.spaces.Discrete(3, start=5)

    def __init__(self, names=None):
        self.names = {"choices": names} if names else {}

    def reset(self, *, seed=None, options=None):
        return {"prompt": "pick", "action_mask": np.array([1, 0, 1]), **self.names}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return "", action, True, False, {}
