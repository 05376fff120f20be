"""A plain PettingZoo game with only a final team reward: `env.id=experiments/relay.py:Relay`.

A speaker reads a name, a thing and a colour in some order, and passes a word to a listener, who sees
nothing else. The team earns 1 if the listener's reply names that colour and no other. The speaker is not
told which word matters, and no role has a reward of its own. It imports nothing from marl_llm.
"""

import random
import re
from itertools import product
from typing import Any, ClassVar

from pettingzoo import AECEnv

NAMES = ["Ann", "Ben", "Cleo", "Dan", "Eva", "Finn", "Gus", "Hana", "Ivan", "June", "Kai", "Lena"]
THINGS = ["hat", "car", "cup", "bike", "coat", "door", "kite", "boat", "lamp", "sock", "bag", "pen"]
COLOURS = ["red", "blue", "green", "yellow", "black", "white", "pink", "brown"]
_FACTS = random.Random(0).sample(list(product(NAMES, THINGS, COLOURS)), 12 * 12 * 8)
FACTS = {"test": _FACTS[:200], "validation": _FACTS[200:300], "train": _FACTS[300:]}
EXAMPLE = [
    {"role": "user", "content": "Pick one: soon seven over"},
    {"role": "assistant", "content": "seven"},
]


class Relay(AECEnv):
    metadata: ClassVar[dict[str, Any]] = {"name": "relay_v0"}

    def __init__(self) -> None:
        self.possible_agents = ["speaker", "listener"]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        facts = FACTS[(options or {}).get("split", "train")]
        fact = random.choice(facts) if seed is None else facts[seed % len(facts)]
        self.colour, self.words = fact[2], random.Random(str(fact)).sample(fact, 3)
        self.agents, self.agent_selection, self.message = list(self.possible_agents), "speaker", ""
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos: dict[str, dict[str, bool]] = {agent: {} for agent in self.agents}

    def observe(self, agent: str) -> Any:
        if agent == "listener":
            return f"Name the colour in this message in one word.\nMessage: {self.message}"
        return {"prompt": [*EXAMPLE, {"role": "user", "content": f"Pick one: {' '.join(self.words)}"}]}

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
