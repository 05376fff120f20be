"""The `sokoban` environment: push every box onto a goal."""

import heapq
import math
import random
import re
import textwrap
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PositiveInt, validate_call

from marl_llm import InputError, Split, TextEnv, generate_problem
from marl_llm.problems import LineError, Source, load_text_problems
from marl_llm_envs.common.grid_team import GridTeam, Outcome, Role, numbered_lines
from marl_llm_envs.common.maze import MOVES, Cell, cells_within, step

_DRAWN = {"#": "#", " ": " ", ".": ".", " $": "$", ".$": "*", " @": "@", ".@": "+"}


@dataclass(frozen=True)
class Level:
    """A Sokoban position: the walls and goals, the boxes and the player."""

    rows: tuple[str, ...]  # what never moves: '#' a wall, '.' a goal, ' ' floor; walled all round
    boxes: frozenset[Cell]
    player: Cell
    moves: int = 0  # tried so far, the blocked ones too

    def at(self, cell: Cell) -> str:
        row, column = cell
        inside = 0 <= row < len(self.rows) and 0 <= column < len(self.rows[row])
        return self.rows[row][column] if inside else "#"

    def moved(self, move: str) -> "Level | None":
        """Returns the level after the move, or None if a wall or a stuck box blocks it."""
        ahead = step(self.player, move)
        if ahead not in self.boxes:
            return None if self.at(ahead) == "#" else replace(self, player=ahead)
        behind = step(ahead, move)
        if self.at(behind) == "#" or behind in self.boxes:
            return None
        return replace(self, boxes=self.boxes - {ahead} | {behind}, player=ahead)

    @property
    def solved(self) -> bool:
        return all(self.at(box) == "." for box in self.boxes)

    def __str__(self) -> str:
        pieces = dict.fromkeys(self.boxes, "$") | {self.player: "@"}
        return "\n".join(
            "".join(_DRAWN[cell + pieces.get((r, c), "")] for c, cell in enumerate(row))
            for r, row in enumerate(self.rows)
        )


def generate_level(
    size: int, boxes: int, wall_density: float, pulls: int, max_moves: int, seed: int, split: Split
) -> Level:
    """Returns a level that `pulls` pushes and at most `max_moves` moves solve."""

    def draw(rng: random.Random) -> Level | None:
        inside = range(1, size - 1)
        floor = [(r, c) for r in inside for c in inside if rng.random() >= wall_density]
        if len(floor) <= boxes:
            return None
        player, *goals = rng.sample(floor, boxes + 1)
        marks = dict.fromkeys(floor, " ") | dict.fromkeys(goals, ".")
        rows = tuple("".join(marks.get((r, c), "#") for c in range(size)) for r in range(size))
        level = Level(rows, frozenset(goals), player)
        length = 0
        for _ in range(pulls):
            walks = _walks(level)
            options = [
                (box, move)
                for box in sorted(level.boxes)
                for move in MOVES
                if step(box, move) in walks and step(box, move, 2) in walks
            ]
            if not options:
                return None
            box, move = rng.choice(options)
            length += walks[step(box, move)] + 1
            level = Level(rows, level.boxes - {box} | {step(box, move)}, step(box, move, 2))
        player, walk = rng.choice(list(_walks(level).items()))
        return None if level.solved or length + walk > max_moves else replace(level, player=player)

    advice = "Lower boxes, pulls or wall_density, or raise size or max_moves."
    return generate_problem(draw, seed, split, advice=advice, content=str)


def _walks(level: Level) -> dict[Cell, int]:
    """How far the player walks to each cell without touching a box."""
    free = tuple(
        "".join("#" if cell == "#" or (r, c) in level.boxes else "." for c, cell in enumerate(row))
        for r, row in enumerate(level.rows)
    )
    return cells_within(free, level.player)


_Position = tuple[Cell, frozenset[Cell]]  # the player and the boxes


class SearchResult(NamedTuple):
    """The solution that a search found, if any, and whether the search ran to its end."""

    moves: str | None
    finished: bool  # False: the budget ran out, so nothing is known

    @property
    def length(self) -> float:
        return math.inf if self.moves is None else len(self.moves)


def box_distance(level: Level) -> float:
    """Returns a lower bound on a solution: the pushes of each box, alone, to its nearest goal."""
    pushes = _pushes(level.rows)
    return sum(pushes.get(box, math.inf) for box in level.boxes)


def search(level: Level, budget: int, weight: int = 1) -> SearchResult:
    """Runs weighted A* over at most `budget` positions. Weight 1 is optimal, more is faster."""
    return _search(replace(level, moves=0), budget, weight)


