"""Kuhn poker: three cards, one each, and at most one bet. Its exploitability is exact."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import permutations, product
from typing import NamedTuple

from marl_llm import Split, TextEnv, Transition

CARDS = ("Jack", "Queen", "King")
CHOICES = ("pass", "bet")
History = tuple[str, ...]
# The moves so far at which a player is due.
HISTORIES: tuple[History, ...] = ((), ("pass",), ("bet",), ("pass", "bet"))
Strategy = Callable[[int, History], float]  # the chance of a bet, given a card and the moves
_SITUATIONS = (
    "You are first",
    "Your opponent passed",
    "Your opponent bet",
    "You passed, and your opponent bet",
)
_EQUILIBRIUM = ((0, 0, 0), (1 / 3, 0, 1), (0, 1 / 3, 1), (0, 1 / 3, 1))  # by history and card


class Hand(NamedTuple):
    """The state of a game."""

    cards: tuple[int, int]
    history: History = ()
    luck: tuple[float, ...] = (0.5, 0.5, 0.5)  # for the scripted player's bluffs, by move


class KuhnPoker(TextEnv[Hand]):
    """Each player antes 1, and may bet 1. After a bet, `bet` calls and `pass` folds."""

    possible_agents = ["player_0", "player_1"]  # noqa: RUF012

    def start(self, seed: int, split: Split) -> Hand:
        rng = random.Random(f"{split}{seed}")
        first, second = rng.sample(range(3), 2)
        return Hand((first, second), (), (rng.random(), rng.random(), rng.random()))

    def due(self, state: Hand) -> Sequence[str]:
        return [self.possible_agents[len(state.history) % 2]]

    def prompt(self, state: Hand, agent: str) -> str:
        return question(state.cards[self.possible_agents.index(agent)], state.history)

    def choices(self, state: Hand, agent: str) -> Sequence[str]:
        return CHOICES

    def advance(self, state: Hand, agent: str, reply: str) -> Transition[Hand]:
        if reply not in CHOICES:  # only a server can say anything else
            stakes = {other: -2.0 if other == agent else 2.0 for other in self.possible_agents}
            return Transition(state, team=stakes, done=True, info={"forfeit": True})
        state = state._replace(history=(*state.history, reply))
        if state.history in HISTORIES:
            return Transition(state)
        won = payoff(state.cards, state.history)
        payoffs = dict(zip(self.possible_agents, (won, -won), strict=True))
        return Transition(state, team=payoffs, done=True)

    def scripted_reply(self, state: Hand, agent: str) -> str:
        chance = equilibrium(state.cards[self.possible_agents.index(agent)], state.history)
        return "bet" if state.luck[len(state.history)] < chance else "pass"

    def draw(self, state: Hand) -> str:
        first, second = state.cards
        return f"{CARDS[first]} against {CARDS[second]}: {' '.join(state.history)}"


def question(card: int, history: History) -> str:
    """Returns the prompt of the player that is due after `history`, who holds `card`."""
    situation = _SITUATIONS[HISTORIES.index(history)]
    rules = "Kuhn poker: King beats Queen beats Jack."
    return f"{rules} {situation}. Pass or bet? Your card: {CARDS[card]}"


def payoff(cards: Sequence[int], history: History) -> float:
    """Returns what the first player wins in a finished game."""
    if history[-2:] == ("bet", "pass"):
        return 1.0 if len(history) == 2 else -1.0
    return (2.0 if "bet" in history else 1.0) * (1 if cards[0] > cards[1] else -1)


def equilibrium(card: int, history: History) -> float:
    """A `Strategy` that cannot be exploited."""
    return _EQUILIBRIUM[HISTORIES.index(history)][card]


def value(first: Strategy, second: Strategy) -> float:
    """Returns the first player's mean payoff."""

    def expected(cards: Sequence[int], history: History) -> float:
        if history not in HISTORIES:
            return payoff(cards, history)
        seat = len(history) % 2
        bet = (first, second)[seat](cards[seat], history)
        after_bet = expected(cards, (*history, "bet"))
        after_pass = expected(cards, (*history, "pass"))
        return bet * after_bet + (1 - bet) * after_pass

    return sum(expected(cards, ()) for cards in permutations(range(3), 2)) / 6


def exploitability(strategy: Strategy) -> float:
    """Returns the best answer's gain against `strategy`, over both seats. Equilibrium gives 0."""
    as_first = max(value(answer, strategy) for answer in _pure_strategies(0))
    as_second = max(-value(strategy, answer) for answer in _pure_strategies(1))
    return (as_first + as_second) / 2


def _pure_strategies(seat: int) -> Iterator[Strategy]:
    """Yields every strategy of the player in `seat` that leaves nothing to chance."""
    histories = [history for history in HISTORIES if len(history) % 2 == seat]
    states = list(product(range(len(CARDS)), histories))
    for bets in product((0, 1), repeat=len(states)):
        yield _from_table(dict(zip(states, bets, strict=True)))


def _from_table(chances: dict[tuple[int, History], int]) -> Strategy:
    return lambda card, history: chances[card, history]
