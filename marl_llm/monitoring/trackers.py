"""Experiment trackers: Weights & Biases, MLflow, and the user's own."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from marl_llm.config.trackers import MlflowSettings, TrackerSettings, WandbSettings
from marl_llm.utils.importing import import_callable, require
from marl_llm.utils.seeding import derive_seed, with_digest

_SERVER_SECONDS = 15.0


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told of a run.

    Attributes:
        id: the same each time that the run is resumed.
        name: its folder's name, or in a sweep `VARIANT/seed-N`.
        group: in a sweep `SWEEP/VARIANT`, and otherwise None.
        folder: the run's folder.
        config: its configuration by dotted key, with "(withheld)" for whatever may be a credential.
    """

    id: str
    name: str
    group: str | None
    folder: Path
    config: Mapping[str, Any]


class Tracker(Protocol):
    """Is built from a `TrackedRun`. All its calls are made on one thread of its own."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Takes one step's metrics. A step comes again if a resume goes back before it."""

    def close(self, status: str) -> None:
        """Ends this part of the run, which has `finished`, `stopped` or `failed`."""


def find_trackers(settings: TrackerSettings) -> dict[str, Callable[[TrackedRun], Tracker]]:
    """Returns what builds each tracker, by name. Raises InputError for one that cannot be imported."""
    found: dict[str, Callable[[TrackedRun], Tracker]] = {}
    if settings.wandb:
        found["wandb"] = partial(Wandb, require("wandb", "wandb"), settings.wandb)
    if settings.mlflow:
        found["mlflow"] = partial(Mlflow, require("mlflow", "mlflow"), settings.mlflow)
    return found | {reference: import_callable(reference, "trackers.own") for reference in settings.own}


class Wandb:
    """Logs to Weights & Biases."""

    def __init__(self, wandb: Any, settings: WandbSettings, run: TrackedRun) -> None:
        self._run = wandb.init(
            project=settings.project or os.environ.get("WANDB_PROJECT") or "marl-llm",
            entity=settings.entity,
            group=settings.group or run.group,
            tags=settings.tags or None,
            mode=settings.mode,
            id=run.id,
            name=run.name,
            dir=run.folder,
            resume="allow",
            reinit="create_new",  # the program that trains may have a run of its own
            settings=wandb.Settings(
                console="off",
                x_disable_meta=True,  # it holds the command line, with any key that was given as an override
                disable_git=True,
                save_code=False,
                # At exit the library waits for these, by default for 90 seconds and for ever.
                init_timeout=_SERVER_SECONDS,
                finish_timeout=_SERVER_SECONDS,
            ),
        )
        self._run.config.update(run.config, allow_val_change=True)
        # Its own step counter cannot go back, as a resume does.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))


class Mlflow:
    """Logs to MLflow, through a client of its own and so without an active run."""

    def __init__(self, mlflow: Any, settings: MlflowSettings, run: TrackedRun) -> None:
        self._entities = mlflow.entities
        # A sweep's runs that create a new database at the same time would damage it.
        with FileLock(
            Path(tempfile.gettempdir(), f"marl-llm-{derive_seed(str(Path.home()), settings.uri):x}.lock")
        ):
            self._client = mlflow.MlflowClient(settings.uri)
            name = settings.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "marl-llm"
            found = self._client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else self._client.create_experiment(name)
        earlier = self._client.search_runs([experiment], f"tags.marl_llm_id = '{run.id}'", max_results=1)
        tags = {"marl_llm_id": run.id} | ({"group": run.group} if run.group else {})
        own = earlier[0] if earlier else self._client.create_run(experiment, tags=tags, run_name=run.name)
        self._id, before = own.info.run_id, own.data.params
        self._client.update_run(self._id, "RUNNING")
        now = {_mlflow_name(key): str(value)[:6000] for key, value in run.config.items()}
        self._client.log_batch(
            self._id,
            params=[self._entities.Param(key, value) for key, value in now.items() if key not in before],
            tags=[  # a parameter cannot be changed
                self._entities.RunTag(f"resumed.{key}", value)
                for key, value in now.items()
                if before.get(key, value) != value
            ],
        )

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        now = int(time.time() * 1000)
        points = [
            self._entities.Metric(_mlflow_name(tag), value, now, step) for tag, value in metrics.items()
        ]
        self._client.log_batch(self._id, metrics=points)

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, "KILLED" if status == "stopped" else status.upper())


def _mlflow_name(name: str) -> str:
    """Replaces each character that MLflow refuses by its code, so that different names stay different."""
    allowed = re.sub(r"[^\w./ -]", lambda found: f"_{ord(found[0]):x}_", name.replace("@", "_at_"))
    return allowed if len(allowed) <= 240 else with_digest(allowed, name)
