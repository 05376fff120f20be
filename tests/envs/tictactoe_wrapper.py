"""PettingZoo's tic-tac-toe as a text game, wrapped as a user would.

It imports nothing from marl_llm. The game, its turns and its rewards of +1 and -1 are PettingZoo's.
"""

import random
import re
from functools import cache
from itertools import combinations
from typing import Any

from gymnasium.utils import EzPickle
from pettingzoo.classic.tictactoe.tictactoe import raw_env
from pettingzoo.utils import BaseWrapper

Opening = tuple[int, ...]  # squares, in the order played


class TicTacToe(BaseWrapper, EzPickle):
    """A reply names a square from 1 to 9. Any other reply costs 1 and ends the game.

    Success is a game played to its end without such a reply. The seed picks `opening` moves that are
    already on the board, so that there are many problems.
    """

    def __init__(self, opening: int = 4) -> None:
        if opening not in range(5):
            raise ValueError("opening must be 0 to 4 moves, so that nobody has won yet")
        EzPickle.__init__(self, opening)
        BaseWrapper.__init__(self, raw_env(screen_height=10))  # it allocates a screen at each reset
        self.opening = opening

    def problem_count(self, split: str) -> int:
        return len(_openings(self.opening, split))

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self.env.reset(seed=seed, options=options)
        openings = _openings(self.opening, (options or {}).get("split", "train"))
        for square in random.choice(openings) if seed is None else openings[seed % len(openings)]:
            self.env.step(square)

    def observe(self, agent: str) -> str:
        squares = self.unwrapped.board.squares
        cells = [" XO"[mark].strip() or str(square + 1) for square, mark in enumerate(squares)]
        board = "\n".join(" ".join(cells[at : at + 3]) for at in (0, 3, 6))
        free = " ".join(cell for cell in cells if cell.isdigit())
        mark = "XO"[self.possible_agents.index(agent)]
        return (
            f"Tic-tac-toe. Reply with the number of one free square.\nYou are {mark}.\n{board}\nFree: {free}"
        )

    def step(self, action: str | None) -> None:
        game, agent = self.unwrapped, self.agent_selection
        if game.terminations[agent]:
            game.step(None)
            return
        named = {int(number) - 1 for number in re.findall(r"(?<![0-9])[1-9](?![0-9])", action or "")}
        legal = len(named) == 1 and min(named) in game.board.legal_moves()
        if legal:
            game.step(min(named))
        else:
            game.rewards[agent] = -1
            game.terminations = dict.fromkeys(game.agents, True)
            game._accumulate_rewards()
        if game.terminations[agent]:
            game.infos = {name: {"success": legal} for name in game.agents}


@cache
def _openings(moves: int, split: str) -> list[Opening]:
    """Different positions in a fixed order: a tenth each for testing and validation, if there are enough."""
    openings = [
        tuple((crosses, noughts)[move % 2][move // 2] for move in range(moves))
        for crosses in combinations(range(9), moves - moves // 2)
        for noughts in combinations(sorted(set(range(9)) - set(crosses)), moves // 2)
    ]
    random.Random(0).shuffle(openings)
    tenth = len(openings) // 10
    parts = {
        "test": openings[:tenth],
        "validation": openings[tenth : 2 * tenth],
        "train": openings[2 * tenth :],
    }
    return parts[split] or openings
