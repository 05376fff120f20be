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

from marl_llm.config.fields import is_within
from marl_llm.config.loading import Overrides, flatten, load_config, override_pairs
from marl_llm.config.privacy import public_settings
from marl_llm.config.schema import Config, EnvSettings, EvalSettings
from marl_llm.config.tagged import with_absolute_paths
from marl_llm.env.game import Environment
from marl_llm.env.isolation.environment import start_environment
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.payoffs import show_a_game
from marl_llm.env.problem_check import check_problems
from marl_llm.env.splits import SPLITS
from marl_llm.errors import WITHHELD, InputError, TrainingError
from marl_llm.monitoring.alerts import Alerts
from marl_llm.monitoring.metrics import summarize
from marl_llm.policies.policy import Policy, check_roles
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.rollouts import copy_as_latest, read_test, save_test
from marl_llm.runs.steps import Step, checked_step
from marl_llm.runs.team_folder import TeamFolder, find_team
from marl_llm.runs.trained import TrainedProblems
from marl_llm.teams.stored_team import StoredTeam, check_supplied, open_team, overridden
from marl_llm.training.validation import check_sampling, evaluation_seeds, measures_by_problem, team_reward
from marl_llm.types import Episode, Split
from marl_llm.utils.aio import run_sync
from marl_llm.utils.seeding import derive_seed, problem_seed

if TYPE_CHECKING:
    from marl_llm.sampling.runtime import LocalRuntime

log = logging.getLogger("marl_llm")
Result = dict[str, Any]
_MOST_DRAWS = 10  # of fresh problems, for each one that is wanted
_COUNTS = ("problems_available", "trained_problems", "seen_prompts")


@dataclass(frozen=True)
class _Evaluation:
    """What is scored, and with which settings."""

    team: StoredTeam
    variant: str  # trained, base or swapped
    is_default_step: bool
    split: Split = "test"

    def settings(self) -> dict[str, Any]:
        """Returns the `settings` entry of the result."""
        team = self.team
        public = public_settings(team.config)
        shown = flatten(public)
        sampling = dict(public["eval"])
        del sampling["every"], sampling["best_by"]  # which are for validation
        changed = [key for key, value in team.overrides.items() if value != []]
        settings = {
            "adapters": self.variant,
            "step": team.step,
            "split": self.split,
            "eval": sampling,
            "overrides": {key: shown.get(key, WITHHELD) for key in changed},
            "changed_files": team.changed_files,
        }
        return json.loads(json.dumps(settings, default=str))

    def name(self, benchmark: str, step: int | None) -> str:
        """Returns the name for the episodes of `benchmark`. Other settings get another."""
        overrides = dict(self.team.overrides)
        tag = f"{derive_seed(overrides):016x}"[-8:] if overrides else ""
        at_step = "" if step is None else f"step{step}"
        other_split = "" if self.split == "test" else f"on_{self.split}"
        parts = ["test", self.variant, at_step, _file_safe(benchmark), other_split, tag]
        return "-".join(filter(None, parts))


def evaluate(
    run: str | PathLike[str],
    overrides: Overrides = (),
    *,
    base: bool = False,
    swap_roles: bool = False,
    step: Step = None,
    split: Split = "test",
    trust_code: bool = False,
    on_episode: Callable[[int], object] = lambda total: None,
) -> dict[str, Any]:
    """Scores a run on test problems, and saves the episodes and the result in its `evals/`.

    Args:
        run: the run's folder, the run that `train` or `load_run` returned, or an exported team.
            Nothing is saved for a team.
        overrides: changes to its configuration. One that would have no effect is refused.
        base: play the trained roles with the untrained model. Frozen roles stay as they were.
        swap_roles: play each role with the next role's adapter.
        step: "last", "best" or the step of a kept checkpoint. By default the last, unless
            validation shows it worse than the best beyond noise.
        split: "validation" scores those problems in place of the test's, to choose between runs.
        trust_code: lets the code in an exported team's `environment/` run, with your rights.
        on_episode: is called after each episode with the number to play in all.

    Returns:
        The result, with `success_rate` and its interval `ci95`, `reward` and `reward_ci95`, the
        task's own `measure`, each problem's values under `by_problem`, and more. The figures are
        None if every problem was trained on. With `eval.problems` it covers all the named files,
        and holds each one's result under `problems`.
    """
    if base and (swap_roles or step is not None):
        flag = "--swap-roles to swap" if swap_roles else "--step to choose from"
        raise InputError(f"--base has no adapters for {flag}. Give one of the two.")
    with contextlib.ExitStack() as resources:
        team = open_team(find_team(run, trust_code), overrides, "evaluation")
        check_supplied(team.config, "env.", "model.", "roles.")
        team = replace(team, config=with_whole_benchmarks(team.config, overrides, split))
        if base:
            team, variant = team.untrained(), "base"
        else:
            team, variant = team.at(step, resources), "swapped" if swap_roles else "trained"
        return _score(_Evaluation(team, variant, step is None, split), on_episode, resources)


