"""Plays a run's test problems with other players in some seats, for cross-play and contributions."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike

from marl_llm.config.loading import Overrides
from marl_llm.config.placement import standalone
from marl_llm.config.roles import RoleSettings
from marl_llm.env.isolation.environment import start_environment
from marl_llm.errors import InputError, TrainingError
from marl_llm.monitoring.failures import FailureLimit
from marl_llm.policies.policy import Policy, check_roles
from marl_llm.rollout.players import Player
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.overrides import IN_EVALUATION, overridden
from marl_llm.runs.steps import Step
from marl_llm.training.evaluation import check_sampling, evaluation_seeds
from marl_llm.training.stored_team import StoredTeam, open_team
from marl_llm.types import Trajectory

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
        from marl_llm.monitoring.scores import plays_by_problem
        from marl_llm.policies.team_spec import TeamSpec
        from marl_llm.runs.trained import TrainedProblems
        from marl_llm.training.fresh_problems import fresh_problems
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
