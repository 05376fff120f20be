"""Chooses which of a run's episodes to show, names their outcomes, and counts them all."""

import json
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import NamedTuple, TypedDict, TypeVar

import pyarrow.dataset as ds

from marl_llm.env.payoffs import leaders
from marl_llm.errors import InputError
from marl_llm.runs.best import measure_text
from marl_llm.runs.reading import Numbers, RunRecords, whole_numbers
from marl_llm.runs.rollouts import read_rows

SUCCESS, FAILURE, UNSCORED = "success", "failure", "not scored"


def outcome_of(success: bool, ending: str, payoffs: str | None, game: bool) -> str:
    """Returns how a trajectory ended, in the words that the viewer counts, filters and prints.

    A game has a winner or a draw, since its `success` says little and is often never set.
    """
    if ending == "unscored":
        return UNSCORED
    if not game or ending == "crashed":
        return SUCCESS if success else FAILURE
    best = leaders(json.loads(payoffs or "{}"))
    return f"{best[0]} wins" if len(best) == 1 else "draw"


def score_in(measures: str | None, measure: str | None) -> float | None:
    """Returns a play's value of `measure`, from its column `measures`."""
    score = json.loads(measures or "{}").get(measure)
    return score if score is not None and math.isfinite(score) else None


def in_order(counts: Mapping[str, int]) -> dict[str, int]:
    """Success or wins first, then failure or draws, and what was not scored last."""
    ranks = {FAILURE: 1, "draw": 1, UNSCORED: 2}
    names = sorted(counts, key=lambda name: (ranks.get(name, 0), name))
    return {name: counts[name] for name in names}


def tally(counts: Mapping[str, int], unit: str = "trajectories") -> str:
    """Such as `success in 94, failure in 6 of 100 trajectories`."""
    listed = ", ".join(f"{name} in {count:,}" for name, count in in_order(counts).items())
    return f"{listed} of {sum(counts.values()):,} {unit}"


def total_tally(trajectories: Mapping[str, int], own_plays: Mapping[str, int]) -> str:
    """Returns a run's `tally`, which says so if its trajectories were selected or hinted."""
    if trajectories == own_plays:
        return tally(trajectories)
    if own_plays:
        return tally(own_plays, "plays of the policy on its own")
    return tally(trajectories, "trajectories that were selected or hinted")


T = TypeVar("T")
Place = tuple[int, int]  # step and episode
_STEPS_AT_ONCE = 9  # the ends and the eighths between them


class End(NamedTuple):
    """The end of one trajectory."""

    episode: int
    seed: int
    success: bool
    outcome: str
    ending: str
    score: float | None = None  # by the run's measure


def sample_order(steps: Mapping[int, Sequence[End]]) -> Iterator[Place]:
    """Yields every episode once. The first few cover each outcome, early and late in the run."""
    seen = set()
    for place in _with_repeats(steps):
        if place not in seen:
            seen.add(place)
            yield place


def in_turn(queues: Iterable[Iterable[T]]) -> Iterator[T]:
    """The first of each, then the second of each, and so on."""
    return (item for item in chain.from_iterable(zip_longest(*queues)) if item is not None)


def _with_repeats(steps: Mapping[int, Sequence[End]]) -> Iterator[Place]:
    """Yields `sample_order`, but some episodes more than once."""
    numbers = _spread(sorted(steps))
    kinds = {step: _by_kind(steps[step]) for step in numbers}

    # First each kind once, even if only one step has it, and each from another step if possible.
    used: set[int] = set()
    for kind in dict.fromkeys(chain.from_iterable(kinds.values())):
        having = [step for step in numbers if kind in kinds[step]]
        unused = [step for step in having if step not in used]
        step = (unused or having)[0]
        used.add(step)
        yield step, kinds[step][kind][0].episode

    last_and_first = numbers[:2]
    problems = {step: {(end.episode, end.seed) for end in steps[step]} for step in last_and_first}
    for start in range(0, len(numbers), _STEPS_AT_ONCE):
        some_steps = numbers[start : start + _STEPS_AT_ONCE]
        firsts = [[(step, ends[0].episode) for ends in kinds[step].values()] for step in some_steps]
        yield from in_turn(firsts)
        kinds_in_turn = [[(step, end) for end in in_turn(kinds[step].values())] for step in some_steps]
        for step, end in in_turn(kinds_in_turn):
            yield step, end.episode
            # The same problem at the last and the first step, to compare with.
            for other in last_and_first:
                if (end.episode, end.seed) in problems[other]:
                    yield other, end.episode


def _by_kind(ends: Sequence[End]) -> dict[tuple[str, str], list[End]]:
    """Groups by outcome and ending. A group is spread over the step, as evaluations play level by level."""
    episodes = _spread(sorted({end.episode for end in ends}))
    rank = {episode: number for number, episode in enumerate(episodes)}
    kinds: dict[tuple[str, str], dict[int, End]] = {}
    for end in sorted(ends, key=lambda end: rank[end.episode]):
        kinds.setdefault((end.outcome, end.ending), {})[end.episode] = end
    return {kind: list(by_episode.values()) for kind, by_episode in kinds.items()}


