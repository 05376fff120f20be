"""What each role's training adds to its team: the loss without it, and its Shapley value."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from math import comb
from os import PathLike
from statistics import fmean
from typing import Any

from marl_llm.config.loading import Overrides
from marl_llm.errors import TrainingError
from marl_llm.policies.policy import is_frozen
from marl_llm.runs.steps import Step
from marl_llm.training.lineups import Lineups
from marl_llm.training.returns import mean_with_interval
from marl_llm.types import Trajectory

MOST_FOR_SHAPLEY = 4  # roles; it takes an evaluation of every subset
Coalition = frozenset[str]  # the roles that play trained
_MEASURES: dict[str, Callable[[Trajectory], float]] = {
    "success_rate": lambda play: play.success,
    "team_reward": lambda play: fmean([reward.team for reward in play.rewards.values()] or [0]),
}


def contributions(
    run: str | PathLike[str], overrides: Overrides = (), *, step: Step = None
) -> dict[str, Any]:
    """Plays a run's test problems with some of its trained roles replaced by the untrained model.

    Args:
        run: the run's folder.
        overrides: changes to its configuration, as for `evaluate`.
        step: as for `evaluate`.

    Returns:
        For `success_rate` and for `team_reward`: the `trained` and `untrained` team's, and under `roles` each
        one's `removal` loss and, for up to four roles, its `shapley` value. Each is a `mean` with its `ci95`.
    """
    with contextlib.ExitStack() as stack:
        lineups = Lineups(run, overrides, stack)
        trained, scored_step = lineups.team(lineups.folder, step)
        untrained = lineups.base()
        roles = [role for role in lineups.environment.roles if not is_frozen(lineups.config, role)]
        everyone, count = frozenset(roles), len(roles)
        sizes = range(count + 1) if count <= MOST_FOR_SHAPLEY else (0, count - 1, count)
        coalitions = [frozenset(some) for size in sizes for some in combinations(roles, size)]
        wanted = [untrained | {role: trained[role] for role in some} for some in coalitions]
        played = dict(zip(coalitions, lineups.play(wanted), strict=True))
    # Differences are paired, so a problem counts only if every line-up was scored on it.
    if not (problems := sorted(set.intersection(*map(set, played.values())))):
        raise TrainingError("No problem was scored under every line-up.")
    result: dict[str, Any] = {
        "problems": lineups.problems,
        "problems_scored": len(problems),
        "trained_problems": lineups.trained_problems,
        "step": scored_step,
    }
    for name, measure in _MEASURES.items():
        values = [
            {some: fmean(map(measure, played[some][problem])) for some in coalitions} for problem in problems
        ]
        by_role: dict[str, Any] = {}
        for role in roles:
            by_role[role] = {"removal": _estimate([own[everyone] - own[everyone - {role}] for own in values])}
            if count <= MOST_FOR_SHAPLEY:
                by_role[role]["shapley"] = _estimate([shapley(own, role) for own in values])
        ends = {"trained": everyone, "untrained": frozenset[str]()}
        result[name] = {key: _estimate([own[some] for own in values]) for key, some in ends.items()} | {
            "roles": by_role
        }
    return result


def shapley(values: Mapping[Coalition, float], role: str) -> float:
    """Returns what `role` adds on average, over all orders of joining. `values` has every coalition's."""
    count = max(map(len, values))
    others = (some for some in values if role not in some)
    return sum(
        (values[some | {role}] - values[some]) / (count * comb(count - 1, len(some))) for some in others
    )


def _estimate(values: Sequence[float]) -> dict[str, Any]:
    return dict(zip(("mean", "ci95"), mean_with_interval(values), strict=True))
