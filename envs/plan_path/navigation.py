"""Plan-Path one move at a time: a navigator who sees, and a driver who moves."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from marl_llm import Split, TextEnv, Transition
from marl_llm_envs.common import after_echo
from marl_llm_envs.common.maze import Maze

WORDS = {"up": "U", "down": "D", "left": "L", "right": "R"}
_DIRECTION = re.compile(rf"\b({'|'.join(WORDS)})\b", re.IGNORECASE | re.ASCII)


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
