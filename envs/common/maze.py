"""Plan-Path's mazes and their generator, with the moves and the search that Sokoban shares."""

import math
import random
from collections import deque
from dataclasses import dataclass, replace
from functools import lru_cache

from marl_llm import Split, generate_problem

Cell = tuple[int, int]  # row, column
MOVES: dict[str, Cell] = {"U": (-1, 0), "D": (1, 0), "L": (0, -1), "R": (0, 1)}


@dataclass(frozen=True)
class Maze:
    """A grid of walls, with the player's position and the goal."""

    rows: tuple[str, ...]  # '.' is free, '#' a wall
    position: Cell
    goal: Cell

    def moved(self, move: str) -> "Maze | None":
        """Returns the maze after the move, or None if a wall or the edge blocks it."""
        cell = _neighbour(self.rows, self.position, move)
        return None if cell is None else replace(self, position=cell)

    @property
    def solved(self) -> bool:
        return self.position == self.goal

    @property
    def distance(self) -> int:
        """The length of the shortest path. It is ground truth: never put it in a prompt."""
        return _distances(self.rows, self.goal)[self.position]

    def shortest_path(self) -> str:
        path = ""
        maze = self
        while not maze.solved:
            moved = {move: maze.moved(move) for move in MOVES}
            _, move, maze = min((after.distance, move, after) for move, after in moved.items() if after)
            path += move
        return path

    def __str__(self) -> str:
        marks = {self.goal: "G", self.position: "@"}
        lines = [
            "".join(marks.get((r, c), cell) for c, cell in enumerate(row)) for r, row in enumerate(self.rows)
        ]
        return "\n".join(lines)


def generate_maze(seed: int, split: Split, size: int, wall_density: float, distance: tuple[int, int]) -> Maze:
    """Returns a maze whose shortest path has between `distance[0]` and `distance[1]` moves."""

    def draw(rng: random.Random) -> Maze | None:
        cells = "".join("#" if rng.random() < wall_density else "." for _ in range(size * size))
        rows = tuple(cells[first : first + size] for first in range(0, size * size, size))
        goal = rng.randrange(size), rng.randrange(size)
        if rows[goal[0]][goal[1]] == "#":
            return None
        least, most = distance
        starts = [cell for cell, moves in _distances(rows, goal).items() if least <= moves <= most]
        return Maze(rows, rng.choice(starts), goal) if starts else None

    advice = "Lower distance or wall_density, or raise size."
    return generate_problem(draw, seed, split, advice=advice, content=_content)


def _content(maze: Maze) -> str:
    """Returns the text that decides the split. A change would test old runs on training mazes."""
    return f"Maze(rows={maze.rows}, position={maze.position}, goal={maze.goal})"


def step(cell: Cell, move: str, times: int = 1) -> Cell:
    """Returns the cell that lies `times` moves away, whatever is in between."""
    return cell[0] + MOVES[move][0] * times, cell[1] + MOVES[move][1] * times


def _neighbour(rows: tuple[str, ...], cell: Cell, move: str) -> Cell | None:
    row, column = step(cell, move)
    free = 0 <= row < len(rows) and 0 <= column < len(rows[row]) and rows[row][column] == "."
    return (row, column) if free else None


def cells_within(rows: tuple[str, ...], origin: Cell, moves: float = math.inf) -> dict[Cell, int]:
    """Returns the cells that at most `moves` moves from `origin` reach, each with its distance."""
    distances = {origin: 0}
    frontier = deque([origin])
    while frontier and distances[frontier[0]] < moves:
        cell = frontier.popleft()
        for move in MOVES:
            neighbour = _neighbour(rows, cell, move)
            if neighbour and neighbour not in distances:
                distances[neighbour] = distances[cell] + 1
                frontier.append(neighbour)
    return distances


_distances = lru_cache(maxsize=64)(cells_within)
