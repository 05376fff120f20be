"""Reads a file as text, whatever its compression, encoding and line endings.

The errors and warnings that all readers of problem files share are here too.
"""

import gzip
import json
import logging
import zlib
from functools import cache
from pathlib import Path

from marl_llm.env.splits import is_earlier_run
from marl_llm.errors import InputError

MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
log = logging.getLogger("marl_llm")


class FileError(ValueError):
    """A fault for which the `parse` of `load_problems` refuses the whole file, and not one row."""


class LineError(ValueError):
    """An error in one line, for the `read` of `load_text_problems`, which adds the file's name.

    Args:
        line: the line's number, from 1.
        message: what is wrong with it.
    """

    def __init__(self, line: int, message: str) -> None:
        super().__init__(f"line {line}: {message}")


@cache
def warn_once(message: str, version: object = ()) -> None:
    """Logs a warning once for each `version`, since each fork may load the problems again."""
    log.warning("%s", message)


def too_large(source: object, max_bytes: int) -> InputError:
    return InputError(f"{source} holds more than {max_bytes / 2**20:g} MiB, the limit. Use a part of it.")


def too_many_rows(source: object) -> InputError:
    return InputError(f"{source} has more than {MAX_ROWS:,} rows, the limit. Use a part of it.")


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Returns a file's content, decompressed if it is gzip. Raises InputError past `max_bytes`."""
    try:
        if path.stat().st_size > max_bytes:
            raise too_large(path, max_bytes)
        with path.open("rb") as file:
            zipped = file.peek(2)[:2] == b"\x1f\x8b"
            data = (gzip.GzipFile(fileobj=file) if zipped else file).read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    if len(data) > max_bytes:
        raise too_large(path, max_bytes)
    return data


def decode(data: bytes, path: Path, encoding: str | None) -> str:
    """Returns the text, with line feeds only. Without an `encoding`, the file must be Unicode.

    Other encodings are never guessed: the same bytes are valid in many of them.
    """
    if data.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a workbook or a zip archive. Save it as CSV, or unpack it.")
    advice = (
        f"Save the file as UTF-8, or name its encoding: {{path: {path}, encoding: cp1252}} is right for "
        "Excel on a Western Windows. Cyrillic is cp1251, Greek cp1253, Chinese gbk and Japanese cp932."
    )
    encoding = encoding or _guess_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not valid {encoding}. {advice}") from error
    if "\0" in text or "\x1b$" in text:  # the second begins Japanese or Korean text in ISO 2022
        raise InputError(
            f"{path} is not text in {encoding}: it holds control characters. Remove them if they "
            f"are stray. Otherwise the encoding is another. {advice}"
        )
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined keep their marks; DOS tools end a file with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def tolerated(fault: str) -> bool:
    """Returns whether the run keeps an earlier release's `fault` in reading problems, and warns.

    A run that release 0.2.0 or 0.1.0 began goes on reading its files as that release did. Today's
    reading would refuse some of them, and give others new prompts and new splits.

    Args:
        fault: ends the warning, as in "no prompt shows a row's options".
    """
    if not is_earlier_run():
        return False
    warn_once(f"This run reads its problems as the release that began it did, so {fault}.")
    return True


def _guess_encoding(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, by the first four bytes. Earlier releases had a fallback."""
    encoding = json.detect_encoding(data)
    if is_earlier_run():
        try:
            data.decode(encoding)
        except UnicodeDecodeError:
            tolerated("a file that is not Unicode is taken for Windows-1252")
            return "cp1252"
    return encoding
