"""Terminal output: results on standard output, all else on standard error, and no markup in either."""

import contextlib
import logging
import sys
import unicodedata
from typing import IO, Any, cast

from rich.console import Console


class _Stderr:
    """Standard error, which drops what it cannot write: a closed pipe or a full log file ends no run."""

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._stream().write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream().flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream(), name)

    def _stream(self) -> IO[str]:
        # While a progress bar shows, Rich puts a proxy there that prints through this console.
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)


out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(file=cast(IO[str], _Stderr()), markup=False, highlight=False, emoji=False, soft_wrap=True)
_BIDI_CONTROLS = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str) -> str:
    """Spells out control characters, which could otherwise move the cursor or recolour the screen."""
    return "".join(
        ascii(char)[1:-1]
        if char in _BIDI_CONTROLS or (unicodedata.category(char) in ("Cc", "Cs") and char not in "\n\t")
        else char
        for char in text
    )


class LogHandler(logging.Handler):
    """Prints log records to standard error, with warnings in yellow."""

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        message = printable(record.getMessage())
        err.print(f"Warning: {message}" if warning else message, style="yellow" if warning else None)
