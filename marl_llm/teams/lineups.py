"""Plays a run's problems with other players in some seats: cross-play, and each role's contribution."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, product
from math import comb
from os import PathLike
from statistics import fmean
from typing import Any

from marl_llm.config.loading import Overrides
from marl_llm.config.placement import standalone
from marl_llm.config.roles import RoleSettings
from marl_llm.env.isolation.environment import start_environment
from marl_llm.env.payoffs import result_of
from marl_llm.errors import InputError, TrainingError
from marl_llm.monitoring.alerts import FailureLimit
from marl_llm.policies.policy import Policy, check_roles, is_frozen
from marl_llm.rollout.runner import RULES, Player
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.overrides import IN_EVALUATION, overridden
from marl_llm.runs.steps import Step
from marl_llm.teams.evaluation import check_sampling, evaluation_seeds
from marl_llm.teams.stored_team import StoredTeam, open_team
from marl_llm.training.validation import mean_with_interval
from marl_llm.types import Reward, Trajectory

Lineup = Mapping[str, Player]  # by role or by agent; an agent's own entry counts first
Plays = dict[int, list[Trajectory]]  # the scored ones, by the problem's number


_UNUSED: dict[str, str | None] = {
    "*.start_from": "Name the run itself.",
    "eval.problems*": "Set env.args.problems.",
    "kvcomm.*": "Line-ups are compared on the exact path. It is for `marl-llm eval`.",
    **{key: why for key, why in IN_EVALUATION.items() if key != "train.start_from"},
}


class Lineups:
    """The environment and the evaluation settings of `run`, with `overrides`. Closing `stack` ends it.

    Attributes:
        problems: how many problems `play` has scored.
        trained_problems: how many it has left out, since some player was trained on them.
    """

    def __init__(self, run: str | PathLike[str], overrides: Overrides, stack: contextlib.ExitStack) -> None:
        self.folder = RunFolder.open(run)
        untrained = open_team(self.folder, overrides, _UNUSED, stack, base=True)
        self.config = untrained.config
        check_sampling(self.config.eval)
        self.environment = stack.enter_context(contextlib.closing(start_environment(self.config.env)))
        self._seeds = evaluation_seeds(self.environment, self.config.eval, "test")
        self.problems = 0
        self.trained_problems = 0
        self._stack = stack
        self._untrained = untrained
        self._teams = [untrained]
        self._policies = dict(untrained.policies)

    def base(self) -> dict[str, Player]:
        """Returns the untrained player of each role."""
        return self._players(self._untrained)

    def team(self, folder: RunFolder, step: Step = None) -> tuple[dict[str, Player], int | None]:
        """Returns the player of each role in the run `folder` at `step`, and the step that was read."""
        if folder.path == self.folder.path:
            team = self._untrained
        else:  # its own problems are not played, so they may have changed
            config, _ = overridden(standalone(folder.config()), (), folder.policies(), _UNUSED)
            config = config.model_copy(update={"accept_changed": self.config.accept_changed})
            team = StoredTeam(folder, config, {}, {}, None, [])
            self._teams.append(team)
        team = team.at(step, self._stack)
        return self._players(team), team.step

    def _players(self, team: StoredTeam) -> dict[str, Player]:
        folder, config, policies = team.folder, team.config, team.policies
        if config.model.quantize != self.config.model.quantize:
            raise InputError(f"{folder.path} has another model.quantize than {self.folder.path}.")
        check_roles(self.environment.roles, policies)
        players, number = {}, len(self._policies)
        for role, policy in policies.items():
            spare: Policy = replace(policy, name=f"{number}:{policy.name}", spare=True)
            self._policies[spare.name] = spare
            own = config.roles.get(role, RoleSettings())
            length = own.max_new_tokens or config.sampling.max_new_tokens
            players[role] = Player(spare.name, own.model_copy(update={"max_new_tokens": length}))
        return players

    def play(self, lineups: Sequence[Lineup]) -> list[Plays]:
        """Loads the players of all teams so far, and returns the plays of each of `lineups`."""
        # These import torch, so bad input is refused first.
        from marl_llm.monitoring.metrics import plays_by_problem
        from marl_llm.policies.team_spec import TeamSpec
        from marl_llm.runs.trained import TrainedProblems
        from marl_llm.teams.evaluation import fresh_problems
        from marl_llm.training.local import LocalRuntime

        team_spec = TeamSpec.load(self.config, self._policies)
        trained = TrainedProblems()
        for team in self._teams:
            team.checked_against(team_spec)
            trained.add_run(team.folder)
        runtime = LocalRuntime(team_spec)
        self._stack.callback(runtime.sampler.close)
        environment, settings = self.environment, self.config.eval
        is_listed = environment.problem_count("test") is not None
        game = self._untrained.plays_a_game()
        self._seeds, replaced = fresh_problems(environment, self._seeds, settings.seed, trained, game)
        left_out: set[int] = set()  # the problems' numbers
        played = []
        for lineup in lineups:
            seats = {
                agent: lineup.get(agent) or lineup[environment.role(agent)] for agent in environment.agents
            }
            episodes = runtime.play(environment, self._seeds, "test", settings, seats=seats)
            FailureLimit(self.config.env.max_failures).check(episodes)
            seeds = trained.seeds_among(episodes, is_listed)
            left_out |= {number for number, seed in enumerate(self._seeds) if seed in seeds}
            played.append(plays_by_problem(episodes, settings.samples, game))
        self.problems = len(self._seeds) - len(left_out)
        self.trained_problems = replaced + len(left_out)
        if not self.problems:
            raise InputError("Every test problem was trained on. Give others in env.args.problems.")
        return [self._held_out(plays, left_out) for plays in played]

    def _held_out(self, plays: Plays, left_out: set[int]) -> Plays:
        kept = {number: scored for number, scored in plays.items() if number not in left_out}
        if not kept:
            raise TrainingError("No episode could be scored: the environment or its grader failed in each.")
        return kept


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
