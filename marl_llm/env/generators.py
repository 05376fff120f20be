"""Gives each instance of an environment its own state of Python's and NumPy's global generators."""

import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


class GlobalGenerators:
    """One instance's state of the global generators. Only one thread at a time may call `using`."""

    def __init__(self) -> None:
        self._state: Any = None

    def using(self, function: Callable[..., T], *args: Any) -> T:
        """Calls `function` with this state in the global generators, and then gives them their own back."""
        outer = _state()
        _restore(self._state) if self._state else seed_globals(None)
        try:
            return function(*args)
        finally:
            self._state = _state()
            _restore(outer)


def seed_globals(seed: int | None) -> None:
    """Seeds both global generators."""
    random.seed(seed)
    np.random.seed(seed and seed % 2**32)


def fingerprint() -> object:
    """Returns a value that changes whenever either global generator is used."""
    own, (_, key, *rest) = _state()
    return own, key.tobytes(), rest


def _state() -> Any:
    return random.getstate(), np.random.get_state()


def _restore(state: Any) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
