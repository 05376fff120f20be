"""Keeps training, validation and test problems apart, by seed and by content."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import TypeVar, get_args

from marl_llm.errors import InputError, suggest
from marl_llm.types import Split
from marl_llm.utils.seeding import derive_seed

T = TypeVar("T")
SPLITS: tuple[Split, ...] = get_args(Split)
_SEEDS_PER_SPLIT = 2**29  # three ranges stay below 2**31, which every seeding function takes
_rules: list[str] = []  # the `env.split_by` of each open environment, the newest last


def problem_seed(split: Split, stream: int, index: int) -> int:
    """Returns the seed of a stream's `index`-th problem. Seeds are consecutive: `seed % n` visits all n."""
    first = derive_seed("problems", split, stream) % (_SEEDS_PER_SPLIT // 2)
    return SPLITS.index(split) * _SEEDS_PER_SPLIT + (first + index) % _SEEDS_PER_SPLIT


def check_split(split: object) -> Split:
    for known in SPLITS:
        if split == known:
            return known
    raise InputError(f"Unknown split '{split}'. {suggest(split, SPLITS)}")


@contextlib.contextmanager
def splitting_by(rule: str) -> Iterator[None]:
    """Has the problem files that this process loads meanwhile divided as `env.split_by` says.

    It holds for all threads, since an environment calls `load_problems` itself, wherever it likes.
    """
    _rules.append(rule)
    try:
        yield
    finally:
        _rules.remove(rule)


def split_rule() -> str:
    """Returns the `env.split_by` that holds now."""
    return _rules[-1] if _rules else "question"


def is_earlier_run() -> bool:
    """Whether the open environment is that of a run which release 0.2.0 or 0.1.0 began."""
    return split_rule() == "content"


def split_of(content: str) -> Split:
    """Returns the one split that may hold this problem: a tenth each for validation and test."""
    bucket = derive_seed("split", content) % 10
    return "test" if bucket == 0 else "validation" if bucket == 1 else "train"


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
