"""Helpers for replies: removing an echoed prompt, shortening text, and grading equal replies once."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

from marl_llm import is_cut_off, untimed

T = TypeVar("T")


def after_echo(reply: str, question: str) -> str:
    """Returns what follows the last copy of `question`. Prompts end with it, so an echo leaves nothing."""
    rest = reply.rpartition(question)[2]
    if is_cut_off(reply):  # the graders must still see that
        rest = type(reply)(rest)
        vars(rest).update(vars(reply))
    return rest


def shortened(text: str, most: int) -> str:
    """Returns the last `most` characters of `text`, where its conclusion is."""
    text = text.strip()
    return text if len(text) <= most else "..." + text[-most:]


def memoized(function: Callable[..., T]) -> Callable[..., T]:
    """Caches recent results across threads. Equal calls that arrive together wait for the first."""
    guard = threading.Lock()

    @functools.lru_cache(maxsize=2048)
    def entry(*arguments: Hashable) -> tuple[threading.Lock, list[T]]:
        return threading.Lock(), []

    @functools.wraps(function)
    def remembered(*arguments: Hashable) -> T:
        with guard:
            lock, result = entry(*arguments)
        with untimed():
            lock.acquire()
        try:
            if not result:
                result.append(function(*arguments))
            return result[0]
        finally:
            lock.release()

    return remembered
