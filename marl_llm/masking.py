"""Keeps credentials out of log records and error messages.

Our own messages quote no private setting. Those of a user's code, a library or a server may, so every text
that is logged or raised passes through `masked`. `config/privacy.py` says which values to conceal.
"""

import logging
import re
from collections.abc import Mapping

WITHHELD = "(withheld)"
# Both take linear time, since a message may quote megabytes. A password may hold a slash, unlike a port.
_LOGIN = re.compile(r"(?<=://)(?:[^\s/]+|[^\s/:]+:(?!\d+/)\S{0,500})@")
_QUERY = re.compile(r"(?<!\S)([^\s?/]*+/[^\s?]*+\?)[^\s'\")]+(?<![.,:;])")
_concealed: dict[str, str] = {}


def conceal(secrets: Mapping[str, str]) -> None:
    """From now on, this process replaces each of `secrets` by the name that it maps to."""
    _concealed.update(secrets)


def masked(text: str) -> str:
    """Returns `text` without the concealed values, and without the login and the query of any URL."""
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
    if (safe := masked(message)) != message:
        record.msg, record.args = safe, ()
    return True


logging.getLogger("marl_llm").addFilter(_mask_record)
