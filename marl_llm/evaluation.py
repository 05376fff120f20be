"""Scores a run on its test problems."""

import contextlib
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from statistics import NormalDist
from typing import Any

from marl_llm.config import Overrides, flatten, load_config
from marl_llm.env.game import Environment
from marl_llm.env.isolation import start_environment
from marl_llm.env.splits import problem_seed
from marl_llm.errors import InputError, TrainingError
from marl_llm.policies import Policy, check_roles, saved_policies
from marl_llm.runs.alerts import Alerts
from marl_llm.runs.fingerprints import warn_of_moved_models
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.metrics import outcome_metrics
from marl_llm.runs.placement import standalone
from marl_llm.seeding import derive_seed
from marl_llm.settings import Config, EnvSettings, EvalSettings
from marl_llm.types import Episode, Split
from marl_llm.waiting import run_sync

log = logging.getLogger("marl_llm")


def evaluate(
    run: str | PathLike[str],
    overrides: Overrides = (),
    *,
    base: bool = False,
    swap_roles: bool = False,
    on_episode: Callable[[int], object] = lambda total: None,
) -> dict[str, Any]:
    """Scores the run's adapters, the untrained model (`base`), or the adapters rotated by one role.

    With `eval.problems` the result covers all the named files, and holds each one's under `problems`.
    `on_episode` is called after each episode with the number to play in all.
    """
    if base and swap_roles:
        raise InputError("--base has no adapters for --swap-roles to swap. Give one of the two.")
    folder = RunFolder.open(run)
    config = load_config(standalone(folder.config()), overrides)
    policies = saved_policies(folder, config, base)
    if config.train.steps and not base and not folder.checkpoints():
        log.warning("%s has no checkpoint, so its adapters may be as they were before training.", folder.path)
    with contextlib.ExitStack() as stack:
        variant = "base" if base else "swapped" if swap_roles else "trained"
        return _score(folder, config, policies, variant, on_episode, stack)


def _score(
    folder: RunFolder,
    config: Config,
    policies: Mapping[str, Policy],
    variant: str,
    on_episode: Callable[[int], object],
    stack: contextlib.ExitStack,
) -> dict[str, Any]:
    environments = {
        name: stack.enter_context(contextlib.closing(start_environment(settings)))
        for name, settings in _test_sets(config).items()
    }
    for environment in environments.values():
        check_roles(environment.roles, policies)
    seeds = {name: evaluation_seeds(each, config.eval, "test") for name, each in environments.items()}

    # These import torch, so bad input is refused first.
    from marl_llm.cast import Cast
    from marl_llm.runs.checkpoints import newest_notes
    from marl_llm.runs.rollouts import read_openings, write_episodes
    from marl_llm.runtime import Runtime

    cast = Cast.load(config, policies)
    warn_of_moved_models(folder, cast.models)
    for environment in environments.values():
        run_sync(cast.first_prompts(environment, "test"))
    runtime = Runtime(cast.swapped() if variant == "swapped" else cast)
    stack.callback(runtime.sampler.close)
    alerts = Alerts(fixed_length=config.sampling.ignore_eos, max_failures=config.env.max_failures)
    alerts.note_openings(read_openings(folder.rollouts().values()))
    alerts.imitated = set(newest_notes(folder).get("imitated", ()))
    total = sum(map(len, seeds.values()))
    played, results = [], {}
    for name, environment in environments.items():
        episodes = runtime.play(
            environment, seeds[name], "test", config.eval.temperature, lambda: on_episode(total)
        )
        played += episodes
        seen = alerts.after_evaluation(episodes)
        results[name] = summarize(episodes) | {"seen_prompts": seen}
        path = folder.evaluation(_file_name(folder, config, variant, name))
        try:
            write_episodes(path, episodes, step=0)
            results[name]["saved"] = str(path)
        except TrainingError as error:
            log.warning("The episodes were not saved in %s: %s", path, error.__cause__)
    return summarize(played) | {"problems": results} if config.eval.problems else results[""]


def evaluation_seeds(environment: Environment, settings: EvalSettings, split: Split) -> list[int]:
    """No problem of a fixed list is played twice, which would make the interval look tighter than it is."""
    available = environment.problem_count(split)
    if available == 0:
        advice = "Give more problems, or set eval.every=0." if split == "validation" else "Give some."
        raise InputError(f"env.args: the environment has no {split} problems. {advice}")
    count = min(settings.episodes, available or settings.episodes)
    return [problem_seed(split, settings.seed, index) for index in range(count)]


def summarize(episodes: Sequence[Episode]) -> dict[str, Any]:
    scored = [path for episode in episodes for path in episode.trajectories if path.ending != "unscored"]
    if not scored:
        raise TrainingError(
            "No evaluation episode could be scored: the environment or its grader failed in each."
        )
    interval = wilson_interval(sum(trajectory.success for trajectory in scored), len(scored))
    metrics = outcome_metrics(episodes)
    return {"episodes": len(scored), "success_rate": metrics["success_rate"], "ci95": interval} | metrics


def wilson_interval(successes: int, trials: int) -> list[float]:
    z = NormalDist().inv_cdf(0.975)
    centre = (successes + z**2 / 2) / (trials + z**2)
    half = z * (successes * (trials - successes) / trials + z**2 / 4) ** 0.5 / (trials + z**2)
    return [centre - half if successes else 0.0, centre + half if successes < trials else 1.0]


def _test_sets(config: Config) -> dict[str, EnvSettings]:
    arguments = {name: {"problems": {"test": path}} for name, path in config.eval.problems.items()}
    return {
        name: config.env.model_copy(update={"args": config.env.args | own, "levels": {}})
        for name, own in (arguments or {"": {}}).items()
    }


def _file_name(folder: RunFolder, config: Config, variant: str, problems: str) -> str:
    """Evaluations with other settings do not overwrite each other."""
    stored, used = flatten(standalone(folder.config()).model_dump()), flatten(config.model_dump())
    changed = {key: value for key, value in used.items() if stored.get(key) != value}
    tag = f"{derive_seed(changed):016x}"[-8:] if changed else ""
    return "-".join(filter(None, ["test", variant, re.sub(r"\W", "_", problems), tag]))
