"""Plays a run's problems with other players in some seats: cross-play, and contributions."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations, permutations, product, starmap
from math import comb
from os import PathLike
from statistics import fmean
from typing import Any

from marl_llm.config.loading import Overrides, load_config
from marl_llm.config.schema import RoleSettings
from marl_llm.config.tagged import run_and_step
from marl_llm.env.payoffs import result_of
from marl_llm.errors import InputError, TrainingError
from marl_llm.monitoring.alerts import FailureLimit
from marl_llm.monitoring.metrics import plays_by_problem
from marl_llm.policies.policy import check_roles, is_frozen
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.rollout.runner import RULES, Player
from marl_llm.runs.best import mean_with_interval
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.steps import Step
from marl_llm.runs.trained import TrainedProblems
from marl_llm.teams.evaluation import fresh_problems, open_tests
from marl_llm.teams.stored_team import StoredTeam, open_team
from marl_llm.training.validation import mean_measures
from marl_llm.types import Reward, Trajectory

Lineup = Mapping[str, Player]  # by role or by agent; an agent's own entry counts first
Plays = dict[int, list[Trajectory]]  # the scored ones, by the problem's number
Coalition = frozenset[str]  # the roles that play trained

MOST_FOR_SHAPLEY = 4  # roles; it takes an evaluation of every subset
_BUILT_IN = ("base", *RULES)
_REFUSED = {"*.start_from": "Name the run itself.", "eval.problems*": "Set env.args.problems."}


class Lineups:
    """Plays a run's test problems with any players. Closing `resources` ends it."""

    def __init__(self, folder: RunFolder, overrides: Overrides, resources: contextlib.ExitStack) -> None:
        host = open_team(folder, overrides, "evaluation", _REFUSED).untrained()
        own_problems = load_config(host.config, {"eval.problems": {}})  # and no stored benchmarks
        self.folder = folder
        self.config = host.config
        tests = open_tests(own_problems, host.policies, folder.config().env, resources)
        self.environment, self._seeds = tests[""]
        self.problems = 0  # that `play` has scored
        self.trained_problems = 0  # that it has left out, since some player was trained on them
        self._resources = resources
        self._host = host
        self._teams = [host]
        self._policies = dict(host.policies)

    def base(self) -> dict[str, Player]:
        """Returns the untrained player of each role."""
        return self._players(self._host)

    def team(self, folder: RunFolder, step: Step = None) -> tuple[dict[str, Player], int | None]:
        """Returns the player of each role in the run `folder` at `step`, and the step taken."""
        if folder.path == self.folder.path:
            team = self._host
        else:
            team = self._host.guest(folder)
            self._teams.append(team)
        team = team.at(step, self._resources)
        return self._players(team), team.step

    def play(self, lineups: Sequence[Lineup]) -> list[Plays]:
        """Loads the players of all teams so far, and returns the plays of each of `lineups`."""
        # These import torch, so bad input is refused first.
        from marl_llm.sampling.backends import require_exact
        from marl_llm.sampling.runtime import LocalRuntime

        require_exact(self.config, "Line-ups are compared on the exact path. It is for `marl-llm eval`.")
        team_spec = TeamSpec.load(self.config, self._policies)
        trained = TrainedProblems()
        for team in self._teams:
            team.checked_against(team_spec)
            trained.add_run(team.folder)
        runtime = LocalRuntime(team_spec)
        self._resources.callback(runtime.sampler.close)
        environment, settings = self.environment, self.config.eval
        is_listed = environment.problem_count("test") is not None
        game = self._host.plays_a_game()
        seeds, replaced = fresh_problems(environment, self._seeds, settings.seed, trained, game)
        left_out: set[int] = set()  # the problems' numbers
        played = []
        for lineup in lineups:
            seats = {agent: self._seated(lineup, agent) for agent in environment.agents}
            episodes = runtime.play(environment, seeds, "test", settings, seats=seats)
            FailureLimit(self.config.env.max_failures).check(episodes)
            trained_seeds = trained.seeds_among(episodes, is_listed)
            left_out |= {number for number, seed in enumerate(seeds) if seed in trained_seeds}
            played.append(plays_by_problem(episodes, settings.samples, game))
        self.problems = len(seeds) - len(left_out)
        self.trained_problems = replaced + len(left_out)
        if not self.problems:
            raise InputError("Every test problem was trained on. Give others in env.args.problems.")
        return [_held_out(plays, left_out) for plays in played]

    def measure(self, played: Sequence[Plays]) -> str:
        """Returns the measure that leads the results of these line-ups. In a game it is the reward."""
        plays = [play for problems in played for scored in problems.values() for play in scored]
        own = self._host.measure(mean_measures(plays, self.environment.agents))
        return "reward" if self._host.plays_a_game() and own == "success_rate" else own

    def _seated(self, lineup: Lineup, agent: str) -> Player:
        return lineup.get(agent) or lineup[self.environment.role(agent)]

    def _players(self, team: StoredTeam) -> dict[str, Player]:
        """Adds the policies of `team` to those that `play` loads, under names of their own."""
        config = team.config
        if config.model.quantize != self.config.model.quantize:
            raise InputError(f"{team.folder.path} has another model.quantize than {self.folder.path}.")
        check_roles(self.environment.roles, team.policies)
        prefix = len(self._policies)
        players = {}
        for role, policy in team.policies.items():
            name = f"{prefix}:{policy.name}"
            self._policies[name] = replace(policy, name=name, added_by="lineup")
            settings = config.roles.get(role, RoleSettings())
            length = settings.max_new_tokens or config.sampling.max_new_tokens
            players[role] = Player(name, settings.model_copy(update={"max_new_tokens": length}))
        return players


