"""`algorithm.name: auto`: picks a method from how the environment rewards its agents."""

from typing import NamedTuple

from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.config.schema import Config
from marl_llm.methods.at_grpo import AT_GRPO
from marl_llm.methods.graph_grpo import GRAPH_GRPO, unsupported_keys


class Choice(NamedTuple):
    """A method's name, and why it was picked, as the end of a sentence."""

    name: str
    reason: str


def implied_by_keys(settings: AlgorithmSettings) -> Choice | None:
    """Returns the method that other keys of `settings` were written for, if there is one."""
    for name, method in ("at_grpo", AT_GRPO), ("graph_grpo", GRAPH_GRPO):
        for key in method.keys:
            if settings.differs(key):
                return Choice(name, f"algorithm.{key} is set")
    if settings.rollout or settings.advantage:
        return Choice("at_grpo", "a function of your own replaces one of its parts")
    return None


def pick_method(config: Config, rewards_each_reply: bool, is_game: bool) -> Choice:
    """Returns the method for a run of `config`, in an environment with these properties."""
    implied = implied_by_keys(config.algorithm)
    if implied:
        return implied
    # With `outcome_only`, a built-in environment scores each reply 0 until the problem is solved.
    if rewards_each_reply and not config.env.args.get("outcome_only"):
        return Choice("at_grpo", "each reply is rewarded")
    if is_game:
        return Choice("grpo", "the agents are opponents")
    if any(section is not None for _, section in config.recipes):
        return Choice("grpo", "recipes build on its advantages")
    for key in unsupported_keys(config.algorithm):
        return Choice("grpo", f"algorithm.{key} is set")
    return Choice("graph_grpo", "only the outcome is rewarded")
