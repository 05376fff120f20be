"""Tells problems apart: their splits and digests, and the rows that they came from."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar, get_args

from marl_llm.errors import InputError, suggest
from marl_llm.types import Origin, Split
from marl_llm.utils.seeding import derive_seed

T = TypeVar("T")
SPLITS: tuple[Split, ...] = get_args(Split)
_releases: list[str | None] = []  # the `env.read_as` of each open environment, the newest last
_origins: ContextVar[list[Origin]] = ContextVar("origins")  # of the game that is beginning


def check_split(split: object) -> Split:
    for known in SPLITS:
        if split == known:
            return known
    raise InputError(f"Unknown split '{split}'. {suggest(split, SPLITS)}")


@contextlib.contextmanager
def reading_as(release: str | None) -> Iterator[None]:
    """Within this block, problem files are read and divided as `env.read_as` says.

    It holds for all threads, since an environment may call `load_problems` on any.
    """
    _releases.append(release)
    try:
        yield
    finally:
        # The newest of equal entries, so that an outer block keeps its place.
        del _releases[-1 - _releases[::-1].index(release)]


def is_earlier_run() -> bool:
    """Whether the open environment is that of a run which release 0.2.0 or 0.1.0 began."""
    return bool(_releases and _releases[-1])


def split_of(content: str) -> Split:
    """Returns the one split that may hold this problem: a tenth each for validation and test."""
    bucket = derive_seed("split", content) % 10
    if bucket == 0:
        return "test"
    return "validation" if bucket == 1 else "train"


def state_digest(state: object, prompts: Sequence[str]) -> str | None:
    """Returns a digest of a problem's first state and prompts; None if the state has no text."""
    is_plain_object = type(state).__repr__ is object.__repr__ and hasattr(state, "__dict__")
    try:
        text = repr(vars(state) if is_plain_object else state)
    except Exception:  # a user's `__repr__`, or a number too long to print
        return None
    if " at 0x" in text:  # an address says nothing of the content
        return None
    return f"{derive_seed(text, *prompts):x}"


def generate_problem(
    draw: Callable[[random.Random], T | None],
    seed: int,
    split: Split,
    *,
    advice: str,
    content: Callable[[T], str] = repr,
    attempts: int = 5_000,
) -> T:
    """Draws random problems until one belongs to `split`, so that no problem is in two splits.

    Args:
        draw: makes a problem from a random generator, or returns None for a failed attempt.
        seed: the problem's seed, as `start` gets it.
        split: the split that the problem is for.
        advice: what to change if no problem is found, for the error message.
        content: gives the text that identifies a problem, and so decides its split.
        attempts: the most calls of `draw`.
    """
    rng = random.Random(derive_seed("generate", split, seed))
    for _ in range(attempts):
        problem = draw(rng)
        if problem is not None and split_of(content(problem)) == split:
            return problem
    raise InputError(f"Found no {split} problem in {attempts} attempts. {advice}")


def report_origin(origin: Origin) -> None:
    """Notes the row that `Problems.pick` chose, so that an environment needs no code for it."""
    origins = _origins.get([])
    if origin not in origins:
        origins.append(origin)


def with_origin(start: Callable[[], T]) -> tuple[T, Origin | None]:
    """Returns the result of `start`, and the row that it picked: None if none, or several."""
    origins: list[Origin] = []
    token = _origins.set(origins)
    try:
        result = start()
    finally:
        _origins.reset(token)
    return result, origins[0] if len(origins) == 1 else None
