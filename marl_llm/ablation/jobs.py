"""Plans a sweep's runs, and refuses what would fail or would mix settings in one table."""

import json
import math
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from marl_llm.ablation.store import Settings, Slot, SweepFolder, changes
from marl_llm.ablation.variants import Lineage, Sweep, about
from marl_llm.config.fields import MEASURE, PLACEMENT, UPKEEP, is_within, setting_at
from marl_llm.config.loading import dump_config, flatten, load_config
from marl_llm.config.schema import LENGTH_KEYS, Config
from marl_llm.config.tagged import references
from marl_llm.errors import InputError
from marl_llm.runs import migrate
from marl_llm.runs.folder import Fingerprints, RunFolder
from marl_llm.teams.evaluation import check_test
from marl_llm.training.changed_files import (
    acceptance,
    changed_data,
    changed_models,
    changed_rules,
    compare,
    describe,
    holds_problems,
    not_accepted,
)
from marl_llm.training.fingerprints import config_key, digests_again, file_digests
from marl_llm.training.idle_settings import refuse_idle_settings
from marl_llm.training.preflight import preflight
from marl_llm.training.recipe_set import check_recipes, warm_start_keys
from marl_llm.training.resume import comparable_settings
from marl_llm.utils.files import write_atomically, writing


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
        if slot.run.exists and not slot.has_trained:  # its settings or its start may have changed
            with writing(slot.run.path):
                shutil.rmtree(slot.run.path)
        write_atomically(slot.file(".yaml"), dump_config(self.config).encode())
        slot.write({"settings": self.settings, "test": self.test, "test_files": self.test_files})


def plan_jobs(sweep: Sweep, root: Path) -> tuple[list[Job], list[Job]]:
    """Returns all runs, and those with work left. They go seed by seed, to fill a table evenly."""
    stored = SweepFolder(root).slots()
    trained = [slot for slot in stored if slot.has_trained]
    records = [slot.record().get("settings", {}) for slot in trained]
    variants = {
        name: replace(variant, config=migrate.sweep_config(variant.config, records))
        for name, variant in sweep.variants.items()
    }
    sweep = replace(sweep, variants=variants)
    lineage = Lineage(sweep)
    jobs = _all_jobs(sweep, lineage, root)
    left = _with_work_left(jobs)
    check_same_files(stored, {name: variant.config for name, variant in variants.items()})
    for name in dict.fromkeys(job.slot.variant for job in left):
        with about(name):
            resumed = any(slot.variant == name for slot in trained)
            _check_settings(_checkable_config(lineage, name), sweep.test, resumed)
    return jobs, left


def check_same_files(slots: Iterable[Slot], configs: Mapping[str, Config]) -> None:
    """Refuses runs made with other files than are here now. `configs` has today's variants."""
    digests_now: dict[str, Fingerprints] = {}  # by variant, whose seeds name the same files
    for slot in slots:
        run = slot.run
        if not (run.is_set_up and (slot.has_trained or "result" in slot.record())):
            continue
        stored = run.config()
        if slot.variant not in digests_now:
            recorded = set(map(config_key, run.inputs())) - _keys_of_runs(stored)
            digests_now[slot.variant] = digests_again(stored, recorded)
        now = digests_now[slot.variant]
        changed = compare({key: files for key, files in run.inputs().items() if key in now}, now)
        if data := changed_data(stored, changed) | changed_models(run, stored):
            raise InputError(
                f"{slot} ran with other files than are here now, and one table must not mix them. "
                f"{describe(data)}. Put them back, or give the sweep a new --out."
            )
        config = configs.get(slot.variant) or next(iter(configs.values()))
        if refused := not_accepted(config, changed_rules(changed)):
            raise InputError(
                f"{slot} ran with other code or files than are here now. {describe(refused)}. "
                "Put them back, or give the sweep a new --out. "
                f"If the results stay comparable, add {acceptance(refused)}."
            )


def digests_of_test(config: Config, overrides: Mapping[str, Any]) -> Fingerprints:
    """Returns the digests of the problem files and pictures that only the test plays."""
    try:
        tested = load_config(config, overrides)
    except InputError as error:
        raise InputError(f"for the test, {error}") from None
    sections = ("eval.problems", *overrides)
    digests = file_digests(tested, lambda key: any(is_within(key, name) for name in sections))
    return {key: files for key, files in digests.items() if holds_problems(key)}


def _all_jobs(sweep: Sweep, lineage: Lineage, root: Path) -> list[Job]:
    settings: dict[str, Settings] = {}
    test_files = {}
    for name in lineage.order:
        with about(name):
            test_files[name] = digests_of_test(lineage.configs[name], split_test(sweep.test)[0])
            settings[name] = _settings(sweep.variants[name].config, sweep.test)
        for source in lineage.sources(name):
            inherited = _inherited(sweep.variants[source].config, settings[source])
            settings[name] |= {f"{source}: {key}": value for key, value in inherited.items()}
    return [
        Job(
            slot=Slot(root, name, seed),
            config=_linked(lineage, name, seed, root),
            test=_as_json(sweep.test),
            settings=settings[name],
            test_files=test_files[name],
            after=[Slot(root, source, seed) for source in lineage.sources(name)],
        )
        for seed in sweep.seeds
        for name in lineage.order
    ]


