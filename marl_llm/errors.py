"""The errors that the command line reports as one message, and the masking of credentials.

Our own messages quote no private setting. Those of a user's code, a library or a server may, so
every text that is logged or raised passes through `masked`. The configuration says what to conceal.
"""

import logging
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches

WITHHELD = "(withheld)"
# Both take linear time, since a message may quote megabytes.
# A password may hold a slash, unlike a port.
_LOGIN = re.compile(r"(?<=://)(?:[^\s/]+|[^\s/:]+:(?!\d+/)\S{0,500})@")
_QUERY = re.compile(r"(?<!\S)([^\s?/]*+/[^\s?]*+\?)[^\s'\")]+(?<![.,:;])")
_concealed: dict[str, str] = {}


def conceal(secrets: Mapping[str, str]) -> None:
    """From now on, this process replaces each of `secrets` by the name that it maps to."""
    _concealed.update(secrets)


def masked(text: str) -> str:
    """Returns `text` without the concealed values, and without any URL's login and query."""
    # The longest goes first, since one secret may hold another.
    for secret in sorted(_concealed, key=len, reverse=True):
        text = text.replace(secret, f"<{_concealed[secret]}>")
    text = _LOGIN.sub("", text)
    return _QUERY.sub(r"\1...", text)


class MaskedError(Exception):
    """An exception whose message is `masked`."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(masked(arg) if isinstance(arg, str) else arg for arg in args))


def _mask_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    safe = masked(message)
    if safe != message:
        record.msg, record.args = safe, ()
    return True


logging.getLogger("marl_llm").addFilter(_mask_record)


class InputError(MaskedError, ValueError):
    """Something that the user supplied is wrong. The message names it and the fix."""


class NotOnThisMachine(InputError):
    """The configuration needs a library, a device or a server that is not here. A dry run goes on."""


class TrainingError(MaskedError, RuntimeError):
    """A run cannot go on, though its input was valid."""


class ScoringError(MaskedError, RuntimeError):
    """A grader broke, so a reply has no reward. The play is then left out, and is no failure."""


def suggest(word: object, known: Iterable[str]) -> str:
    """Returns a sentence that offers the closest `known` name for `word`, or else lists them all."""
    names = sorted(known)
    if close := get_close_matches(str(word).lower(), names, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
