"""GRPO for an outcome alone, with credit from a graph of each problem's plays.

GRPO gives all replies of a play the same advantage. Here, equal situations in a problem's plays
are one node, whose value is the mean of what followed it. A reply earns more if it led to a better
node, so a wasted turn in a winning play is told from a useful one. GiGPO (arXiv 2505.10978) and
GraphGPO (arXiv 2605.26684) merge states in the same way.

While wins are rare, the plays that lose give a signal too. If no win has ever taken fewer than N
replies, then a play that ends before its Nth has gone wrong just there. Nothing is paid for lasting
longer than N, so the team gains nothing by stalling.

`balancing.py` then keeps each role from settling on one reply for all prompts.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from marl_llm.algorithms import Advantages, Method, cap_advantages
from marl_llm.algorithms.groups import all_equal, scored_trajectories
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.errors import InputError
from marl_llm.methods.balancing import Balancer
from marl_llm.methods.grpo import compare_trajectories, grpo, independent, independent_replies
from marl_llm.types import Candidate, Episode, Trajectory

DISCOUNT = 0.95  # for each reply
TRACE = 0.7  # GAE's lambda: how much of the next reply's credit a reply shares
_MAX_SWEEPS = 1000
_PRECISION = 1e-6  # of the values, as a share of the largest
_LEAST_CREDIT = 1e-4  # a root mean square below this is rounding
_BLAME_DECAY = 0.7  # the share of a reply's blame that the reply before it gets
_ENOUGH_WINS = 1 / 8  # from this success rate on, the wins alone teach the team


class Line(NamedTuple):
    """A play's replies that no earlier play shares, each with the number of its situation."""

    replies: list[Candidate]
    situations: list[int]
    outcome: float  # from 0 for the problem's worst play to 1 for its best


class GraphGrpo:
    """The estimator: GRPO's advantage plus the graph's credit, balanced over the whole step."""

    def __init__(self) -> None:
        self._balancer = Balancer()
        self._shortest_win: int | None = None

    def __call__(self, episodes: Sequence[Episode], settings: AlgorithmSettings) -> Advantages:
        advantages: Advantages = {}
        if settings.game:  # opponents share no outcome, so a situation has no one value
            for episode in episodes:
                advantages |= grpo(episode, settings)
            return advantages
        credited: dict[Candidate, float] = {}
        for episode in episodes:
            credited |= with_graph_credit(episode, settings)
        plays = [play for episode in episodes for play in scored_trajectories(episode)]
        self._shortest_win = shortest_win(plays, self._shortest_win)
        if plays and self._shortest_win:
            for reply, credit in early_ending_credit(plays, self._shortest_win).items():
                credited[reply] += settings.early_penalty * credit
        advantages.update(self._balancer.balance(episodes, credited, settings))
        # Balancing knows nothing of endings, and could lift a crash above a finished play.
        return cap_advantages(episodes, advantages)

    @property
    def metrics(self) -> dict[str, float]:
        return self._balancer.metrics

    def state(self) -> dict[str, Any]:
        return {"balancer": self._balancer.state(), "shortest_win": self._shortest_win}

    def restore(self, state: dict[str, Any]) -> None:
        self._balancer.restore(state["balancer"])
        self._shortest_win = state["shortest_win"]


def with_graph_credit(episode: Episode, settings: AlgorithmSettings) -> dict[Candidate, float]:
    """Returns for each reply its play's advantage, plus its credit scaled to a mean square of 1."""
    weight = settings.team_weight
    of_plays = compare_trajectories(episode, settings, lambda reward: reward.total(weight))
    credit = graph_credit(lines_of(episode)) if weight else {}
    size = math.sqrt(fmean(value**2 for value in credit.values())) if credit else 0.0
    advantages = {}
    for reply, advantage in of_plays.items():
        assert isinstance(advantage, float)
        advantages[reply] = advantage + (credit[reply] / size if size > _LEAST_CREDIT else 0.0)
    return advantages


