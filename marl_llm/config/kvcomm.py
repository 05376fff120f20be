"""The section `kvcomm`. `docs/kvcomm.md` explains its keys."""

from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator

from marl_llm.config.fields import Count, Section, Share


class KvcommSettings(Section):
    """`kvcomm`: roles reuse the keys and values of a text that another has read. For inference only."""

    min_tokens: Annotated[Count, Field(ge=16)] = 128
    max_bytes: Count = 2**31
    offsets: bool = True
    gamma: Share = 0.3
    anchors: Annotated[Count, Field(ge=2)] = 20

    @field_validator("gamma", "anchors")
    @classmethod
    def _needs_offsets(cls, value: Any, info: ValidationInfo) -> Any:
        default = cls.model_fields[str(info.field_name)].default
        if value != default and info.data.get("offsets") is False:
            raise ValueError(f"has no effect with kvcomm.offsets=false, so it should be {default}")
        return value
