"""The report of a sweep or of some runs: means with intervals, and paired differences."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd

from marl_llm.ablation import curves, results, tables
from marl_llm.ablation.results import COSTS, Entries, Entry, Result
from marl_llm.ablation.store import SweepFolder
from marl_llm.ablation.tables import Report
from marl_llm.config.loading import Overrides
from marl_llm.errors import InputError, suggest
from marl_llm.runs.best import bounded, interval_over_problems, mean_with_interval
from marl_llm.runs.folder import RunFolder
from marl_llm.types import is_measure
from marl_llm.utils.files import Harmless
from marl_llm.utils.importing import require

log = logging.getLogger("marl_llm")
Folder = str | os.PathLike[str]
BySeed = Mapping[int, Result]
Row = dict[str, Any]  # of `runs.csv`

LEFT_OUT = ("failures", "unscored")  # episodes that no measure counts
# The figures of a role in a seed that has no rates.
_ALL_DRAWN = {"reward": 0.0, "win_rate": 0.0, "draw_rate": 1.0, "forfeit_rate": 0.0}


class Estimate(NamedTuple):
    """A mean over seeds. Its 95% interval is over those too, or over `problems` if they do not vary."""

    seeds: int
    mean: float | None = None
    ci95: list[float] | None = None
    problems: int | None = None


def report(
    sweep: Folder | Sequence[Folder],
    overrides: Overrides = (),
    *,
    baseline: str | None = None,
    metric: str | None = None,
    out: Folder | None = None,
) -> Report:
    """Writes the tables and curves of a sweep, finished or not, or of plain runs. Returns the `Report`.

    Args:
        sweep: a sweep's folder, a run, or a list of runs. A run that has no result yet is tested.
        overrides: for the tests of plain runs, as `evaluate` takes them.
        baseline: the variant that differences are from; by default the sweep's own, or the first run.
        metric: `success_rate`, `reward` or `info/KEY`; by default the task's own measure. Any other
            tag of `metrics.jsonl` changes only the curves.
        out: the folder to write to; by default `report/` in the first folder.
    """
    require("matplotlib", "report")
    folders = [sweep] if isinstance(sweep, str | os.PathLike) else sweep
    paths = [Path(folder).expanduser() for folder in folders]
    entries, description = _read(paths, overrides)
    measure = choose_measure(entries, metric)
    tag = curves.choose_tag(entries, measure, metric)
    summary = summarize(paths[0], entries, measure, baseline or description.get("baseline"))
    summary.notes.extend(description.get("notes", ()))
    points = curves.mean_curves(entries, tag)
    texts = {
        "table.md": tables.markdown(summary),
        "table.tex": tables.latex(summary),
        "table.csv": tables.csv(tables.summary_frame(summary)),
        "runs.csv": tables.csv(summary.runs),
        "curves.csv": tables.csv(points.assign(metric=tag)),
    }
    target = paths[0] / "report" if out is None else Path(out).expanduser()
    try:
        target.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (target / name).write_text(f"{text}\n", encoding="utf-8")
        with Harmless("Drawing the curves", fatal=(OSError,)).attempt():
            figure = curves.draw(summary, entries, points, tag)
            figure.savefig(target / "curves.png", dpi=130)
            figure.savefig(target / "curves.pdf")
    except OSError as error:
        raise InputError(
            f"Cannot write the report to {target}: {error.strerror}. Give `report` another folder with --out."
        ) from None
    log.info("Tables and curves are in %s", target)
    if summary.problems:
        log.warning("%d of %d runs have no result.", len(summary.problems), len(summary.runs))
    return summary


def _read(paths: Sequence[Path], overrides: Overrides) -> tuple[Entries, dict[str, Any]]:
    """Returns the runs in `paths`, with the sweep's description if they are a sweep."""
    if not paths:
        raise InputError("report needs a sweep or some runs.")
    for path in paths:
        sweep = SweepFolder(path)
        if sweep.exists and len(paths) > 1:
            raise InputError(f"{path} is a sweep. Give one sweep, or any number of runs.")
        if sweep.exists and overrides:
            raise InputError("A sweep's runs are tested as its file says. Give test.KEY=VALUE to `sweep`.")
        if sweep.exists:
            return results.of_sweep(sweep), sweep.contents()
        if not RunFolder(path).exists:
            raise InputError(f"{path} holds no sweep and no run. Name the --out of one.")
    return results.of_runs(paths, overrides), {}