def lines_of(episode: Episode) -> list[Line]:
    """Returns the lines of `episode`, or none if its plays tie.

    Outcomes count from the worst. Otherwise the discount would pay for putting off a loss.
    """
    plays = [play for play in scored_trajectories(episode) if play.moves]
    outcomes = [play.rewards[play.moves[-1].decision.agent].team for play in plays]
    if not plays or all_equal(outcomes):
        return []
    worst, best = min(outcomes), max(outcomes)
    numbers: dict[Hashable, int] = {}
    taken: set[Candidate] = set()
    lines = []
    for play, outcome in zip(plays, outcomes, strict=True):
        line = Line([], [], (outcome - worst) / (best - worst))
        for decision, reply in play.moves:
            if reply not in taken:
                taken.add(reply)
                # The board alone would not do: a prompt also holds what partners have said.
                situation = decision.agent, decision.prompt_ids, decision.board
                line.replies.append(reply)
                line.situations.append(numbers.setdefault(situation, len(numbers)))
        if line.replies:
            lines.append(line)
    return lines


def graph_credit(lines: Sequence[Line]) -> dict[Candidate, float]:
    """Returns each reply's generalised advantage estimate, with the situations' values."""
    values = situation_values(lines)
    credits = {}
    for line in lines:
        followed = line.outcome  # what the reply led to
        credit = 0.0
        for reply, situation in zip(line.replies[::-1], line.situations[::-1], strict=True):
            credit = followed - values[situation] + DISCOUNT * TRACE * credit
            credits[reply] = credit
            followed = DISCOUNT * values[situation]
    return credits


def situation_values(lines: Sequence[Line]) -> dict[int, float]:
    """Returns each situation's mean discounted outcome. Plays may loop, so it iterates."""
    successors = defaultdict(list)
    endings = defaultdict(list)
    for line in lines:
        for situation, successor in zip(line.situations, line.situations[1:], strict=False):
            successors[situation].append(successor)
        endings[line.situations[-1]].append(line.outcome)
    values = dict.fromkeys(sorted({*successors, *endings}, reverse=True), 0.0)  # the latest first
    for _ in range(_MAX_SWEEPS):
        change = 0.0
        for situation, before in values.items():
            onward = [DISCOUNT * values[successor] for successor in successors[situation]]
            values[situation] = fmean([*onward, *endings[situation]])
            change = max(change, values[situation] - before)
        if change <= _PRECISION * max(values.values(), default=0.0):
            break
    return values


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
            by_place[place][reply] = _BLAME_DECAY ** (length - 1 - place) if length < needed else 0.0
    credit: dict[Candidate, float] = {}
    for blames in by_place.values():
        if not all_equal(list(blames.values())):
            mean = fmean(blames.values())
            credit |= {reply: weight * (mean - blame) for reply, blame in blames.items()}
    return credit


def unsupported_keys(settings: AlgorithmSettings) -> list[str]:
    """Returns the keys that were set for plain groups of rewards, which this method has not."""
    keys = [key for key in ("divide_by_mean", "dynamic_sampling") if getattr(settings, key)]
    if settings.divide_by_std is False and not settings.game:
        keys.append("divide_by_std")
    return keys


def _check(settings: AlgorithmSettings) -> None:
    for key in unsupported_keys(settings):
        raise InputError(
            f"algorithm.{key} cannot be changed for graph_grpo, which adds terms of a fixed size "
            "to each advantage. Leave it out, or set algorithm.name=grpo."
        )


GRAPH_GRPO = Method(
    independent,
    GraphGrpo,
    # The bonus for rare replies steers by feedback, which overshoots under a long momentum.
    defaults={"momentum": 0.5},
    keys=("early_penalty", "centering", "rare_bonus"),
    check=_check,
    in_a_game="advantages are plain GRPO's",
    replies=independent_replies,
)
