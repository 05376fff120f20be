"""The table of algorithms. Each is a rollout strategy, an advantage function and defaults for the loss.

The advantage functions are in `groups` (the GRPO family) and `gae` (MARFT). None of this needs torch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from marl_llm.algorithms import gae, groups
from marl_llm.algorithms.groups import Advantages
from marl_llm.config.algorithm import AlgorithmSettings, old_ratio_name
from marl_llm.errors import InputError, TrainingError, suggest
from marl_llm.rollout import strategies
from marl_llm.types import Candidate, Episode
from marl_llm.utils.importing import import_callable

_DEFAULTS = {
    "divide_by_std": True,
    "divide_by_mean": False,
    "dynamic_sampling": False,
    "loss_normalization": "token",
    "ratio": "per_token",
}


@dataclass(frozen=True)
class Algorithm:
    """One RL algorithm, such as AT-GRPO.

    Attributes:
        strategy: how a problem is played, which decides what the groups are.
        estimator: the advantage function. It takes one episode and `settings`, and changes neither.
        defaults: its values for the settings that the configuration leaves open.
        critic: what a critic values, each `reply` or each `token`; None if there is no critic.
        settings: the `algorithm` section. `choose_algorithm` fills in the defaults.
        weights: gives the replies' weights in the loss, where they are not 1.
        running_baseline: each agent's running mean return is taken from what `estimator` gives.
        game_settings: what `settings` become if the run finds only in play that it is a game.
    """

    strategy: strategies.RolloutStrategy
    estimator: Callable[[Episode, AlgorithmSettings], Mapping[Any, Any]]
    defaults: Mapping[str, Any]
    critic: Literal["reply", "token"] | None = None
    settings: AlgorithmSettings = AlgorithmSettings()  # noqa: RUF009
    weights: Callable[[Episode], Mapping[Candidate, float]] = lambda episode: {}
    running_baseline: bool = False
    game_settings: AlgorithmSettings | None = None

    def assign(self, episodes: Sequence[Episode], advantages: Advantages) -> None:
        """Stores `advantages` and the loss weights on the candidates of `episodes`."""
        for candidate, advantage in advantages.items():
            candidate.advantage = advantage
        for episode in episodes:
            for candidate, weight in self.weights(episode).items():
                candidate.weight = weight

    def advantages(self, episodes: Sequence[Episode]) -> Advantages:
        """Runs the advantage function on each of `episodes`, and checks the result: it may be a user's."""
        advantages: Advantages = {}
        for episode in episodes:
            if episode.failure:
                continue
            game_settings = self.game_settings if episode.shows_game else None
            estimated = self.estimator(episode, game_settings or self.settings)
            replies = {candidate for _, candidate in episode.moves()}
            if not isinstance(estimated, Mapping) or not replies >= estimated.keys():
                raise InputError("algorithm.advantage must return a dict keyed by the episode's candidates.")
            for reply, advantage in estimated.items():
                values = np.asarray(advantage, dtype=float)
                tokens = sum(reply.completion.loss_mask)
                if values.shape not in ((), (tokens,)):
                    raise InputError(
                        f"algorithm.advantage gave {values.size} values for {tokens} sampled tokens. "
                        "Give one number, or one for each token."
                    )
                if not math.isfinite(values.sum()):
                    raise TrainingError(
                        f"An advantage is not finite on the problem with seed {episode.seed}."
                    )
                advantages[reply] = values.tolist()
        return advantages


_grpo_variant = partial(Algorithm, strategies.independent, groups.grpo)
ALGORITHMS = {
    "at_grpo": Algorithm(strategies.branching, groups.at_grpo, {}),
    "grpo": _grpo_variant({}),
    "dapo": _grpo_variant({"dynamic_sampling": True}),
    "dr_grpo": _grpo_variant({"divide_by_std": False, "loss_normalization": "sequence_sum"}),
    "gspo": _grpo_variant({"loss_normalization": "sequence", "ratio": "sequence_mean"}),
    "cispo": _grpo_variant({"loss": "cispo"}),
    "flow_grpo": Algorithm(
        strategies.independent,
        groups.flow_grpo,
        {"loss_normalization": "sequence"},
        weights=groups.trajectory_weights,
    ),
    "dr_mas": Algorithm(strategies.independent, groups.dr_mas, {}),
    "spiral": Algorithm(
        strategies.independent, groups.own_returns, {"divide_by_std": False}, running_baseline=True
    ),
    "magrpo": Algorithm(
        strategies.joint, groups.magrpo, {"divide_by_std": False, "loss_normalization": "sequence_sum"}
    ),
    "marft": Algorithm(
        strategies.independent,
        gae.marft,
        {"loss_normalization": "sequence", "ratio": "sequence_sum"},
        "reply",
    ),
    "marft_token": Algorithm(strategies.independent, gae.marft, {}, "token"),
}
_OWN_KEYS = {
    ("at_grpo",): ("lookahead", "branch", "max_branches"),
    ("spiral",): ("baseline_decay",),
    ("magrpo",): ("max_trajectories",),
    ("marft", "marft_token"): ("gamma", "gae_lambda", "credit", "credit_discount", "critic"),
}


def unread_keys(settings: AlgorithmSettings) -> list[str]:
    """Returns the keys that were set but belong to another algorithm. A user's functions may read any."""
    keys = [key for names, own in _OWN_KEYS.items() if settings.name not in names for key in own]
    changed = [key for key in keys if getattr(settings, key) != getattr(AlgorithmSettings(), key)]
    if not settings.dynamic_sampling and settings.max_refills != AlgorithmSettings().max_refills:
        changed.append("max_refills")
    return [] if settings.advantage or ":" in (settings.loss or "") else changed


def choose_algorithm(settings: AlgorithmSettings) -> Algorithm:
    """Returns the algorithm that `settings` names, with its defaults in place of those left open."""
    if settings.name not in ALGORITHMS:
        raise InputError(
            f"algorithm.name: unknown algorithm '{settings.name}'. {suggest(settings.name, ALGORITHMS)}"
        )
    algorithm = ALGORITHMS[settings.name]
    defaults = {**_DEFAULTS, **algorithm.defaults}
    if settings.divide_by_mean or (settings.game and not algorithm.critic):  # it would erase a game's stakes
        defaults["divide_by_std"] = False
    filled = settings.model_copy(update={k: v for k, v in defaults.items() if getattr(settings, k) is None})
    filled = filled.model_copy(update={"ratio": old_ratio_name(filled.ratio)})
    if filled.divide_by_mean and filled.divide_by_std:
        raise InputError("algorithm.divide_by_mean takes the place of divide_by_std. Set only one to true.")
    for key in ("divide_by_mean", "dynamic_sampling") if algorithm.critic else ():
        if getattr(filled, key):
            raise InputError(f"algorithm.{key} is for groups of replies, and {settings.name} has a critic.")
    for key in ("divide_by_std", "divide_by_mean", "dynamic_sampling") if algorithm.running_baseline else ():
        if getattr(filled, key):
            raise InputError(f"algorithm.{key} is for groups of replies, and {settings.name} has none.")
    if settings.advantage:
        estimator = import_callable(settings.advantage, "algorithm.advantage")
        algorithm = Algorithm(algorithm.strategy, estimator, algorithm.defaults, algorithm.critic)
    if settings.game is None:
        as_game = choose_algorithm(settings.model_copy(update={"game": True}))
        algorithm = replace(algorithm, game_settings=as_game.settings)
    return replace(algorithm, settings=filled)
