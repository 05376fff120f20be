"""PettingZoo's classic games as text, with their legal moves as choices."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from pettingzoo.utils import BaseWrapper

from marl_llm import InputError, require, suggest

_GO_COLUMNS = "ABCDEFGHJKLMNOPQRSTUVWXYZ"


class Wording(NamedTuple):
    """How one game is put into words. Both functions take the game and the agent that is due."""

    module: str  # under pettingzoo.classic
    describe: Callable[[Any, str], str]
    name: Callable[[Any, str, int], str]  # of an action
    defaults: tuple[tuple[str, Any], ...] = ()


def _marks(game: Any, agent: str) -> np.ndarray:
    planes = game.observe(agent)["observation"]
    return np.array([".", "X", "O"])[planes[..., 0] + 2 * planes[..., 1]]


def _rows(cells: Any) -> str:
    return "\n".join(" ".join(row) for row in cells)


def _tictactoe(game: Any, agent: str) -> str:
    marks = _marks(game, agent)
    cells = np.where(marks == ".", np.arange(1, 10).astype(str).reshape(3, 3), marks)
    return f"Tic-tac-toe. You are X. Name a free square.\n{_rows(cells)}"


def _connect_four(game: Any, agent: str) -> str:
    return f"Connect Four. You are X. Name a column.\n{_rows([*_marks(game, agent), '1234567'])}"


def _chess(game: Any, agent: str) -> str:
    side = "White" if game.board.turn else "Black"
    board = game.board
    return f"Chess. You are {side}. Name a move, such as e2e4.\n{board}\nFEN: {board.fen()}"


def _chess_move(game: Any, agent: str, action: int) -> str:
    moves = require("pettingzoo.classic.chess.chess_utils", "classic")
    return moves.action_to_move(game.board, action, game.possible_agents.index(agent)).uci()


def _go(game: Any, agent: str) -> str:
    board = game._go.board * (1 if agent == game.possible_agents[0] else -1)
    rows = [[*row, str(len(board) - n)] for n, row in enumerate(np.array([".", "X", "O"])[board])]
    return f"Go. You are X. Name a point, or pass.\n{_rows([_GO_COLUMNS[: len(board)], *rows])}"


def _go_point(game: Any, agent: str, action: int) -> str:
    size = len(game._go.board)
    row, column = divmod(action, size)
    return "pass" if row == size else f"{_GO_COLUMNS[column]}{size - row}"


def _rps(game: Any, agent: str) -> str:
    last = dict(enumerate(game._moves[:-1])).get(int(game.observe(agent)))
    remark = f" Your opponent's last move was {last.lower()}." if last else ""
    return f"Rock, paper, scissors.{remark}"


def _poker(game: Any, agent: str) -> str:
    seat = game.possible_agents.index(agent)
    seen = game.env.get_state(seat)["raw_obs"]
    hand, shown = seen["hand"], seen.get("public_cards") or seen.get("public_card") or "nothing"
    hand, shown = (cards if isinstance(cards, str) else " ".join(cards) for cards in (hand, shown))
    chips = [int(count) for count in seen["all_chips"]]
    return (
        f"Poker. A card is a suit and a rank. You hold {hand}, and the table shows {shown}. "
        f"You have put in {chips.pop(seat)} chips, and the others {', '.join(map(str, chips))}."
    )


def _numbered(game: Any, agent: str, action: int) -> str:
    return str(action + 1)


def _named(*names: str) -> Callable[[Any, str, int], str]:
    return lambda game, agent, action: names[action]


_LIMIT = _named("call", "raise", "fold", "check")
_NO_LIMIT = _named("fold", "call", "half pot", "pot", "all in")
GAMES = {
    "tictactoe": Wording("tictactoe.tictactoe", _tictactoe, _numbered, (("screen_height", 10),)),
    "connect_four": Wording("connect_four.connect_four", _connect_four, _numbered),
    "chess": Wording("chess.chess", _chess, _chess_move),
    "go": Wording("go.go", _go, _go_point, (("board_size", 9),)),
    "rps": Wording("rps.rps", _rps, lambda game, agent, action: game._moves[action].lower()),
    "leduc_holdem": Wording("rlcard_envs.leduc_holdem", _poker, _LIMIT),
    "texas_holdem": Wording("rlcard_envs.texas_holdem", _poker, _LIMIT),
    "texas_holdem_no_limit": Wording("rlcard_envs.texas_holdem_no_limit", _poker, _NO_LIMIT),
}


class Classic(BaseWrapper):
    """The rules, turns and rewards are PettingZoo's. A reply that is no legal move forfeits.

    Args:
        game: one of `GAMES`.
        opening: so many random moves are played first, fewer if they would end the game.
        options: for the game's constructor.
    """

    def __init__(
        self, game: str = "tictactoe", opening: int = 0, options: dict[str, Any] | None = None
    ) -> None:
        if game not in GAMES:
            raise InputError(f"env.args.game: there is no wording for '{game}'. {suggest(game, GAMES)}")
        self._wording, self._opening = GAMES[game], range(opening)
        module = require(f"pettingzoo.classic.{self._wording.module}", "classic")
        super().__init__(module.raw_env(**dict(self._wording.defaults) | (options or {})))

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        for length in reversed(range(len(self._opening) + 1)):
            rng = random.Random(seed)
            self.env.reset(seed=seed)
            for _ in range(length):
                if not self._is_over():
                    self.env.step(rng.choice(list(self._legal(self.agent_selection).values())))
            if not self._is_over():
                return

    def observe(self, agent: str) -> dict[str, Any]:
        prompt = self._wording.describe(self.env, agent)
        return {"prompt": prompt, "choices": list(self._legal(agent))}

    def step(self, action: str | None) -> None:
        game, agent = self.env, self.agent_selection
        if game.terminations[agent] or game.truncations[agent]:
            game.step(None)
        elif action in (legal := self._legal(agent)):
            game.step(legal[action])
        else:
            self._forfeit(agent, legal)

    def _forfeit(self, agent: str, legal: dict[str, int]) -> None:
        """Loses all that is at stake, or else junk would be a cheap way out of a bad position."""
        game = self.env
        if "fold" in legal:
            game.step(legal["fold"])
        else:
            is_rps = self._wording is GAMES["rps"]
            stake = game.max_cycles - game.num_moves if is_rps else 1  # every round that is left
            game.rewards = {other: -stake if other == agent else stake for other in game.agents}
            game.terminations = dict.fromkeys(game.agents, True)
            game._accumulate_rewards()
        game.infos[agent] = {"forfeit": True}

    def _legal(self, agent: str) -> dict[str, int]:
        seen = self.env.observe(agent)
        if isinstance(seen, dict):
            actions = np.flatnonzero(seen["action_mask"]).tolist()
        else:
            actions = list(range(self.env.action_space(agent).n))
        return {self._wording.name(self.env, agent, action): action for action in actions}

    def _is_over(self) -> bool:
        return any(self.env.terminations.values()) or any(self.env.truncations.values())
