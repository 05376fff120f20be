"""The exact exploitability of runs on Kuhn poker, and how often each bets.

python experiments/kuhn.py RUN...
"""

import sys

from marl_llm import load_team
from marl_llm_envs.games.kuhn import CARDS, CHOICES, HISTORIES, exploitability, question


def main() -> None:
    for run in sys.argv[1:]:
        team = load_team(run)
        bets = {
            (card, history): team.probabilities(
                f"player_{len(history) % 2}", question(card, history), CHOICES
            )["bet"]
            for history in HISTORIES
            for card in range(len(CARDS))
        }
        print(f"{run}: exploitability {exploitability(lambda *state, bets=bets: bets[state]):.3f}")
        for history in HISTORIES:
            chances = ", ".join(f"{name} {bets[card, history]:.2f}" for card, name in enumerate(CARDS))
            print(f"  bets after [{' '.join(history)}]: {chances}")


if __name__ == "__main__":
    main()
