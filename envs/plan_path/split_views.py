"""Plan-Path for three roles, who each see one thing: the goal's bearing, the trail, or walls."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from marl_llm import Split, TextEnv, Transition
from marl_llm_envs.common.maze import MOVES, Cell, Maze, step
from marl_llm_envs.plan_path.navigation import WORDS

ROLES = ("scout", "tracker", "driver")
BEARINGS = (*WORDS, "up left", "up right", "down left", "down right")
NOWHERE = "none"
_TASKS = {"scout": "Where is the goal?", "tracker": "Where were we last?", "driver": "Pick an open way."}


@dataclass(frozen=True)
class Journey:
    """The maze, the cells that the team has left, and this turn's messages."""

    maze: Maze
    trail: tuple[Cell, ...] = ()
    messages: tuple[str, ...] = ()

    @property
    def bearing(self) -> list[str]:
        """The ways towards the goal, whatever walls are in between."""
        here, goal = self.maze.position, self.maze.goal
        distance = math.dist(here, goal)
        return [word for word, move in WORDS.items() if math.dist(step(here, move), goal) < distance]

    @property
    def visited(self) -> list[str]:
        """The sides on which the team has been, the latest first."""
        sides = {step(self.maze.position, move): word for word, move in WORDS.items()}
        return [sides[cell] for cell in dict.fromkeys(reversed(self.trail)) if cell in sides]

    @property
    def open(self) -> list[str]:
        return [word for word, move in WORDS.items() if self.maze.moved(move)]


class SplitViews(TextEnv[Journey]):
    """A scout and a tracker each send a message, and a driver moves. Hitting a wall ends it.

    Args:
        pick: gives the maze of a seed and a split.
        max_turns: the moves after which an episode is truncated.
        solo: the role that moves alone, from its own view, if one does.
        outcome_only: give the team reward only.
        messages: the driver reads what the others say.
    """

    simultaneous = True

    def __init__(
        self,
        pick: Callable[[int, Split], Maze],
        max_turns: int,
        solo: str | None,
        outcome_only: bool,
        messages: bool,
    ) -> None:
        self.possible_agents = [solo] if solo else list(ROLES)
        self.pick = pick
        self.max_turns = max_turns
        self.outcome_only = outcome_only
        self.messages = messages
        self.metadata = TextEnv.metadata | {
            "name": "plan_path_split_v0",
            # Without its local reward, a message can only be judged by playing on.
            "rewards_each_reply": not outcome_only,
        }

    def start(self, seed: int, split: Split) -> Journey:
        return Journey(self.pick(seed, split))

    def due(self, state: Journey) -> Sequence[str]:
        *senders, mover = self.possible_agents
        return senders[len(state.messages) :] or [mover]

    def prompt(self, state: Journey, agent: str) -> str:
        if agent == "scout":
            return f"{_TASKS[agent]}\nGoal: {' '.join(state.bearing)}"
        if agent == "tracker":
            return f"{_TASKS[agent]}\nBeen: {' '.join(state.visited) or NOWHERE}"
        shown = zip(ROLES, state.messages if self.messages else (), strict=False)
        lines = [f"{role.title()}: {message}" for role, message in shown]
        return "\n".join([_TASKS[agent], *lines, f"Open: {' '.join(state.open)}"])

    def choices(self, state: Journey, agent: str) -> Sequence[str]:
        if agent == self.possible_agents[-1]:
            return list(WORDS)
        return BEARINGS if agent == "scout" else [*WORDS, NOWHERE]

    def advance(self, state: Journey, agent: str, reply: str) -> Transition[Journey]:
        """Local rewards give nothing for making an episode last: a message can only lose."""
        weight = 0.0 if self.outcome_only else 1.0  # of local rewards
        if agent != self.possible_agents[-1]:
            error = (_bearing_error if agent == "scout" else _trail_error)(state, reply)
            sent = replace(state, messages=(*state.messages, reply))
            info = {f"{agent}_right": float(error == 0)}
            return Transition(sent, local=-error * weight, info=info)
        maze = state.maze.moved(WORDS[reply]) if reply in WORDS else None
        if maze is None:
            return Transition(state, local=-2.0 * weight, done=True, info={"crashed": 1.0})
        progress = state.maze.distance - maze.distance
        return Transition(
            Journey(maze, (*state.trail, state.maze.position)),
            team=float(maze.solved),
            local=progress * weight,
            done=maze.solved,
            success=maze.solved,
            info={"crashed": 0.0},
        )

    def draw(self, state: Journey) -> str:
        return str(state.maze)

    def scripted_reply(self, state: Journey, agent: str) -> str:
        if agent == self.possible_agents[-1]:
            return list(WORDS)[list(MOVES).index(state.maze.shortest_path()[0])]
        return " ".join(state.bearing) if agent == "scout" else [*state.visited, NOWHERE][0]


def _bearing_error(state: Journey, message: str) -> float:
    """The share of ways, named or right, that are not both."""
    named, right = set(message.split()), set(state.bearing)
    return len(named ^ right) / len(named | right)


def _trail_error(state: Journey, message: str) -> float:
    """0 for the side of the last visit, 0.5 for that of an earlier one, and else 1."""
    if message == [*state.visited, NOWHERE][0]:
        return 0.0
    return 0.5 if message in state.visited else 1.0
