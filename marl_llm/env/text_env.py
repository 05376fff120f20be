"""A PettingZoo environment written as a few functions over an immutable state."""

import random
from collections import defaultdict
from functools import cached_property
from typing import Any

from gymnasium.spaces import Dict, Space
from pettingzoo import AECEnv

from marl_llm.env.game import View
from marl_llm.env.splits import check_split
from marl_llm.env.text_game import TextGame
from marl_llm.env.text_rules import State, TextRules
from marl_llm.errors import InputError
from marl_llm.types import Reward, as_given
from marl_llm.utils.aio import run_sync

_SAMPLE_ALPHABET = list("abcdefghij UDLR0123456789#\né字🙂")


class AnyText(Space[Any]):
    """The space of all strings and lists of chat messages."""

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        length = self.np_random.integers(1, 16)
        return "".join(self.np_random.choice(_SAMPLE_ALPHABET, size=length))

    def contains(self, x: Any) -> bool:
        is_chat = isinstance(x, list) and all(isinstance(item, dict) for item in x)
        return is_chat or isinstance(x, str)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyText)

    def __repr__(self) -> str:
        return "AnyText()"


class TextEnv(TextRules[State], AECEnv):
    """The base of text environments: set `possible_agents`; write `start`, `prompt` and `advance`.

    It is also a PettingZoo `AECEnv`. Keep all that changes in the state, and never change a state:
    training applies several replies to the same one, from several threads.
    """

    metadata: dict[str, Any] = {"render_modes": ["ansi"]}  # noqa: RUF012
    render_mode = "ansi"

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        """Starts an episode, for PettingZoo's API.

        Args:
            seed: picks the problem; None draws one.
            options: may hold the `split`, which is "train" by default.
        """
        if seed is None:
            seed = self._unseeded.getrandbits(31)
        else:
            self._unseeded.seed(seed)
        split = check_split((options or {}).get("split", "train"))
        self._game = TextGame.begin(self, seed, split)
        self.agents = list(self.possible_agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self._show(self._game.view)

    def step(self, action: str | None) -> None:
        """Applies the reply of `agent_selection`, or None if it is finished, for PettingZoo's API."""
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        if not isinstance(action, str):
            raise InputError(f"The action of '{agent}' must be a string, its reply, not {action!r}.")
        self._game = run_sync(self._game.step(action))
        self._cumulative_rewards[agent] = 0.0
        self._show(self._game.view)
        self._accumulate_rewards()

    def observe(self, agent: str) -> dict[str, Any]:
        """Returns the prompt of `agent`, empty unless that agent is due, and any `choices` or `format`."""
        view = self._game.view
        observation: dict[str, Any] = {"prompt": as_given(view.prompts.get(agent, ""))}
        if agent in view.choices:
            observation["choices"] = list(view.choices[agent])
        if agent in view.formats:
            observation["format"] = view.formats[agent].as_given()
        return observation

    def observation_space(self, agent: str) -> Dict:
        return self._spaces[agent][0]

    def action_space(self, agent: str) -> AnyText:
        return self._spaces[agent][1]

    def state(self) -> Any:
        """Returns the state of the episode that `reset` began. Training never uses this."""
        return self._game.state

    def render(self) -> str:
        return self.draw(self._game.state)

    def _show(self, view: View) -> None:
        over = not view.prompts
        self.agent_selection = next(iter(view.prompts), self.agents[0])
        self.rewards = {agent: view.rewards.get(agent, Reward()).total() for agent in self.agents}
        self.terminations = dict.fromkeys(self.agents, over and not view.truncated)
        self.truncations = dict.fromkeys(self.agents, over and view.truncated)
        self.infos = {agent: {**view.info, "success": view.success} for agent in self.agents}

    # Made on first use, so that a subclass need not call __init__.
    @cached_property
    def _unseeded(self) -> random.Random:
        return random.Random()

    @cached_property
    def _spaces(self) -> dict[str, tuple[Dict, AnyText]]:
        return defaultdict(lambda: (Dict({"prompt": AnyText()}), AnyText()))
