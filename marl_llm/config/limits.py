"""The largest values that a new run takes. Beyond them it would run out of memory, or overflow.

They are no part of the schema, so that a run which was stored before a limit was set still opens.
"""

from fnmatch import fnmatchcase

from marl_llm.config.loading import flatten
from marl_llm.config.schema import Config
from marl_llm.errors import InputError

MOST_PLAYS = 1_000_000  # in one step or one evaluation, which are held in memory together
_LIMITS = {
    100_000: (
        "train.episodes_per_step",
        "supervised.batch",
        "recipes.relift.batch",
        "recipes.dots.reference",
    ),
    4096: ("lora.rank", "roles.*.rank", "ray.rollout_workers"),
    1024: ("train.shards", "ray.samplers", "ray.learners", "ray.data_parallel", "train.max_staleness"),
    10_000: ("algorithm.epochs", "algorithm.minibatches", "algorithm.critic.epochs", "algorithm.max_refills"),
    10: ("*.lr",),
    1_000_000: (
        *("lora.alpha", "train.weight_decay", "algorithm.max_trajectories", "sampling.max_rows"),
        *("algorithm.kl", "algorithm.team_weight", "*.entropy_bonus", "recipes.*.weight"),
    ),
    1_000_000_000: ("train.token_budget", "sampling.cache_tokens"),
}


def check_limits(config: Config) -> None:
    """Raises InputError for a setting that is above its limit."""
    # The keys of free mappings are the user's own.
    values = config.model_dump(exclude={"env": True, "sampling": {"engine_args"}})
    for key, value in flatten(values).items():
        if isinstance(value, int | float) and value > (limit := _limit_of(key) or value):
            raise InputError(f"{key}: {value} is above the limit of {limit:,}. Give a lower value.")
    step_keys = "train.episodes_per_step times algorithm.group_size"
    check_plays(step_keys, config.train.episodes_per_step * config.algorithm.group_size)


def check_plays(keys: str, count: int) -> None:
    """Raises InputError, which names `keys`, if a step or an evaluation has too many plays."""
    if count > MOST_PLAYS:
        raise InputError(
            f"{keys}: {count:,} plays are above the limit of {MOST_PLAYS:,}. Give a lower value."
        )


def _limit_of(key: str) -> int | None:
    for limit, patterns in _LIMITS.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns):
            return limit
    return None