def latest_result(folder: RunFolder, overrides: Overrides) -> Result:
    """Returns what `evaluate` gives for a run as it is now, from its saved result if it has that."""
    with contextlib.ExitStack() as resources:
        team = open_team(folder, overrides, "evaluation").at(None, resources)
    saved = read_test(folder, _Evaluation(team, "trained", True).name("", team.step))
    # Releases before 0.3 saved no values by problem.
    if "by_problem" in saved and saved["config"]["eval"] == public_settings(team.config)["eval"]:
        return saved
    log.info("Testing %s", folder.path)
    return evaluate(folder.path, overrides)


def check_test(
    config: Config, team_spec: TeamSpec, overrides: Overrides, step: Step = None, split: Split = "test"
) -> None:
    """Refuses, before a run of `config` and `team_spec` exists, what `evaluate` would refuse."""
    from marl_llm.sampling.backends import backend_of  # imports torch

    if checked_step(step) == "best" and config.train.trains and not config.eval.every:
        raise InputError("step: 'best' needs a validation. Set eval.every above 0.")
    tested, _ = overridden(config, overrides, team_spec.roles, "evaluation")
    tested = with_absolute_paths(with_whole_benchmarks(tested, overrides, split))
    backend_of(tested).check(replace(team_spec, config=tested))
    with contextlib.ExitStack() as resources:
        open_tests(tested, team_spec.policies, with_absolute_paths(config).env, resources, split)


def open_tests(
    config: Config,
    policies: Mapping[str, Policy],
    trained_on: EnvSettings,
    resources: contextlib.ExitStack,
    split: Split = "test",
) -> dict[str, tuple[Environment, list[int]]]:
    """Starts and checks the environment of each of `benchmarks`, and gives it with its seeds."""
    check_sampling(config.eval)
    tests = {}
    for name, settings in benchmarks(config).items():
        environment = resources.enter_context(contextlib.closing(start_environment(settings)))
        check_roles(environment.roles, policies)
        if name and environment.problem_count("test") is None:
            count = run_sync(_count_rows(environment))  # it does not know how many its file has
            if count is not None:
                environment.spec = replace(environment.spec, problem_counts=dict.fromkeys(SPLITS, count))
        if (settings.id, settings.args) != (trained_on.id, trained_on.args):
            check_problems(environment, settings, [split])  # training has not checked them
        tests[name] = environment, evaluation_seeds(environment, config.eval, split)
    return tests


def with_whole_benchmarks(config: Config, overrides: Overrides, split: Split) -> Config:
    """Has the files of `eval.problems` scored whole, unless the `overrides` give a number.

    A run's own `eval.episodes` is meant for its validation.
    """
    given = flatten(dict(override_pairs(overrides)))
    if split not in ("test", "validation"):
        raise InputError(f"split: give test or validation, not {split!r:.60}.")
    if split == "validation":
        if any(is_within(key, "eval.problems") for key in given):
            raise InputError("eval.problems names test problems. Leave it out to score validation.")
        return load_config(config, {"eval.problems": {}})
    if config.eval.problems and "eval.episodes" not in given:
        return load_config(config, {"eval.episodes": "all"})
    return config


