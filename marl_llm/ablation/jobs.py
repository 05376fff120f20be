"""Turns a sweep into runs, finds those with work left, and refuses what would fail or mix settings."""

import contextlib
import json
import shutil
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from marl_llm.ablation.store import DEFAULTS, Settings, Slot, SweepFolder, changes
from marl_llm.ablation.variants import Lineage, Sweep, about
from marl_llm.config.loading import dump_config, flatten, load_config
from marl_llm.config.paths import with_absolute_paths
from marl_llm.config.placement import standalone
from marl_llm.config.schema import Config
from marl_llm.env.isolation.environment import on_threads
from marl_llm.errors import InputError
from marl_llm.policies.policy import check_roles
from marl_llm.recipes.sparse import MASK_NEEDS_FULL
from marl_llm.runs.folder import Fingerprints, RunFolder
from marl_llm.runs.overrides import IN_EVALUATION, overridden
from marl_llm.runs.steps import checked_step
from marl_llm.teams.evaluation import (
    benchmarks,
    check_sampling,
    evaluation_seeds,
    prepare_test,
    with_whole_benchmarks,
)
from marl_llm.training.changed_files import (
    acceptance,
    changed_models,
    compare,
    describe,
    holds_problems,
    is_accepted,
)
from marl_llm.training.fingerprints import CODE, READ, config_key, file_digests
from marl_llm.training.preflight import preflight
from marl_llm.training.resume import MAY_CHANGE, level_order, with_earlier_defaults
from marl_llm.utils.files import write_atomically, writing


def check_same_files(slots: Iterable[Slot], configs: Mapping[str, Config]) -> None:
    """Refuses to go on with a sweep if one of its runs was made with other files than are here now.

    Args:
        slots: the runs that the sweep has listed.
        configs: the variants that its file has now.
    """
    by_variant: dict[str, Fingerprints] = {}  # a variant's seeds name the same files
    for slot in slots:
        run = slot.run
        if not (run.is_set_up and (slot.has_trained or "result" in slot.record())):
            continue
        stored = run.config()
        before = {key: files for key, files in run.inputs().items() if _is_compared(key, stored)}
        if slot.variant not in by_variant:
            by_variant[slot.variant] = file_digests(stored, set(map(config_key, before)).__contains__)
        now = by_variant[slot.variant]
        changes = compare({key: files for key, files in before.items() if key in now}, now)
        config = configs.get(slot.variant) or next(iter(configs.values()))
        rules = {key: text for key, text in changes.items() if key.endswith((CODE, READ))}
        data = {
            key: text for key, text in changes.items() if holds_problems(key) or key == "supervised.source"
        }
        data |= changed_models(run, stored)
        if data:
            raise InputError(
                f"{slot} ran with other files than are here now, and one table must not mix them. "
                f"{describe(data)}. Put them back, or give the sweep a new --out."
            )
        if refused := {key: text for key, text in rules.items() if not is_accepted(config, key)}:
            raise InputError(
                f"{slot} ran with other code or files than are here now. {describe(refused)}. Put them back, "
                f"or give the sweep a new --out. If the results stay comparable, "
                f"add {acceptance(refused)}."
            )


def digests_of_test(config: Config, overrides: Mapping[str, Any]) -> Fingerprints:
    """Returns the digests of the problem files and pictures that only the test plays."""
    try:
        tested = load_config(config, overrides)
    except InputError as error:
        raise InputError(f"for the test, {error}") from None
    named = tuple(f"{key}." for key in ("eval.problems", *overrides))
    digests = file_digests(tested, lambda key: f"{key}.".startswith(named))
    return {key: files for key, files in digests.items() if key.startswith("eval.") or holds_problems(key)}


def _is_compared(key: str, config: Config) -> bool:
    if key == "supervised.source":  # another variant's run may grow, which the sweep's settings follow
        return not RunFolder(Path(config.supervised.source)).exists
    return key.startswith(("env.", "algorithm."))


