"""Replaced by tags."""

from marl_llm.config.fields import Use

IN_EVALUATION: Use = "evaluation"
IN_TEAM: Use = "team"
IN_SERVER: Use = "server"
