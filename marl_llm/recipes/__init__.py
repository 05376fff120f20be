"""The built-in recipes, one to a module, and the little that they share.

Each is a `marl_llm.Recipe`, as a user's is. Loading a configuration imports those that it switches
on, so they import torch, SciPy and pandas only inside functions.
"""

from typing import Annotated

from pydantic import Field

from marl_llm.config.fields import Positive, Section, Text
from marl_llm.types import Episode

SoftmaxTemperature = Annotated[Positive, Field(ge=1e-9)]


class SettingsWithRoles(Section):
    """The settings of a recipe that can be limited to some roles."""

    roles: Annotated[list[Text], Field(min_length=1)] | None = None  # all trained ones


def failure_rate(episode: Episode) -> float | None:
    """Returns the share of the policy's own plays that failed; None if none was scored."""
    scored = [play for play in episode.fair_plays() if play.ending != "unscored"]
    failed = [play for play in scored if not play.success]
    return len(failed) / len(scored) if scored else None
