"""What several built-in environments share. Here are the small helpers."""

import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar, dataclass_transform

from pydantic import validate_call

from marl_llm import is_cut_off, untimed

T = TypeVar("T")


@dataclass_transform(kw_only_default=True, eq_default=False)
def with_arguments(cls: type[T]) -> type[T]:
    """Turns a class's fields into keyword arguments that pydantic checks.

    Pydantic's own dataclass would reword the errors of loading problems.
    """
    cls = dataclass(kw_only=True, eq=False)(cls)
    cls.__init__ = validate_call(cls.__init__)  # type: ignore[method-assign]
    return cls


def after_echo(reply: str, question: str) -> str:
    """Returns what follows the last copy of `question`, so a repeated prompt leaves nothing."""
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
    """Caches recent results across threads. Equal calls at the same time wait for the first."""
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
