"""ReLIFT (reinforcement learning interleaved with online fine-tuning)."""

from collections.abc import Sequence
from typing import Annotated

from marl_llm.config.fields import LR_LIMIT, BatchSize, Positive, Weight
from marl_llm.recipes import SettingsWithRoles, failure_rate
from marl_llm.training.recipe import Recipe, RecipeContext, RecipeResult, Step, examples_in
from marl_llm.types import Episode, SftBatch

_MOST_WAITING = 10_000


class ReliftSettings(SettingsWithRoles):
    """`recipes.relift`."""

    batch: BatchSize | None = None
    lr: Annotated[Positive | None, LR_LIMIT] = None
    entropy_bonus: Weight = 0.001


class Relift(Recipe):
    """Collects the problems that no rollout solved, and imitates their demonstrations in batches.

    Its state is the seeds of the problems that wait, the newest first.
    """

    Settings = ReliftSettings

    def __init__(self, context: RecipeContext, settings: ReliftSettings) -> None:
        super().__init__(context, settings)
        self._roles = context.roles("recipes.relift", settings.roles)
        self.state = []
        context.require_script("recipes.relift")

    def after_update(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        unsolved = [episode.seed for episode in episodes if _is_unsolved(episode)]
        size = self.settings.batch or self.context.config.train.episodes_per_step
        taught, self.state = take_batch(self.state, unsolved, size)
        examples = []
        for seed in taught:
            examples += examples_in(self.context.demonstrate(seed) or [], self._roles)
        sft = SftBatch(examples, entropy_bonus=self.settings.entropy_bonus)
        metrics = step.learners.sft_step(sft, self.settings.lr) if examples else {}
        metrics |= {"relift/taught": len(taught), "relift/waiting": len(self.state)}
        return RecipeResult(metrics, tokens=sft.tokens)


def take_batch(waiting: list[int], unsolved: list[int], size: int) -> tuple[list[int], list[int]]:
    """Adds `unsolved` to the `waiting` seeds. Returns a batch, if there is one, and the rest."""
    waiting = [*unsolved, *waiting][: max(_MOST_WAITING, size)]
    if len(waiting) < size:
        return [], waiting
    return waiting[:size], waiting[size:]


def _is_unsolved(episode: Episode) -> bool:
    return failure_rate(episode) == 1 and not any(play.success for play in episode.trajectories)
