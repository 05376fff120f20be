"""The `plan_path` environment: reach the goal of a maze."""

import math
import random
import re
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, validate_call

from marl_llm import TextEnv, derive_seed
from marl_llm.problems import LineError, Source, load_text_problems
from marl_llm_envs.common.grid_team import GridTeam, Outcome, numbered_lines
from marl_llm_envs.common.maze import Maze, cells_within, generate_maze
from marl_llm_envs.plan_path.navigation import ROLES, Navigation, SplitViews

_FREE = ".GS"  # ground and swamp
_BLOCKED = "@OTW"  # out of bounds, trees and water
_TERRAIN = str.maketrans(dict.fromkeys(_FREE, ".") | dict.fromkeys(_BLOCKED, "#"))
_HEADER = re.compile(r"(type|height|width)[\s:=]+(\S+)", re.IGNORECASE)
_STARTS_PER_GOAL = 10


def read_map(text: str) -> tuple[str, ...]:
    """Returns the map's rows, with `.` for free and `#` for blocked."""
    lines = [(number, line.strip()) for number, line in numbered_lines(text) if line.strip()]
    header: dict[str, str] = {}
    for index, (number, line) in enumerate(lines):
        if line.lower() == "map":
            height, width = _side(header, "height", number), _side(header, "width", number)
            return _rows(lines[index + 1 :], height, width)
        if match := _HEADER.fullmatch(line):
            header[match[1].lower()] = match[2]
        elif line.lower().startswith("version"):
            advice = "Give the .map file; routes are drawn on it."
            raise LineError(number, f"scenario (.scen) files are not read. {advice}")
        elif line[0] not in "#;":
            raise LineError(number, f"expected 'type', 'height', 'width' or 'map', not {line!r:.40}.")
    raise LineError(lines[-1][0] if lines else 1, "the file ends before the line 'map'.")


def draw_routes(rows: tuple[str, ...], count: int, window: int, distance: tuple[int, int]) -> list[Maze]:
    """Returns up to `count` different mazes. A larger map gives a `window` around each goal."""
    rng = random.Random(derive_seed("routes", rows))
    height, width = len(rows), len(rows[0])
    goals = [index for index, cell in enumerate("".join(rows)) if cell == "."]
    goals = rng.sample(goals, min(len(goals), 10 * count))  # some may have no route
    starts_per_goal = max(_STARTS_PER_GOAL, math.ceil(count / max(1, len(goals))))
    mazes: dict[Maze, None] = {}
    for index in goals:
        row, column = divmod(index, width)
        top, left = _corner(rng, row, height, window), _corner(rng, column, width, window)
        part = tuple(line[left : left + window] for line in rows[top : top + window])
        goal = row - top, column - left
        within_reach = cells_within(part, goal, distance[1])
        starts = [cell for cell, moves in within_reach.items() if moves >= distance[0]]
        for start in rng.sample(starts, min(len(starts), starts_per_goal)):
            mazes[Maze(part, start, goal)] = None
        if len(mazes) >= count:
            break
    if not mazes:
        least, most = distance
        raise LineError(1, f"the map has no route of {least} to {most} moves. Lower distance.")
    return list(mazes)[:count]


def _corner(rng: random.Random, cell: int, side: int, window: int) -> int:
    """Draws where a `window` that holds `cell` begins, along one `side` of the map."""
    return rng.randint(max(0, cell - window + 1), max(0, min(cell, side - window)))


def _side(header: dict[str, str], name: str, line: int) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,5}", header.get(name, "")):
        raise LineError(line, f"the lines before 'map' must give the {name} as a positive whole number.")
    return int(header[name])


def _rows(lines: list[tuple[int, str]], height: int, width: int) -> tuple[str, ...]:
    for number, line in lines:
        if unknown := set(line.upper()) - set(_FREE + _BLOCKED):
            raise LineError(number, f"{min(unknown)!r} is no terrain; a map holds only {_FREE}{_BLOCKED}.")
        if len(line) != width:
            raise LineError(number, f"the row has {len(line)} cells, and the header says width {width}.")
    if len(lines) != height:
        last = lines[min(height, len(lines) - 1)][0] if lines else 1
        raise LineError(last, f"the map has {len(lines)} rows, and the header says height {height}.")
    return tuple(line.upper().translate(_TERRAIN) for _, line in lines)


_ROLES = {"navigator": ("navigator", "driver"), "tool": ("tool", "planner"), "split": ROLES}
_EXAMPLES = (
    (Maze(("...", "..#", "..."), position=(2, 2), goal=(2, 1)), "L"),
    (Maze(("#..", "...", ".#."), position=(2, 0), goal=(1, 0)), "U"),
    (Maze(("...", "#..", "..."), position=(0, 0), goal=(1, 1)), "RD"),
)


