"""A trained team, for use outside training."""

from os import PathLike
from typing import Any

from marl_llm.cast import Cast
from marl_llm.config import Overrides
from marl_llm.env.game import checked_prompt
from marl_llm.env.registry import open_environment
from marl_llm.env.splits import check_split
from marl_llm.errors import InputError, suggest
from marl_llm.policies import check_roles, saved_policies
from marl_llm.rollout.chat import without_thinking
from marl_llm.runs.folder import RunFolder
from marl_llm.runtime import Runtime
from marl_llm.seeding import derive_seed
from marl_llm.types import Episode, Prompt
from marl_llm.waiting import run_sync


class Team:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def roles(self) -> list[str]:
        return list(self._runtime.cast.policies)

    def reply(
        self, role: str, prompt: Prompt | dict[str, Any], *, temperature: float = 0.0, seed: int = 0
    ) -> str:
        """What `role` answers to a text, to chat messages, or to an environment's observation."""
        if role not in self.roles:
            raise InputError(f"The team has no role '{role}'. {suggest(role, self.roles)}")
        speaker = self._runtime.cast.speakers(_checked(temperature))[role]
        encoded = speaker.encode(checked_prompt(role, prompt))
        if not speaker.fits(len(encoded.ids)):
            raise speaker.too_long(encoded)
        try:
            (completion,) = run_sync(
                self._runtime.sampler.sample(speaker.request(encoded, (derive_seed(seed),)))
            )
        finally:
            self._runtime.sampler.release()
        return without_thinking(encoded.text, completion.text)

    def play(self, seed: int = 0, *, split: str = "test", temperature: float = 0.0) -> Episode:
        """One episode of the run's environment, with one reply per decision."""
        cast = self._runtime.cast
        environment = open_environment(cast.config.env.id, cast.config.env.args)
        check_roles(environment.roles, cast.policies)
        return self._runtime.play(environment, [seed], check_split(split), _checked(temperature))[0]


def load_team(run: str | PathLike[str], overrides: Overrides = ()) -> Team:
    """Loads the run's latest adapters. The environment's code is not needed until `play`."""
    folder = RunFolder.open(run)
    config = folder.config(overrides)
    return Team(Runtime(Cast.load(config, saved_policies(folder, config))))


def _checked(temperature: float) -> float:
    if not temperature >= 0:
        raise InputError(f"temperature must be 0 or more, not {temperature}.")
    return temperature
