"""What an algorithm is made of: a rollout strategy, an advantage estimator and a loss.

A `Method` declares the three, and an `Algorithm` is a method with one run's settings. The built-in
methods are in `marl_llm/methods/`. Nothing here imports torch.
"""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from marl_llm.algorithms.groups import Advantages, as_list, averaged, normalize, standardize
from marl_llm.algorithms.own_code import blaming, json_copy
from marl_llm.algorithms.unfinished import cap_advantages
from marl_llm.config.algorithm import DEFAULT_CLIP, AlgorithmSettings
from marl_llm.errors import InputError, TrainingError
from marl_llm.rollout.tree import RolloutStrategy
from marl_llm.types import Candidate, Episode, Move, Reward

__all__ = ["Advantages", "Algorithm", "Loss", "Method", "averaged", "cap_advantages", "normalize"]

Metrics = dict[str, float]
_DEFAULTS = {
    "divide_by_std": True,
    "divide_by_mean": False,
    "dynamic_sampling": False,
    "loss_normalization": "token",
    "ratio": "per_token",
    "loss": "clipped",
    "clip_low": DEFAULT_CLIP,
    "clip_high": DEFAULT_CLIP,
    "momentum": 0.9,
}


class Loss(NamedTuple):
    """A policy loss. Its functions take `Tokens` and the settings, and return a value per token.

    Attributes:
        compute: gives the loss.
        is_clipped: tells where its clip acts, for the metric `clip_fraction`.
        needs_advantage: it is 0 for a reply without an advantage, so the learner skips those.
    """

    compute: Callable[..., Any]
    is_clipped: Callable[..., Any]
    needs_advantage: bool = True


class EpisodeShape(NamedTuple):
    """A typical episode, from which a dry run estimates what a step costs."""

    decisions: int
    agents: int
    rewards_each_reply: bool


class IdleKey(NamedTuple):
    """A key of `algorithm` that was set but has no effect, why, and the keys that decide that."""

    key: str
    reason: str
    switches: tuple[str, ...]


