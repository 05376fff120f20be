"""A saved team's models, for callers on many threads and event loops."""

import asyncio
import contextlib
import weakref
from collections.abc import Coroutine, Mapping
from os import PathLike
from typing import Any, TypeVar

from marl_llm.config.loading import Overrides
from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.runs.redaction import WITHHELD, withheld_keys
from marl_llm.runs.steps import Step
from marl_llm.runs.team_folder import find_team
from marl_llm.teams.stored_team import open_team
from marl_llm.training.local import LocalRuntime
from marl_llm.utils.aio import BackgroundLoop

T = TypeVar("T")


class SharedRuntime:
    """Runs all work with the models on one event loop, where requests that overlap share batches.

    Args:
        local: the models and their sampler.
        keep_cache: the seconds for which the sampler keeps its cache once nothing runs.
    """

    def __init__(self, local: LocalRuntime, keep_cache: float = 0) -> None:
        self.local, self._keep_cache = local, keep_cache
        self._loop = BackgroundLoop("team")
        self._running = 0
        self._releasing: asyncio.TimerHandle | None = None
        weakref.finalize(self, self._loop.close)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await self._loop.run(self._counted(work))

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        return self._loop.wait(self._counted(work))

    async def _counted(self, work: Coroutine[Any, Any, T]) -> T:
        if self._releasing:
            self._releasing.cancel()
        self._running += 1
        try:
            return await work
        finally:
            self._running -= 1
            if not self._running and self._keep_cache:
                self._releasing = asyncio.get_running_loop().call_later(
                    self._keep_cache, self.local.sampler.release
                )
            elif not self._running:
                self.local.sampler.release()


def load_runtime(
    source: str | PathLike[str], overrides: Overrides, unused: Mapping[str, str | None], step: Step = None
) -> tuple[LocalRuntime, int | None]:
    """Loads a run or an exported team, as `open_team` opens it, and gives the step that it took."""
    with contextlib.ExitStack() as resources:
        team = open_team(find_team(source), overrides, unused, resources, step=step, for_test=False)
        if any(policy.model == WITHHELD for policy in team.policies.values()):
            check_supplied(team.config, "model.", "roles.")
        team_spec = TeamSpec.load(team.config, team.policies)
        team.checked_against(team_spec)
        return LocalRuntime(team_spec), team.step


def check_supplied(config: Config, *sections: str) -> None:
    """Raises InputError if a key in `sections` was withheld on export and has not been supplied."""
    if keys := [key for key in withheld_keys(config) if key.startswith(sections)]:
        raise InputError(
            f"{', '.join(keys)}: an exported team brings no local files, problems or code. "
            f"Supply your own: load_team(team, {dict.fromkeys(keys, '...')})."
        )
