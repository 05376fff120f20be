"""Keeps a fault in logging or plotting from ending the work that is being logged."""

import contextlib
import logging
from collections.abc import Iterator

log = logging.getLogger("marl_llm")


class Harmless:
    """Turns the errors of what `name` describes into one warning. Those of `fatal` kinds are raised."""

    def __init__(self, name: str, fatal: tuple[type[Exception], ...] = ()) -> None:
        self._name = name
        self._fatal = fatal
        self._has_warned = False

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Runs a block, and goes on after it whether or not it raised."""
        try:
            yield
        except self._fatal:
            raise
        except Exception as error:
            if not self._has_warned:
                log.warning(
                    "%s failed, and the work goes on. %s: %s", self._name, type(error).__name__, error
                )
            self._has_warned = True
