"""The keys under `roles.ROLE`, which an opponent in self-play has too."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from marl_llm.config.fields import Count, NonNegative, Positive, Section, Text, Url, Whole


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
    temperature: NonNegative | None = None
    max_new_tokens: Count | None = None
    lr: NonNegative | None = None
    rank: Count | None = None
    model: Text | None = None
    start_from: Text | None = None
    endpoint: EndpointSettings | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value
