"""Everything about a run that can be settled, and refused, before weights are loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marl_llm.algorithms import Algorithm, choose_algorithm
from marl_llm.config import flatten, load_config
from marl_llm.env.game import Environment
from marl_llm.env.registry import open_environment
from marl_llm.errors import InputError
from marl_llm.evaluation import evaluation_seeds
from marl_llm.importing import anchored
from marl_llm.policies import assign_policies
from marl_llm.rollout import shapes
from marl_llm.settings import Config
from marl_llm.waiting import run_sync

if TYPE_CHECKING:
    from marl_llm.cast import Cast


@dataclass(frozen=True)
class Plan:
    config: Config
    environment: Environment
    algorithm: Algorithm
    cast: "Cast"

    @classmethod
    def check(cls, config: Config) -> "Plan":
        algorithm = choose_algorithm(config.algorithm)
        if config.algorithm.group_size == 1 and not algorithm.critic and not config.algorithm.advantage:
            raise InputError(
                f"algorithm.group_size: {config.algorithm.name} compares replies, so give 2 or more."
            )
        environment = open_environment(config.env.id, config.env.args)
        if config.eval.every:
            evaluation_seeds(environment, config.eval, "validation")
        policies = assign_policies(config, environment.roles)
        if not any(policy.trained for policy in policies.values()):
            raise InputError("policies: every role is frozen. Give at least one a policy name.")

        from marl_llm.cast import Cast  # slow to import, so the checks above come first

        cast = Cast.load(config, policies)
        run_sync(cast.first_prompts(environment, "train"))
        return cls(config, environment, algorithm, cast)

    def summary(self) -> str:
        settings = self.algorithm.settings
        method = f"{settings.name} with K={settings.group_size}"
        if self.algorithm.shape is shapes.branching:
            method += f", lookahead: {shapes.lookahead(settings, self.environment.rewards_each_reply)}"
        roles = ", ".join(f"{role} -> {policy.name}" for role, policy in self.cast.policies.items())
        return f"{method}; policies: {roles}"


def with_absolute_paths(config: Config) -> Config:
    """So that the stored configuration means the same from any working folder."""

    def absolute(value: Any) -> Any:
        if isinstance(value, list):
            return [absolute(item) for item in value]
        path = Path(value).expanduser() if isinstance(value, str) and value else None
        return str(path.resolve()) if path and path.exists() else value

    changes = {}
    for key, value in flatten(config.model_dump()).items():
        if key in ("env.id", "algorithm.advantage", "algorithm.loss", "env.args.grader"):
            changed = anchored(value) if isinstance(value, str) else value
        elif key.startswith(("model.name", "env.args.problems", "eval.problems")) or (
            key.startswith(("train.", "roles.")) and key.endswith((".start_from", ".model"))
        ):
            changed = absolute(value)
        else:
            continue
        if changed != value:
            changes[key] = changed
    return load_config(config, changes)
