"""The order in which one source's episodes are offered, when not all of them fit."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple, TypeVar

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


def sample_order(steps: Mapping[int, Sequence[End]]) -> Iterator[Place]:
    """Every episode once, so that a short first part has each outcome, early and late in the run."""
    seen = set()
    for place in _with_repeats(steps):
        if place not in seen:
            seen.add(place)
            yield place


def in_turn(queues: Iterable[Iterable[T]]) -> Iterator[T]:
    """The first of each, then the second of each, and so on."""
    return (each for each in chain.from_iterable(zip_longest(*queues)) if each is not None)


def _with_repeats(steps: Mapping[int, Sequence[End]]) -> Iterator[Place]:
    numbers = _spread(sorted(steps))
    kinds = {step: _by_kind(steps[step]) for step in numbers}

    # Each kind once, even if only one step has it, and each from another step if possible.
    used: set[int] = set()
    for kind in dict.fromkeys(chain.from_iterable(kinds.values())):
        step = min((step for step in numbers if kind in kinds[step]), key=used.__contains__)
        used.add(step)
        yield step, kinds[step][kind][0].episode

    problems = {step: {(end.episode, end.seed) for end in steps[step]} for step in numbers[:2]}
    for start in range(0, len(numbers), _STEPS_AT_ONCE):
        some = numbers[start : start + _STEPS_AT_ONCE]
        yield from in_turn([(step, ends[0].episode) for ends in kinds[step].values()] for step in some)
        for step, end in in_turn([(step, end) for end in in_turn(kinds[step].values())] for step in some):
            yield step, end.episode
            # The same problem at the last and the first step, to compare with.
            yield from ((other, end.episode) for other in problems if end[:2] in problems[other])


def _by_kind(ends: Sequence[End]) -> dict[tuple[str, str], list[End]]:
    """By outcome and ending. Spread over the step, since an evaluation plays its levels one by one."""
    places = {episode: place for place, episode in enumerate(_spread(sorted({end.episode for end in ends})))}
    kinds: dict[tuple[str, str], dict[int, End]] = {}
    for end in sorted(ends, key=lambda end: places[end.episode]):
        kinds.setdefault((end.outcome, end.ending), {})[end.episode] = end
    return {kind: list(own.values()) for kind, own in kinds.items()}


def _spread(items: Sequence[T]) -> list[T]:
    """The last, the first, the middle one, the quarters, and so on."""
    order = list(dict.fromkeys([len(items) - 1, 0] if items else []))
    gaps = deque([(0, len(items) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            order.append(middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]
    return [items[index] for index in order]
