"""Plays a run's test problems with other players in some seats, for cross-play and contributions."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from statistics import fmean, stdev

from marl_llm.cluster.layout import check_placement
from marl_llm.config.loading import Overrides
from marl_llm.config.placement import standalone
from marl_llm.config.roles import RoleSettings
from marl_llm.config.schema import Config
from marl_llm.env.isolation.environment import start_environment
from marl_llm.errors import InputError, TrainingError
from marl_llm.monitoring.failures import FailureLimit
from marl_llm.policies.policy import Policy, check_roles, saved_policies
from marl_llm.rollout.players import Player
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.overrides import IN_EVALUATION, overridden
from marl_llm.runs.steps import adapters_at
from marl_llm.training.evaluation import check_sampling, evaluation_seeds
from marl_llm.types import Trajectory

Lineup = Mapping[str, Player]  # by role or by agent; an agent's own entry counts first
Plays = dict[int, list[Trajectory]]  # the scored ones, by the problem's number


class Lineups:
    """The environment and the evaluation settings of `run`, with `overrides`. Closing `stack` ends it."""

    def __init__(self, run: str | PathLike[str], overrides: Overrides, stack: contextlib.ExitStack) -> None:
        self.folder = folder = RunFolder.open(run)
        unused: dict[str, str | None] = {
            "*.start_from": "Name the run itself.",
            "eval.problems*": "Set env.args.problems.",
            "kvcomm.*": "Line-ups are compared on the exact path. It is for `marl-llm eval`.",
        }
        unused |= {key: why for key, why in IN_EVALUATION.items() if key != "train.start_from"}
        self.config, _ = overridden(standalone(folder.config()), overrides, folder.policies(), unused)
        check_sampling(self.config.eval)
        check_placement(self.config, trained_policies=0)
        self.environment = stack.enter_context(contextlib.closing(start_environment(self.config.env)))
        self.seeds = evaluation_seeds(self.environment, self.config.eval, "test")
        self._stack = stack
        self._policies = saved_policies(folder, self.config, base=True)

    def team(self, folder: RunFolder, base: bool = False, step: int | str | None = None) -> dict[str, Player]:
        """Returns the player of each role in the run `folder`: untrained if `base`, or that of `step`."""
        config: Config = self.config
        if folder.path != self.folder.path:
            config, _ = overridden(standalone(folder.config()), (), folder.policies(), IN_EVALUATION)
        if config.model.quantize != self.config.model.quantize:
            raise InputError(f"{folder.path} has another model.quantize than {self.folder.path}.")
        locate = None
        if step is not None:
            _, adapters, _ = adapters_at(folder, step)
            unpacked = RunFolder(Path(self._stack.enter_context(tempfile.TemporaryDirectory())))
            unpacked.write_adapters(adapters)
            locate = {policy: unpacked.adapter(policy) for policy in adapters}.get
        policies = saved_policies(folder, config, base, locate)
        check_roles(self.environment.roles, policies)
        players, number = {}, len(self._policies)
        for role, policy in policies.items():
            spare: Policy = replace(policy, name=f"{number}:{policy.name}", spare=True)
            self._policies[spare.name] = spare
            own = config.roles.get(role, RoleSettings())
            length = own.max_new_tokens or config.sampling.max_new_tokens
            players[role] = Player(spare.name, own.model_copy(update={"max_new_tokens": length}))
        return players

    def play(self, lineups: Sequence[Lineup]) -> Iterator[Plays]:
        """Loads the players of all teams so far, and yields the plays of each of `lineups` in turn."""
        # These import torch, so bad input is refused first.
        from marl_llm.monitoring.scores import plays_by_problem
        from marl_llm.policies.team_spec import TeamSpec
        from marl_llm.training.local import LocalRuntime

        runtime = LocalRuntime(TeamSpec.load(self.config, self._policies))
        self._stack.callback(runtime.sampler.close)
        environment, settings = self.environment, self.config.eval
        for lineup in lineups:
            seats = {
                agent: lineup.get(agent) or lineup[environment.role(agent)] for agent in environment.agents
            }
            episodes = runtime.play(environment, self.seeds, "test", settings, seats=seats)
            FailureLimit(self.config.env.max_failures).check(episodes)
            if not (plays := plays_by_problem(episodes, settings.samples)):
                raise TrainingError(
                    "No episode could be scored: the environment or its grader failed in each."
                )
            yield plays


def mean_with_interval(values: Sequence[float]) -> tuple[float, list[float] | None]:
    """Returns the mean of one value per problem, with Student's 95% interval if there are several."""
    from scipy.stats import t

    mean = fmean(values)
    if len(values) < 2:
        return mean, None
    half = float(t.ppf(0.975, len(values) - 1)) * stdev(values) / len(values) ** 0.5
    return mean, [mean - half, mean + half]