def _held_out(plays: Plays, left_out: set[int]) -> Plays:
    kept = {number: scored for number, scored in plays.items() if number not in left_out}
    if not kept:
        raise TrainingError("No episode could be scored: the environment or its grader failed in each.")
    return kept


def crossplay(
    players: Sequence[str | PathLike[str]], overrides: Overrides = (), *, step: Step = None
) -> dict[str, Any]:
    """Plays each of `players` in each seat, with each of them in all other seats.

    Args:
        players: runs, `RUN@STEP` or `RUN@best`, and any of `base`, `scripted` and `random`. The
            first run gives the test problems, the evaluation's settings and the base model.
        overrides: changes to that run's configuration.
        step: for the runs that name none, as for `evaluate`.

    Returns:
        The names under `players`, and tables with a row and a column for each: `reward`, the row's
        mean return, with `ci95`, `win_rate`, `draw_rate`, `forfeit_rate`, `success_rate` and
        `episodes`. `measure` names the task's own, which has a table too.
    """
    names = [os.fspath(player) for player in players]
    runs = {name: _run_and_step(name) for name in names if name not in _BUILT_IN}
    if not runs:
        raise InputError("crossplay needs a run among its players, for the environment and the model.")
    with contextlib.ExitStack() as resources:
        first_run, _ = next(iter(runs.values()))
        lineups = Lineups(first_run, overrides, resources)
        if len(lineups.environment.agents) < 2:
            raise InputError("crossplay needs an environment with two or more agents.")
        teams, steps = [], {}
        for name in names:
            if name in runs:
                folder, named_step = runs[name]
                team, steps[name] = lineups.team(folder, named_step or step)
            elif name in RULES:
                team = dict.fromkeys(lineups.environment.roles, Player(RULES[name]))
            else:
                team = lineups.base()
            teams.append(team)
        cells, measure = _play_all_pairs(lineups, teams)
    tables: dict[str, Any] = {}
    for figure in cells[0][0]:
        tables[figure] = [[cell[figure] for cell in row] for row in cells]
    trained = [number for number, name in enumerate(names) if name in runs]
    if len(trained) > 1:
        rewards = tables["reward"]
        together = fmean(rewards[number][number] for number in trained)
        mixed = fmean(rewards[row][column] for row, column in permutations(trained, 2))
        tables["own_partner_gain"] = together - mixed
    sampling_keys = {"samples", "seed", "temperature", "top_p", "top_k"}
    return {
        "players": names,
        "measure": measure,
        **tables,
        "steps": steps,
        "problems": lineups.problems,
        "trained_problems": lineups.trained_problems,
        "settings": lineups.config.eval.model_dump(include=sampling_keys),
    }


def _run_and_step(name: str) -> tuple[RunFolder, str | None]:
    run, step = run_and_step(name)
    return RunFolder.open(run), step


def _play_all_pairs(lineups: Lineups, teams: Sequence[Lineup]) -> tuple[list[list[dict[str, Any]]], str]:
    """Returns the figures of each row's team, in each seat among the column's team, and their measure."""
    environment = lineups.environment
    agents = environment.agents
    numbers = range(len(teams))

    def seating(row: int, column: int, seat: str) -> tuple[int, ...]:
        """The number of each agent's team."""
        return tuple(row if agent == seat else column for agent in agents)

    def lineup(seated: tuple[int, ...]) -> Lineup:
        by_agent = zip(agents, seated, strict=True)
        return {agent: teams[number][environment.role(agent)] for agent, number in by_agent}

    # With two agents, one seating serves the rows of both of its teams.
    seatings = list(dict.fromkeys(starmap(seating, product(numbers, numbers, agents))))
    played = dict(zip(seatings, lineups.play(list(map(lineup, seatings))), strict=True))

    measure = lineups.measure(list(played.values()))

    def cell(row: int, column: int) -> dict[str, Any]:
        by_seat = {seat: played[seating(row, column, seat)] for seat in agents}
        plays = [play for problems in by_seat.values() for scored in problems.values() for play in scored]
        return {measure: mean_measures(plays, agents).get(measure)} | _figures(by_seat)

    return [[cell(row, column) for column in numbers] for row in numbers], measure