@dataclass(frozen=True)
class Method:
    """One RL method.

    Attributes:
        strategy: plays one problem, as a user's `algorithm.rollout` does.
        estimator: a function of one episode or a class over a step, as in `algorithm.advantage`.
        defaults: its values for the settings that the configuration leaves open.
        keys: the keys of `algorithm` that only this method and its variants read.
        check: raises InputError for settings that the estimator cannot take.
        idle_keys: yields those of its `keys` that its other settings leave without effect.
        needs_group: it compares a problem's replies, so `group_size` must be 2 or more.
        critic: what the learner's critic values, each `reply` or each `token`; None for no critic.
        weights: gives the weights of an episode's replies in the loss, where they are not 1.
        metric_prefix: the estimator's `metrics` are logged as `PREFIX/NAME`.
        describe: says in the run's summary what the strategy does, given `rewards_each_reply`.
        in_a_game: says there what it does differently in a game.
        replies: estimates how many replies the strategy samples for one problem.
    """

    strategy: RolloutStrategy
    estimator: Callable[..., Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    keys: tuple[str, ...] = ()
    check: Callable[[AlgorithmSettings], None] | None = None
    idle_keys: Callable[[AlgorithmSettings], Iterable[IdleKey]] | None = None
    needs_group: bool = True
    critic: Literal["reply", "token"] | None = None
    weights: Callable[[Episode], Mapping[Candidate, float]] | None = None
    metric_prefix: str = "algorithm"
    describe: Callable[[AlgorithmSettings, bool], str] | None = None
    in_a_game: str = ""
    replies: Callable[[AlgorithmSettings, EpisodeShape], int] | None = None

    def with_defaults(self, given: AlgorithmSettings) -> AlgorithmSettings:
        """Returns the `given` settings with this method's defaults for the keys left open."""
        defaults = {**_DEFAULTS, **self.defaults}
        # A game's stakes differ from deal to deal, and a group's deviation would erase that.
        keeps_stakes = given.game and not self.critic
        if keeps_stakes or given.divide_by_mean:
            defaults["divide_by_std"] = False
        left_open = {key: value for key, value in defaults.items() if getattr(given, key) is None}
        return given.model_copy(update=left_open, deep=True)


class CriticHost(Protocol):
    """The learners, which hold the critic since it reads the model's hidden states."""

    def critic_values(self, moves: Sequence[Move]) -> list[list[float]]:
        """Returns the critic's values for each of `moves`: one, or one for each sampled token."""

    def fit_critic(self, advantages: Sequence[list[float] | None]) -> Metrics:
        """Trains the critic on the `advantages` of the moves just valued, and returns metrics."""


class Algorithm:
    """A method in one run: with its settings, its loss, and its estimator's state.

    Attributes:
        settings: the `algorithm` section, with the method's defaults filled in. Its `game` is the
            run's one answer to whether the agents are opponents.
        state: the estimator's state after the last step, as JSON values; None if it keeps none.
    """

    def __init__(self, method: Method, loss: Loss, given: AlgorithmSettings) -> None:
        self.method = method
        self.strategy = method.strategy
        self.critic = method.critic
        self.loss = loss
        self.settings = method.with_defaults(given)
        self.state: Any = None
        self._given = given
        self._name = f"algorithm.advantage: {given.advantage}" if given.advantage else given.name
        self._check_settings()

    def treat_as_game(self) -> None:
        """Switches to the defaults for agents that have payoffs of their own."""
        self.settings = self.method.with_defaults(self._given.model_copy(update={"game": True}))

    @cached_property
    def estimator(self) -> Callable[..., Any]:
        """The function, or the run's one instance of the class."""
        declared: Any = self.method.estimator
        if not inspect.isclass(self.method.estimator):
            return declared
        with self._blaming():
            return declared()

    def assign_advantages(self, episodes: Sequence[Episode], learners: CriticHost) -> Metrics:
        """Stores a step's advantages on the candidates of `episodes`, and returns metrics."""
        if self.critic:
            advantages, metrics = self._advantages_from_critic(episodes, learners)
        else:
            advantages, metrics = self.advantages(episodes), {}
        self.assign(episodes, advantages)
        self.state = self._read_state()
        return metrics | self._read_metrics()

    def advantages(self, episodes: Sequence[Episode]) -> Advantages:
        """Runs the estimator on a step's `episodes`, which advances any state that it has."""
        return self._estimate(self.estimator, episodes)

    def preview(self, episodes: Sequence[Episode]) -> Advantages:
        """Returns what `advantages` would, and leaves the estimator's state as it was."""
        if not hasattr(self.estimator, "state"):
            with blaming(f"{self._name} has no state() and restore(), and copying it"):
                stand_in = copy.deepcopy(self.estimator)
            return self._estimate(stand_in, episodes)
        before = self._read_state()
        advantages = self.advantages(episodes)
        self._write_state(before)
        return advantages

    def assign(self, episodes: Sequence[Episode], advantages: Advantages) -> None:
        """Stores `advantages` and the loss weights on the candidates of `episodes`."""
        for candidate, advantage in advantages.items():
            candidate.advantage = advantage
        if self.method.weights:
            for episode in episodes:
                for candidate, weight in self.method.weights(episode).items():
                    candidate.weight = weight

    def restore(self, state: Any) -> None:
        """Puts the estimator back to a checkpoint's `state`."""
        self.state = state
        if state is not None:
            self._write_state(state)

    def summary(self, rewards_each_reply: bool) -> str:
        """Describes the algorithm in one line, for the log."""
        settings, method = self.settings, self.method
        line = settings.name
        if not settings.rollout:
            line += f" with K={settings.group_size}"
        if method.describe:
            line += f", {method.describe(settings, rewards_each_reply)}"
        for key, reference in settings.own_code().items():
            line += f", {key}: {reference.rpartition('/')[2]}"
        if settings.game:
            line += f" for a game ({', '.join(self._changes_in_a_game())})"
        if settings.dynamic_sampling:
            line += f", dynamic sampling with up to {settings.max_refills} refills"
        return line

    def _changes_in_a_game(self) -> list[str]:
        changes = ["each agent has its own payoff"]
        if self.method.in_a_game:
            changes.append(self.method.in_a_game)
        if self.critic:
            changes.append("the critic has a value for each role")
        elif not self.settings.divide_by_std:
            changes.append("advantages are not divided by their deviation")
        return changes

    def _blaming(self) -> contextlib.AbstractContextManager[None]:
        return blaming(self._name) if self._given.advantage else contextlib.nullcontext()

    def _check_settings(self) -> None:
        settings = self.settings
        if settings.divide_by_mean and settings.divide_by_std:
            raise InputError(
                "algorithm.divide_by_mean takes the place of divide_by_std. Set only one to true."
            )
        for key in ("divide_by_mean", "dynamic_sampling"):
            if self.critic and getattr(settings, key):
                raise InputError(
                    f"algorithm.{key} is for groups of replies, and {settings.name} has a critic."
                )
        if self.method.check:
            self.method.check(settings)

    def _advantages_from_critic(
        self, episodes: Sequence[Episode], learners: CriticHost
    ) -> tuple[Advantages, Metrics]:
        """Values the replies, estimates their advantages, and then trains the critic on those."""
        moves = [move for episode in episodes for move in episode.moves()]
        if self.settings.game:  # an opponent's replies are no part of a trained agent's chain
            moves = [move for move in moves if not move.decision.frozen]
        replies = [move.candidate for move in moves]
        for reply, values in zip(replies, learners.critic_values(moves), strict=True):
            reply.values = values
        raw = self.advantages(episodes)
        targets = [as_list(raw[reply]) if reply in raw else None for reply in replies]
        metrics = learners.fit_critic(targets)
        return cap_advantages(episodes, standardize(raw, self.settings.divide_by_std)), metrics

    def _estimate(self, estimator: Callable[..., Any], episodes: Sequence[Episode]) -> Advantages:
        played = [episode for episode in episodes if not episode.failure]
        if inspect.isclass(self.method.estimator):
            with self._blaming():
                estimated = estimator(played, self.settings)
            return self._checked(estimated, played)
        advantages: Advantages = {}
        for episode in played:
            with self._blaming():
                estimated = estimator(episode, self.settings)
            advantages |= self._checked(estimated, [episode])
        return advantages

    def _checked(self, estimated: Any, episodes: Sequence[Episode]) -> Advantages:
        """Checks what an estimator gave, which may be a user's, and returns plain numbers."""
        if not isinstance(estimated, Mapping):
            raise InputError(
                f"{self._name} must return a dict from candidates to advantages, "
                f"not a {type(estimated).__name__}."
            )
        seeds = {reply: episode.seed for episode in episodes for _, reply in episode.moves()}
        advantages: Advantages = {}
        for reply, advantage in estimated.items():
            if reply not in seeds:
                raise InputError(
                    f"{self._name} must return a dict keyed by the candidates in episode.moves(). "
                    f"It has a {type(reply).__name__} that is none of them."
                )
            values = self._as_numbers(advantage, reply)
            if not math.isfinite(values.sum()):
                raise TrainingError(
                    f"{self._name} gave an advantage that is not finite, "
                    f"on the problem with seed {seeds[reply]}."
                )
            advantages[reply] = values.tolist()
        return advantages

    def _as_numbers(self, advantage: Any, reply: Candidate) -> np.ndarray:
        try:
            values = np.asarray(advantage)
        except (ValueError, TypeError, RuntimeError):  # a ragged list, or a tensor with a gradient
            values = None
        # A reward is a pair, which would pass for the values of a reply of two tokens.
        if values is None or isinstance(advantage, Reward) or values.dtype.kind not in "biuf":
            raise InputError(f"{self._name} gave {advantage!r:.60} in place of a number.")
        tokens = sum(reply.completion.loss_mask)
        if values.shape not in ((), (tokens,)):
            raise InputError(
                f"{self._name} gave {values.size} values for {tokens} sampled tokens. "
                "Give one number, or one for each token."
            )
        if len(reply.values) == 1 and values.size > 1:
            raise InputError(f"{self._name}: the critic values whole replies, so give one number.")
        return values.astype(float)

    def _read_state(self) -> Any:
        estimator: Any = self.estimator
        if not hasattr(estimator, "state"):
            return None
        with self._blaming():
            state = estimator.state()
        return json_copy(state, f"{self._name}.state()")

    def _write_state(self, state: Any) -> None:
        estimator: Any = self.estimator
        with self._blaming():
            estimator.restore(copy.deepcopy(state))

    def _read_metrics(self) -> Metrics:
        with self._blaming():
            metrics = getattr(self.estimator, "metrics", {})
        prefix = self.method.metric_prefix
        try:
            return {f"{prefix}/{name}": float(value) for name, value in metrics.items()}
        except (AttributeError, TypeError, ValueError):
            given = f"{metrics!r:.80}"
            raise InputError(f"{self._name}.metrics must be a dict of numbers: {given}") from None
