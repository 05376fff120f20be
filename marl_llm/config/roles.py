"""Moved to `schema.py`."""

from marl_llm.config.schema import EndpointSettings, RoleSettings

__all__ = ["EndpointSettings", "RoleSettings"]
