"""ReLIFT (reinforcement learning interleaved with online fine-tuning)."""

from collections.abc import Sequence

from marl_llm.config.recipes import ReliftSettings
from marl_llm.recipes.base import Recipe, RecipeResult, Step, failure_rate
from marl_llm.recipes.context import RecipeContext
from marl_llm.recipes.demonstrations import examples_in
from marl_llm.types import Episode, SftBatch

_MOST_WAITING = 10_000


def take_batch(buffer: list[int], unsolved: Sequence[int], size: int) -> tuple[list[int], list[int]]:
    """Adds `unsolved` to `buffer`. Returns its newest `size` seeds, if it has that many, and the rest."""
    buffer = [*unsolved, *buffer][: max(_MOST_WAITING, size)]
    return (buffer[:size], buffer[size:]) if len(buffer) >= size else ([], buffer)


def _is_unsolved(episode: Episode) -> bool:
    return failure_rate(episode) == 1 and not any(path.success for path in episode.trajectories)


class Relift(Recipe):
    """Buffers the problems that no rollout solved, and imitates their demonstrations once enough wait."""

    def __init__(self, context: RecipeContext, settings: ReliftSettings) -> None:
        self._context = context
        self._settings = settings
        self._roles = context.roles("recipes.relift", settings.roles)
        self.state = []  # seeds
        context.require_script("recipes.relift")

    def after_update(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        unsolved = [episode.seed for episode in episodes if _is_unsolved(episode)]
        size = self._settings.batch or self._context.config.train.episodes_per_step
        taught, self.state = take_batch(self.state, unsolved, size)
        replies = [reply for seed in taught for reply in self._context.demonstrate(seed) or []]
        sft = SftBatch(examples_in(replies, self._roles), entropy_bonus=self._settings.entropy_bonus)
        metrics = step.learners.sft_step(sft, self._settings.lr) if sft.examples else {}
        metrics |= {"relift/taught": len(taught), "relift/waiting": len(self.state)}
        return RecipeResult(metrics, tokens=sft.tokens)