def _figures(by_seat: Mapping[str, Plays]) -> dict[str, Any]:
    """The figures of one player over its seats. Each problem counts once in the interval."""
    returns: dict[int, list[float]] = defaultdict(list)  # by problem
    outcomes: dict[str, list[bool]] = defaultdict(list)  # by the name of their rate
    for seat, problems in by_seat.items():
        for problem, plays in problems.items():
            for play in plays:
                result = result_of(play, [seat], by_seat)
                returns[problem].append(play.rewards.get(seat, Reward()).total())
                outcomes["win_rate"].append(result == "win")
                outcomes["draw_rate"].append(result == "draw")
                outcomes["forfeit_rate"].append(seat in play.forfeits)
                outcomes["success_rate"].append(play.success)
    mean, interval = mean_with_interval(list(map(fmean, returns.values())))
    rates = {name: fmean(flags) for name, flags in outcomes.items()}
    return {"reward": mean, "ci95": interval, **rates, "episodes": len(outcomes["win_rate"])}


def contributions(
    run: str | PathLike[str], overrides: Overrides = (), *, step: Step = None
) -> dict[str, Any]:
    """Plays a run's test problems with some of its trained roles replaced by the untrained model.

    The arguments are those of `evaluate`.

    Returns:
        For `success_rate`, `team_reward` and the task's own `measure`: the `trained` and `untrained`
        team's, and under `roles` each one's `removal` loss and, for up to four roles, its `shapley`
        value. Each is a `mean` with its `ci95`.
    """
    with contextlib.ExitStack() as resources:
        lineups = Lineups(RunFolder.open(run), overrides, resources)
        trained, scored_step = lineups.team(lineups.folder, step)
        untrained = lineups.base()
        roles = [role for role in lineups.environment.roles if not is_frozen(lineups.config, role)]
        count = len(roles)
        sizes = range(count + 1) if count <= MOST_FOR_SHAPLEY else (0, count - 1, count)
        coalitions = [frozenset(members) for size in sizes for members in combinations(roles, size)]
        mixed = [untrained | {role: trained[role] for role in members} for members in coalitions]
        played = dict(zip(coalitions, lineups.play(mixed), strict=True))
    # Differences are paired, so a problem counts only if every line-up was scored on it.
    problems = sorted(set.intersection(*map(set, played.values())))
    if not problems:
        raise TrainingError("No problem was scored under every line-up.")
    result: dict[str, Any] = {
        "problems": lineups.problems,
        "problems_scored": len(problems),
        "trained_problems": lineups.trained_problems,
        "step": scored_step,
        "measure": lineups.measure(list(played.values())),
    }
    agents = lineups.environment.agents
    figures = [
        {members: _means(played[members][problem], agents) for members in coalitions} for problem in problems
    ]
    for name in dict.fromkeys((result["measure"], "success_rate", "team_reward")):
        complete = [means for means in figures if all(name in values for values in means.values())]
        if not complete:
            raise TrainingError(f"No problem reported {name} under every line-up.")
        by_problem = [{members: values[name] for members, values in means.items()} for means in complete]
        result[name] = _shares(by_problem, roles)
    return result


def _means(plays: Sequence[Trajectory], agents: Sequence[str]) -> dict[str, float]:
    """Returns each measure of one problem's `plays`, and their reward without its local part."""
    shared = [fmean([reward.team for reward in play.rewards.values()] or [0]) for play in plays]
    return mean_measures(plays, agents) | {"team_reward": fmean(shared)}


def _shares(by_problem: Sequence[Mapping[Coalition, float]], roles: list[str]) -> dict[str, Any]:
    """Returns what each of `roles` adds, from each coalition's value on each problem."""
    everyone = frozenset(roles)
    by_role = {}
    for role in roles:
        losses = [values[everyone] - values[everyone - {role}] for values in by_problem]
        by_role[role] = {"removal": _estimate(losses)}
        if len(roles) <= MOST_FOR_SHAPLEY:
            by_role[role]["shapley"] = _estimate([shapley(values, role) for values in by_problem])
    return {
        "trained": _estimate([values[everyone] for values in by_problem]),
        "untrained": _estimate([values[frozenset()] for values in by_problem]),
        "roles": by_role,
    }


def shapley(values: Mapping[Coalition, float], role: str) -> float:
    """Returns what `role` adds on average over all orders of joining. It needs all coalitions."""
    count = max(map(len, values))
    total = 0.0
    for others in values:
        if role not in others:
            gain = values[others | {role}] - values[others]
            total += gain / (count * comb(count - 1, len(others)))
    return total


def _estimate(values: Sequence[float]) -> dict[str, Any]:
    mean, interval = mean_with_interval(values)
    return {"mean": mean, "ci95": interval}
