"""Checks the files that a caller gives to a program, and the names of those that it wants back."""

import re
from collections.abc import Iterable, Mapping

from marl_llm.errors import InputError
from marl_llm.sandbox.limits import MB, Limits

MOST_NAMES = 256  # each way, of the 1,024 files that a program may have
_NAME = re.compile(r"\w[\w .+-]{0,99}", re.ASCII)


def checked_files(files: object, limits: Limits) -> dict[str, bytes]:
    """Returns the files by name. Raises InputError if one is malformed, or all pass `limits.disk_mb`."""
    if not isinstance(files, Mapping):
        raise InputError(f"'files' must map names to bytes, not be a {type(files).__name__}.")
    for name in checked_names(files, "files"):
        if not isinstance(files[name], bytes | bytearray):
            raise InputError(f"'files': '{name}' must hold bytes, not a {type(files[name]).__name__}.")
    if (size := sum(map(len, files.values()))) > limits.disk_mb * MB:
        raise InputError(
            f"'files' hold {size:,} bytes, and the limit 'disk_mb' allows {limits.disk_mb * MB:,}. "
            "Raise it, or give smaller files."
        )
    return {name: bytes(content) for name, content in files.items()}


def checked_names(names: object, argument: str) -> list[str]:
    """Returns the distinct names. Raises InputError, which gives `argument`, unless each is a plain one."""
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise InputError(f"'{argument}' must be a list of file names, not {names!r:.80}.")
    given = list(names)
    for name in given:
        if not (isinstance(name, str) and _NAME.fullmatch(name)) or name == "main.py":
            raise InputError(
                f"'{argument}': {name!r:.120} is not a plain file name. Use up to 100 ASCII letters, digits "
                "and `_ .+-`, begin with a letter, digit or `_`, and leave 'main.py' to the program."
            )
    if len(distinct := list(dict.fromkeys(given))) > MOST_NAMES:
        raise InputError(f"'{argument}' names {len(distinct)} files. The limit is {MOST_NAMES}.")
    return distinct
