"""Scores a run on its test problems."""

import contextlib
import json
import logging
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from marl_llm.cluster.layout import check_placement
from marl_llm.config.loading import Overrides
from marl_llm.config.placement import standalone
from marl_llm.config.schema import Config, EnvSettings, EvalSettings
from marl_llm.env.game import Environment
from marl_llm.env.isolation.environment import start_environment
from marl_llm.env.splits import problem_seed
from marl_llm.errors import InputError, TrainingError
from marl_llm.monitoring.alerts import Alerts
from marl_llm.monitoring.scores import summarize
from marl_llm.policies.policy import Policy, check_roles, saved_policies
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.overrides import IN_EVALUATION, overridden
from marl_llm.runs.steps import adapters_at
from marl_llm.training.fingerprints import warn_of_moved_models
from marl_llm.types import Episode, Split
from marl_llm.utils.aio import run_sync
from marl_llm.utils.files import write_atomically
from marl_llm.utils.seeding import derive_seed

log = logging.getLogger("marl_llm")


@dataclass(frozen=True)
class _Evaluation:
    """What is scored, and with which settings."""

    folder: RunFolder
    config: Config
    changed: Mapping[str, Any]  # the keys that differ from the run's
    policies: Mapping[str, Policy]
    variant: str  # trained, base or swapped
    step: int | None  # that the adapters are from, if it is known
    step_was_named: bool

    def settings(self) -> dict[str, Any]:
        """Returns the `settings` entry of the result."""
        found = {
            "adapters": self.variant,
            "step": self.step,
            "eval": self.config.eval.model_dump(exclude={"every", "best_by"}),
            "overrides": {key: value for key, value in self.changed.items() if value != []},
        }
        return json.loads(json.dumps(found, default=str))

    def path(self, benchmark: str) -> Path:
        """Returns the file for the episodes of `benchmark`. Other settings get another file."""
        step = f"step{self.step}" if self.step_was_named else ""
        tag = f"{derive_seed(dict(self.changed)):016x}"[-8:] if self.changed else ""
        parts = ["test", self.variant, step, _file_safe(benchmark), tag]
        return self.folder.evaluation("-".join(filter(None, parts)))


def evaluate(
    run: str | PathLike[str],
    overrides: Overrides = (),
    *,
    base: bool = False,
    swap_roles: bool = False,
    step: int | str | None = None,
    on_episode: Callable[[int], object] = lambda total: None,
) -> dict[str, Any]:
    """Scores a run on test problems, and saves the episodes and the result in its `evals/`.

    Args:
        run: the run's folder, or the run that `train` or `load_run` returned.
        overrides: changes to its configuration. One that would have no effect is refused.
        base: play the trained roles with the untrained model. Frozen roles stay as they were.
        swap_roles: play each role with the next role's adapter.
        step: the step of a kept checkpoint, or "best"; by default the latest adapters.
        on_episode: is called after each episode with the number to play in all.

    Returns:
        The result, with `success_rate`, its interval `ci95`, and more. With `eval.problems` it covers all
        the named files, and holds each one's result under `problems`.
    """
    if base and (swap_roles or step is not None):
        flag = "--swap-roles to swap" if swap_roles else "--step to choose from"
        raise InputError(f"--base has no adapters for {flag}. Give one of the two.")
    folder = RunFolder.open(run)
    config, changed = overridden(standalone(folder.config()), overrides, folder.policies(), IN_EVALUATION)
    check_sampling(config.eval)
    check_placement(config, trained_policies=0)
    with contextlib.ExitStack() as stack:
        locate = folder.saved_adapter
        used = None if base else max(folder.checkpoints(), default=None)
        if step is not None:
            used, adapters, _ = adapters_at(folder, step)
            unpacked = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            unpacked.write_adapters(adapters)
            locate = {policy: unpacked.adapter(policy) for policy in adapters}.get  # type: ignore[assignment]
            del adapters
        elif config.train.steps and not base and used is None:
            log.warning(
                "%s has no checkpoint, so its adapters may be as they were before training.", folder.path
            )
        policies = saved_policies(folder, config, base, locate)
        variant = "base" if base else "swapped" if swap_roles else "trained"
        evaluation = _Evaluation(folder, config, changed, policies, variant, used, step is not None)
        return _score(evaluation, on_episode, stack)


def check_sampling(settings: EvalSettings) -> None:
    """Warns of the keys that need a temperature above 0 to mean anything."""
    keys = [key for key in ("samples", "top_p", "top_k") if getattr(settings, key) not in (1, None)]
    if keys and not settings.temperature:
        log.warning(
            "At eval.temperature=0 every reply is the likeliest one, whatever %s. Set it above 0.",
            " and ".join(f"eval.{key}" for key in keys) + (" say" if keys[1:] else " says"),
        )