@lru_cache(maxsize=4096)
def _search(level: Level, budget: int, weight: int) -> SearchResult:
    pushes = _pushes(level.rows)
    exits = _exits(level.rows)
    start = level.player, level.boxes
    left = box_distance(level)
    if left == math.inf:
        return SearchResult(None, True)
    shortest: dict[_Position, int] = {start: 0}
    frontier = [(0.0, left, "", start)]
    while frontier:
        _, left, moves, position = heapq.heappop(frontier)
        if left == 0:
            return SearchResult(moves, True)
        if len(shortest) > budget:
            return SearchResult(None, False)
        if len(moves) > shortest[position]:
            continue
        player, boxes = position
        length = len(moves) + 1
        for move, ahead, behind in exits[player]:
            after, remaining = (ahead, boxes), left
            if ahead in boxes:
                if behind in boxes or behind not in pushes:  # blocked, or lost for good
                    continue
                after = ahead, boxes - {ahead} | {behind}
                remaining = left - pushes[ahead] + pushes[behind]
            if length < shortest.get(after, math.inf) and (weight == 1 or after not in shortest):
                shortest[after] = length
                estimate = length + weight * remaining
                heapq.heappush(frontier, (estimate, remaining, moves + move, after))
    return SearchResult(None, True)


@lru_cache(maxsize=256)
def _exits(rows: tuple[str, ...]) -> dict[Cell, list[tuple[str, Cell, Cell]]]:
    """For each floor cell, the moves that no wall blocks, with the next two cells on their way."""
    floor = {(r, c) for r, row in enumerate(rows) for c, cell in enumerate(row) if cell != "#"}
    exits = {}
    for cell in floor:
        moves = [move for move in MOVES if step(cell, move) in floor]
        exits[cell] = [(move, step(cell, move), step(cell, move, 2)) for move in moves]
    return exits


@lru_cache(maxsize=256)
def _pushes(rows: tuple[str, ...]) -> dict[Cell, int]:
    """Returns the fewest pushes that take a lone box to a goal, from each cell where it can."""
    exits = _exits(rows)
    pushes = {(r, c): 0 for r, c in exits if rows[r][c] == "."}
    frontier = deque(pushes)
    while frontier:  # pulls the box away from the goals
        cell = frontier.popleft()
        for _, ahead, behind in exits[cell]:
            if behind in exits and ahead not in pushes:
                pushes[ahead] = pushes[cell] + 1
                frontier.append(ahead)
    return pushes


MAX_SIDE = 64
_LIMIT = f"{MAX_SIDE} by {MAX_SIDE}"
_SPELLINGS = str.maketrans("-_pPbB", "  @+$*")
_FIXED = str.maketrans("@$+*", "  ..")
_COMMENT = re.compile(r"#+\s*(?:\w\w[^#]*|\d)")  # as in "# Level 3" or "#3"
_ENCODED = re.compile(r"(?=.*[\d|])[\d#@+$*. |()]*[#|)]")  # as in "5#|#@$.#|5#"
_RUN = re.compile(r"(\d+)([#@+$*. |])")
_GROUP = re.compile(r"(\d*)\(([^()]*)\)")


def read_levels(text: str) -> Iterator[Level]:
    """Yields a file's levels. A line that is no board row, such as a title, ends a level."""
    rows: list[str] = []
    for number, line in [*numbered_lines(text), (0, "")]:
        row = _row(number, line)
        whole = row and not rows and "|" in row and not row.endswith("|")  # a level on one line
        if row:
            if not rows:
                first = number
            rows += row.rstrip("|").split("|")
        if rows and (whole or not row):
            yield _level(first, textwrap.dedent("\n".join(rows)).split("\n"))
            rows = []


def _row(number: int, line: str) -> str | None:
    row = line.partition(";")[0].translate(_SPELLINGS).expandtabs().rstrip()
    if "#" not in row or _COMMENT.fullmatch(line.strip()):
        return None
    if _ENCODED.fullmatch(row):
        row = _expanded(number, row)
    if not (unknown := set(row) - set("#@+$*. |")):
        return row
    if row.lstrip()[0] == "#":
        raise LineError(number, f"{min(unknown)!r} is no Sokoban symbol; a row holds only #@+$*. and floor.")
    return None  # a title such as "Level #3"


def _expanded(number: int, row: str) -> str:
    """Undoes run-length encoding: `3#` is `###`, and `2(#-)` is `#-#-`. A `|` stays."""
    room = MAX_SIDE * (MAX_SIDE + 1)
    while run := _RUN.search(row) or _GROUP.search(row):
        count = int(run[1][:9] or 1)
        if len(row) - len(run[0]) + count * len(run[2]) > room:
            raise LineError(number, f"the encoded level is larger than the limit, {_LIMIT}.")
        row = row[: run.start()] + run[2] * count + row[run.end() :]
    if set(row) & set("()"):
        raise LineError(number, "the brackets of this run-length encoded row do not match.")
    return row


