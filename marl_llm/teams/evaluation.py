"""Scores a run on its test problems."""

import asyncio
import contextlib
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import cycle, islice
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

from marl_llm.config.loading import Overrides, flatten, load_config, override_pairs
from marl_llm.config.privacy import public_settings
from marl_llm.config.schema import Config, EnvSettings, EvalSettings
from marl_llm.env.game import Environment
from marl_llm.env.isolation.environment import start_environment
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.problem_check import check_problems
from marl_llm.env.splits import problem_seed
from marl_llm.errors import WITHHELD, InputError, TrainingError
from marl_llm.monitoring.alerts import Alerts
from marl_llm.monitoring.metrics import summarize
from marl_llm.policies.policy import check_roles
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.overrides import IN_EVALUATION
from marl_llm.runs.steps import Step
from marl_llm.runs.trained import TrainedProblems
from marl_llm.teams.stored_team import StoredTeam, open_team
from marl_llm.training.validation import check_sampling, evaluation_seeds, team_reward
from marl_llm.types import Episode
from marl_llm.utils.aio import run_sync
from marl_llm.utils.seeding import derive_seed

if TYPE_CHECKING:
    from marl_llm.training.local import LocalRuntime

log = logging.getLogger("marl_llm")
Result = dict[str, Any]


@dataclass(frozen=True)
class _Evaluation:
    """What is scored, and with which settings."""

    team: StoredTeam
    variant: str  # trained, base or swapped
    is_default_step: bool

    @property
    def is_control(self) -> bool:
        """Whether it leaves out what a run has learned, without which every reply may be unreadable."""
        return self.variant != "trained" and self.team.config.train.steps > 0

    def settings(self) -> dict[str, Any]:
        """Returns the `settings` entry of the result."""
        team = self.team
        public = public_settings(team.config)
        shown = flatten(public)
        settings = {
            "adapters": self.variant,
            "step": team.step,
            "eval": {key: value for key, value in public["eval"].items() if key not in ("every", "best_by")},
            "overrides": {
                key: shown.get(key, WITHHELD) for key, value in team.overrides.items() if value != []
            },
            "changed_files": team.changed_files,
        }
        return json.loads(json.dumps(settings, default=str))

    def name(self, benchmark: str, step: int | None) -> str:
        """Returns the name that the episodes of `benchmark` are saved under. Other settings get another."""
        overrides = dict(self.team.overrides)
        tag = f"{derive_seed(overrides):016x}"[-8:] if overrides else ""
        parts = ["test", self.variant, "" if step is None else f"step{step}", _file_safe(benchmark), tag]
        return "-".join(filter(None, parts))


def evaluate(
    run: str | PathLike[str],
    overrides: Overrides = (),
    *,
    base: bool = False,
    swap_roles: bool = False,
    step: Step = None,
    on_episode: Callable[[int], object] = lambda total: None,
) -> dict[str, Any]:
    """Scores a run on test problems, and saves the episodes and the result in its `evals/`.

    Args:
        run: the run's folder, or the run that `train` or `load_run` returned.
        overrides: changes to its configuration. One that would have no effect is refused.
        base: play the trained roles with the untrained model. Frozen roles stay as they were.
        swap_roles: play each role with the next role's adapter.
        step: "last", "best" or the step of a kept checkpoint. By default the last, unless validation shows
            it worse than the best beyond noise.
        on_episode: is called after each episode with the number to play in all.

    Returns:
        The result, with `success_rate` and its interval `ci95`, `reward` and `reward_ci95`, and more. They
        are None if every problem was trained on. With `eval.problems` it covers all the named files, and
        holds each one's result under `problems`.
    """
    if base and (swap_roles or step is not None):
        flag = "--swap-roles to swap" if swap_roles else "--step to choose from"
        raise InputError(f"--base has no adapters for {flag}. Give one of the two.")
    with contextlib.ExitStack() as resources:
        team = open_team(RunFolder.open(run), overrides, IN_EVALUATION, resources, step=step, base=base)
        team = replace(team, config=with_whole_benchmarks(team.config, overrides))
        check_sampling(team.config.eval)
        variant = "base" if base else "swapped" if swap_roles else "trained"
        return _score(_Evaluation(team, variant, step is None), on_episode, resources)


def with_whole_benchmarks(config: Config, overrides: Overrides) -> Config:
    """Has the files of `eval.problems` scored whole, unless the test's own `overrides` give a number.

    A run's own `eval.episodes` is meant for its validation.
    """
    if config.eval.problems and "eval.episodes" not in flatten(dict(override_pairs(overrides))):
        return load_config(config, {"eval.episodes": "all"})
    return config


