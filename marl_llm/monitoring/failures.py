"""Reports the episodes in which the environment failed, and stops a run that has too many."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from marl_llm.errors import TrainingError
from marl_llm.types import Episode

if TYPE_CHECKING:
    from marl_llm.policies.policy import Policy

log = logging.getLogger("marl_llm")
WINDOW = 100
FEWEST = 10  # until so many are played, the rest count as good, so that early bad luck ends no run
HOPELESS = 3  # unless so many have failed and none has not


class FailureLimit:
    """Raises TrainingError when more than `max_share` of the recent episodes have failed."""

    def __init__(self, max_share: float) -> None:
        self._max_share = max_share
        self._recent: list[str | None] = []

    def check(self, episodes: Sequence[Episode]) -> None:
        """Judges the last `WINDOW` episodes, or all of these if they are more."""
        outcomes = [episode.failure and f"{_name(episode)}: {episode.failure}" for episode in episodes]
        for outcome in filter(None, outcomes):
            log.warning("An episode is left out, since the environment failed on %s", outcome)
        self._recent = (self._recent + outcomes)[-max(WINDOW, len(outcomes)) :]
        failed, played = list(filter(None, self._recent)), len(self._recent)
        hopeless = len(failed) == played >= HOPELESS
        if len(failed) / (played if hopeless else max(played, FEWEST)) > self._max_share:
            raise TrainingError(
                f"The environment failed in {len(failed)} of the last {played} episodes, more than "
                f"env.max_failures={self._max_share:g} allows. The first was {failed[0]}"
            )


def check_called(episodes: Sequence[Episode], policies: Mapping[str, "Policy"]) -> None:
    """Raises TrainingError if the program that played `episodes` never called some trained policy."""
    played = [episode for episode in episodes if not episode.failure]
    called = {decision.policy for episode in played for decision in episode.decisions}
    for role, policy in policies.items():
        if played and policy.trained and policy.name not in called:
            raise TrainingError(
                f"The program made no call of '{role}' in the first step. It must give that name as `model`, "
                "with the base_url and api_key that it gets. If it seldom needs the role, raise "
                "train.episodes_per_step, or freeze the role under `policies`."
            )


def left_out(metrics: Mapping[str, float], prefix: str = "") -> str:
    """Describes the episodes that a success rate does not count, to print beside it."""
    return f"{metrics[f'{prefix}failures']:g} failed, {metrics[f'{prefix}unscored']:g} unscored"


def _name(episode: Episode) -> str:
    place = f" ({episode.origin.place})" if episode.origin else ""
    return f"the {episode.split} problem with seed {episode.seed}{place}"
