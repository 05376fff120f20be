"""The training loop: roll out, compute advantages, update, log, validate and save.

Each phase is a method of `Trainer`. From there, in `marl_llm/`:

- `roll_out` goes through `rollout/runner.py` to the method's strategy in `methods/`. That grows a
  `rollout/tree.py`, whose replies come from the sampler.
- `compute_advantages` has the `Algorithm` in `algorithms/` run the method's estimator.
- `update` goes to the epochs in `learning/learner.py`, the backward pass in `learning/gradient.py`
  and the loss in `learning/losses.py`. It then gives the sampler the new weights.

`Saver` decides when a checkpoint is due, and asks the trainer for it.
"""

import contextlib
import time
from collections.abc import Callable, Iterator

from marl_llm.algorithms import Metrics
from marl_llm.monitoring.logger import RunLogger
from marl_llm.training.saving import Saver
from marl_llm.training.trainer import Trainer

OnStep = Callable[[int, dict[str, float]], object]


def run_steps(
    trainer: Trainer,
    logger: RunLogger,
    done: int,
    unlogged: Metrics | None,
    on_step: OnStep,
    after_first_step: Callable[[], object],
) -> int:
    """Trains until the last step, and returns its number. A signal raises KeyboardInterrupt.

    Args:
        done: the steps that an earlier process has trained.
        unlogged: the metrics of step `done`, if that process stopped before it had logged them.
        on_step: is called after each step with its number and metrics.
        after_first_step: is called once, when this process has trained a step.
    """
    step = done
    with Saver(trainer, done) as saver:
        if done == 0 and not trainer.is_finished(0):
            trainer.validate_untrained(logger)
        if unlogged is not None:
            saver.updated(step, unlogged)
            _end_step(trainer, logger, saver, step, unlogged)
        while not trainer.is_finished(step) and not saver.stopping:
            step += 1
            metrics: Metrics = {}
            with timed(metrics, "step"):
                with timed(metrics, "rollout"):
                    episodes, sampler_metrics = trainer.roll_out(step)
                    metrics |= sampler_metrics
                saver.updating()
                with timed(metrics, "advantages"):
                    metrics |= trainer.compute_advantages(episodes, step)
                with timed(metrics, "update"):
                    metrics |= trainer.update(episodes, step)
                with timed(metrics, "record"):
                    metrics |= trainer.record(logger, step, episodes)
                    saver.updated(step, metrics)
            _end_step(trainer, logger, saver, step, metrics)
            if step == done + 1:
                after_first_step()
            on_step(step, metrics)
    if not trainer.is_finished(step):
        raise saver.interrupt()
    return step


def _end_step(trainer: Trainer, logger: RunLogger, saver: Saver, step: int, metrics: Metrics) -> None:
    """Diagnoses `step` and logs its `metrics`. Validates and saves it, if those are due."""
    metrics |= trainer.diagnose(metrics)
    try:
        if trainer.validates(step):
            with timed(metrics, "eval"):
                metrics |= trainer.validate(logger, step)
    except Exception:  # a validation that fails is not repeated
        logger.metrics(step, metrics)
        saver.logged()
        raise
    logger.metrics(step, metrics)
    saver.logged()


@contextlib.contextmanager
def timed(metrics: dict[str, float], phase: str) -> Iterator[None]:
    """Stores the block's duration in `metrics`, as `time/PHASE`."""
    start = time.perf_counter()
    yield
    metrics[f"time/{phase}"] = time.perf_counter() - start
