"""The errors that the command line reports as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

from marl_llm.masking import MaskedError


class InputError(MaskedError, ValueError):
    """Something that the user supplied is wrong. The message names it and the fix."""


class NotOnThisMachine(InputError):
    """The configuration needs a library or a device that is not here. A dry run goes on without it."""


class TrainingError(MaskedError, RuntimeError):
    """A run cannot go on, though its input was valid."""


class ScoringError(MaskedError, RuntimeError):
    """A grader broke, so a reply has no reward. The play is then left out, and is no failure."""


def suggest(word: object, known: Iterable[str]) -> str:
    """Returns a sentence for an error message, which points from an unknown name to the known ones.

    Args:
        word: the unknown name.
        known: the valid names. The closest is suggested, or all are listed if none is close.
    """
    names = sorted(known)
    if close := get_close_matches(str(word).lower(), names, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