# Of the keys that a resume may change, these alone change a result.
_MEASURE = ("train.steps", "eval.", "test.")
# A run may resume with other values of these, but a table must not mix them.
_COMPARED = ("train.max_tokens", "train.max_staleness", "sampling.backend")


@dataclass(frozen=True, eq=False)
class Job:
    """One run of a sweep: a variant with a seed."""

    slot: Slot
    config: Config
    test: dict[str, Any]
    settings: Settings  # all that decides its result, but the seed
    test_files: Fingerprints  # of the problems that only its test plays
    after: list[Slot]  # the runs whose adapters it takes

    def prepare(self) -> None:
        """Writes what the run's process reads."""
        slot = self.slot
        if slot.run.exists and not slot.has_trained:  # its settings or starting adapters may have changed
            with writing(slot.run.path):
                shutil.rmtree(slot.run.path)
        write_atomically(slot.file(".yaml"), dump_config(self.config).encode())
        slot.write({"settings": self.settings, "test": self.test, "test_files": self.test_files})


def plan_jobs(sweep: Sweep, root: Path) -> tuple[list[Job], list[Job]]:
    """Returns all runs, and those with work left. They go seed by seed, so that a table fills evenly."""
    stored = SweepFolder(root).slots()
    if any(slot.is_of_earlier_release for slot in stored):  # so that all its runs stay comparable
        variants = {
            name: replace(one, config=_as_begun_earlier(one.config)) for name, one in sweep.variants.items()
        }
        sweep = replace(sweep, variants=variants)
    lineage = Lineage(sweep)
    settings = dict[str, Settings]()
    test_files = {}
    for name in lineage.order:
        with about(name):
            test_files[name] = digests_of_test(lineage.configs[name], _overrides(sweep.test))
            sources = {source: settings[source] for source in lineage.sources(name)}
            settings[name] = _settings(sweep.variants[name].config, sweep.test, sources)
    jobs = [
        Job(
            Slot(root, name, seed),
            _linked(lineage, name, seed, root),
            json.loads(json.dumps(sweep.test, default=str)),
            settings[name],
            test_files[name],
            [Slot(root, source, seed) for source in lineage.sources(name)],
        )
        for seed in sweep.seeds
        for name in lineage.order
    ]
    left: dict[Slot, Job] = {}
    for job in jobs:
        # A run that only scores others' adapters follows them when they are trained anew.
        follows = not job.config.train.steps and any(slot in left for slot in job.after)
        has_new_test = bool(compare(job.slot.record().get("test_files", {}), job.test_files))
        if follows or has_new_test or job.slot.status(job.settings)[0] != "finished":
            _check_resumable(job)
            left[job.slot] = job
    check_same_files(stored, {name: variant.config for name, variant in sweep.variants.items()})
    for name in dict.fromkeys(slot.variant for slot in left):
        with about(name):
            config = _without_runs(lineage.configs[name], lineage.runs[name])
            if lineage.links[name]:  # the step is of runs that may not exist yet
                config = load_config(config, {"train.start_step": "last"})
            resumed = any(slot.variant == name and slot.has_trained for slot in stored)
            _check_settings(config, sweep.test, resumed)
    return jobs, list(left.values())


def _as_begun_earlier(config: Config) -> Config:
    """The sweep's problems were accepted when it began, so its new runs do not check them either."""
    return load_config(with_earlier_defaults(config), {"env.check_problems": False})


def _overrides(test: dict[str, Any]) -> dict[str, Any]:
    """The configuration keys of a sweep's `test`, which may also name a `step`."""
    return {key: value for key, value in test.items() if key != "step"}


