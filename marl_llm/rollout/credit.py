"""Moved to `env.payoffs`."""

from marl_llm.env.payoffs import expected_reward, path_reward, reply_reward, shortfall  # noqa: F401