def choose_measure(entries: Entries, wanted: str | None) -> str:
    """Returns the measure of the table: the `wanted` metric if it is one, else the runs' own."""
    tests = [entry.result for runs in entries.values() for entry in runs if entry.result]
    name = (wanted or "").removeprefix("eval/")
    if is_measure(name):
        known = {key for test in tests for key in test if is_measure(key)}
        if tests and name not in known:
            raise InputError(f"--metric: no run's test has '{name}'. {suggest(name, known)}")
        return name
    measures = Counter(test["measure"] for test in tests)
    # A run that never succeeded leads with its reward.
    if not measures or "success_rate" in measures:
        return "success_rate"
    return measures.most_common(1)[0][0]


def summarize(path: Path, entries: Entries, measure: str, baseline: str | None) -> Report:
    """Returns the figures of each variant and run. The first variant is the default `baseline`."""
    baseline = next(iter(entries)) if baseline is None else baseline
    if baseline not in entries:
        raise InputError(f"--baseline: there is no variant '{baseline}'. {suggest(baseline, entries)}")
    variants = {}
    for name, runs in entries.items():
        variants[name] = _variant(runs, measure)
        gain = difference(_by_seed(runs), _by_seed(entries[baseline]), measure)
        variants[name]["difference"] = None if name == baseline else gain._asdict()
    rows = [{"variant": name, **_row(entry, measure)} for name, runs in entries.items() for entry in runs]
    notes = [
        f"In {name}, {change}." for name, runs in entries.items() for run in runs for change in run.changes
    ]
    tests = (run.result for runs in entries.values() for run in runs if run.result)
    split = next((test["settings"]["split"] for test in tests), "test")
    return Report(path, baseline, measure, split, variants, pd.DataFrame(rows), notes)


def estimate(tests: Sequence[Result], measure: str) -> Estimate:
    """Returns the mean of `measure` over those of `tests` that have it."""
    tests = [test for test in tests if test.get(measure) is not None]
    if not tests:
        return Estimate(0)
    if _are_alike(tests):
        first = tests[0]
        interval = interval_over_problems(first, measure)
        return Estimate(len(tests), first[measure], interval, first.get("problems_scored"))
    mean, interval = mean_with_interval([test[measure] for test in tests])
    return Estimate(len(tests), mean, bounded(interval, measure == "success_rate"))


def difference(tests: BySeed, baseline: BySeed, measure: str) -> Estimate:
    """Returns the gain over `baseline`: paired by seed, or by problem if the seeds do not vary."""
    seeds = [seed for seed in baseline if seed in tests]
    pairs = [(tests[seed], baseline[seed]) for seed in seeds]
    if len(tests) == len(baseline) == 1:  # two plain runs need not share a seed
        pairs = list(zip(tests.values(), baseline.values(), strict=True))
    pairs = [pair for pair in pairs if all(test.get(measure) is not None for test in pair)]
    if not pairs:
        return Estimate(0)
    gains = [ours[measure] - theirs[measure] for ours, theirs in pairs]
    seeds_vary = not all(map(_are_alike, zip(*pairs, strict=True)))
    by_problem = [] if seeds_vary else _gains_by_problem(*pairs[0], measure)
    mean, interval = mean_with_interval(by_problem or gains)
    interval = bounded(interval, measure == "success_rate", lowest=-1.0)
    return Estimate(len(pairs), mean, interval, len(by_problem) or None)


def _are_alike(tests: Sequence[Result]) -> bool:
    """Whether there is one test, or all scored the same on each problem, as an untrained team's do."""
    first, *others = (test["by_problem"] for test in tests)
    return all(first and other == first for other in others)


def _gains_by_problem(ours: Result, theirs: Result, measure: str) -> list[float]:
    before = theirs["by_problem"]
    return [
        values[measure] - before[problem][measure]
        for problem, values in ours["by_problem"].items()
        if measure in values and measure in before.get(problem, {})
    ]