def _with_work_left(jobs: list[Job]) -> list[Job]:
    left: dict[Slot, Job] = {}
    for job in jobs:
        # A run that only scores others' adapters follows them when they are trained anew.
        follows = not job.config.train.trains and any(slot in left for slot in job.after)
        has_new_test = compare(job.slot.record().get("test_files", {}), job.test_files)
        status, _ = job.slot.status(job.settings)
        if follows or has_new_test or status != "finished":
            _check_resumable(job)
            left[job.slot] = job
    return list(left.values())


def _keys_of_runs(config: Config) -> set[str]:
    """Returns the keys that name a run. Another variant's may grow, which the settings follow."""
    named = [reference for reference in references(config) if reference.in_run]
    return {reference.key for reference in named if RunFolder(Path(reference.value)).exists}


def split_test(test: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits a sweep's `test` into configuration keys, and the `step` and `split` for `evaluate`."""
    options = {key: test[key] for key in ("step", "split") if key in test}
    return {key: value for key, value in test.items() if key not in options}, options


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values, default=str))


def _settings(config: Config, test: dict[str, Any]) -> Settings:
    """Returns the keys of a variant and of the test that decide a run's result."""
    deciding = {
        key: value
        for key, value in comparable_settings(config).items()
        if key != "seed" and not setting_at(config, key).has(PLACEMENT, UPKEEP)
    }
    return _as_json(deciding | flatten(test, "test."))


def _inherited(config: Config, settings: Settings) -> Settings:
    """Returns those of a variant's `settings` that decide the adapters that it hands on."""
    implied = migrate.implied_values()
    return {
        key: value
        for key, value in settings.items()
        if key in LENGTH_KEYS or not (_is_measure(config, key) or value == implied.get(key))
    }


def _is_measure(config: Config, key: str) -> bool:
    """Whether a run can catch up with a change of this key of its settings."""
    if ": " in key:  # of the variant that it starts from
        return False
    return is_within(key, "test") or setting_at(config, key).has(MEASURE)


def _linked(lineage: Lineage, name: str, seed: int, root: Path) -> Config:
    """Returns a run's configuration, with folders where it named other variants."""
    overrides: dict[str, Any] = {"seed": seed}
    for role in lineage.links[name]:
        start = lineage.adapter(name, role)
        if isinstance(start, tuple):
            variant, policy, step = start
            start = f"{Slot(root, variant, seed).run.adapter(policy)}{step}"
        overrides[f"roles.{role}.start_from"] = start
    for key, source in lineage.runs[name].items():
        overrides[key] = str(Slot(root, source, seed).run.path)
    return load_config(lineage.configs[name], overrides)


def _checkable_config(lineage: Lineage, name: str) -> Config:
    """Returns a variant's configuration without what it reads from runs that may not exist yet."""
    config = lineage.configs[name]
    check_recipes(config)
    overrides: dict[str, Any] = {}
    for key in lineage.runs[name]:
        is_warm_start = is_within(key, "supervised")
        overrides |= dict.fromkeys(warm_start_keys(config) if is_warm_start else [key])
    if lineage.links[name]:
        overrides["train.start_step"] = "last"
    return load_config(config, overrides)


def _check_resumable(job: Job) -> None:
    run, train, record = job.slot.run, job.config.train, job.slot.record()
    if not run.exists:
        run.check_unused()
    if not job.slot.has_trained:
        return
    reached = max(run.checkpoints(), default=0)
    can_resume = reached or "result" not in record  # people delete a finished run's checkpoints
    before = record.get("settings", job.settings)
    fixed = []
    for key, sentence in changes(before, job.settings).items():
        can_catch_up = _is_measure(job.config, key)
        if key in LENGTH_KEYS:
            # It is then the run that it would have been, had it been this long from the start.
            so_far = reached if key == "train.steps" else before.get(key) or math.inf
            limit = job.settings[key]
            can_catch_up = train.schedule == "constant" and (limit is None or so_far <= limit)
        if not (can_resume and can_catch_up):
            fixed.append(sentence)
    if fixed:
        raise InputError(
            f"Variant '{job.slot.variant}' has run with other settings, and cannot go on with "
            f"these: {'; '.join(fixed)}. Undo the change, rename the variant, "
            f"or delete {run.path.parent}."
        )


def _check_settings(config: Config, test: dict[str, Any], resumed: bool) -> None:
    for reference in references(config):
        if reference.value.startswith("__main__:"):
            advice = "Name the file, as in script.py:Name."
            raise InputError(f"{reference.key}: each run is a new process. {advice}")
    if not resumed:  # as its run would, which reads a file with every key
        refuse_idle_settings(load_config(config.model_dump()))
    with preflight(config, resumed=resumed) as spec:
        team_spec = spec.team_spec
    overrides, options = split_test(test)
    try:
        check_test(config, team_spec, overrides, **options)
    except InputError as error:
        raise InputError(f"for the test, {error}") from None
