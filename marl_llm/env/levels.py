"""One environment at several difficulties. A training problem's seed says which."""

from collections.abc import Callable, Mapping
from typing import Any

from marl_llm.env.game import Environment, Game
from marl_llm.errors import InputError
from marl_llm.types import Split

Levels = Mapping[str, Mapping[str, Any]]  # by name, the arguments that differ


def levelled_seed(seed: int, level: int, count: int) -> int:
    """Returns the seed that plays the problem `seed` at one of `count` levels."""
    return seed * count + level


def level_arguments(plain: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a level's arguments: its `own` over the `plain` ones.

    A level with a problem file of its own gets the held-out files too, so that the loader excludes them.
    """
    held_out, training = plain.get("problems"), own.get("problems")
    if held_out is None or training is None:
        return {**plain, **own}
    if not (isinstance(held_out, Mapping) and {"validation", "test"} <= held_out.keys()):
        raise InputError(
            "its problems might include those that are held out of env.args.problems. Give that key as "
            "{validation: FILE, test: FILE}."
        )
    if isinstance(training, Mapping) and "path" not in training:  # by split, not a file with options
        training = training.get("train")
    return {**plain, **own, "problems": {**held_out, "train": training}}


class LevelledEnvironment(Environment):
    """One environment for each level. Validation and test problems come from the plain one."""

    def __init__(self, build: Callable[[Mapping[str, Any]], Environment], levels: Levels) -> None:
        self._plain = plain = build({})
        super().__init__(plain.spec)
        self._levels = []
        for name, arguments in levels.items():
            try:
                level = build(arguments)
            except InputError as error:
                raise InputError(f"env.levels.{name}: {error}") from error
            if (level.agents, level.rewards_each_reply) != (self.agents, self.rewards_each_reply):
                raise InputError(f"env.levels.{name}: a level must keep the agents {self.agents}.")
            if level.problem_count("train") == 0:
                raise InputError(f"env.levels.{name}: it has no training problems. Give it `problems`.")
            self._levels.append(level)

    async def begin(self, seed: int, split: Split) -> Game:
        if split != "train":
            return await self._plain.begin(seed, split)
        problem, level = divmod(seed, len(self._levels))
        return await self._levels[level].begin(problem, split)

    def close(self) -> None:
        for environment in (self._plain, *self._levels):
            environment.close()
