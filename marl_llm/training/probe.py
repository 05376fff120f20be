"""Plays a few episodes with stand-in replies, to learn how long they are and whether they are a game."""

import contextlib
import random
from collections import Counter
from itertools import cycle
from typing import NamedTuple

from marl_llm.config.schema import Config
from marl_llm.env.game import Environment, Game
from marl_llm.env.isolation.guard import Failure
from marl_llm.env.payoffs import are_own_payoffs
from marl_llm.env.splits import problem_seed
from marl_llm.errors import ScoringError

PLACEHOLDER = "..."
_WITH_CHOICES = 8  # episodes, since random moves may end in a draw
# Agents who all say the same tend to draw, so a second episode has them say these in turn.
_UNEQUAL_REPLIES = ("1", "I would say 27, then.", "No")


class Probe(NamedTuple):
    """What the stand-in episodes showed."""

    agents: list[str]  # who replied in the longest of them, in order
    is_game: bool  # the agents have payoffs of their own


def stand_in(game: Game, rng: random.Random, text: str = PLACEHOLDER) -> str:
    """Returns a reply that needs no model: a random choice, or else `text`."""
    choices = game.view.choices.get(next(iter(game.view.prompts)))
    return rng.choice(choices) if choices else text


async def probe(config: Config, environment: Environment) -> Probe:
    """Plays the run's first training problem, a second with other replies, and more if there are choices."""
    longest: list[str] = []
    for index in range(_WITH_CHOICES):
        rng, agents = random.Random(index), []
        payoffs: Counter[str] = Counter()
        is_game = has_choices = False
        texts = cycle(_UNEQUAL_REPLIES if index else [PLACEHOLDER])
        with contextlib.suppress(Failure, ScoringError):  # the run counts these
            game = await environment.begin(problem_seed("train", config.seed, index), "train")
            while game.view.prompts and game.view.turn < config.env.max_turns and game.view.splice is None:
                has_choices |= bool(game.view.choices)
                agents.append(next(iter(game.view.prompts)))
                game = await game.step(stand_in(game, rng, next(texts)))
                is_game |= game.view.own_payoffs
                payoffs.update({agent: reward.team for agent, reward in game.view.rewards.items()})
            own = [payoffs[agent] for agent in environment.agents]
            is_game |= are_own_payoffs(own, environment.rewards_each_reply)
        longest = max(longest, agents, key=len)
        may_have_drawn = has_choices or (index == 0 and len(environment.agents) > 1)
        if is_game or not may_have_drawn:
            break
    return Probe(longest, is_game)
