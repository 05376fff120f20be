"""A PettingZoo environment written as a few functions over an immutable state."""

import random
from collections import defaultdict
from collections.abc import Awaitable, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic

from gymnasium.spaces import Dict
from pettingzoo import AECEnv

from marl_llm.env.game import View
from marl_llm.env.spaces import AnyText
from marl_llm.env.splits import check_split
from marl_llm.env.text_game import State, TextGame, Transition
from marl_llm.errors import InputError
from marl_llm.types import Prompt, Reward, Split
from marl_llm.waiting import run_sync


class TextEnv(AECEnv, Generic[State]):
    """Set `possible_agents` and write `start`, `prompt` and `advance`.

    Keep all that changes in the state, and never change a state: training applies several replies to
    the same one, from several threads.
    """

    metadata: dict[str, Any] = {"render_modes": ["ansi"]}  # noqa: RUF012
    render_mode = "ansi"
    max_turns: int | None = None  # episodes are truncated after this many turns
    simultaneous: bool = False  # the agents that are due are all prompted before any of them replies

    def start(self, seed: int, split: Split) -> State:
        """The first state of the problem that `seed` picks from `split`."""
        raise NotImplementedError

    def prompt(self, state: State, agent: str) -> Prompt:
        raise NotImplementedError

    def advance(
        self, state: State, agent: str, reply: str
    ) -> Transition[State] | Awaitable[Transition[State]]:
        """Applies a reply. It may block or be `async`; other episodes go on meanwhile."""
        raise NotImplementedError

    def due(self, state: State) -> Sequence[str]:
        """The agents that reply next, in order. It is asked again when all of them have."""
        return self.possible_agents

    def role(self, agent: str) -> str:
        """Agents of one role share its settings and its policy."""
        return agent

    def pause_at(self, state: State, agent: str) -> Sequence[str]:
        """Strings after which the agent's reply comes to `advance`, which may then `splice` text into it.

        `advance` gets each piece on its own, with the string and with any thinking.
        """
        return ()

    def draw(self, state: State) -> str:
        """The state as text for a person. If overridden, it is stored with each decision."""
        return str(state)

    def scripted_reply(self, state: State, agent: str) -> str:
        """Optional: a perfect reply. It may read ground truth, and never reaches a prompt."""
        raise NotImplementedError

    def reference_answer(self, state: State) -> str | None:
        """Optional: the right answer in a few words, for the recipe `l2t`."""
        return None

    def problem_row(self, state: State) -> Mapping[str, Any] | None:
        """Optional: a first state as a row of a problem file, for `progsearch`; None if it is ambiguous."""
        raise NotImplementedError

    def problem_count(self, split: Split) -> int | None:
        """How many problems consecutive seeds walk through, if there is a fixed list."""
        return None

    # The PettingZoo interface, built on the functions above.

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        if seed is None:
            seed = self._unseeded.getrandbits(31)
        else:
            self._unseeded.seed(seed)
        self._game = TextGame.begin(self, seed, check_split((options or {}).get("split", "train")))
        self.agents = list(self.possible_agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self._show(self._game.view)

    def step(self, action: str | None) -> None:
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        if not isinstance(action, str):
            raise InputError(f"The action of '{agent}' must be its reply as a string, not {action!r}.")
        self._game = run_sync(self._game.step(action))
        self._cumulative_rewards[agent] = 0.0
        self._show(self._game.view)
        self._accumulate_rewards()

    def observe(self, agent: str) -> dict[str, Prompt]:
        """An agent that is not due has nothing to answer, so its prompt is empty."""
        return {"prompt": self._game.view.prompts.get(agent, "")}

    def observation_space(self, agent: str) -> Dict:
        return self._spaces[agent][0]

    def action_space(self, agent: str) -> AnyText:
        return self._spaces[agent][1]

    def state(self) -> Any:
        """Of the episode that `reset` began. Training plays many at once, and never uses this."""
        return self._game.state

    def render(self) -> str:
        return self.draw(self._game.state)

    def close(self) -> None:
        pass

    def _drawing_if_defined(self, state: State) -> str | None:
        return None if type(self).draw is TextEnv.draw else str(self.draw(state))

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
