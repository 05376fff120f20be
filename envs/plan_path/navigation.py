"""Plan-Path one move at a time, with a driver who moves on what the others say.

In `Navigation` one navigator sees the maze. In `SplitViews` three roles each see one thing: the
goal's bearing, the trail, or walls.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from marl_llm import Split, TextEnv, Transition
from marl_llm_envs.common import after_echo
from marl_llm_envs.common.maze import MOVES, Cell, Maze, step

WORDS = {"up": "U", "down": "D", "left": "L", "right": "R"}
_DIRECTION = re.compile(rf"\b({'|'.join(WORDS)})\b", re.IGNORECASE | re.ASCII)

ROLES = ("scout", "tracker", "driver")
BEARINGS = (*WORDS, "up left", "up right", "down left", "down right")
NOWHERE = "none"
_TASKS = {"scout": "Where is the goal?", "tracker": "Where were we last?", "driver": "Pick an open way."}


@dataclass(frozen=True)
class NavigationState:
    """The maze, and the navigator's message to the driver."""

    maze: Maze
    message: str = ""


class Navigation(TextEnv[NavigationState]):
    """A navigator sees the maze and names a direction. A driver reads only that, and moves.

    Args:
        pick: gives the maze of a seed and a split.
        max_turns: the turns after which an episode is truncated.
        solo: the role that plays alone, if one does.
        outcome_only: give the team reward only.
    """

    metadata: dict[str, Any] = {**TextEnv.metadata, "name": "plan_path_v0", "rewards_each_reply": True}  # noqa: RUF012

    def __init__(
        self, pick: Callable[[int, Split], Maze], max_turns: int, solo: str | None, outcome_only: bool
    ) -> None:
        self.possible_agents = [solo] if solo else ["navigator", "driver"]
        self.pick = pick
        self.max_turns = max_turns
        self.outcome_only = outcome_only

    def start(self, seed: int, split: Split) -> NavigationState:
        return NavigationState(self.pick(seed, split))

    def prompt(self, state: NavigationState, agent: str) -> str:
        if agent != self.possible_agents[0]:
            return f"Which way does the navigator say? One word.\nNavigator: {state.message}"
        maze = state.maze
        open_sides = " ".join(word for word, move in WORDS.items() if maze.moved(move))
        goal = _goal_direction(maze)
        return f"Pick an open way to the goal. One word.\nGoal: {goal}\nOpen: {open_sides}"

    def advance(self, state: NavigationState, agent: str, reply: str) -> Transition[NavigationState]:
        """Both roles are scored on the move that they name; only the last role's move is made."""
        if _echo_would_win(state.maze) and agent == self.possible_agents[0]:
            reply = after_echo(reply, self.prompt(state, agent))
        named = {word.lower() for word in _DIRECTION.findall(reply)}
        move = WORDS[named.pop()] if len(named) == 1 else None  # listing several ways names none
        moved = state.maze.moved(move) if move else None
        closer = moved is not None and moved.distance < state.maze.distance
        solved = moved is not None and moved.solved
        one_word = reply.strip().lower() in WORDS
        form = (0.1 if one_word else 0.0) + (0.1 if moved else 0.0)
        local = 0.0 if self.outcome_only else form + (0.8 if closer else 0.0)
        team = float(solved)
        if agent != self.possible_agents[-1]:
            return Transition(NavigationState(state.maze, reply.strip()), team, local)
        maze = moved or state.maze
        info = {"distance": maze.distance}
        return Transition(NavigationState(maze), team, local, done=solved, success=solved, info=info)

    def draw(self, state: NavigationState) -> str:
        return str(state.maze)

    def scripted_reply(self, state: NavigationState, agent: str) -> str:
        move = state.maze.shortest_path()[0]
        return next(word for word in WORDS if WORDS[word] == move)

    def reference_answer(self, state: NavigationState) -> str:
        return self.scripted_reply(state, self.possible_agents[0])


def _echo_would_win(maze: Maze) -> bool:
    """Whether the player is in a dead end beside the goal, so the prompt names only the right way.

    No longer route passes through such a cell.
    """
    open_sides = [move for move in WORDS.values() if maze.moved(move)]
    return maze.distance == 1 and len(open_sides) == 1


def _goal_direction(maze: Maze) -> str:
    """Returns the direction of the goal on each axis, whatever walls are in between.

    Each axis keeps its place. If the likelier word always came first, a model would learn to copy
    it, stop exploring, and never learn about walls.
    """
    rows, columns = maze.goal[0] - maze.position[0], maze.goal[1] - maze.position[1]
    return f"{_way(rows, 'up', 'down')}, {_way(columns, 'left', 'right')}"


def _way(offset: int, backward: str, forward: str) -> str:
    if offset == 0:
        return "level"
    return backward if offset < 0 else forward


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
