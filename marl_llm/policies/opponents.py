"""The spare policies that `recipes.self_play` needs beside the roles' own."""

from collections.abc import Mapping
from dataclasses import replace

from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.policies.policy import Policy, adapter_in, is_full


def opponent_policy(opponent: str, policy: Policy, role: str) -> str:
    """Names the spare policy with which `opponent` plays `role`, whose own is `policy`."""
    return f"{opponent}:{policy.name if opponent.rstrip('0123456789') in ('past', 'base') else role}"


def spare_policies(config: Config, roles: Mapping[str, Policy]) -> dict[str, Policy]:
    """Returns the opponents' policies by name. A past version's has a blank adapter, or the run's start."""
    if not (settings := config.recipes.self_play):
        return {}
    spare = []
    for role, own in (pair for pair in roles.items() if pair[1].trained):
        if own.full and "past" in settings.opponents:
            raise InputError(
                "recipes.self_play: past versions are adapters, so they cannot go with train.full."
            )
        players = {"base": Policy("", own.model, False)} if "base" in settings.opponents else {}
        for slot in range(settings.keep * ("past" in settings.opponents)):
            rank = None if own.start else own.rank or config.lora.rank
            players[f"past{slot}"] = Policy("", own.model, False, own.start, rank=rank)
        for name, other in settings.others.items():
            key = f"recipes.self_play.others.{name}.start_from"
            step = config.train.start_step
            start = adapter_in(other.start_from, key, role, True, step) if other.start_from else None
            players[name] = Policy("", other.model or own.model, False, start, is_full(start))
        spare += [
            replace(each, name=opponent_policy(name, own, role), spare=True) for name, each in players.items()
        ]
    return {policy.name: policy for policy in spare}