def _spread(items: Sequence[T]) -> list[T]:
    """The last, the first, the middle one, the quarters, and so on."""
    order = list(dict.fromkeys([len(items) - 1, 0] if items else []))
    gaps = deque([(0, len(items) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            middle = (low + high) // 2
            order.append(middle)
            gaps += [(low, middle), (middle, high)]
    return [items[index] for index in order]


EndsByStep = dict[int, list[End]]


class Key(NamedTuple):
    """The address of an episode in a run."""

    source: str
    step: int
    episode: int


class Totals(TypedDict):
    """What one source recorded at one step."""

    source: str
    step: int
    episodes: int
    trajectories: dict[str, int]  # by outcome
    own_plays: dict[str, int]  # by outcome; only these give the policy's rates
    episodes_with: dict[str, int]  # at least one trajectory of that outcome
    score_sum: float  # of the own plays that have a score
    scores: int


@dataclass(frozen=True)
class Selection:
    """The episodes chosen for the viewer, and what they were chosen from."""

    keys: list[Key]  # any first part of them is a sample of its own
    matching: int
    totals: list[Totals]  # not filtered by `success`: a page of failures gives the true rate too
    scope: dict[str, Sequence[str | int]]  # the values given for source, step, episode and seed
    success: bool | None
    game: bool
    measure: str | None  # if the task is judged by another than success

    @property
    def reports_success(self) -> bool:
        """False where only scores tell plays apart, so that none is to be called a failure."""
        return self.measure is None or SUCCESS in self.outcomes

    @property
    def mean_score(self) -> str:
        """The own plays' mean of `measure`, as in "f1 0.431"; empty if there is none."""
        count = sum(row["scores"] for row in self.totals)
        total = sum(row["score_sum"] for row in self.totals)
        return measure_text(self.measure, total / count) if self.measure and count else ""

    @property
    def outcomes(self) -> Counter[str]:
        """The trajectories of all the totals, by outcome."""
        return sum((Counter(row["trajectories"]) for row in self.totals), Counter())

    @property
    def own_outcomes(self) -> Counter[str]:
        """The policy's own plays of all the totals, by outcome."""
        return sum((Counter(row["own_plays"]) for row in self.totals), Counter())


def select(
    run: RunRecords,
    source: str | None,
    limit: int,
    *,
    step: Numbers = None,
    episode: Numbers = None,
    seed: Numbers = None,
    success: bool | None = None,
) -> Selection:
    """Takes from every source in turn. The filters are those of `Run.outcomes`."""
    if limit < 1:
        raise InputError(f"limit must be 1 or more, not {limit}.")
    if success not in (None, True, False):
        raise InputError(f"success must be True, False or None, not {success!r}.")
    given = {"step": step, "episode": episode, "seed": seed}
    numbers = {name: whole_numbers(name, values) for name, values in given.items()}
    game, measure = run.is_game, run.measure
    has_scores = False
    queues, totals, matching = [], [], 0
    for name in run.sources if source is None else [source]:
        kept = {}
        trajectories, own_plays = _read_ends(run, name, numbers, game, measure)
        for number, ends in trajectories.items():
            totals.append(_totals(name, number, ends, own_plays.get(number, [])))
            has_scores = has_scores or any(end.score not in (None, end.success) for end in ends)
            if wanted := [end for end in ends if success in (None, end.success)]:
                kept[number] = wanted
                matching += len({end.episode for end in wanted})
        queues.append([Key(name, *place) for place in islice(sample_order(kept), limit)])
    scope: dict[str, Sequence[str | int]] = {} if source is None else {"source": [source]}
    scope |= {name: values for name, values in numbers.items() if values is not None}
    keys = list(islice(in_turn(queues), limit))
    success = None if success is None else bool(success)
    return Selection(
        keys, matching, totals, scope, success, game, measure if has_scores and not game else None
    )


def _read_ends(
    run: RunRecords, source: str, numbers: Mapping[str, list[int] | None], game: bool, measure: str
) -> tuple[EndsByStep, EndsByStep]:
    """Returns the ends of the trajectories, and those of the policy's own plays."""
    columns = ["step", "episode", "seed", "success", "ending", "payoffs", "measures", "last", "own_last"]
    wanted = {"episode": numbers["episode"], "seed": numbers["seed"]}
    algorithm = run.config.algorithm
    picks_best = algorithm.name == "at_grpo" and algorithm.branch == "best"
    is_best_of_k = source == "train" and picks_best and not game
    trajectories: EndsByStep = {}
    own_plays: EndsByStep = {}
    table = read_rows(run.files(source, numbers["step"]).values(), columns, wanted)
    for row in table.filter(ds.field("last") | ds.field("own_last")).to_pylist():
        outcome = outcome_of(row["success"], row["ending"], row["payoffs"], game)
        score = None if outcome == UNSCORED else score_in(row["measures"], measure)
        end = End(row["episode"], row["seed"], row["success"], outcome, row["ending"], score)
        if row["last"]:
            trajectories.setdefault(row["step"], []).append(end)
        # Release 0.2.0 has no `own_last`. Its trajectories are own plays, unless they were picked.
        if row["own_last"] or (row["own_last"] is None and not is_best_of_k):
            own_plays.setdefault(row["step"], []).append(end)
    return trajectories, own_plays


def _totals(source: str, step: int, ends: Sequence[End], own_ends: Sequence[End]) -> Totals:
    episode_outcomes = sorted({(end.outcome, end.episode) for end in ends})
    scores = [end.score for end in own_ends if end.score is not None]
    return Totals(
        source=source,
        step=step,
        episodes=len({end.episode for end in ends}),
        trajectories=Counter(end.outcome for end in ends),
        own_plays=Counter(end.outcome for end in own_ends),
        episodes_with=Counter(outcome for outcome, _ in episode_outcomes),
        score_sum=sum(scores),
        scores=len(scores),
    )
