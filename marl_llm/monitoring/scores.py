"""The figures of an evaluation: success with its interval, pass@k, majority vote and each role's return."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from math import comb
from statistics import NormalDist, fmean
from typing import Any

from marl_llm.algorithms.unfinished import plays_for_figures
from marl_llm.env.payoffs import result_of, show_a_game
from marl_llm.errors import TrainingError
from marl_llm.monitoring.metrics import outcome_metrics
from marl_llm.types import Episode, Reward, Trajectory

Plays = Sequence[Trajectory]  # the scored ones of one problem


def summarize(
    episodes: Sequence[Episode], samples: int, role_of: Mapping[str, str], game: bool = False
) -> dict[str, Any]:
    """The result of an evaluation.

    Args:
        episodes: `samples` consecutive episodes for each problem.
        samples: how often each problem was played.
        role_of: the role of each agent.
        game: the agents are known to be opponents, even if all these plays are draws.
    """
    game = game or show_a_game(episodes)
    problems = scored_plays(episodes, samples, game)
    if not problems:
        raise TrainingError(
            "No evaluation episode could be scored: the environment or its grader failed in each."
        )
    rate = pass_at(problems, 1)
    result = {
        "episodes": sum(map(len, problems)),
        "problems_scored": len(problems),
        "samples": samples,
        "success_rate": rate,
        # Plays of one problem are not independent, so each problem counts as one trial.
        "ci95": wilson_interval(rate * len(problems), len(problems)),
        "pass_at": {str(k): pass_at(problems, k) for k in (1, samples)},
        **majority_metrics(problems),
        "roles": role_results([play for plays in problems for play in plays], role_of, game),
        "game": game,
    }
    return result | {name: value for name, value in outcome_metrics(episodes).items() if name not in result}


def validation_metrics(
    episodes: Sequence[Episode], samples: int, role_of: Mapping[str, str], game: bool = False
) -> dict[str, float]:
    """Those figures of `summarize` that are logged as scalars during training."""
    metrics = outcome_metrics(episodes) | role_metrics(episodes, role_of, game)
    if samples > 1 and (problems := scored_plays(episodes, samples)):
        metrics["success_rate"] = pass_at(problems, 1)
        metrics[f"pass_at_{samples}"] = pass_at(problems, samples)
        metrics |= majority_metrics(problems)
    return metrics


def role_metrics(
    episodes: Sequence[Episode], role_of: Mapping[str, str], game: bool = False
) -> dict[str, float]:
    """`role_results` as scalars, of all scored plays."""
    game = game or show_a_game(episodes)
    plays = [play for plays in scored_plays(episodes, 1, game) for play in plays]
    results = role_results(plays, role_of, game) if plays else {}
    return {f"role/{role}/{name}": value for role, own in results.items() for name, value in own.items()}


def scored_plays(episodes: Sequence[Episode], samples: int, game: bool = False) -> list[Plays]:
    """By problem. A problem of which no play was scored is left out."""
    return list(plays_by_problem(episodes, samples, game).values())


def plays_by_problem(
    episodes: Sequence[Episode], samples: int, game: bool = False
) -> dict[int, list[Trajectory]]:
    """`scored_plays`, by each problem's number."""
    problems: dict[int, list[Trajectory]] = defaultdict(list)
    for number, plays in enumerate(plays_for_figures(episodes, game or show_a_game(episodes))):
        if plays:
            problems[number // samples] += plays
    return dict(problems)


def pass_at(problems: Sequence[Plays], k: int) -> float:
    """The unbiased estimate of the chance that any of k plays succeeds.

    A problem with fewer than k scored plays counts with those that it has, which can only lower the figure.
    """

    def chance(plays: Plays) -> float:
        drawn = min(k, len(plays))
        return 1 - comb(sum(not play.success for play in plays), drawn) / comb(len(plays), drawn)

    return fmean(map(chance, problems))


def majority_metrics(problems: Sequence[Plays]) -> dict[str, float]:
    """The success of each problem's most frequent answer. Empty without several plays or named answers."""

    def success(plays: Plays) -> float:
        votes: dict[str, list[bool]] = defaultdict(list)
        for play in plays:
            if play.answer is not None:
                votes[play.answer].append(play.success)
        most = max(map(len, votes.values()), default=0)
        # A tie counts as a draw by lot.
        return fmean(fmean(own) for own in votes.values() if len(own) == most) if votes else 0.0

    named = any(play.answer is not None for plays in problems for play in plays)
    several = any(len(plays) > 1 for plays in problems)
    return {"majority_success_rate": fmean(map(success, problems))} if named and several else {}


def role_results(plays: Plays, role_of: Mapping[str, str], game: bool = False) -> dict[str, dict[str, float]]:
    """Each role's mean return. In a `game` also its wins and draws, and wherever there are any, forfeits."""
    sides: dict[str, list[str]] = defaultdict(list)
    for agent, role in role_of.items():
        sides[role].append(agent)
    has_opponents = game and len(sides) > 1
    has_forfeits = any(play.forfeits and not play.crash for play in plays)
    results = {}
    for role, side in sides.items():
        # Where an opponent takes a trained role's seat at times, its plays are not the role's.
        own = [play for play in plays if not play.stand_ins.issuperset(side)] or plays
        returns = (play.rewards.get(agent, Reward()).total() for play in own for agent in side)
        results[role] = {"reward": fmean(returns)}
        if has_opponents:
            ends = Counter(result_of(play, side, role_of) for play in own)
            results[role] |= {"win_rate": ends["win"] / len(own), "draw_rate": ends["draw"] / len(own)}
        if has_opponents or has_forfeits:
            results[role]["forfeit_rate"] = fmean(not play.forfeits.isdisjoint(side) for play in own)
    return results


def wilson_interval(successes: float, trials: int) -> list[float]:
    z = NormalDist().inv_cdf(0.975)
    centre = (successes + z**2 / 2) / (trials + z**2)
    half = z * (successes * (trials - successes) / trials + z**2 / 4) ** 0.5 / (trials + z**2)
    return [centre - half if successes else 0.0, centre + half if successes < trials else 1.0]
