"""Runs a sweep: every variant with every seed, each after the runs whose adapters it takes."""

import contextlib
import logging
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from marl_llm.ablation.jobs import Job, plan_jobs
from marl_llm.ablation.store import Slot, SweepFolder
from marl_llm.ablation.variants import TUNING, Sweep, SweepSource, read_sweep, unlinked
from marl_llm.ablation.worker import JobPool, LocalPool
from marl_llm.config.loading import Overrides, flatten
from marl_llm.config.privacy import public_settings
from marl_llm.errors import InputError
from marl_llm.runs.best import measure_text
from marl_llm.runs.folder import RunFolder
from marl_llm.utils.files import writing
from marl_llm.utils.importing import require

if TYPE_CHECKING:
    from marl_llm.ablation.tables import Report

log = logging.getLogger("marl_llm")


def sweep(
    file: SweepSource,
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str],
    jobs: int | None = None,
    ray: str | None = None,
) -> "Report":
    """Runs what is left of a sweep, and returns its `Report`.

    A run that fails raises nothing: it is in the report's `problems`.

    Args:
        file: a sweep file, or its content as a mapping.
        overrides: settings that join the file's `set`, and `seeds`, `baseline` or `test.KEY`.
        out: a new or empty folder, or that of the sweep to go on with.
        jobs: how many runs go side by side.
        ray: runs them on Ray: "auto", "HOST:PORT" or "local".
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs: give 1 or more, not {jobs}.")
    require("matplotlib", "report")  # now, and not after the runs
    folder = SweepFolder.at(out)
    design = read_sweep(file, overrides, folder.variants())
    if design.tune:
        design = _tuned(design, folder, jobs, ray)
    return _sweep(design, folder, jobs, ray)


def _tuned(design: Sweep, folder: SweepFolder, jobs: int | None, ray: str | None) -> Sweep:
    """Runs what is left of the trials, and returns `design` with each variant's best settings."""
    from marl_llm.ablation import tuning

    trials, trial_folder = tuning.trials(design), SweepFolder(folder.path / TUNING)
    if not folder.exists:
        every, _ = plan_jobs(design, folder.path)  # so that the runs after the trials cannot be refused
        plan_jobs(trials, trial_folder.path)
        with writing(folder.path):
            folder.path.mkdir(parents=True, exist_ok=True)
        _describe(folder, design, every)
    _sweep(trials, trial_folder, jobs, ray)
    return tuning.with_best_settings(design, trial_folder)


def _sweep(design: Sweep, folder: SweepFolder, jobs: int | None, ray: str | None) -> "Report":
    every, left = plan_jobs(design, folder.path)

    # These import torch and pandas, so bad input is refused first.
    from marl_llm.ablation.reporting import report
    from marl_llm.monitoring.logger import locked
    from marl_llm.monitoring.tensorboard import choose_columns

    with locked(RunFolder(folder.path)), _open_pool(left, jobs, ray) as pool, _signals_interrupt():
        _describe(folder, design, every)
        configs = (unlinked(variant.config) for variant in design.variants.values())
        choose_columns(folder.path / "tensorboard", map(flatten, map(public_settings, configs)))
        finished = len(every) - len(left)
        log.info("%d runs, of which %d are finished, in %s", len(every), finished, folder.path)
        # An earlier result or error no longer counts, even if this sweep is cut short.
        for job in left:
            record = job.slot.record()
            if "settings" in record:
                job.slot.write({"settings": record["settings"]})
        _run(left, pool)
    return report(folder.path)


def _describe(folder: SweepFolder, design: Sweep, every: list[Job]) -> None:
    settings = {job.slot.variant: job.settings for job in every}
    in_file_order = {name: settings[name] for name in design.variants}
    folder.describe(in_file_order, design.seeds, design.baseline, design.notes)


def preview(file: SweepSource, overrides: Overrides, out: str | os.PathLike[str]) -> str:
    """Checks everything and says what each run would do, without writing anything."""
    require("matplotlib", "report")
    folder = SweepFolder.at(out)
    design = read_sweep(file, overrides, folder.variants())
    lines = []
    if design.tune:
        from marl_llm.ablation import tuning

        trial_folder = SweepFolder(folder.path / TUNING)
        every, left = plan_jobs(tuning.trials(design), trial_folder.path)
        lines = [f"{TUNING}/{line}" for line in _work(every, left)]
        if not left:
            design = tuning.with_best_settings(design, trial_folder)
        elif folder.exists:
            return "\n".join([*lines, "What the other runs do depends on these trials."])
    return "\n".join([*lines, *_work(*plan_jobs(design, folder.path))])


def _work(every: list[Job], left: list[Job]) -> list[str]:
    """Says what `every` job would do."""
    lines = []
    for job in every:
        test = "validate" if job.test.get("split") == "validation" else "test"
        work = test
        if job.config.train.trains:
            verb = "resume" if job.slot.run.exists else "train"
            work = f"{verb} up to {job.config.train.length()}, {test}"
        if job.after:
            work += f", after {' and '.join(slot.variant for slot in job.after)}"
        lines.append(f"{job.slot}: {work if job in left else 'finished'}")
    return lines


def _run(jobs: list[Job], pool: JobPool) -> None:
    waiting = list(jobs)
    running = 0
    warned = set[str]()
    unfinished = {job.slot for job in jobs}
    failed = set[Slot]()

    def end(job: Job, error: str | None) -> None:
        unfinished.remove(job.slot)
        count = f"[{len(jobs) - len(unfinished)}/{len(jobs)}]"
        if error:
            failed.add(job.slot)
            job.slot.write(job.slot.record() | {"error": error})
            log.warning("%s %s failed: %s", count, job.slot, error)
            return
        record = job.slot.record()
        result = record.get("result")
        outcome = measure_text(result["measure"], result[result["measure"]]) if result else "finished"
        log.info("%s %s: %s", count, job.slot, outcome)
        for warning in record.get("warnings", ()):
            kind = re.sub(r"\d", "", warning)
            if kind not in warned:  # once for the whole sweep
                warned.add(kind)
                log.warning("%s: %s", job.slot, warning)

    try:
        while unfinished:
            for job in [job for job in waiting if unfinished.isdisjoint(job.after)]:
                if lacking := [slot.variant for slot in job.after if slot in failed]:
                    waiting.remove(job)
                    end(job, f"it takes adapters from '{lacking[0]}', which failed")
                elif running < pool.size:
                    waiting.remove(job)
                    log.info("Starting %s. Its log is %s", job.slot, job.slot.file(".log"))
                    pool.start(job)
                    running += 1
            time.sleep(0.1)
            for job, error in pool.ended().items():
                running -= 1
                end(job, error)
    except KeyboardInterrupt:
        log.info("Stopping once the runs have saved. Interrupt again to stop at once.")
        raise
    finally:
        pool.stop()


def _open_pool(
    left: list[Job], size: int | None, ray: str | None
) -> contextlib.AbstractContextManager[JobPool]:
    if ray is not None and left:
        from marl_llm.ablation.on_ray import ray_pool

        return ray_pool(ray, left, size)
    uses_gpus = any(job.config.model.device != "cpu" for job in left)
    return contextlib.nullcontext(LocalPool(min(size or 1, len(left)), uses_gpus))


@contextlib.contextmanager
def _signals_interrupt() -> Iterator[None]:
    """Makes a scheduler's SIGTERM stop the sweep as Ctrl-C does."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
