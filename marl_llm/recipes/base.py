"""A recipe's hooks, and what it has to work with."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from marl_llm.cast import Cast
from marl_llm.env.game import Environment, Game
from marl_llm.env.guard import Failure, explain
from marl_llm.env.isolation import on_threads
from marl_llm.env.scripts import scripted_reply
from marl_llm.env.splits import problem_seed
from marl_llm.errors import InputError, suggest
from marl_llm.players import Batch
from marl_llm.recipes.demonstrations import Demonstration, Player, demonstrate
from marl_llm.runs.folder import RunFolder
from marl_llm.seeding import derive_seed
from marl_llm.types import Episode, Example, Imitation, Lesson
from marl_llm.waiting import run_sync

if TYPE_CHECKING:
    from marl_llm.coach import Coach

log = logging.getLogger("marl_llm")
Metrics = dict[str, float]


class Recipe:
    """A step calls these in order. Only `learn` and `review` may change `state`."""

    state: Any = None  # plain data, which is checkpointed

    def choose(self, step: int, batch: Batch) -> Batch:
        """With overlap, this comes some steps early."""
        return batch

    def reward(self, episodes: Sequence[Episode]) -> Metrics:
        """May change the algorithm's advantages."""
        return {}

    def extend(self, step: int, lesson: Lesson) -> Metrics:
        """May add to what the update learns from."""
        return {}

    def learn(self, step: int, episodes: Sequence[Episode]) -> Metrics:
        """After the update, and before the sampler gets the new weights."""
        return {}

    def review(self, step: int, episodes: Sequence[Episode]) -> Metrics:
        return {}

    def conclude(self, folder: RunFolder) -> None:
        """Once the last step is saved."""


class Workshop:
    """Recipes are built, and refuse bad input, before the trainer fills in `coach` and `play`."""

    coach: "Coach"
    play: Callable[[Batch], list[Episode]]

    def __init__(self, cast: Cast) -> None:
        self.cast, self.config, self.speakers = cast, cast.config, cast.speakers()
        self.tokens = 0  # imitated or sampled for a recipe, since the trainer last took them
        self.openings: list[str] = []  # first prompts that were trained on, likewise

    @cached_property
    def environment(self) -> Environment:
        """A copy in this process, since scripted replies read its states."""
        return on_threads(self.config.env)

    def roles(self, key: str, named: Sequence[str] | None) -> set[str]:
        trained = [role for role, policy in self.cast.policies.items() if policy.trained]
        for role in set(named or ()).difference(trained):
            raise InputError(f"{key}.roles: '{role}' is no trained role. {suggest(role, trained)}")
        return set(named or trained)

    def levels(self, key: str) -> list[str]:
        if len(self.config.env.levels) < 2:
            raise InputError(f"{key} chooses among difficulties. Give two or more in env.levels.")
        return list(self.config.env.levels)

    def seeds(self, stream: str, numbers: Iterable[int]) -> list[int]:
        """Of training problems, in a stream apart from the run's own."""
        return [problem_seed("train", derive_seed(stream, self.config.seed), number) for number in numbers]

    def begin(self, seed: int) -> Game | None:
        try:
            return run_sync(self.environment.begin(seed, "train"))
        except Failure as failure:
            log.warning("The train problem with seed %d did not begin: %s", seed, failure)
            return None

    def demonstrate(self, seed: int, player: Player = scripted_reply) -> Demonstration | None:
        """None unless it succeeds. A script that breaks on one problem costs that one only."""
        try:
            return self._demonstrate(seed, player)
        except Exception as error:
            log.warning(
                "The demonstration of the train problem with seed %d failed: %s", seed, explain(error)
            )
            return None

    def _demonstrate(self, seed: int, player: Player) -> Demonstration | None:
        if (game := self.begin(seed)) is None:
            return None
        return run_sync(demonstrate(self.environment, game, player, self.speakers, self.config.env.max_turns))

    def require_script(self, key: str) -> Demonstration:
        """Gives one that succeeds."""
        reason = "The scripted team solved none of 10 problems within the model's context."
        for seed in self.seeds(key, range(10)):
            try:
                if found := self._demonstrate(seed, scripted_reply):
                    return found
            except Exception as error:
                reason = str(error) if isinstance(error, InputError) else explain(error)
        raise InputError(f"{key} needs demonstrations. {reason}")

    def played_steps(self, step: int) -> int:
        """Counts from 1 after the supervised steps."""
        return step - self.config.supervised.steps

    def imitation(self, examples: Sequence[Example], weight: float = 1.0, bonus: float = 0.0) -> Imitation:
        self.tokens += sum(len(example.places) for example in examples)
        return Imitation(examples, weight, bonus)

    def close(self) -> None:
        if "environment" in vars(self):
            self.environment.close()


def failure_rate(episode: Episode) -> float | None:
    """None if the environment or its grader failed, which says nothing of the team."""
    scored = [path for path in episode.trajectories if path.ending != "unscored"]
    return sum(not path.success for path in scored) / len(scored) if scored else None
