"""A sweep's `tune`: the same search for each variant, scored on validation problems."""

import logging
from dataclasses import replace
from statistics import fmean

from marl_llm.ablation import results
from marl_llm.ablation.reporting import choose_measure
from marl_llm.ablation.store import Slot, SweepFolder
from marl_llm.ablation.variants import Sweep, Variant, about
from marl_llm.config.loading import load_config
from marl_llm.config.tagged import with_absolute_paths
from marl_llm.errors import TrainingError
from marl_llm.runs.best import measure_text, ranking

log = logging.getLogger("marl_llm")


def trials(sweep: Sweep) -> Sweep:
    """Returns the sweep that tries each setting of `tune` on each variant that trains."""
    assert sweep.tune is not None
    variants = {}
    for variant in _tuned(sweep):
        for label, values in sweep.tune.cells.items():
            name = f"{variant.name},{label}"
            with about(name):
                config = with_absolute_paths(load_config(variant.config, values | sweep.tune.settings))
            variants[name] = Variant(name, config, ",".join(filter(None, [variant.cell, label])))
    test = {"split": "validation", "step": sweep.test.get("step")}
    return Sweep(variants, sweep.tune.seeds, test, next(iter(variants)))


def with_best_settings(sweep: Sweep, folder: SweepFolder) -> Sweep:
    """Returns `sweep` with each variant's best setting, by the finished `trials` in `folder`."""
    assert sweep.tune is not None
    seeds = sweep.tune.seeds
    entries = results.of_sweep(folder)
    variants = dict(sweep.variants)
    choices = []
    for variant in _tuned(sweep):
        tried = {label: entries[f"{variant.name},{label}"] for label in sweep.tune.cells}
        measure = choose_measure(tried, None)
        scores = {}
        for label, runs in tried.items():
            tests = [run.result for run in runs if run.result and run.seed in seeds]
            values = [test[measure] for test in tests if measure in test]
            if len(values) == len(seeds):  # a setting that fails is no candidate
                scores[label] = fmean(values)
        if not scores:
            raise TrainingError(f"No setting of '{variant.name}' has a result. See {folder.path}.")
        trial = Slot(folder.path, f"{variant.name},{next(iter(scores))}", seeds[0])
        _, sign = ranking(trial.run.config().eval.best_by)
        best = max(scores, key=lambda label: sign * scores[label])
        log.info("%s takes %s, with validation %s", variant.name, best, measure_text(measure, scores[best]))
        config = with_absolute_paths(load_config(variant.config, sweep.tune.cells[best]))
        variants[variant.name] = replace(variant, config=config)
        choices.append(f"{variant.name} took {best}")
    note = (
        f"Each variant tried the same {len(sweep.tune.cells)} settings on validation: {'; '.join(choices)}."
    )
    return replace(sweep, variants=variants, tune=None, notes=(note,))


def _tuned(sweep: Sweep) -> list[Variant]:
    return [variant for variant in sweep.variants.values() if variant.config.train.trains]