def benchmarks(config: Config) -> dict[str, EnvSettings]:
    """Returns the environment for each file of `eval.problems`, or the run's own with no name."""
    files = config.eval.problems
    if len({_file_safe(name).lower() for name in files}) < len(files):
        raise InputError("eval.problems: two names differ only in case or punctuation. Rename one.")
    env = config.env.model_copy(update={"levels": {}})
    named = {}
    for name, source in files.items():
        args = env.args | {"problems": {"test": source}}
        named[name] = env.model_copy(update={"args": args, "read_as": None})
    return named or {"": env}


async def _count_rows(environment: Environment) -> int | None:
    """Begins test problems until the first row comes again. None if they are no rows in order."""
    places: dict[str, int] = {}  # by a row's id
    while True:
        try:
            game = await environment.begin(problem_seed("test", 0, len(places)), "test")
        except Failure:
            return None
        if not game.view.origin:
            return None
        row_id = game.view.origin[0]
        if row_id in places:
            return len(places) if places[row_id] == 0 else None
        places[row_id] = len(places)


def _file_safe(name: str) -> str:
    return re.sub(r"\W", "_", name)


def _score(
    evaluation: _Evaluation, on_episode: Callable[[int], object], resources: contextlib.ExitStack
) -> Result:
    """Loads the team, plays every benchmark, and saves and returns the result."""
    team, config, split = evaluation.team, evaluation.team.config, evaluation.split
    tests = open_tests(config, team.policies, team.folder.config().env, resources, split)

    # These import torch, so bad input is refused first.
    from marl_llm.sampling.runtime import LocalRuntime
    from marl_llm.training.first_prompts import check_first_prompts

    team_spec = TeamSpec.load(config, team.policies)
    evaluation = replace(evaluation, team=team.checked_against(team_spec))
    for environment, _ in tests.values():
        run_sync(check_first_prompts(team_spec, environment, split))
    runtime = LocalRuntime(team_spec.swapped() if evaluation.variant == "swapped" else team_spec)
    resources.callback(runtime.sampler.close)
    alerts = Alerts(fixed_length=config.sampling.ignore_eos, max_failures=config.env.max_failures)
    trained = TrainedProblems()
    trained.add_run(team.folder)
    trained.add_starts(config)
    game = team.plays_a_game()
    # Without what the run has learned, every reply may be unreadable.
    is_control = evaluation.variant != "trained" and config.train.trains
    fresh = {
        name: fresh_problems(environment, seeds, config.eval.seed, trained, game, split)
        for name, (environment, seeds) in tests.items()
    }
    total = config.eval.samples * sum(len(problems.seeds) for problems in fresh.values())
    report_episode = partial(on_episode, total)
    counted: list[Episode] = []
    results: dict[str, Result] = {}
    for name, (environment, _) in tests.items():
        played = runtime.play(environment, fresh[name].seeds, split, config.eval, report_episode)
        alerts.after_evaluation(played)
        if not is_control:
            alerts.check_any_reply_works(partial(_sample_plays, runtime, environment, played))
        available = environment.problem_count(split)
        held_out = trained.held_out(played, is_listed=available is not None)
        counted += held_out.episodes
        result = {
            **_figures(held_out.episodes, config.eval.samples, environment, game),
            "by_problem": _by_problem(name, held_out.episodes, config.eval.samples, environment, game),
            "problems_available": available,
            "trained_problems": held_out.trained_problems + fresh[name].replaced,
            "seen_prompts": held_out.seen_prompts,
            "settings": evaluation.settings(),
            **runtime.sampler.metrics(),
        }
        result["measure"] = team.measure(result)
        results[name] = result | _save(evaluation, name, held_out.episodes, result)
    if not config.eval.problems:
        return results[""]
    pooled = _figures(counted, config.eval.samples, environment, game)
    by_problem = {key: values for result in results.values() for key, values in result["by_problem"].items()}
    return {
        **pooled,
        "by_problem": by_problem,
        "measure": team.measure(pooled),
        **{key: _total(results, key) for key in _COUNTS},
        "settings": evaluation.settings(),
        "problems": results,
        **runtime.sampler.metrics(since_start=True),
    }


