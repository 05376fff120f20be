"""The built-in methods by name, and the choice of a run's algorithm.

Each method's file holds its strategy, its estimator, its defaults and its checks. Strategies and
estimators have the same form as a user's: see `docs/extending.md`.
"""

from collections.abc import Iterator
from dataclasses import replace

from marl_llm.algorithms import Algorithm, IdleKey, Loss, Method
from marl_llm.algorithms.own_code import OwnStrategy, own_estimator, own_loss, own_source, unread_args
from marl_llm.config.algorithm import AUTO, AlgorithmSettings
from marl_llm.errors import InputError, suggest
from marl_llm.learning.losses import CLIPPED_LOSS
from marl_llm.methods import at_grpo, graph_grpo, grpo, magrpo, marft, spiral
from marl_llm.methods.auto import implied_by_keys, pick_method

__all__ = ["ALGORITHMS", "choose_algorithm", "idle_keys", "pick_method"]

ALGORITHMS: dict[str, Method] = {
    "at_grpo": at_grpo.AT_GRPO,
    "grpo": grpo.GRPO,
    "graph_grpo": graph_grpo.GRAPH_GRPO,
    "dapo": grpo.DAPO,
    "dr_grpo": grpo.DR_GRPO,
    "gspo": grpo.GSPO,
    "cispo": grpo.CISPO,
    "flow_grpo": grpo.FLOW_GRPO,
    "dr_mas": grpo.DR_MAS,
    "spiral": spiral.SPIRAL,
    "magrpo": magrpo.MAGRPO,
    "marft": marft.MARFT,
    "marft_token": marft.MARFT_TOKEN,
}
LOSSES = {"clipped": CLIPPED_LOSS, "cispo": grpo.CISPO_LOSS}


def choose_algorithm(settings: AlgorithmSettings) -> Algorithm:
    """Returns the algorithm that `settings` names, with any parts that the user gave."""
    method = _named_method(settings)
    if settings.rollout:
        method = replace(
            method,
            strategy=OwnStrategy.load(settings.rollout),
            needs_group=False,
            describe=None,
            in_a_game="",
            replies=None,
        )
    if settings.advantage:
        method = replace(
            method,
            estimator=own_estimator(settings.advantage),
            needs_group=False,
            check=None,
            weights=None,
            metric_prefix=Method.metric_prefix,
        )
    return Algorithm(method, _named_loss(str(method.with_defaults(settings).loss)), settings)


def idle_keys(given: AlgorithmSettings) -> Iterator[IdleKey]:
    """Yields the keys that were set but that nothing would read.

    A search of a user's files can miss a reader, such as a library. So their parts count as those
    keys' switches, and the run warns of the keys where it would refuse them.
    """
    if not given.own_code():
        yield from _idle_in_method(given)
    elif source := own_source(given):
        parts = tuple(f"algorithm.{key}" for key in given.own_code())
        yield from (IdleKey(key, reason, parts) for key, reason in unread_args(given, source))
        for key, reason, _ in _idle_in_method(given.model_copy(update={"args": {}})):
            if key.removeprefix("algorithm") not in source:  # as in `settings.gamma`
                yield IdleKey(key, f"{reason}, unless your code reads it", parts)


def _idle_in_method(given: AlgorithmSettings) -> Iterator[IdleKey]:
    method = _named_method(given)
    settings = method.with_defaults(given)
    if settings.args:
        readers = ("algorithm.advantage", "algorithm.rollout", "algorithm.loss", "recipes")
        yield IdleKey("algorithm.args", "without a function of your own to read it", readers)
    if settings.differs("max_refills") and not settings.dynamic_sampling:
        switches = ("algorithm.dynamic_sampling", "algorithm.name")
        yield IdleKey("algorithm.max_refills", f"on {settings.name}", switches)
    methods_keys = dict.fromkeys(key for other in ALGORITHMS.values() for key in other.keys)
    for key in methods_keys:
        if key not in method.keys and settings.differs(key):
            yield IdleKey(f"algorithm.{key}", f"on {settings.name}", ("algorithm.name",))
    if method.idle_keys:
        yield from method.idle_keys(settings)


def _named_method(settings: AlgorithmSettings) -> Method:
    name = settings.name
    if name == AUTO:  # only the checks that come before the environment is open see this name
        implied = implied_by_keys(settings)
        name = implied.name if implied else "at_grpo"
    if name not in ALGORITHMS:
        advice = suggest(name, [AUTO, *ALGORITHMS])
        raise InputError(f"algorithm.name: unknown algorithm '{name}'. {advice}")
    return ALGORITHMS[name]


def _named_loss(name: str) -> Loss:
    if name in LOSSES:
        return LOSSES[name]
    if ":" not in name:
        raise InputError(f"algorithm.loss: give {', '.join(LOSSES)} or file.py:function, not '{name}'.")
    return Loss(own_loss(name), CLIPPED_LOSS.is_clipped, needs_advantage=False)
