"""Seeds and digests. Each follows from what it is for, so the order of calls does not matter."""

import re
import unicodedata
from hashlib import blake2b
from typing import get_args

from marl_llm.types import Split

_SEEDS_PER_SPLIT = 2**29  # three ranges stay below 2**31, which every seeding function takes
_LOOKALIKES = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2013\u2212",  # curly quotes and dashes
    "''\"\"--",
    "\u00ad\u200b\u2060\ufeff",  # invisible, and removed
)
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[^\W\u3040-\u9fff]+|\S")


def derive_seed(*key: object) -> int:
    """Returns a 63-bit seed that depends only on `key`, and is equal in every process.

    Args:
        *key: numbers, strings and tuples of them.
    """
    return int.from_bytes(blake2b(repr(key).encode(), digest_size=8).digest(), "big") >> 1


def problem_seed(split: Split, stream: int, index: int) -> int:
    """Returns the seed of a stream's `index`-th problem. They are consecutive, for `seed % n`."""
    first = derive_seed("problems", split, stream) % (_SEEDS_PER_SPLIT // 2)
    return get_args(Split).index(split) * _SEEDS_PER_SPLIT + (first + index) % _SEEDS_PER_SPLIT


def normalized(text: str) -> str:
    """Returns the words and signs of `text`, in the form from which its digest is made.

    Case, spacing, Unicode form, the shape of quotes and a final `?` or `.` make no difference.
    """
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)
    return " ".join(_WORD.findall(text.casefold())).rstrip("?.\u3002 ")


def with_digest(short: str, name: str) -> str:
    """Returns `short`, a lossy form of `name`, with a digest of `name` that makes it unique."""
    return f"{short[:50]}-{derive_seed(name) % 2**32:08x}"
