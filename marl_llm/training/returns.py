"""The team's mean return, and intervals over problems."""

from collections.abc import Collection, Sequence
from statistics import fmean, stdev
from typing import Any

from marl_llm.monitoring.scores import plays_by_problem
from marl_llm.types import Episode, Reward, Trajectory


def team_reward(
    episodes: Sequence[Episode], samples: int, agents: Collection[str], game: bool
) -> dict[str, Any]:
    """Returns `reward`, the team's mean return, and `reward_ci95`, its interval over problems.

    Args:
        episodes: `samples` consecutive episodes for each problem.
        samples: how often each problem was played.
        agents: all agents of the environment.
        game: the agents are opponents, so frozen ones are no part of the team.
    """
    team = _without_frozen(episodes, agents) if game else agents

    def team_return(play: Trajectory) -> float:
        return fmean(play.rewards.get(agent, Reward()).total() for agent in team)

    problems = plays_by_problem(episodes, samples, game).values()
    returns = [fmean(map(team_return, plays)) for plays in problems]
    if not returns:
        return {"reward": None, "reward_ci95": None}
    mean, interval = mean_with_interval(returns)
    return {"reward": mean, "reward_ci95": interval}


def mean_with_interval(values: Sequence[float]) -> tuple[float, list[float] | None]:
    """Returns the mean of one value per problem, with Student's 95% interval if there are several."""
    from scipy.special import stdtrit

    mean = fmean(values)
    if len(values) < 2:
        return mean, None
    half = float(stdtrit(len(values) - 1, 0.975)) * standard_error(values)
    return mean, [mean - half, mean + half]


def standard_error(values: Sequence[float]) -> float:
    """Returns the standard error of the mean of two or more `values`."""
    return stdev(values) / len(values) ** 0.5


def _without_frozen(episodes: Sequence[Episode], agents: Collection[str]) -> Collection[str]:
    frozen = {decision.agent for episode in episodes for decision in episode.decisions if decision.frozen}
    return [agent for agent in agents if agent not in frozen] or agents
