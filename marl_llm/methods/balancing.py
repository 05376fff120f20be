"""Keeps a role from settling on one reply, whatever its prompt says.

A role's prompts look alike to the model, so an update for one of them moves all of them nearly as
far. A few lucky plays can then make one reply certain everywhere, before the role has learned to
tell its prompts apart. From there all plays tie, and nothing more is learned.

- *Centering* takes from each reply the mean advantage of its text over all the role's prompts.
  What is left says where that text is better than elsewhere. Centering gives way when step after
  step favours the same texts, as in a task whose right reply is nearly always the same.
- *The bonus for rare replies* acts while the team does badly, on a choice that the role has nearly
  stopped making. Unlike an entropy bonus, it lets the role be certain for each prompt.
- *Doubt* acts once the team has stopped improving, on a role that no longer explores. What is never
  sampled earns no bonus, so this lowers the replies that are nearly certain.

All three are for a role that must find a code of its own, and they harm one whose prompts already
tell it what to say. So they begin once a role's replies hardly depend on its prompts, and then stay.
Free text that never recurs is left as it is.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from marl_llm.algorithms.groups import scored_trajectories
from marl_llm.config.algorithm import AlgorithmSettings
from marl_llm.types import Candidate, Episode, Move

_LEAST_INFORMATION = 0.15  # nats; below this, a role's replies hardly depend on its prompts
_INFORMATION_STEPS = 3  # over which that is averaged
_MEMORY = 0.8  # the share of a trend that each step keeps
_FULL_AGREEMENT = 0.5  # at which there is no centering
_FORGOTTEN = 1e-3  # a text leaves the trend below this weight
_RARE = 0.5  # a choice is rare below this part of an even share
_LARGEST_BONUS = 3.0  # or one stray reply in a large step would outweigh its wins
_COLLAPSED = 0.75  # the share of its commonest reply, above which a role has collapsed
_WINDOW = 5  # steps; a team has stalled if this many were no better than as many before
_PROGRESS = 0.05  # in the shortfall, from one window to the next
_CERTAIN = 0.85  # the mean probability of its replies, above which a role no longer explores
_SOME_WINS = 0.9  # above this shortfall, doubt would be nearly the only gradient
_DOUBT = 0.7  # its weight, against that of the bonus
_LARGEST_ODDS = 200
_LEAST_EXPECTED = 8  # replies; among fewer, a choice may be missing by chance
_ROUNDING = 1e-9


@dataclass
class Trend:
    """Which texts a role's recent steps have favoured over all prompts.

    Attributes:
        direction: by text, the running mean of the steps' unit vectors.
        agreement: the running mean of each step's product with the direction before it.
    """

    direction: dict[str, float] = field(default_factory=dict)
    agreement: float = 0.0

    def add(self, favour: Mapping[str, float]) -> None:
        """Takes in one step's `favour` for each text."""
        length = math.hypot(*favour.values())
        if length < _ROUNDING:
            return
        unit = {text: value / length for text, value in favour.items()}
        product = sum(value * self.direction.get(text, 0.0) for text, value in unit.items())
        self.agreement = _blend(self.agreement, product)
        blended = {
            text: _blend(self.direction.get(text, 0.0), unit.get(text, 0.0)) for text in self.direction | unit
        }
        self.direction = {text: value for text, value in blended.items() if abs(value) > _FORGOTTEN}


