"""Plan-Path: reach the goal of a maze."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, validate_call

from marl_llm import TextEnv
from marl_llm.types import Split
from marl_llm_envs.maze import Maze, generate_maze
from marl_llm_envs.navigation import Navigation


@validate_call
def plan_path(
    *,
    size: Annotated[int, Field(ge=2, le=64)] = 5,
    wall_density: Annotated[float, Field(ge=0, lt=1)] = 0.15,
    distance: PositiveInt | tuple[PositiveInt, PositiveInt] = (2, 4),
    max_turns: PositiveInt | None = None,
    solo: Literal["navigator", "driver"] | None = None,
    outcome_only: bool = False,
) -> TextEnv[Any]:
    least, most = (distance, distance) if isinstance(distance, int) else distance
    if not least <= most or least >= size * size:
        raise ValueError(f"distance must be [least, most] moves that fit a maze of size {size}")

    def pick(seed: int, split: Split) -> Maze:
        return generate_maze(seed, split, size, wall_density, (least, most))

    return Navigation(pick, max_turns or most + 2, solo, outcome_only)
