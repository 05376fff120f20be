"""A plain PettingZoo game with only a final team reward: `env.id=experiments/relay.py:Relay`.

A speaker reads a sentence about someone's thing and its colour, and tells a listener, who sees nothing
else. The team earns 1 if the listener's reply names that colour and no other. It imports nothing from
marl_llm, and no role has a reward of its own.
"""

import random
import re
from itertools import product
from typing import Any, ClassVar

from gymnasium.spaces import Text
from pettingzoo import AECEnv

NAMES = ["Ann", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gus", "Hana", "Ivan", "June", "Kai", "Lena"]
THINGS = ["hat", "car", "cup", "bike", "coat", "door", "kite", "boat", "lamp", "sock", "bag", "pen"]
COLOURS = ["red", "blue", "green", "yellow", "black", "white", "pink", "brown"]
_FACTS = random.Random(0).sample(list(product(NAMES, THINGS, COLOURS)), 12 * 12 * 8)
FACTS = {"test": _FACTS[:200], "validation": _FACTS[200:300], "train": _FACTS[300:]}


class Relay(AECEnv):
    metadata: ClassVar[dict[str, Any]] = {"name": "relay_v0"}
    space = Text(1000, min_length=0, charset="".join(map(chr, range(10, 127))))

    def __init__(self) -> None:
        self.possible_agents = ["speaker", "listener"]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        facts = FACTS[(options or {}).get("split", "train")]
        self.name, self.thing, self.colour = (
            random.choice(facts) if seed is None else facts[seed % len(facts)]
        )
        self.agents, self.agent_selection, self.message = list(self.possible_agents), "speaker", ""
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos: dict[str, dict[str, bool]] = {agent: {} for agent in self.agents}

    def observe(self, agent: str) -> str:
        if agent == "speaker":
            return f"Write a note for your partner.\n{self.name} has a {self.colour} {self.thing}."
        return f"Name the colour in this note.\nNote: {self.message}"

    def step(self, action: str | None) -> None:
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
        elif self.agent_selection == "speaker":
            self.message, self.agent_selection = (action or "").strip(), "listener"
        else:
            success = set(re.findall(r"[a-z]+", (action or "").lower())) & set(COLOURS) == {self.colour}
            self.rewards = dict.fromkeys(self.agents, float(success))
            self.terminations = dict.fromkeys(self.agents, True)
            self.infos = {agent: {"success": success} for agent in self.agents}
            self._accumulate_rewards()

    def observation_space(self, agent: str) -> Text:
        return self.space

    def action_space(self, agent: str) -> Text:
        return self.space
