"""Tasks for `outcome.yaml` whose problems and rules come from Gymnasium and Reasoning Gym.

Each class only puts a state into words, and pays 1 at the end of a play that succeeds.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv, generate_random_map

from marl_llm import Split, TextEnv, Transition, generate_problem, require

_ADVICE = "The task has too few problems."


@dataclass(frozen=True)
class Crossing:
    """A lake's rows, and the number of the cell on which the walker stands."""

    rows: tuple[str, ...]
    cell: int = 0


@lru_cache(maxsize=256)
def _lake(rows: tuple[str, ...]) -> FrozenLakeEnv:
    return FrozenLakeEnv(desc=list(rows), is_slippery=False)


class Lake(TextEnv[Crossing]):
    """A long horizon: FrozenLake on random maps of 5x5 cells, which take at least eight moves to cross.

    The walker sees only which ways are safe. A step into a hole ends the play.
    """

    possible_agents = ("walker",)
    max_turns = 20
    WAYS = ("left", "down", "right", "up")  # in the order of Gymnasium's actions

    def start(self, seed: int, split: Split) -> Crossing:
        def draw(rng: random.Random) -> Crossing:
            return Crossing(tuple(generate_random_map(size=5, seed=rng.randrange(2**31))))

        return generate_problem(draw, seed, split, advice=_ADVICE)

    def prompt(self, state: Crossing, agent: str) -> str:
        return f"Cross the lake. Pick a way.\nSafe: {' '.join(self.safe_ways(state))}"

    def choices(self, state: Crossing, agent: str) -> Sequence[str]:
        return self.WAYS

    def advance(self, state: Crossing, agent: str, reply: str) -> Transition[Crossing]:
        if reply not in self.WAYS:
            return Transition(state, done=True)
        ((_, cell, reward, done),) = _lake(state.rows).P[state.cell][self.WAYS.index(reply)]
        return Transition(Crossing(state.rows, cell), team=float(reward), done=done, success=reward > 0)

    def draw(self, state: Crossing) -> str:
        return "\n".join([*state.rows, f"at cell {state.cell}"])

    def safe_ways(self, state: Crossing) -> list[str]:
        """Returns the ways that lead to another cell, and not into a hole."""
        tiles = "".join(state.rows)
        cells = {way: self.advance(state, "walker", way).state.cell for way in self.WAYS}
        return [way for way, cell in cells.items() if cell != state.cell and tiles[cell] != "H"]


@dataclass(frozen=True)
class Balance:
    """CartPole's four numbers, and the pushes so far."""

    physics: tuple[float, ...]
    pushes: int = 0


class Pole(TextEnv[Balance]):
    """A long horizon: CartPole's pole must stay up for 16 pushes, each of which lasts three frames."""

    possible_agents = ("driver",)
    WAYS = ("left", "right")  # in the order of Gymnasium's actions
    PUSHES = 16
    FRAMES = 3

    def start(self, seed: int, split: Split) -> Balance:
        def draw(rng: random.Random) -> Balance:
            physics, _ = CartPoleEnv().reset(seed=rng.randrange(2**31))
            return Balance(tuple(physics.tolist()))

        return generate_problem(draw, seed, split, advice=_ADVICE)

    def prompt(self, state: Balance, agent: str) -> str:
        _, _, angle, spin = state.physics
        lean = "right" if angle > 0 else "left"
        swing = "right" if spin > 0 else "left"
        speed = "fast" if abs(spin) > 0.5 else "slowly"
        return f"Push the cart to keep the pole up.\nIt leans {lean} and swings {swing} {speed}."

    def choices(self, state: Balance, agent: str) -> Sequence[str]:
        return self.WAYS

    def advance(self, state: Balance, agent: str, reply: str) -> Transition[Balance]:
        if reply not in self.WAYS:
            return Transition(state, done=True)
        cart = CartPoleEnv()
        cart.state = np.array(state.physics)
        for _ in range(self.FRAMES):
            physics, _, fell, _, _ = cart.step(self.WAYS.index(reply))
            if fell:
                return Transition(state, done=True)
        after = Balance(tuple(physics.tolist()), state.pushes + 1)
        stood = after.pushes == self.PUSHES
        return Transition(after, team=float(stood), done=stood, success=stood)


@dataclass(frozen=True)
class Sum:
    """A question and its answer, as Reasoning Gym words them."""

    question: str
    answer: str


class Sums(TextEnv[Sum]):
    """Prompts that seldom recur: Reasoning Gym's `chain_sum`, with two numbers of two digits.

    The reply is free text, and its last number is the answer.
    """

    possible_agents = ("solver",)

    def __init__(self) -> None:
        library = require("reasoning_gym", "reasoning_gym")
        sizes = {"min_terms": 2, "max_terms": 2, "min_digits": 2, "max_digits": 2}
        self._dataset = library.create_dataset("chain_sum", seed=0, **sizes)

    def start(self, seed: int, split: Split) -> Sum:
        def draw(rng: random.Random) -> Sum:
            entry = self._dataset[rng.randrange(2**31)]
            return Sum(entry["question"], entry["answer"])

        return generate_problem(draw, seed, split, advice=_ADVICE)

    def prompt(self, state: Sum, agent: str) -> str:
        return state.question

    def advance(self, state: Sum, agent: str, reply: str) -> Transition[Sum]:
        numbers = re.findall(r"-?\d+", reply)
        right = numbers[-1:] == [state.answer]
        return Transition(state, team=float(right), done=True, success=right)

    def scripted_reply(self, state: Sum, agent: str) -> str:
        return state.answer
