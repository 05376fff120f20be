"""Environments that break on some problems, in every way that one can."""

import asyncio
import ctypes
import os
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

from toy_envs import LateReward, Relay

from marl_llm import InputError, ScoringError, TextEnv, Transition


def throw(error):
    raise error


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


FAULTS = {
    "raise": lambda: {}["boom"],
    "sys.exit": lambda: sys.exit(3),
    "cancel": lambda: throw(asyncio.CancelledError()),
    "input": lambda: throw(InputError("a broken contract")),
    "scoring": lambda: throw(ScoringError("the judge is down")),
    "sleep": lambda: time.sleep(3600),
    "subprocess": lambda: subprocess.run(["sleep", "3600"]),
    "regex": lambda: re.match(r"(a+)+$", "a" * 64 + "b"),  # holds the interpreter lock
    "exit": lambda: os._exit(7),
    "segfault": segfault,
}


class Flaky(Relay):
    """Does `fault` in the method `where`, on every `every`-th seed. In `advance`, only in the second turn."""

    def __init__(self, fault="raise", where="advance", every=4, splits=("train", "validation", "test")):
        super().__init__()
        self.fault, self.where, self.every, self.splits = fault, where, every, splits

    def reach(self, where, seed, split):
        if where == self.where and seed % self.every == 0 and split in self.splits:
            FAULTS[self.fault]()

    def start(self, seed, split):
        self.reach("start", seed, split)
        return seed, split, 0, super().start(seed, split)

    def prompt(self, state, agent):
        if state[2]:
            self.reach("prompt", *state[:2])
        return super().prompt(state[3], agent)

    def advance(self, state, agent, reply):
        seed, split, replies, text = state
        if replies == 2:
            self.reach("advance", seed, split)
        result = super().advance(text, agent, reply)
        return Transition(**vars(result) | {"state": (seed, split, replies + 1, result.state)})


class AsyncFlaky(Flaky):
    async def advance(self, state, agent, reply):
        await asyncio.sleep(3600 if self.fault == "await" and state[0] % self.every == 0 else 0)
        return super().advance(state, agent, reply)


class PlainFlaky(LateReward):
    def __init__(self, fault="raise", where="step", every=4):
        super().__init__()
        self.fault, self.where, self.every = fault, where, every

    def reset(self, seed=None, options=None):
        if self.where == "reset" and seed % self.every == 0:
            FAULTS[self.fault]()
        super().reset(seed, options)

    def step(self, action):
        if self.where == "step" and self.said and self.seed % self.every == 0:
            FAULTS[self.fault]()
        super().step(action)


class Witness(TextEnv):
    """Reports on the process that it lives in. A reply may name a fault."""

    possible_agents = ("a",)

    def __init__(self, log=None, anything=None, steady=True):
        self.log, self.steady = log, steady
        print("built")

    def start(self, seed, split):
        return State()

    def prompt(self, state, agent):
        return "" if self.steady else str(os.getpid())

    def advance(self, state, agent, reply):
        if self.log:
            Path(self.log).write_text(reply)
        FAULTS.get(reply, int)()
        facts = {"pid": os.getpid(), "torch": "torch" in sys.modules, "states": State.alive}
        return Transition(State(), info=facts)

    def problem_count(self, split):
        return 5 if split == "test" else None

    def close(self):
        if self.log:
            Path(self.log).write_text("closed")


class State:
    alive = 0

    def __init__(self):
        State.alive += 1

    def __del__(self):
        State.alive -= 1
