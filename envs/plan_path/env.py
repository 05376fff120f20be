"""The `plan_path` environment: reach the goal of a maze."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, validate_call

from marl_llm import TextEnv
from marl_llm.problems import Source, load_text_problems
from marl_llm_envs.common.grid_team import GridTeam, Outcome
from marl_llm_envs.common.maze import Maze, generate_maze
from marl_llm_envs.plan_path.files import draw_routes, read_map
from marl_llm_envs.plan_path.navigation import Navigation
from marl_llm_envs.plan_path.split_views import ROLES, SplitViews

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
        team: `navigator` for a navigator and a driver, who make one move a turn; `tool` for a tool agent
            and a planner, who give lists of moves; `split` for a scout, a tracker and a driver, who each
            see one thing.
        size: the side of a generated maze; by default 5, or 10 for the other teams.
        wall_density: the chance that a cell is a wall; by default 0.15, or 0.22 for the other teams.
        distance: the moves on the shortest path, as a number, `(least, most)` or `any`; by default 2 to 4,
            or any for the other teams.
        problems: Moving AI `.map` files, in place of generated mazes.
        routes: how many mazes are drawn from each map.
        window: the side of the square that is cut from a larger map.
        max_turns: the turns after which an episode is truncated; by default the longest distance plus 2,
            4 for the tool team, and three times the side for the split team.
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
        return PathPlanning(generate, maps, _EXAMPLES if examples else (), role, outcome_only, max_turns or 4)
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
