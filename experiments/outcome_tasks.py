"""Small tasks that pay only an outcome, for `outcome.yaml`. `outcome_libraries.py` has three more.

The team earns 1 at the end of a play that succeeds, and nothing else. No problem is in two splits.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from marl_llm import Prompt, Split, TextEnv, Transition, generate_problem

Problem = TypeVar("Problem")
DOORS = ("left", "middle", "right")
NAMES = (
    *("Ann", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gus", "Hana", "Ivan", "June", "Kai", "Lena"),
    *("Max", "Nina", "Omar", "Pia", "Ray", "Sara", "Tom", "Uma", "Vic", "Will", "Yara", "Zoe"),
)


@dataclass(frozen=True)
class Play(Generic[Problem]):
    """A problem, and all replies to it so far."""

    problem: Problem
    replies: tuple[str, ...] = ()


class InOrder(TextEnv[Play[Problem]]):
    """A task whose agents reply in order, and whose play is paid after `length` replies."""

    length: int

    def draw_problem(self, rng: random.Random) -> Problem:
        raise NotImplementedError

    def is_solved(self, problem: Problem, replies: Sequence[str]) -> bool:
        raise NotImplementedError

    def is_lost(self, problem: Problem, replies: Sequence[str]) -> bool:
        """Whether the play ends early, after these replies."""
        return False

    def start(self, seed: int, split: Split) -> Play[Problem]:
        return Play(problem_of(self.draw_problem, seed, split))

    def advance(self, state: Play[Problem], agent: str, reply: str) -> Transition[Play[Problem]]:
        after = replace(state, replies=(*state.replies, reply))
        if self.is_lost(after.problem, after.replies):
            return Transition(after, done=True)
        done = len(after.replies) == self.length
        solved = done and self.is_solved(after.problem, after.replies)
        return Transition(after, team=float(solved), done=done, success=solved)


def problem_of(draw: Callable[[random.Random], Problem], seed: int, split: Split) -> Problem:
    """Returns the problem of `seed`, from those that belong to `split`."""
    return generate_problem(draw, seed, split, advice="The task has too few problems.")


Rooms = tuple[tuple[str, str], ...]  # each room's name and its right door, in the order of play


class Signal(InOrder[Rooms]):
    """Signalling with choices. In each of four rooms, only the sender sees which door is right.

    It may say one of three words, which mean nothing at first. The listener must pick all four doors, and
    a wrong one ends the play.
    """

    possible_agents = ("sender", "listener")
    length = 8
    ROOMS = ("hall", "kitchen", "garden", "tower")
    WORDS = ("apple", "river", "stone")

    def draw_problem(self, rng: random.Random) -> Rooms:
        return tuple((room, rng.choice(DOORS)) for room in rng.sample(self.ROOMS, 4))

    def prompt(self, state: Play[Rooms], agent: str) -> str:
        room, door = state.problem[len(state.replies) // 2]
        if agent == "sender":
            return f"Send a word to your partner.\nRoom: {room}\nPrize: {door}"
        return f"Pick a door.\nRoom: {room}\nYour partner says: {state.replies[-1]}"

    def choices(self, state: Play[Rooms], agent: str) -> Sequence[str]:
        return self.WORDS if agent == "sender" else DOORS

    def is_lost(self, problem: Rooms, replies: Sequence[str]) -> bool:
        return any(pick != door for pick, (_, door) in zip(replies[1::2], problem, strict=False))

    def is_solved(self, problem: Rooms, replies: Sequence[str]) -> bool:
        return list(replies[1::2]) == [door for _, door in problem]

    def scripted_reply(self, state: Play[Rooms], agent: str) -> str:
        _, door = state.problem[len(state.replies) // 2]
        return self.WORDS[DOORS.index(door)] if agent == "sender" else door


Order = tuple[str, ...]  # a name, a colour and a thing, in any order


class Message(InOrder[Order]):
    """Signalling with free text. The sender reads three words, of which one is a thing, and writes freely.

    The listener must pick that thing's shelf. Nobody is told which word matters, or what a shelf holds.
    """

    possible_agents = ("sender", "listener")
    length = 2
    COLOURS = ("red", "blue", "green", "yellow", "black", "white")
    THINGS = ("bread", "soap", "paint", "rope")
    SHELVES = ("north", "south", "east", "west")
    # Without an example, a small model's first tokens seldom have anything to do with the order.
    EXAMPLE = (
        {"role": "user", "content": "Pick one: soon chair over"},
        {"role": "assistant", "content": "chair"},
    )

    def draw_problem(self, rng: random.Random) -> Order:
        words = [rng.choice(NAMES), rng.choice(self.COLOURS), rng.choice(self.THINGS)]
        return tuple(rng.sample(words, 3))

    def prompt(self, state: Play[Order], agent: str) -> Prompt:
        if agent == "sender":
            return [*self.EXAMPLE, {"role": "user", "content": f"Pick one: {' '.join(state.problem)}"}]
        return f"Pick a shelf.\nYour partner says: {state.replies[0].strip()}"

    def choices(self, state: Play[Order], agent: str) -> Sequence[str] | None:
        return None if agent == "sender" else self.SHELVES

    def is_solved(self, problem: Order, replies: Sequence[str]) -> bool:
        return replies[1] == self._shelf(problem)

    def scripted_reply(self, state: Play[Order], agent: str) -> str:
        return self._thing(state.problem) if agent == "sender" else self._shelf(state.problem)

    def _thing(self, problem: Order) -> str:
        return next(word for word in problem if word in self.THINGS)

    def _shelf(self, problem: Order) -> str:
        return self.SHELVES[self.THINGS.index(self._thing(problem))]


Parcel = tuple[str, int, str]  # for whom, its number, and what it is like


class Usual(InOrder[Parcel]):
    """The right replies are nearly always the same: a tube and a green stamp.

    One parcel in ten is fragile, and needs a box and a red stamp. Nobody is told these rules.
    """

    possible_agents = ("packer", "clerk")
    length = 2
    KINDS = ("small", "light", "plain", "flat", "soft", "new", "cheap", "dry", "round", "fragile")

    def draw_problem(self, rng: random.Random) -> Parcel:
        return rng.choice(NAMES), rng.randrange(10, 100), rng.choice(self.KINDS)

    def prompt(self, state: Play[Parcel], agent: str) -> str:
        name, number, kind = state.problem
        task = "Pick a wrapping." if agent == "packer" else "Pick a stamp."
        return f"{task}\nParcel {number} for {name} is {kind}."

    def choices(self, state: Play[Parcel], agent: str) -> Sequence[str]:
        return ("bag", "box", "tube") if agent == "packer" else ("blue", "green", "red")

    def is_solved(self, problem: Parcel, replies: Sequence[str]) -> bool:
        return tuple(replies) == self._right_replies(problem)

    def scripted_reply(self, state: Play[Parcel], agent: str) -> str:
        return self._right_replies(state.problem)[len(state.replies)]

    def _right_replies(self, problem: Parcel) -> tuple[str, str]:
        return ("box", "red") if problem[2] == "fragile" else ("tube", "green")


Clues = tuple[str, ...]  # one for each dial


class Lock(InOrder[Clues]):
    """A rare success. Two agents take turns at four dials, and a guess opens the lock once in 81 tries.

    Each dial shows an animal, and must be set to the colour of that animal's kind. Nobody is told which.
    """

    possible_agents = ("first", "second")
    length = 4
    COLOURS = ("red", "green", "blue")
    ANIMALS = (("dog", "horse"), ("eagle", "crow"), ("shark", "trout"))  # by colour

    def draw_problem(self, rng: random.Random) -> Clues:
        return tuple(rng.choice(rng.choice(self.ANIMALS)) for _ in range(self.length))

    def prompt(self, state: Play[Clues], agent: str) -> str:
        return f"Set the dial to a colour.\nIt shows: {state.problem[len(state.replies)]}"

    def choices(self, state: Play[Clues], agent: str) -> Sequence[str]:
        return self.COLOURS

    def is_solved(self, problem: Clues, replies: Sequence[str]) -> bool:
        return list(replies) == [self._colour(animal) for animal in problem]

    def scripted_reply(self, state: Play[Clues], agent: str) -> str:
        return self._colour(state.problem[len(state.replies)])

    def _colour(self, animal: str) -> str:
        return next(colour for colour, kind in zip(self.COLOURS, self.ANIMALS, strict=True) if animal in kind)