def _figures(episodes: Sequence[Episode], samples: int, environment: Environment, game: bool) -> Result:
    if not episodes:  # every problem was trained on
        no_rates = dict.fromkeys(("success_rate", "ci95", "reward", "reward_ci95"))
        counts = {"episodes": 0, "problems_scored": 0, "samples": samples}
        return {**counts, "roles": {}, "game": False, **no_rates}
    role_of = {agent: environment.role(agent) for agent in environment.agents}
    result = summarize(episodes, samples, role_of, game)
    return result | team_reward(episodes, samples, environment.agents, result["game"])


def _by_problem(
    benchmark: str, episodes: Sequence[Episode], samples: int, environment: Environment, game: bool
) -> dict[str, dict[str, float]]:
    """Returns the measures of each problem, under a key that is the same in every run's test."""
    measures = measures_by_problem(episodes, samples, environment.agents, game or show_a_game(episodes))
    prefix = f"{benchmark}/" if benchmark else ""
    return {f"{prefix}{episodes[number * samples].seed}": values for number, values in measures.items()}


def _sample_plays(
    runtime: "LocalRuntime", environment: Environment, played: Sequence[Episode], count: int
) -> list[Episode]:
    """Plays the problems of `played` again, `count` times in all, at a temperature of 1."""
    seeds = [episode.seed for episode in islice(cycle(played), count)]
    return runtime.play(environment, seeds, played[0].split, EvalSettings(temperature=1.0))


def _total(results: Mapping[str, Result], key: str) -> int | None:
    counts = [result[key] for result in results.values()]
    return None if None in counts else sum(counts)


def _save(evaluation: _Evaluation, benchmark: str, episodes: Sequence[Episode], result: Result) -> Result:
    """Writes the episodes, and beside them the result with the configuration. Gives `saved`."""
    team = evaluation.team
    if isinstance(team.folder, TeamFolder):  # which may be uploaded as it is, or lie in the Hub's cache
        return {}
    name = evaluation.name(benchmark, team.step)
    record = {**result, "marl_llm": version("marl-llm"), "config": public_settings(team.config)}
    try:
        path = save_test(team.folder, name, episodes, record)
        if evaluation.is_default_step and team.step is not None and not team.overrides:
            copy_as_latest(team.folder, name, partial(evaluation.name, benchmark))
    except TrainingError as error:
        path = team.folder.evaluation(name)
        log.warning("The episodes were not saved in %s: %s", path, error.__cause__)
        return {}
    return {"saved": str(path)}


class FreshProblems(NamedTuple):
    """The seeds of a test, and how many of those that it began with were trained on."""

    seeds: list[int]
    replaced: int


def fresh_problems(
    environment: Environment,
    seeds: Sequence[int],
    stream: int,
    trained: TrainedProblems,
    game: bool,
    split: Split = "test",
) -> FreshProblems:
    """Returns test `seeds` in which later ones of their `stream` stand in for trained problems.

    A game has no test set, nor has a task whose problems mostly repeat or were all trained on. There
    the untrained rest would be a few odd cases, so `seeds` stay as they are.
    """
    unchanged = FreshProblems(list(seeds), 0)
    if game or not trained.states or environment.problem_count(split) is not None:
        return unchanged
    states = run_sync(_first_states(environment, seeds, split))
    drawn = set(states.values())
    if 2 * len(drawn) <= len(seeds):
        return unchanged
    kept = [seed for seed in seeds if states[seed] not in trained.states]
    replaced = len(seeds) - len(kept)
    for index in range(len(seeds), _MOST_DRAWS * len(seeds)):
        if len(kept) == len(seeds):
            break
        seed = problem_seed(split, stream, index)
        state = run_sync(_first_state(environment, seed, split))
        if state not in drawn and state not in trained.states:
            drawn.add(state)
            kept.append(seed)
    return FreshProblems(kept, replaced) if kept else unchanged


async def _first_states(
    environment: Environment, seeds: Sequence[int], split: Split
) -> dict[int, str | None]:
    states = await asyncio.gather(*(_first_state(environment, seed, split) for seed in seeds))
    return dict(zip(seeds, states, strict=True))


async def _first_state(environment: Environment, seed: int, split: Split) -> str | None:
    try:
        return (await environment.begin(seed, split)).view.first_state
    except Failure:
        return None  # the evaluation counts it
