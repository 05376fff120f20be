"""The keys that say where the work is done and reported, and not what is learned."""

from collections.abc import Iterable

from marl_llm.config.loading import load_config
from marl_llm.config.schema import Config

PLACEMENT = (
    "ray",
    "trackers",
    "model.device",
    "env.public_args",
    "env.check_problems",
    "env.isolation",
    "env.max_failures",
    "sampling.devices",
    "sampling.server",
    "sampling.adapter_dir",
    "sampling.engine_args",
    "sampling.cache_tokens",
    "sampling.max_rows",
    "sampling.max_episodes",
    "train.devices",
    "train.shards",
    "train.token_budget",
)


def unplaced(config: Config) -> Config:
    """Returns `config` with default placement, so that it runs on any machine, with or without vLLM.

    It also turns `kvcomm` off, which only a caller may turn on.
    """
    return _with_defaults(config, (*PLACEMENT, "sampling.backend", "kvcomm"))


def standalone(config: Config) -> Config:
    """Returns `config` for the machine that trained it, without the cluster or the vLLM server."""
    sampler = ["sampling.backend", *(key for key in PLACEMENT if key.startswith("sampling."))]
    return _with_defaults(config, ["ray", *(sampler if config.sampling.server else ())])


def _with_defaults(config: Config, keys: Iterable[str]) -> Config:
    defaults = Config().model_dump()
    values = {}
    for key in keys:
        section, _, name = key.partition(".")
        values[key] = defaults[section][name] if name else defaults[section]
    return load_config(config, values)