def _level(line: int, rows: list[str]) -> Level:
    width = max(map(len, rows))
    if max(width, len(rows)) > MAX_SIDE:
        raise LineError(line, f"the level is {len(rows)} by {width}; the limit is {_LIMIT}.")
    cells = {(r, c): symbol for r, row in enumerate(rows) for c, symbol in enumerate(row)}
    players = [cell for cell, symbol in cells.items() if symbol in "@+"]
    boxes = [cell for cell, symbol in cells.items() if symbol in "$*"]
    goals = [cell for cell, symbol in cells.items() if symbol in ".*+"]
    level = "the level that starts here"
    if len(players) != 1:
        raise LineError(line, f"{level} has {len(players)} players; it needs one @ or +.")
    if not boxes or len(boxes) != len(goals):
        counts = f"{len(boxes)} boxes and {len(goals)} goals"
        raise LineError(line, f"{level} has {counts}; it needs as many of each.")
    if boxes == goals:
        raise LineError(line, f"{level} is solved already.")
    free = tuple(re.sub("[^#]", ".", row.ljust(width)) for row in rows)
    for r, c in cells_within(free, players[0]):
        if r in (0, len(rows) - 1) or c in (0, width - 1) or (r, c) not in cells:
            raise LineError(line, f"walls do not enclose {level}: see its row {r + 1}.")
    return Level(tuple(row.translate(_FIXED) for row in rows), frozenset(boxes), players[0])


_SCRIPT_BUDGET = 1_000_000
_SCRIPT_WEIGHT = 10
_EXAMPLES = {"5#|#.$@#|5#": "L", "3#|#.#|#$#|#@#|3#": "U", "4#|#@ #|##$#|##.#|4#": "RD"}


class Sokoban(GridTeam[Level]):
    """Sokoban for a tool agent and a planner.

    Args:
        size: the side of a generated level, with its outer walls.
        boxes: the boxes in a generated level.
        pulls: how often a box is pulled, starting from a solved level, to generate one.
        wall_density: the chance that an inner cell is a wall.
        problems: XSB or Boxoban files, in place of generated levels.
        max_moves: the moves, blocked ones too, after which an episode is truncated.
        search_budget: the positions that one search for a shortest solution may visit.
        max_turns: the turns after which an episode is truncated.
        solo: the role that plays alone, if one does.
        outcome_only: give the team reward only.
        examples: show worked examples before the board.
    """

    metadata: dict[str, Any] = {**TextEnv.metadata, "name": "sokoban_v0", "rewards_each_reply": True}  # noqa: RUF012
    rules = (
        "Sokoban: move @ to push each box $ onto a goal (.). # is a wall, * a box on a goal, "
        "+ you on a goal. A move is U (up), D (down), L (left) or R (right)."
    )
    answer = "the moves"

    @validate_call
    def __init__(
        self,
        *,
        size: Annotated[int, Field(ge=5, le=16)] = 6,
        boxes: Annotated[int, Field(ge=1, le=8)] = 1,
        pulls: Annotated[int, Field(ge=1, le=50)] = 3,
        wall_density: Annotated[float, Field(ge=0, lt=1)] = 0.1,
        problems: Source | None = None,
        max_moves: PositiveInt = 200,
        search_budget: PositiveInt = 20_000,
        max_turns: PositiveInt = 4,
        solo: Role | None = None,
        outcome_only: bool = False,
        examples: bool = False,
    ) -> None:
        levels = None
        if problems is not None:
            levels = load_text_problems(problems, read_levels, suffixes=[".xsb", ".sok", ".txt"])
        generate = partial(generate_level, size, boxes, wall_density, pulls, max_moves)
        shown = [(next(read_levels(text)), moves) for text, moves in _EXAMPLES.items() if examples]
        super().__init__(generate, levels, shown, solo, outcome_only, max_turns)
        self.max_moves = max_moves
        self.search_budget = search_budget

    def act(self, board: Level, action: str) -> Outcome[Level]:
        moved = board.moved(action)
        return Outcome(replace(moved or board, moves=board.moves + 1), moved is not None)

    def out_of_moves(self, board: Level) -> bool:
        return board.moves >= self.max_moves

    def distances(self, before: Level, after: Level) -> tuple[float, float]:
        """Returns shortest solutions, or box-to-goal distances if a search exceeds its budget."""
        far = search(before, self.search_budget)
        if far.finished and (near := search(after, self.search_budget)).finished:
            return far.length, near.length
        return box_distance(before), box_distance(after)

    def solution(self, board: Level) -> str:
        result = search(board, self.search_budget)
        if not result.finished:
            result = search(board, _SCRIPT_BUDGET, _SCRIPT_WEIGHT)
        if result.moves is None:
            gave_up = f"is not solved in {_SCRIPT_BUDGET:,} positions"
            why = "has no solution" if result.finished else gave_up
            raise InputError(f"This Sokoban position {why}, so there is no scripted reply.")
        return result.moves
