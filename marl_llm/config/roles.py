"""The keys under `roles.ROLE`, which an opponent in self-play has too."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from marl_llm.config.fields import (
    LR_LIMIT,
    NAMES_MODEL,
    NAMES_START,
    TRAINING_ONLY,
    TRAINING_TEMPERATURE,
    Count,
    NonNegative,
    Positive,
    Rank,
    Section,
    Text,
    Url,
    Whole,
)


class EndpointSettings(Section):
    """`roles.ROLE.endpoint`: an OpenAI-compatible server that plays the role."""

    url: Url
    model: Text
    timeout: Positive = 120
    retries: Annotated[Whole, Field(le=20)] = 3
    max_requests: Count = 32


class RoleSettings(Section):
    """`roles.ROLE`: what differs for one role. None stands for the run's own setting."""

    system: str | None = None
    chat_template_args: dict[str, Any] = {}
    stop: list[Text] = []
    temperature: Annotated[NonNegative | None, *TRAINING_TEMPERATURE] = None
    max_new_tokens: Count | None = None
    lr: Annotated[NonNegative | None, LR_LIMIT, TRAINING_ONLY] = None
    rank: Rank | None = None
    model: Annotated[Text | None, NAMES_MODEL] = None
    start_from: Annotated[Text | None, NAMES_START] = None
    endpoint: EndpointSettings | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value
