"""Which of a run's episodes to show, and the totals of all that they were chosen from."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypedDict

from marl_llm.errors import InputError
from marl_llm.runs.reading import Numbers, RunRecords, whole_numbers
from marl_llm.runs.rollouts import read_rows
from marl_llm.runs.viewer.outcomes import is_game, outcome_of
from marl_llm.runs.viewer.sampling import End, in_turn, sample_order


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
    episodes_with: dict[str, int]  # at least one trajectory of that outcome


@dataclass(frozen=True)
class Selection:
    """The episodes chosen for the viewer, and what they were chosen from."""

    keys: list[Key]  # any first part of them is a sample of its own
    matching: int
    totals: list[Totals]  # whatever `success` is: a page of failures must still give the true rate
    scope: dict[str, Sequence[str | int]]  # the values given for source, step, episode and seed
    success: bool | None
    game: bool

    @property
    def outcomes(self) -> Counter[str]:
        """The trajectories of all the totals, by outcome."""
        return sum((Counter(row["trajectories"]) for row in self.totals), Counter())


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
    game = is_game(run)
    queues, totals, matching = [], [], 0
    for name in run.sources if source is None else [source]:
        kept = {}
        for number, ends in _read_ends(run, name, numbers, game).items():
            totals.append(_totals(name, number, ends))
            if wanted := [end for end in ends if success in (None, end.success)]:
                kept[number] = wanted
                matching += len({end.episode for end in wanted})
        queues.append(_keys(name, kept))
    scope: dict[str, Sequence[str | int]] = {} if source is None else {"source": [source]}
    scope |= {name: values for name, values in numbers.items() if values is not None}
    keys = list(islice(in_turn(queues), limit))
    return Selection(keys, matching, totals, scope, None if success is None else bool(success), game)


def _read_ends(
    run: RunRecords, source: str, numbers: Mapping[str, list[int] | None], game: bool
) -> dict[int, list[End]]:
    columns = ["step", "episode", "seed", "success", "ending", "payoffs"]
    wanted = {"episode": numbers["episode"], "seed": numbers["seed"], "last": [True]}
    table = read_rows(run.files(source, numbers["step"]).values(), columns, wanted)
    steps: dict[int, list[End]] = {}
    for step, episode, seed, success, ending, payoffs in zip(*table.to_pydict().values(), strict=True):
        outcome = outcome_of(success, ending, payoffs, game)
        steps.setdefault(step, []).append(End(episode, seed, success, outcome, ending))
    return steps


def _totals(source: str, step: int, ends: Sequence[End]) -> Totals:
    return Totals(
        source=source,
        step=step,
        episodes=len({end.episode for end in ends}),
        trajectories=Counter(end.outcome for end in ends),
        episodes_with=Counter(outcome for outcome, _ in sorted({(end.outcome, end.episode) for end in ends})),
    )


def _keys(source: str, steps: Mapping[int, Sequence[End]]) -> Iterator[Key]:
    return (Key(source, *place) for place in sample_order(steps))
