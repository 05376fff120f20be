"""The section `trackers`. `docs/trackers.md` explains its keys."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from marl_llm.config.fields import Section, Text, on_or_off


class WandbSettings(Section):
    """`trackers.wandb`. What is None is left to Weights & Biases' own settings."""

    project: Text | None = None
    entity: Text | None = None
    group: Text | None = None
    tags: list[Text] = []
    mode: Literal["online", "offline"] | None = None


class MlflowSettings(Section):
    """`trackers.mlflow`. What is None is left to MLflow's own settings."""

    uri: Text | None = None
    experiment: Text | None = None


class TrackerSettings(Section):
    """`trackers`: where metrics go besides TensorBoard. Each is off, unless it has `true` or its own keys."""

    wandb: WandbSettings | None = None
    mlflow: MlflowSettings | None = None
    own: list[Annotated[str, Field(pattern=r".:.")]] = []

    _on_or_off = field_validator("wandb", "mlflow", mode="before")(on_or_off)

    @field_validator("own", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value or []