@validate_call
def plan_path(
    *,
    team: Literal["navigator", "tool", "split"] = "navigator",
    size: Annotated[int, Field(ge=2, le=64)] | None = None,
    wall_density: Annotated[float, Field(ge=0, lt=1)] | None = None,
    distance: PositiveInt | tuple[PositiveInt, PositiveInt] | Literal["any"] | None = None,
    problems: Source | None = None,
    routes: Annotated[int, Field(ge=1, le=100_000)] = 500,
    window: Annotated[int, Field(ge=2, le=64)] = 32,
    max_turns: PositiveInt | None = None,
    solo: Literal["navigator", "driver", "tool", "planner", "scout", "tracker"] | None = None,
    outcome_only: bool = False,
    examples: bool = False,
    messages: bool = True,
) -> TextEnv[Any]:
    """Builds the maze environment for one of three teams.

    The navigator's team defaults to small mazes, and the others to those of the AT-GRPO paper.

    Args:
        team: `navigator` for a navigator and a driver, who make one move a turn; `tool` for a tool
            agent and a planner, who give lists of moves; `split` for a scout, a tracker and a
            driver, who each see one thing.
        size: the side of a generated maze; by default 5, or 10 for the other teams.
        wall_density: the chance that a cell is a wall; by default 0.15, or 0.22 for the others.
        distance: the moves on the shortest path, as a number, `(least, most)` or `any`; by default
            2 to 4, or any for the other teams.
        problems: Moving AI `.map` files, in place of generated mazes.
        routes: how many mazes are drawn from each map.
        window: the side of the square that is cut from a larger map.
        max_turns: the turns after which an episode is truncated; by default the longest distance
            plus 2, 4 for the tool team, and three times the side for the split team.
        solo: the role that plays alone, if one does.
        outcome_only: give the team reward only.
        examples: show the tool team worked examples before the board.
        messages: false keeps what the scout and the tracker say from the split team's driver.
    """
    if solo and solo not in _ROLES[team]:
        raise ValueError(f"solo must be {' or '.join(_ROLES[team])} when team is '{team}'")
    tool, small = team == "tool", team == "navigator"
    if not messages and (team != "split" or solo):
        raise ValueError("messages needs the whole of team 'split'")
    if examples and not tool:
        raise ValueError("examples needs team 'tool'")
    side = window if problems is not None else size or (5 if small else 10)
    density = (0.15 if small else 0.22) if wall_density is None else wall_density
    least, most = _bounds(distance or ((2, 4) if small else "any"), side)
    generate = partial(generate_maze, size=side, wall_density=density, distance=(least, most))

    def read(text: str) -> list[Maze]:
        return draw_routes(read_map(text), routes, window, (least, most))

    maps = None if problems is None else load_text_problems(problems, read, suffixes=[".map"])
    if tool:
        role = solo if solo in ("tool", "planner") else None
        shown = _EXAMPLES if examples else ()
        return PathPlanning(generate, maps, shown, role, outcome_only, max_turns or 4)
    pick = maps.pick if maps else generate
    env = (
        Navigation(pick, max_turns or most + 2, solo, outcome_only)
        if small
        else SplitViews(pick, max_turns or 3 * side, solo, outcome_only, messages)
    )
    if maps:
        env.problem_count = maps.count
    return env


def _bounds(distance: int | tuple[int, int] | Literal["any"], size: int) -> tuple[int, int]:
    if distance == "any":
        return 1, size * size
    least, most = (distance, distance) if isinstance(distance, int) else distance
    if not least <= most or least >= size * size:
        raise ValueError(f"distance must be [least, most] moves that fit a maze of size {size}")
    return least, most


class PathPlanning(GridTeam[Maze]):
    """Plan-Path for a tool agent and a planner, who each give a whole list of moves."""

    metadata: dict[str, Any] = {**TextEnv.metadata, "name": "plan_path_tool_v0", "rewards_each_reply": True}  # noqa: RUF012
    rules = "Move @ to G. # is a wall and . is free. A move is U (up), D (down), L (left) or R (right)."
    answer = "the moves"

    def act(self, board: Maze, action: str) -> Outcome[Maze]:
        moved = board.moved(action)
        return Outcome(moved or board, moved is not None)

    def distances(self, before: Maze, after: Maze) -> tuple[float, float]:
        return before.distance, after.distance

    def solution(self, board: Maze) -> str:
        return board.shortest_path()