class Balancer:
    """Applies centering, the bonus and doubt to a step's advantages, role by role."""

    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}
        self._information: dict[str, list[float]] = {}  # of each role's latest steps
        self._trends: dict[str, Trend] = {}  # of the roles that are balanced
        self._extremes: list[float] = []  # the run's worst and best outcome
        self._shortfalls: list[float] = []  # of the latest steps

    def balance(
        self,
        episodes: Sequence[Episode],
        advantages: Mapping[Candidate, float],
        settings: AlgorithmSettings,
    ) -> dict[Candidate, float]:
        """Returns `advantages`, which are those of the replies in `episodes`, after balancing."""
        by_role = defaultdict(list)
        for episode in episodes:
            for move in episode.moves():
                if move.candidate in advantages and not move.decision.frozen:
                    by_role[move.decision.role].append(move)
        shortfall = self._shortfall(episodes, settings)
        self._shortfalls = [*self._shortfalls, shortfall][-2 * _WINDOW :]
        bonus_weight = settings.rare_bonus * shortfall
        balanced = dict(advantages)
        self.metrics = {}
        for role, moves in by_role.items():
            if not self._needs_balance(role, moves):
                self.metrics |= {f"{part}/{role}": 0.0 for part in ("doubt", "centering", "rare_bonus")}
                continue
            recurring = _recurring_texts(moves)
            trend = self._trends.setdefault(role, Trend())
            trend.add(_favour(recurring, moves, advantages))
            centering = min(settings.centering, max(0.0, 1 - trend.agreement / _FULL_AGREEMENT))
            for replies in recurring.values():
                mean = fmean(advantages[reply] for reply in replies)
                for reply in replies:
                    balanced[reply] -= centering * mean
            # Adam would take a full step on the bonus alone, so that must have a strong reason.
            has_signal = any(advantages[reply] for _, reply in moves)
            bonuses = rarity(moves) if has_signal or _has_collapsed(moves) else {}
            for reply, bonus in bonuses.items():
                balanced[reply] += bonus_weight * bonus
            doubted = self._doubted(moves)
            for reply in doubted:
                balanced[reply] -= bonus_weight * _DOUBT * _odds(reply)
            self.metrics[f"doubt/{role}"] = float(bool(doubted))
            self.metrics[f"centering/{role}"] = centering
            self.metrics[f"rare_bonus/{role}"] = bonus_weight * max(bonuses.values(), default=0.0)
        return balanced

    def state(self) -> dict[str, Any]:
        trends = {role: asdict(trend) for role, trend in self._trends.items()}
        return {
            "information": dict(self._information),
            "trends": trends,
            "extremes": self._extremes,
            "shortfalls": self._shortfalls,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._information = dict(state["information"])
        self._trends = {role: Trend(**stored) for role, stored in state["trends"].items()}
        self._extremes = state["extremes"]
        self._shortfalls = state["shortfalls"]

    def _needs_balance(self, role: str, moves: Sequence[Move]) -> bool:
        """Takes in a step's `moves`. Returns whether the role's replies have ever ignored its prompts."""
        latest = [*self._information.get(role, ()), information(moves)][-_INFORMATION_STEPS:]
        self._information[role] = latest
        self.metrics[f"information/{role}"] = latest[-1]
        return role in self._trends or fmean(latest) < _LEAST_INFORMATION

    def _doubted(self, moves: Sequence[Move]) -> list[Candidate]:
        """Returns the replies to lower: none, unless the team has stalled and the role no longer explores.

        Free text counts only if nearly all of it is one reply.
        """
        is_one_reply = _has_collapsed(moves)
        replies = [reply for decision, reply in moves if decision.choices or is_one_reply]
        if not replies or len(self._shortfalls) < 2 * _WINDOW:
            return []
        before, lately = fmean(self._shortfalls[:_WINDOW]), fmean(self._shortfalls[_WINDOW:])
        has_stalled = lately >= before - _PROGRESS
        is_certain = fmean(map(_chance, replies)) > _CERTAIN
        has_lost_a_choice = lately < _SOME_WINS and _has_dying_choice(moves)
        return replies if has_stalled and (is_certain or has_lost_a_choice) else []

    def _shortfall(self, episodes: Sequence[Episode], settings: AlgorithmSettings) -> float:
        """Returns how badly the team does: 0 if all plays are as good as the run's best, up to 1."""
        plays = [play for episode in episodes for play in scored_trajectories(episode) if play.moves]
        if not plays:
            return 0.0
        outcomes = [
            fmean(reward.total(settings.team_weight) for reward in play.rewards.values()) for play in plays
        ]
        seen = [*self._extremes, *outcomes]
        worst, best = self._extremes = [min(seen), max(seen)]
        failures = 1 - fmean(play.success for play in plays)
        if worst == best:
            return failures
        # Not every environment reports success.
        return min(failures, (best - fmean(outcomes)) / (best - worst))


def information(moves: Sequence[Move]) -> float:
    """Estimates the mutual information of a role's prompts and replies, in nats.

    It is the entropy of the replies over all prompts, less their entropy given the prompt.
    """
    counts = Counter(reply.completion.text for _, reply in moves)
    overall = -fmean(math.log(counts[reply.completion.text] / len(moves)) for _, reply in moves)
    given_prompt = -fmean(sum(reply.completion.logprobs) for _, reply in moves)
    return max(0.0, overall - given_prompt)


def rarity(moves: Sequence[Move]) -> dict[Candidate, float]:
    """Returns a bonus for each of a role's replies, with a mean of 0. It is 0 if none is rare.

    A choice's share counts among the decisions that offered it. Free text counts as a choice
    between the role's commonest reply and any other.
    """
    offered = Counter(text for decision, _ in moves for text in decision.choices or ())
    chosen = Counter(reply.completion.text for decision, reply in moves if decision.choices)
    written = Counter(reply.completion.text for decision, reply in moves if not decision.choices)
    commonest = max(written, key=written.__getitem__, default=None)
    bonuses = {}
    for decision, reply in moves:
        text = reply.completion.text
        if decision.choices and text in offered:
            share_of_even = chosen[text] / offered[text] * len(decision.choices)
        elif not decision.choices and commonest is not None and text != commonest:
            share_of_even = (1 - written[commonest] / written.total()) * 2
        else:
            share_of_even = 1.0
        # With the inverse of the share, a reply's pull does not fade as it dies out.
        bonuses[reply] = min(max(0.0, _RARE / share_of_even - 1), _LARGEST_BONUS)
    mean = fmean(bonuses.values())
    return {reply: bonus - mean for reply, bonus in bonuses.items()}


def _chance(reply: Candidate) -> float:
    return math.exp(sum(reply.completion.logprobs))


def _odds(reply: Candidate) -> float:
    """Returns p / (1 - p). With its negative as the advantage, the gradient is that of log(1 - p)."""
    chance = _chance(reply)
    return chance / max(1 - chance, 1 / _LARGEST_ODDS)


def _has_dying_choice(moves: Sequence[Move]) -> bool:
    expected: dict[str, float] = defaultdict(float)  # if every choice were as likely
    for decision, _ in moves:
        choices = decision.choices or ()
        for text in choices:
            expected[text] += 1 / len(choices)
    chosen = Counter(reply.completion.text for _, reply in moves)
    return any(count >= _LEAST_EXPECTED and chosen[text] < _RARE * count for text, count in expected.items())


def _has_collapsed(moves: Sequence[Move]) -> bool:
    counts = Counter(reply.completion.text for _, reply in moves)
    return max(counts.values()) > _COLLAPSED * len(moves)


def _recurring_texts(moves: Sequence[Move]) -> dict[str, list[Candidate]]:
    """Returns the replies by text, for the texts that several prompts have offered or drawn."""
    replies = defaultdict(list)
    prompts = defaultdict(set)
    for decision, reply in moves:
        replies[reply.completion.text].append(reply)
        for text in decision.choices or [reply.completion.text]:
            prompts[text].add(decision.prompt)
    return {text: same for text, same in replies.items() if len(prompts[text]) > 1}


def _favour(
    recurring: Mapping[str, list[Candidate]],
    moves: Sequence[Move],
    advantages: Mapping[Candidate, float],
) -> dict[str, float]:
    """Returns how hard the step pushes each text over all prompts, against the role's others."""
    mean = fmean(advantages[reply] for _, reply in moves)
    return {text: sum(advantages[reply] - mean for reply in replies) for text, replies in recurring.items()}


def _blend(running: float, new: float) -> float:
    return _MEMORY * running + (1 - _MEMORY) * new
