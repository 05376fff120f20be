"""The hooks by which a recipe changes a training step, and what they take and return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from marl_llm.algorithms.groups import Advantages
from marl_llm.learning.group import LearnerGroup
from marl_llm.rollout.runner import RolloutRequest
from marl_llm.runs.folder import RunFolder
from marl_llm.types import Episode, Move, SamplerControl, SftBatch


@dataclass(frozen=True)
class Step:
    """The training step that a hook is called in."""

    number: int  # from 1
    learners: LearnerGroup
    play: Callable[[RolloutRequest], list[Episode]]  # plays problems that the step does not train on
    sampler: SamplerControl


@dataclass(frozen=True)
class RecipeResult:
    """What a hook hands back to the trainer."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    advantages: Advantages = field(default_factory=dict)  # from `adjust_advantages`: replace the algorithm's
    replayed: Sequence[Move] = ()  # from `extend_batch`: replies of earlier steps, to train on again
    sft: SftBatch | None = None  # from `extend_batch`: a supervised term for the same update
    tokens: int = 0  # imitated or sampled by the recipe; they count towards train.max_tokens
    first_prompts: Sequence[str] = ()  # of imitated episodes, so that evaluation can leave them out
    chats: Sequence[str] = ()  # the text of imitated chats, in which a test question may stand


class Recipe:
    """A change to the training step. The trainer calls the hooks in the order in which they stand here.

    A recipe is built before any weights are loaded, and refuses bad settings then.
    """

    state: Any = None  # plain data, which is checkpointed; only the `after_` hooks may change it

    def select_problems(self, step: Step, request: RolloutRequest) -> RolloutRequest:
        """Returns what to play in this step. With overlap it is called some steps early.

        Args:
            step: the step's number, its learners, and a way to play more problems.
            request: what would be played otherwise.
        """
        return request

    def adjust_advantages(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        """May return `advantages` that replace the algorithm's.

        Args:
            step: the step's number, its learners, and a way to play more problems.
            episodes: the step's rollouts, with the algorithm's advantages.
        """
        return RecipeResult()

    def extend_batch(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        """May return `replayed` replies or an `sft` term for the update to learn from too.

        Args:
            step: the step's number, its learners, and a way to play more problems.
            episodes: the rollouts that the update trains on.
        """
        return RecipeResult()

    def after_update(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        """Is called after the update, before the sampler gets the new weights. It may train further.

        Args:
            step: the step's number, its learners, and a way to play more problems.
            episodes: the step's rollouts.
        """
        return RecipeResult()

    def after_publish(self, step: Step, episodes: Sequence[Episode]) -> RecipeResult:
        """Is called once the sampler has the step's new weights.

        Args:
            step: the step's number, its learners, and a way to play more problems.
            episodes: the step's rollouts.
        """
        return RecipeResult()

    def on_train_end(self, step: Step, folder: RunFolder) -> None:
        """Is called once the last step is saved.

        Args:
            step: the step's number, its learners, and a way to play more problems.
            folder: the run's folder, for any report.
        """

    def tensors(self) -> Mapping[str, Tensor]:
        """Returns what is to be checkpointed beside `state`."""
        return {}

    def restore(self, step: Step, tensors: Mapping[str, Tensor]) -> None:
        """Is called on a resume, once `state` is back.

        Args:
            step: the checkpoint's step.
            tensors: what `tensors` returned then.
        """


def failure_rate(episode: Episode) -> float | None:
    """The share of an episode's plays that fail with no choice among replies; None if none was scored."""
    scored = [path for path in episode.fair_plays() if path.ending != "unscored"]
    return sum(not path.success for path in scored) / len(scored) if scored else None
