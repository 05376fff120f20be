"""Cross-play: every player against, or with, every other."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from os import PathLike
from statistics import fmean
from typing import Any

from marl_llm.config.loading import Overrides
from marl_llm.env.payoffs import result_of
from marl_llm.errors import InputError
from marl_llm.rollout.players import RULES, Player
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.steps import Step
from marl_llm.training.lineups import Lineups, Plays
from marl_llm.training.returns import mean_with_interval
from marl_llm.types import Reward

_BUILT_IN = ("base", *RULES)


def crossplay(
    players: Sequence[str | PathLike[str]], overrides: Overrides = (), *, step: Step = None
) -> dict[str, Any]:
    """Plays each of `players` in each seat, with each of them in all other seats, on the same test problems.

    Args:
        players: runs, `RUN@STEP` or `RUN@best`, and any of `base`, `scripted` and `random`. The first run
            gives the environment, the evaluation's settings and the base model.
        overrides: changes to that run's configuration.
        step: for the runs that name none, as for `evaluate`.

    Returns:
        The names under `players`, and tables with a row and a column for each: `reward`, the row's mean
        return, with `ci95`, `win_rate`, `draw_rate`, `forfeit_rate`, `success_rate` and `episodes`.
    """
    names = [os.fspath(player) for player in players]
    runs = {name: _run_and_step(name) for name in names if name not in _BUILT_IN}
    if not runs:
        raise InputError("crossplay needs a run among its players, for the environment and the model.")
    with contextlib.ExitStack() as stack:
        lineups = Lineups(next(iter(runs.values()))[0].path, overrides, stack)
        environment = lineups.environment
        if len(agents := environment.agents) < 2:
            raise InputError("crossplay needs an environment with two or more agents.")

        steps = {}

        def team(name: str) -> Mapping[str, Player]:
            if name in RULES:
                return dict.fromkeys(environment.roles, Player(RULES[name]))
            if name not in runs:
                return lineups.base()
            folder, named_step = runs[name]
            by_role, steps[name] = lineups.team(folder, named_step or step)
            return by_role

        teams = list(map(team, names))
        numbers = range(len(names))
        # By agent, the number of its player. With two agents, one seating serves both of its players' rows.
        seatings = {
            (row, column, seat): tuple(row if agent == seat else column for agent in agents)
            for row, column, seat in product(numbers, numbers, agents)
        }
        distinct = list(dict.fromkeys(seatings.values()))
        wanted = [
            {agent: teams[number][environment.role(agent)] for agent, number in zip(agents, own, strict=True)}
            for own in distinct
        ]
        played = dict(zip(distinct, lineups.play(wanted), strict=True))
    cells = [
        [_cell({seat: played[seatings[row, column, seat]] for seat in agents}) for column in numbers]
        for row in numbers
    ]
    result: dict[str, Any] = {key: [[cell[key] for cell in row] for row in cells] for key in cells[0][0]}
    own = [number for number in numbers if names[number] in runs]
    if own[1:]:
        together = fmean(result["reward"][number][number] for number in own)
        mixed = fmean(result["reward"][row][column] for row, column in product(own, own) if row != column)
        result["own_partner_gain"] = together - mixed
    settings = lineups.config.eval.model_dump(include={"samples", "seed", "temperature", "top_p", "top_k"})
    return {
        "players": names,
        **result,
        "steps": steps,
        "problems": lineups.problems,
        "trained_problems": lineups.trained_problems,
        "settings": settings,
    }


def _run_and_step(name: str) -> tuple[RunFolder, str | None]:
    path, _, step = name.rpartition("@")
    return (RunFolder.open(path), step) if path and not os.path.exists(name) else (RunFolder.open(name), None)


def _cell(by_seat: Mapping[str, Plays]) -> dict[str, Any]:
    """The figures of one player over its seats. Each problem counts once in the interval."""
    returns: dict[int, list[float]] = defaultdict(list)
    flags = []
    for seat, problems in by_seat.items():
        for problem, play in ((problem, play) for problem, plays in problems.items() for play in plays):
            result = result_of(play, [seat], by_seat)
            returns[problem].append(play.rewards.get(seat, Reward()).total())
            flags.append((result == "win", result == "draw", seat in play.forfeits, play.success))
    mean, interval = mean_with_interval(list(map(fmean, returns.values())))
    rates = zip(
        ("win_rate", "draw_rate", "forfeit_rate", "success_rate"),
        map(fmean, zip(*flags, strict=True)),
        strict=True,
    )
    return {"reward": mean, "ci95": interval, **dict(rates), "episodes": len(flags)}
