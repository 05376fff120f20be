"""TextArena's games as a PettingZoo environment."""

import contextlib
import difflib
from functools import cache
from typing import Any

from pettingzoo import AECEnv

from marl_llm import InputError, require

_PLAYER_COUNTS = (2, 1, *range(3, 16))


class TextArena(AECEnv):
    """One game of TextArena, with its own prompts, rules for invalid moves, and final rewards.

    Args:
        game: its id there, such as `TicTacToe-v0`.
        players: how many play; by default two, or else the fewest that the game takes.
        options: for the game's constructor.
    """

    metadata: dict[str, Any] = {}  # noqa: RUF012

    def __init__(
        self, game: str = "TicTacToe-v0", players: int | None = None, options: dict[str, Any] | None = None
    ) -> None:
        library = require("textarena", "textarena")
        if game not in (known := library.envs.registration.ENV_REGISTRY):
            near = difflib.get_close_matches(game, list(known), cutoff=0.4)
            raise InputError(f"env.args.game: TextArena has no '{game}'. Its nearest ids are {near}.")
        self._make = lambda: library.make(game, **options or {})
        self._is_bandit = game.startswith("Bandit-")
        self.possible_agents = [f"player_{number}" for number in range(_count(game, players))]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._game = self._make()  # its wrappers keep their history through a reset
        self._game.reset(num_players=len(self.possible_agents), seed=seed)
        _mend_invalid_moves(self._game.state)
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos: dict[str, Any] = {agent: {} for agent in self.agents}
        self._read()

    def observe(self, agent: str) -> str:
        return self._text if agent == self.agent_selection else ""

    def step(self, action: str | None) -> None:
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        if not self._game.step(action)[0]:
            self._read()
            return
        rewards, infos = self._game.close()
        if self._is_bandit and "incorrect button" in infos[0].get("reason", ""):
            # It pays the regret, which is largest for the worst button and 0 for the best.
            rewards = {0: 1 - rewards[0]}
        for number, agent in enumerate(self.agents):
            self.rewards[agent] = float((rewards or {}).get(number, 0))
            self.terminations[agent] = True
            self.infos[agent] = {"forfeit": bool(infos[number].get("invalid_move"))}
        if len(self.agents) == 1:
            self.infos[self.agents[0]]["success"] = self.rewards[self.agents[0]] >= 1
        self._accumulate_rewards()

    def _read(self) -> None:
        """Reading empties the player's queue of messages, so the text is kept."""
        number, seen = self._game.get_observation()
        self.agent_selection = self.possible_agents[number]
        text = seen if isinstance(seen, str) else "\n".join(message[1] for message in seen)
        self._text = text.strip()


def _mend_invalid_moves(state: Any) -> None:
    """Some one-player games swap an invalid move's reason and reward, and would pay a text."""
    report = state.set_invalid_move

    def in_order(*arguments: Any, **named: Any) -> Any:
        is_swapped = len(arguments) == 2 and isinstance(arguments[1], str)
        return report(*(arguments[::-1] if is_swapped else arguments), **named)

    state.set_invalid_move = in_order


@cache
def _count(game: str, players: int | None) -> int:
    """A game does not say how many may play, but its reset refuses other numbers."""
    for count in (players,) if players else _PLAYER_COUNTS:
        with contextlib.suppress(AssertionError, ValueError):
            require("textarena", "textarena").make(game).reset(num_players=count, seed=0)
            return count
    wanted = players or "any number of"
    raise InputError(f"env.args.players: '{game}' does not start with {wanted} players.")
