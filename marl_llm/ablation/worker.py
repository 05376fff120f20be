"""One run of a sweep, as a process: it trains or resumes, and then scores the test problems."""

import gc
import logging
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from marl_llm.ablation.store import Slot
from marl_llm.config.loading import load_config
from marl_llm.errors import InputError, TrainingError, masked
from marl_llm.monitoring.alerts import left_out

log = logging.getLogger("marl_llm")


class _Warnings(logging.Handler):
    """A log handler that keeps a run's first ten warnings."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.first: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.first = [*self.first, record.getMessage()][:10]


def work(slot: Slot) -> None:
    """Adds the `result` or the `error` to the run's record, with its first `warnings`."""
    warnings = _Warnings()
    log.addHandler(warnings)
    try:
        outcome: dict[str, Any] = {"result": _train_and_test(slot)}
    except Exception as error:
        print(masked(traceback.format_exc()), file=sys.stderr)
        kind = "" if isinstance(error, InputError | TrainingError) else f"{type(error).__name__}: "
        outcome = {"error": masked(f"{kind}{error}")[:1000]}
    finally:
        log.removeHandler(warnings)
    slot.write(slot.record() | outcome | {"warnings": warnings.first})


def _train_and_test(slot: Slot) -> dict[str, Any]:
    from marl_llm.monitoring.logger import log_test_result
    from marl_llm.teams.evaluation import evaluate
    from marl_llm.training.train import train

    config = load_config(slot.file(".yaml"))

    def on_step(step: int, metrics: dict[str, float]) -> None:
        rates = [
            f"{part}success_rate {metrics[f'{part}success_rate']:.3f} ({left_out(metrics, part)})"
            for part in ("train/", "eval/")
            if f"{part}success_rate" in metrics
        ]
        log.info("step %d/%d  %s", step, config.train.steps, "  ".join(rates))

    train(config, out=slot.run.path, resume=True, on_step=on_step)
    gc.collect()  # the trainer's model, before the evaluation loads its own
    test = slot.record()["test"]
    step = test.pop("step", None)
    result = evaluate(
        slot.run.path,
        test | {"accept_changed": config.accept_changed},
        step=step if config.train.steps else None,
    )
    for name, scored in result.get("problems", {"the test split": result}).items():
        if not scored["episodes"]:
            raise InputError(f"Every problem of {name} was trained on or imitated. Test on others.")
    log_test_result(slot.run, result)
    return result


def main(root: str, variant: str, seed: str) -> int:
    slot = Slot(Path(root), variant, int(seed))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        work(slot)
    except KeyboardInterrupt as interrupt:
        log.info("%s", str(interrupt) or "Stopped.")
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