def benchmarks(config: Config) -> dict[str, EnvSettings]:
    """The environment for each file of `eval.problems`, or else the run's own under the empty name."""
    if len({_file_safe(name).lower() for name in config.eval.problems}) < len(config.eval.problems):
        raise InputError("eval.problems: two names differ only in case or punctuation. Rename one.")
    arguments = {name: {"problems": {"test": source}} for name, source in config.eval.problems.items()}
    env = config.env.model_copy(update={"levels": {}})
    # No run has trained on a benchmark, so it is read as today whichever release began the run.
    named = {
        name: env.model_copy(update={"args": env.args | own, "read_as": None})
        for name, own in arguments.items()
    }
    return named or {"": env}


def prepare_test(
    environment: Environment, settings: EnvSettings, trained_on: EnvSettings, is_named: bool
) -> None:
    """Counts the rows of a named benchmark, and checks test problems that training has not checked."""
    if is_named and environment.problem_count("test") is None:
        count = run_sync(_count_rows(environment))
        environment.problem_count = lambda split: count
    if (settings.id, settings.args) != (trained_on.id, trained_on.args):
        check_problems(environment, settings, ["test"])


async def _count_rows(environment: Environment) -> int | None:
    """Begins test problems until the first row comes again. None if they are no rows, or come at random."""
    ids: dict[str, int] = {}
    while True:
        try:
            game = await environment.begin(problem_seed("test", 0, len(ids)), "test")
        except Failure:
            return None
        if not game.view.origin:
            return None
        if (row_id := game.view.origin[0]) in ids:
            return len(ids) if ids[row_id] == 0 else None
        ids[row_id] = len(ids)


def _file_safe(name: str) -> str:
    return re.sub(r"\W", "_", name)


def _open_benchmarks(team: StoredTeam, resources: contextlib.ExitStack) -> dict[str, Environment]:
    """Starts and checks the environment of each of `benchmarks`."""
    trained_on = team.folder.config().env
    environments = {}
    for name, settings in benchmarks(team.config).items():
        environment = resources.enter_context(contextlib.closing(start_environment(settings)))
        check_roles(environment.roles, team.policies)
        prepare_test(environment, settings, trained_on, is_named=bool(name))
        environments[name] = environment
    return environments


def _score(
    evaluation: _Evaluation, on_episode: Callable[[int], object], resources: contextlib.ExitStack
) -> Result:
    """Loads the team, plays every benchmark, and saves and returns the result."""
    team, config = evaluation.team, evaluation.team.config
    environments = _open_benchmarks(team, resources)
    seeds = {name: evaluation_seeds(each, config.eval, "test") for name, each in environments.items()}

    # These import torch, so bad input is refused first.
    from marl_llm.policies.team_spec import TeamSpec
    from marl_llm.runs.trained import TrainedProblems
    from marl_llm.sampling.kvcomm.reuse import Reuse
    from marl_llm.training.first_prompts import check_first_prompts
    from marl_llm.training.local import LocalRuntime

    team_spec = TeamSpec.load(config, team.policies)
    evaluation = replace(evaluation, team=team.checked_against(team_spec))
    for environment in environments.values():
        run_sync(check_first_prompts(team_spec, environment, "test"))
    runtime = LocalRuntime(team_spec.swapped() if evaluation.variant == "swapped" else team_spec)
    resources.callback(runtime.sampler.close)
    alerts = Alerts(fixed_length=config.sampling.ignore_eos, max_failures=config.env.max_failures)
    trained = TrainedProblems()
    trained.add_run(team.folder)
    trained.add_starts(config)
    game = team.plays_a_game()
    fresh = {
        name: fresh_problems(environment, seeds[name], config.eval.seed, trained, game)
        for name, environment in environments.items()
    }
    total = config.eval.samples * sum(len(problems.seeds) for problems in fresh.values())
    counted: list[Episode] = []
    results: dict[str, Result] = {}
    reused = Reuse()
    for name, environment in environments.items():
        played = runtime.play(environment, fresh[name].seeds, "test", config.eval, lambda: on_episode(total))
        alerts.after_evaluation(played)
        if not evaluation.is_control:
            alerts.check_any_reply_works(partial(_sample_plays, runtime, environment, played))
        available = environment.problem_count("test")
        held_out = trained.held_out(played, is_listed=available is not None)
        counted += held_out.episodes
        results[name] = _figures(held_out.episodes, config.eval.samples, environment, game) | {
            "problems_available": available,
            "trained_problems": held_out.trained_problems + fresh[name].replaced,
            "seen_prompts": held_out.seen_prompts,
            "settings": evaluation.settings(),
        }
        if reuse := runtime.reuse():
            reused += reuse
            results[name]["kvcomm"] = reuse.summary()
        results[name] |= _save(evaluation, name, held_out.episodes, results[name])
    if config.kvcomm and not reused.reused_calls:
        log.warning(
            "kvcomm reused nothing. It needs a message, or a part of one, of at least %d tokens "
            "(kvcomm.min_tokens) that is read behind different prefixes%s.",
            config.kvcomm.min_tokens,
            ", and two earlier ones as anchors" if config.kvcomm.offsets else "",
        )
    if not config.eval.problems:
        return results[""]
    return _figures(counted, config.eval.samples, environment, game) | {
        **{key: _total(results, key) for key in ("problems_available", "trained_problems", "seen_prompts")},
        "settings": evaluation.settings(),
        "problems": results,
        **({"kvcomm": reused.summary()} if config.kvcomm else {}),
    }