def _settings(config: Config, test: dict[str, Any], sources: dict[str, Settings]) -> Settings:
    dump_config(config)  # refuses what a run could not store
    every = flatten(config.model_dump(exclude={"seed"})) | level_order(config) | flatten(test, "test.")
    settings = {
        key: value for key, value in every.items() if key.startswith(_MEASURE) or not _may_change(key)
    }
    for source, theirs in sources.items():
        settings |= {
            f"{source}: {key}": value
            for key, value in theirs.items()
            if key == "train.steps" or not (_may_change(key) or value == DEFAULTS.get(key))
        }
    return json.loads(json.dumps(settings, default=str))


def _may_change(key: str) -> bool:
    free = tuple(f"{name}." for name in (*MAY_CHANGE, "test") if name not in _COMPARED)
    return f"{key}.".startswith(free) and ": " not in key


def _linked(lineage: Lineage, name: str, seed: int, root: Path) -> Config:
    overrides: dict[str, Any] = {"seed": seed}
    for role in lineage.links[name]:
        start = lineage.adapter(name, role)
        if isinstance(start, tuple):
            start = str(Slot(root, start[0], seed).run.adapter(start[1]))
        overrides[f"roles.{role}.start_from"] = start
    overrides |= {key: str(Slot(root, source, seed).run.path) for key, source in lineage.runs[name].items()}
    return load_config(lineage.configs[name], overrides)


def _without_runs(config: Config, keys: Collection[str]) -> Config:
    """Turns off the settings that read another variant's run, which cannot be checked before it exists."""
    if "recipes.sparse.mask" in keys and not config.train.full:
        raise InputError(MASK_NEEDS_FULL)
    off = {"supervised": None, "recipes.chain_of_agents": None} if "supervised.source" in keys else {}
    return load_config(config, off | ({"recipes.sparse.mask": None} if "recipes.sparse.mask" in keys else {}))


def _check_resumable(job: Job) -> None:
    run = job.slot.run
    train = job.config.train
    record = job.slot.record()
    if not run.exists:
        run.check_unused()
    if not job.slot.has_trained:
        return
    reached = max(run.checkpoints(), default=0)
    resumable = reached or "result" not in record  # people delete a finished run's checkpoints
    extends = reached <= train.steps and train.schedule == "constant"
    fixed = [
        sentence
        for key, sentence in changes(record.get("settings", job.settings), job.settings).items()
        if not (resumable and (extends if key == "train.steps" else _may_change(key)))
    ]
    if fixed:
        raise InputError(
            f"Variant '{job.slot.variant}' has run with other settings, and cannot go on with these: "
            f"{'; '.join(fixed)}. Undo the change, rename the variant, or delete {run.path.parent}."
        )


def _check_settings(config: Config, test: dict[str, Any], resumed: bool) -> None:
    for key, value in flatten(config.model_dump()).items():
        if isinstance(value, str) and value.startswith("__main__:"):
            raise InputError(f"{key}: each run is a new process. Name the file, as in script.py:Name.")
    with preflight(config, resumed=resumed) as spec:
        policies = spec.team_spec.policies
    try:
        checked_step(test.get("step"))
        tested, _ = overridden(standalone(config), _overrides(test), policies, IN_EVALUATION)
        tested = with_whole_benchmarks(tested, test)
        check_sampling(tested.eval)
        if str(test.get("step")) == "best" and config.train.steps and not config.eval.every:
            raise InputError("step: 'best' needs a validation. Set eval.every above 0.")
        if tested.kvcomm:
            from marl_llm.sampling.kvcomm.sampler import check_kvcomm  # imports torch

            check_kvcomm(replace(spec.team_spec, config=tested))
        for name, settings in benchmarks(with_absolute_paths(tested)).items():
            with contextlib.closing(on_threads(settings)) as environment:
                check_roles(environment.roles, policies)
                prepare_test(environment, settings, with_absolute_paths(config).env, is_named=bool(name))
                evaluation_seeds(environment, tested.eval, "test")
    except InputError as error:
        raise InputError(f"for the test, {error}") from None
