"""Seeds derived from what a random stream is for, so that the order of calls does not matter."""

from hashlib import blake2b


def derive_seed(*key: object) -> int:
    """Returns a 63-bit seed that depends only on `key`, and is equal in every process.

    Args:
        *key: numbers, strings and tuples of them.
    """
    return int.from_bytes(blake2b(repr(key).encode(), digest_size=8).digest(), "big") >> 1


def with_digest(short: str, name: str) -> str:
    """Returns `short`, a lossy form of `name`, with a digest of `name` that makes it unique."""
    return f"{short[:50]}-{derive_seed(name) % 2**32:08x}"
