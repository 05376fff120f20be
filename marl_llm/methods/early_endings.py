"""Finds a signal in plays that all lose, while the team hardly ever wins.

If no win has ever taken fewer than N replies, then a play that ends before its Nth has gone wrong
just there. Nothing is paid for lasting longer than N, so the team gains nothing by stalling.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from marl_llm.algorithms.groups import all_equal
from marl_llm.types import Candidate, Trajectory

_DECAY = 0.7  # the share of a reply's blame that the reply before it gets
_ENOUGH_WINS = 1 / 8  # from this success rate on, the wins alone teach the team


def shortest_win(plays: Sequence[Trajectory], so_far: int | None) -> int | None:
    """Returns the fewest replies that a win has taken, among `plays` or `so_far`."""
    lengths = [len(play.moves) for play in plays if play.success]
    return min(lengths if so_far is None else [so_far, *lengths], default=None)


def early_ending_credit(plays: Sequence[Trajectory], needed: int) -> dict[Candidate, float]:
    """Blames the last replies of each of a step's `plays` that has fewer than `needed`.

    A reply is compared with those at the same place in all other plays.
    """
    weight = max(0.0, 1 - fmean(play.success for play in plays) / _ENOUGH_WINS)
    by_place: dict[int, dict[Candidate, float]] = defaultdict(dict)
    for play in plays:
        length = len(play.moves)
        for place, (_, reply) in enumerate(play.moves):
            by_place[place][reply] = _DECAY ** (length - 1 - place) if length < needed else 0.0
    credit: dict[Candidate, float] = {}
    for blames in by_place.values():
        if not all_equal(list(blames.values())):
            mean = fmean(blames.values())
            credit |= {reply: weight * (mean - blame) for reply, blame in blames.items()}
    return credit
