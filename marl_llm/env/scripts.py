"""Moved to `text_game`."""

from marl_llm.env.text_game import scripted_reply, text_game  # noqa: F401
