"""Records which row of which file an episode's problem came from.

`Problems.pick` reports it and the start of a game records it, so an environment needs no code for it.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from marl_llm.types import Origin

T = TypeVar("T")
_reported: ContextVar[list[Origin]] = ContextVar("origins")


def report_origin(origin: Origin) -> None:
    if origin not in (origins := _reported.get([])):
        origins.append(origin)


def with_origin(start: Callable[[], T]) -> tuple[T, Origin | None]:
    """Calls `start`, and also gives the origin that it reported: None if it picked no row, or several."""
    origins: list[Origin] = []
    token = _reported.set(origins)
    try:
        return start(), (origins.pop() if len(origins) == 1 else None)
    finally:
        _reported.reset(token)
