"""A repeated social dilemma: in each round two players cooperate or defect at the same time."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import PositiveInt, validate_call

from marl_llm import Split, TextEnv, Transition

CHOICES = ("cooperate", "defect")
# A player's payoff, by its own move and then the other's.
PAYOFFS = {"prisoners": ((3, 0), (5, 1)), "stag_hunt": ((4, 0), (3, 2)), "chicken": ((3, 1), (4, 0))}
_REMEMBERED = 5  # rounds in a prompt


class Rounds(NamedTuple):
    """The state of a game. A move is 0 to cooperate and 1 to defect."""

    played: tuple[tuple[int, int], ...] = ()
    first: int | None = None  # the first player's move in this round, hidden from the second


class Dilemma(TextEnv[Rounds]):
    """Payoffs are divided by the number of rounds. Success is cooperation by both in every round.

    Args:
        game: the payoffs.
        rounds: the game's length, which the players are not told.
        script: how the scripted player plays.
    """

    possible_agents = ["player_0", "player_1"]  # noqa: RUF012
    simultaneous = True

    @validate_call
    def __init__(
        self,
        game: Literal["prisoners", "stag_hunt", "chicken"] = "prisoners",
        rounds: PositiveInt = 4,
        script: Literal["tit_for_tat", "cooperate", "defect"] = "tit_for_tat",
    ) -> None:
        self.payoffs, self.rounds, self.script = PAYOFFS[game], rounds, script

    def start(self, seed: int, split: Split) -> Rounds:
        return Rounds()

    def prompt(self, state: Rounds, agent: str) -> str:
        seat = self.possible_agents.index(agent)
        (both, betrayed), (tempted, neither) = self.payoffs
        rules = (
            f"If both cooperate, each gets {both}. If both defect, each gets {neither}. "
            f"If only one defects, that one gets {tempted} and the other {betrayed}."
        )
        history = [
            f"You: {CHOICES[moves[seat]]}. They: {CHOICES[moves[1 - seat]]}."
            for moves in state.played[-_REMEMBERED:]
        ]
        return "\n".join([rules, *history, "Cooperate or defect?"])

    def choices(self, state: Rounds, agent: str) -> Sequence[str]:
        return CHOICES

    def advance(self, state: Rounds, agent: str, reply: str) -> Transition[Rounds]:
        if reply not in CHOICES:  # only a server can say anything else
            return Transition(state, team={agent: -1.0}, done=True, info={"forfeit": True})
        if state.first is None:
            return Transition(state._replace(first=CHOICES.index(reply)))
        first, second = moves = state.first, CHOICES.index(reply)
        played = (*state.played, moves)
        payoffs = self.payoffs[first][second], self.payoffs[second][first]
        earned = [payoff / self.rounds for payoff in payoffs]
        cooperation = 1 - sum(map(sum, played)) / (2 * len(played))
        return Transition(
            Rounds(played),
            team=dict(zip(self.possible_agents, earned, strict=True)),
            done=len(played) == self.rounds,
            success=cooperation == 1,
            info={"cooperation": cooperation},
        )

    def scripted_reply(self, state: Rounds, agent: str) -> str:
        theirs = state.played[-1][1 - self.possible_agents.index(agent)] if state.played else 0
        return CHOICES[theirs] if self.script == "tit_for_tat" else self.script
