"""Writing files: atomically, and what a failed write does to a run."""

import contextlib
import errno
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from marl_llm.errors import TrainingError

log = logging.getLogger("marl_llm")
PARTIAL = ".partial"
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns any OSError in the block into a TrainingError that names `path`."""
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact; "
            "mend the cause, then go on with --resume."
        ) from error


@contextlib.contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    """Reports a full disk in the block as `writing` does, and lets any other OSError pass.

    It suits a long block, where an OSError may have nothing to do with a write of ours.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise
        with writing(error.filename or path):
            raise


class Harmless:
    """Turns the errors of writing the log or plot `name` into one warning, but for `fatal` kinds."""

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


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which replaces `path` once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            sync(partial)
            partial.replace(path)
            with contextlib.suppress(OSError):  # not every file system can
                sync(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Waits until a file, or the names in a folder, would outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)
