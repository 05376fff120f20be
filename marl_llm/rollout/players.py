"""Who plays an agent in one episode, in place of its role's own policy."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from marl_llm.config.roles import RoleSettings
from marl_llm.env.game import Game
from marl_llm.errors import InputError
from marl_llm.rollout.role_client import RoleClient
from marl_llm.types import Completion, Request, Sampler

RULES = {"scripted": ":scripted", "random": ":random"}  # in a policy's place, whose name never begins so


@dataclass(frozen=True)
class Player:
    """A frozen player.

    Attributes:
        policy: one of the team's, or one of `RULES`.
        settings: how it is prompted and sampled; by default as the role is.
    """

    policy: str
    settings: RoleSettings | None = None


class RuleClient(RoleClient):
    """A `RoleClient` whose replies are the environment's scripted ones, or random choices."""

    def fits(self, length: int) -> bool:
        return True

    def heard(self, prompt: str, reply: str, pauses: Sequence[str]) -> str:
        return reply

    async def reply(self, sampler: Sampler, request: Request, game: Game, agent: str) -> list[Completion]:
        choices: Sequence[str] | None = game.view.choices.get(agent)
        if self.policy == RULES["scripted"]:
            texts = [(await game.step(None)).view.scripted or ""] * len(request.seeds)
        elif choices:
            texts = [random.Random(seed).choice(choices) for seed in request.seeds]
        else:
            raise InputError(f"A random player needs choices, and the environment lists none for '{agent}'.")
        return [
            replace(self.encode_span(text or " ", "tool"), text=text, stop_reason="eos") for text in texts
        ]
