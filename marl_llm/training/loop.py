"""The training loop: roll out, compute advantages, update, log, validate and save.

Each phase is a method of `Trainer`. From there, in `marl_llm/`:

- `roll_out` goes through `rollout/runner.py` to `rollout/tree.py`, which has `RoleClient.sample` call the
  sampler. `sampling/factory.py` chooses that: the native one or vLLM.
- `compute_advantages` goes through `learning/critic.py` to `algorithms/groups.py` or `gae.py`.
- `update` goes to the epochs in `learning/learner.py`, the backward pass in `learning/gradient.py` and the
  loss in `learning/losses.py`. It then gives the sampler the new weights.
- `checkpoint` goes through `training/saving.py` to `runs/checkpoints.py`.
"""

import contextlib
import time
from collections.abc import Callable, Iterator

from marl_llm.monitoring.logger import RunLogger
from marl_llm.training.saving import Saver
from marl_llm.training.trainer import Metrics, Trainer

OnStep = Callable[[int, dict[str, float]], object]


def run_steps(
    trainer: Trainer, logger: RunLogger, done: int, unlogged: Metrics | None, on_step: OnStep
) -> int:
    """Trains until the last step, and returns its number. After a signal it raises KeyboardInterrupt.

    Args:
        trainer: holds the models, and does each phase.
        logger: takes the metrics and the episodes.
        done: the steps that an earlier process has trained.
        unlogged: the metrics of step `done`, if that process was stopped before it had validated the step.
        on_step: is called after each step with its number and metrics.
    """
    step = done
    with Saver(trainer, done) as saver:
        if unlogged is not None:
            saver.updated(step, unlogged)
            _end_step(trainer, logger, saver, step, unlogged)
        while not trainer.is_finished(step) and not saver.stopping:
            step += 1
            metrics: Metrics = {}
            with timed(metrics, "step"):
                with timed(metrics, "rollout"):
                    episodes, token_counts = trainer.roll_out(step)
                    metrics |= token_counts
                saver.updating()
                with timed(metrics, "advantages"):
                    metrics |= trainer.compute_advantages(episodes, step)
                with timed(metrics, "update"):
                    metrics |= trainer.update(episodes, step)
                with timed(metrics, "record"):
                    metrics |= trainer.record(logger, step, episodes)
                    saver.updated(step, metrics)
            _end_step(trainer, logger, saver, step, metrics)
            on_step(step, metrics)
    if not trainer.is_finished(step):
        raise saver.interrupt()
    return step


def _end_step(trainer: Trainer, logger: RunLogger, saver: Saver, step: int, metrics: Metrics) -> None:
    """Validates `step` if that is due, logs its `metrics`, and saves it if that is due."""
    every = trainer.config.eval.every
    try:
        if every and (trainer.is_finished(step) or step % every == 0):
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