def _by_seed(runs: Sequence[Entry]) -> dict[int, Result]:
    return {run.seed: run.result for run in runs if run.result}


def _variant(runs: Sequence[Entry], measure: str) -> dict[str, Any]:
    tests = _by_seed(runs)
    rows = [_row(run, measure) for run in runs if run.result]
    mean_costs = {}
    for name in COSTS:
        costs = [row[name] for row in rows]
        mean_costs[name] = fmean(costs) if costs and None not in costs else None
    benchmarks: dict[str, dict[int, Result]] = defaultdict(dict)
    for seed, test in tests.items():
        for name, benchmark in test.get("problems", {}).items():
            benchmarks[name][seed] = benchmark
    return {
        **_over_seeds(tests, measure),
        **mean_costs,
        "game": any(test["game"] for test in tests.values()),
        "roles": _roles(list(tests.values())),
        "benchmarks": {name: _over_seeds(by_seed, measure) for name, by_seed in benchmarks.items()},
        "earlier_steps": {
            str(row["seed"]): row["tested_step"]
            for row in rows
            if row["tested_step"] and row["steps"] and row["tested_step"] < row["steps"]
        },
        "trained_problems": max((row["trained_problems"] for row in rows), default=0),
        "without_result": [_row(run, measure) for run in runs if not run.result],
    }


def _over_seeds(tests: BySeed, measure: str) -> dict[str, Any]:
    seeds, value, interval, _ = estimate(list(tests.values()), measure)
    sized = [test for test in tests.values() if test.get("problems_available")]
    fewest = min(sized, key=lambda test: test["problems_scored"], default={})
    return {
        "seeds": seeds,
        "value": value,
        "ci95": interval,
        "by_seed": {str(seed): test.get(measure) for seed, test in tests.items()},
        "success_rate": fmean(test["success_rate"] for test in tests.values()) if tests else None,
        **{key: sum(test[key] for test in tests.values()) for key in LEFT_OUT},
        **{key: fewest.get(key) for key in ("problems_scored", "problems_available")},
    }


def _roles(tests: Sequence[Result]) -> dict[str, dict[str, float]]:
    by_role: dict[str, list[Mapping[str, float]]] = defaultdict(list)
    for test in tests:
        for role, figures in test["roles"].items():
            by_role[role].append(figures)
    means = {}
    for role, by_seed in by_role.items():
        keys = [key for key in _ALL_DRAWN if any(key in figures for figures in by_seed)]
        filled = [{**_ALL_DRAWN, **figures} for figures in by_seed]
        means[role] = {key: fmean(figures[key] for figures in filled) for key in keys}
    return means


def _row(run: Entry, measure: str) -> Row:
    """Returns a run's row of `runs.csv`. Its costs are None if its metrics are lost."""
    row: Row = {"seed": run.seed, "status": run.status, "reason": run.reason}
    test = run.result
    if not test:
        return row
    row |= {measure: test.get(measure), **_figures(test)}
    row["ci95_low"], row["ci95_high"] = interval_over_problems(test, measure) or (None, None)
    row |= {key: test[key] for key in ("episodes", "mean_turns", "trained_problems", *LEFT_OUT)}
    row["tested_step"] = test["settings"]["step"]
    for name, benchmark in test.get("problems", {}).items():
        row |= {f"{key}/{name}": value for key, value in _figures(benchmark).items()}
    if test["game"]:
        for role, figures in test["roles"].items():
            row |= {f"{key}/{role}": value for key, value in figures.items()}
    if run.log is None:
        return row | dict.fromkeys(("steps", *COSTS))
    last = run.log.iloc[-1]
    return row | {"steps": int(last["step"])} | {name: float(last[name]) for name in COSTS}


def _figures(test: Result) -> dict[str, float]:
    """Returns every measure, and with several samples also pass@k and the majority's success."""
    figures = {key: test[key] for key in test if is_measure(key) or key == "majority_success_rate"}
    pass_at = test.get("pass_at", {})
    return figures | {f"pass_at_{k}": rate for k, rate in pass_at.items() if k != "1"}
