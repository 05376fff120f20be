"""Tasks and estimators for runs that are made to fail in one way."""

import random
from typing import ClassVar

from marl_llm import TextEnv, Transition
from marl_llm.methods.grpo import grpo

DOORS = ("left", "middle", "right")
WORDS = ("apple", "river", "stone")


class Signal(TextEnv):
    """Only the sender sees the right door, which is the first in a `usual` share of problems."""

    possible_agents: ClassVar = ["sender", "listener"]

    def __init__(self, usual=0.0, reports_success=True, shows_message=True):
        self.usual = usual
        self.reports_success, self.shows_message = reports_success, shows_message

    def start(self, seed, split):
        rng = random.Random(seed)
        return DOORS[0] if rng.random() < self.usual else rng.choice(DOORS), rng.randrange(2), None

    def prompt(self, state, agent):
        door, room, message = state
        if agent == "sender":
            return f"Prize: {door}."
        heard = message if self.shows_message else "nothing"
        return f"Room {room}. Heard: {heard}. It may be an apple."

    def advance(self, state, agent, reply):
        if agent == "sender":
            return Transition((*state[:2], reply))
        won = reply == state[0]
        return Transition(state, team=float(won), done=True, success=won and self.reports_success)


class Pick(TextEnv):
    """The right reply is the same for all problems. `wins` says which."""

    possible_agents: ClassVar = ["picker"]

    def __init__(self, wins="a"):
        self.wins = wins

    def start(self, seed, split):
        return f"{split} {seed}"

    def prompt(self, state, agent):
        return f"{state} pick"

    def choices(self, state, agent):
        return ["a", "b"]

    def advance(self, state, agent, reply):
        return Transition(state, team=float(reply == self.wins), done=True, success=reply == self.wins)


def no_advantage(episode, settings):
    return {reply: 0.0 for _, reply in episode.moves()}


class TurnsAround:
    """GRPO for `args.steps` steps, and then its opposite."""

    steps = 0

    def __call__(self, episodes, settings):
        self.steps += 1
        if self.steps > settings.args["steps"]:
            replies = [reply for episode in episodes for _, reply in episode.moves()]
            return {reply: 1 - 2 * reply.reward.team for reply in replies}
        return {reply: value for episode in episodes for reply, value in grpo(episode, settings).items()}

    def state(self):
        return self.steps

    def restore(self, state):
        self.steps = state