def _sample_plays(
    runtime: "LocalRuntime", environment: Environment, played: Sequence[Episode], count: int
) -> list[Episode]:
    """Plays the problems of `played` again, `count` times in all, at a temperature of 1."""
    seeds = [episode.seed for episode in islice(cycle(played), count)]
    return runtime.play(environment, seeds, "test", EvalSettings(temperature=1.0))


def _figures(episodes: Sequence[Episode], samples: int, environment: Environment, game: bool) -> Result:
    if not episodes:  # every problem was trained on
        no_rates = dict.fromkeys(("success_rate", "ci95", "reward", "reward_ci95"))
        return {
            "episodes": 0,
            "problems_scored": 0,
            "samples": samples,
            "roles": {},
            "game": False,
            **no_rates,
        }
    role_of = {agent: environment.role(agent) for agent in environment.agents}
    result = summarize(episodes, samples, role_of, game)
    return result | team_reward(episodes, samples, environment.agents, result["game"])


def _total(results: Mapping[str, Result], key: str) -> int | None:
    counts = [result[key] for result in results.values()]
    return None if None in counts else sum(counts)


def _save(evaluation: _Evaluation, benchmark: str, episodes: Sequence[Episode], result: Result) -> Result:
    """Writes the episodes, and beside them the result with the configuration. Gives `saved`."""
    from marl_llm.runs.evaluations import copy_as_latest, save_test

    team = evaluation.team
    name = evaluation.name(benchmark, team.step)
    record = {**result, "marl_llm": version("marl-llm"), "config": public_settings(team.config)}
    try:
        path = save_test(team.folder, name, episodes, record)
        if evaluation.is_default_step and team.step is not None and not team.overrides:
            copy_as_latest(team.folder, name, partial(evaluation.name, benchmark))
    except TrainingError as error:
        log.warning("The episodes were not saved in %s: %s", team.folder.evaluation(name), error.__cause__)
        return {}
    return {"saved": str(path)}


_MOST_DRAWS = 10  # for each problem that is wanted


class FreshProblems(NamedTuple):
    """The seeds of a test, and how many of those that it began with were trained on."""

    seeds: list[int]
    replaced: int


def fresh_problems(
    environment: Environment, seeds: Sequence[int], stream: int, trained: TrainedProblems, game: bool
) -> FreshProblems:
    """Returns test `seeds` in which later ones of their `stream` stand in for trained problems.

    A game has no test set, nor has a task whose problems mostly repeat or were all trained on. There the
    untrained rest would be a few odd cases, so `seeds` stay as they are.
    """
    unchanged = FreshProblems(list(seeds), 0)
    if game or not trained.states or environment.problem_count("test") is not None:
        return unchanged
    states = run_sync(_first_states(environment, seeds))
    drawn = set(states.values())
    if 2 * len(drawn) <= len(seeds):
        return unchanged
    kept = [seed for seed in seeds if states[seed] not in trained.states]
    replaced = len(seeds) - len(kept)
    for index in range(len(seeds), _MOST_DRAWS * len(seeds)):
        if len(kept) == len(seeds):
            break
        seed = problem_seed("test", stream, index)
        state = run_sync(_first_state(environment, seed))
        if state not in drawn and state not in trained.states:
            drawn.add(state)
            kept.append(seed)
    return FreshProblems(kept, replaced) if kept else unchanged


async def _first_states(environment: Environment, seeds: Sequence[int]) -> dict[int, str | None]:
    states = await asyncio.gather(*(_first_state(environment, seed) for seed in seeds))
    return dict(zip(seeds, states, strict=True))


async def _first_state(environment: Environment, seed: int) -> str | None:
    try:
        return (await environment.begin(seed, "test")).view.first_state
    except Failure:
        return None  # the evaluation counts it