def evaluation_seeds(environment: Environment, settings: EvalSettings, split: Split) -> list[int]:
    """Returns the seeds of the problems that an evaluation on `split` plays.

    No problem of a fixed list comes twice, which would make the interval look tighter than it is.
    """
    available = environment.problem_count(split)
    if available == 0:
        advice = "Give more problems, or set eval.every=0." if split == "validation" else "Give some."
        raise InputError(f"env.args: the environment has no {split} problems. {advice}")
    wanted = settings.episodes
    count = available if wanted == "all" else min(wanted, available or wanted)
    if count is None:
        raise InputError(
            f"eval.episodes: the environment generates its {split} problems, so 'all' has no end. "
            "Give a number, or a file of problems."
        )
    return [problem_seed(split, settings.seed, index) for index in range(count)]


def benchmarks(config: Config) -> dict[str, EnvSettings]:
    """The environment for each file of `eval.problems`, or else the run's own under the empty name."""
    if len({_file_safe(name).lower() for name in config.eval.problems}) < len(config.eval.problems):
        raise InputError("eval.problems: two names differ only in case or punctuation. Rename one.")
    arguments = {name: {"problems": {"test": source}} for name, source in config.eval.problems.items()}
    return {
        name: config.env.model_copy(update={"args": config.env.args | own, "levels": {}})
        for name, own in (arguments or {"": {}}).items()
    }


def _file_safe(name: str) -> str:
    return re.sub(r"\W", "_", name)


def _score(
    evaluation: _Evaluation, on_episode: Callable[[int], object], stack: contextlib.ExitStack
) -> dict[str, Any]:
    """Loads the team, plays every benchmark, and saves and returns the result."""
    folder = evaluation.folder
    config = evaluation.config
    environments = {
        name: stack.enter_context(contextlib.closing(start_environment(settings)))
        for name, settings in benchmarks(config).items()
    }
    for environment in environments.values():
        check_roles(environment.roles, evaluation.policies)
    seeds = {name: evaluation_seeds(each, config.eval, "test") for name, each in environments.items()}

    # These import torch, so bad input is refused first.
    from marl_llm.policies.team_spec import TeamSpec
    from marl_llm.runs.checkpoints import newest_notes
    from marl_llm.runs.rollouts import read_first_prompts
    from marl_llm.sampling.kvcomm.reuse import Reuse
    from marl_llm.training.first_prompts import check_first_prompts
    from marl_llm.training.local import LocalRuntime

    team_spec = TeamSpec.load(config, evaluation.policies)
    warn_of_moved_models(folder, team_spec.models)
    for environment in environments.values():
        run_sync(check_first_prompts(team_spec, environment, "test"))
    runtime = LocalRuntime(team_spec.swapped() if evaluation.variant == "swapped" else team_spec)
    stack.callback(runtime.sampler.close)
    alerts = Alerts(fixed_length=config.sampling.ignore_eos, max_failures=config.env.max_failures)
    alerts.note_first_prompts(read_first_prompts(folder.rollouts().values()))
    alerts.imitated = set(newest_notes(folder).get("imitated", ()))
    total = config.eval.samples * sum(map(len, seeds.values()))
    played: list[Episode] = []
    results: dict[str, dict[str, Any]] = {}
    reused = Reuse()
    for name, environment in environments.items():
        episodes = runtime.play(environment, seeds[name], "test", config.eval, lambda: on_episode(total))
        played += episodes
        seen = alerts.after_evaluation(episodes)
        role_of = {agent: environment.role(agent) for agent in environment.agents}
        results[name] = summarize(episodes, config.eval.samples, role_of) | {
            "problems_available": environment.problem_count("test"),
            "seen_prompts": seen,
            "settings": evaluation.settings(),
        }
        if reuse := runtime.reuse():
            reused += reuse
            results[name]["kvcomm"] = reuse.summary()
        results[name] |= _save(evaluation, name, episodes, results[name])
    if config.kvcomm and not reused.reused_calls:
        log.warning(
            "kvcomm reused nothing. It needs a message, or a part of one, of at least %d tokens "
            "(kvcomm.min_tokens) that is read behind different prefixes%s.",
            config.kvcomm.min_tokens,
            ", and two earlier ones as anchors" if config.kvcomm.offsets else "",
        )
    if not config.eval.problems:
        return results[""]
    sizes = [own["problems_available"] for own in results.values()]
    return summarize(played, config.eval.samples, role_of) | {
        "problems_available": None if None in sizes else sum(sizes),
        "settings": evaluation.settings(),
        "problems": results,
        **({"kvcomm": reused.summary()} if config.kvcomm else {}),
    }


def _save(
    evaluation: _Evaluation, benchmark: str, episodes: Sequence[Episode], result: Mapping[str, Any]
) -> dict[str, str]:
    """Writes the episodes, and beside them the result with the whole configuration. Gives `saved`."""
    from marl_llm.runs.rollouts import write_episodes

    path = evaluation.path(benchmark)
    record = {**result, "marl_llm": version("marl-llm"), "config": evaluation.config.model_dump()}
    try:
        write_episodes(path, episodes, step=0)
        write_atomically(path.with_suffix(".json"), json.dumps(record, indent=2, default=str).encode())
    except TrainingError as error:
        log.warning("The episodes were not saved in %s: %s", path, error.__cause__)
        return {}
    return {"saved": str(path)}
