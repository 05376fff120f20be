"""A wrapper that makes any environment an RLlib `MultiAgentEnv`."""

import random
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gymnasium import Space

from marl_llm.env.game import Game
from marl_llm.env.registry import open_environment
from marl_llm.env.splits import check_split
from marl_llm.env.text_env import AnyText
from marl_llm.env.text_game import TextGame
from marl_llm.errors import InputError, suggest
from marl_llm.types import Reward, as_given
from marl_llm.utils.aio import run_sync
from marl_llm.utils.importing import require
from marl_llm.utils.seeding import derive_seed, problem_seed

if TYPE_CHECKING:
    from ray.rllib.env import MultiAgentEnv
else:
    MultiAgentEnv = require("ray.rllib.env", "rllib").MultiAgentEnv

ByAgent = dict[Any, Any]
_KEYS = ("id", "args", "split")


class RLlibEnv(MultiAgentEnv):
    """An environment as an RLlib `MultiAgentEnv`. Observations are prompts and actions are replies.

    RLlib's own models take numbers, so for them override `spaces`, `observe` and `reply`.

    Args:
        config: RLlib's `env_config`: the environment's `id`, and optionally `args` and `split`.
    """

    _game: Game

    def __init__(self, config: Mapping[str, Any]) -> None:
        if unknown := config.keys() - _KEYS:
            key = min(unknown)
            raise InputError(f"env_config: unknown key '{key}'. {suggest(key, _KEYS)}")
        if "id" not in config:
            raise InputError("env_config: give the environment's 'id', as in env.id.")
        self._split = check_split(config.get("split", "train"))
        self._environment = open_environment(config["id"], config.get("args", {}))
        self.possible_agents = list(self._environment.agents)
        self.agents = list(self.possible_agents)
        spaces = {agent: self.spaces(agent) for agent in self._environment.agents}
        self.observation_spaces = {agent: pair[0] for agent, pair in spaces.items()}
        self.action_spaces = {agent: pair[1] for agent, pair in spaces.items()}
        self._stream, self._played = random.SystemRandom().getrandbits(63), 0
        super().__init__()

    def spaces(self, agent: str) -> tuple[Space[Any], Space[Any]]:
        """Returns an agent's observation space and action space."""
        return AnyText(), AnyText()

    def observe(self, agent: str) -> Any:
        """Returns an agent's observation, by default its prompt.

        Args:
            agent: an agent that is due or, at an episode's end, any agent.
        """
        return as_given(self._game.view.prompts.get(agent, ""))

    def reply(self, agent: str, action: Any) -> str:
        """Turns an element of the agent's action space into the text that the environment gets."""
        return action

    def state(self) -> Any:
        """Returns the current state of a `TextEnv`."""
        if not isinstance(self._game, TextGame):
            raise InputError("state(): only a TextEnv has one. Make the observation from super().observe().")
        return self._game.state

    def reset(self, *, seed: int | None = None, options: ByAgent | None = None) -> tuple[ByAgent, ByAgent]:
        """Starts an episode, and returns the observations and infos.

        Args:
            seed: picks this problem, and the sequence of problems of later resets without a seed.
            options: may hold a `split` for this episode.
        """
        super().reset(seed=seed)
        split = check_split((options or {}).get("split", self._split))
        if seed is None:
            seed = problem_seed(split, self._stream, self._played)
            self._played += 1
        else:
            self._stream, self._played = derive_seed("rllib", seed), 0
        self._game = run_sync(self._environment.begin(seed, split))
        return {agent: self.observe(agent) for agent in self._game.view.prompts}, {}

    def step(self, action_dict: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """Takes each due agent's action. Returns observations, rewards, terminations, truncations, infos."""
        due = list(self._game.view.prompts)
        if not due:
            raise InputError("The episode is over: reset() it.")
        if not action_dict.keys() >= set(due):
            raise InputError(f"step() needs actions of {due}.")
        replies = {agent: self.reply(agent, action_dict[agent]) for agent in due}
        rewards = run_sync(self._apply(replies))
        view = self._game.view
        over = not view.prompts
        # RLlib wants a last observation of everyone, to estimate what a truncated episode had left.
        shown = self._environment.agents if over else list(view.prompts)
        everyone = [*self.agents, "__all__"]
        return (
            {agent: self.observe(agent) for agent in shown},
            rewards,
            dict.fromkeys(everyone, over and not view.truncated),
            dict.fromkeys(everyone, over and view.truncated),
            {agent: {**view.info, "success": view.success} for agent in shown},
        )

    def close(self) -> None:
        self._environment.close()

    async def _apply(self, replies: Mapping[str, str]) -> dict[str, float]:
        rewards = dict.fromkeys(self._environment.agents, 0.0)
        for reply in replies.values():
            if self._game.view.prompts:  # an earlier reply may have ended the episode
                self._game = await self._game.step(reply)
                for agent in rewards:
                    rewards[agent] += self._game.view.rewards.get(agent, Reward()).total()
        return rewards
