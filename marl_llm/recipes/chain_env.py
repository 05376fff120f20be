"""Moved to `chain_of_agents`."""

from marl_llm.recipes.chain_of_agents import Chain

__all__ = ["Chain"]
