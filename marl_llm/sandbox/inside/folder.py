"""A job's folder: what it may hold, reading files back from it, and removing it.

The job chose all that is in there, so nothing here follows a link or opens a special file.
"""

import os
import stat

DEVICES = ["/dev/null", "/dev/zero", "/dev/urandom"]  # all else that a job may write to
MOST_FILES = 1024


def read_back(name: str, most_bytes: int) -> bytes | None:
    """Returns up to `most_bytes` of a regular, readable file in the current folder, or None."""
    try:
        if not stat.S_ISREG(os.lstat(name).st_mode):
            return None
        # With the sandbox off, a process may be left that swaps the file.
        with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            return file.read(min(status.st_size, most_bytes)) if stat.S_ISREG(status.st_mode) else None
    except OSError:
        return None


def remove(top: str) -> None:
    """Removes a folder of any depth and with any modes. `shutil.rmtree` fails on both."""
    left, moved = [top], 0
    while left:
        folder = left.pop()
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                os.chmod(entry.path, stat.S_IRWXU)
                moved += 1
                left.append(f"{top}/{os.getpid()}-{moved}")  # so that no path grows too long
                os.rename(entry.path, left[-1])
            else:
                os.unlink(entry.path)
        if folder != top:
            os.rmdir(folder)
    os.rmdir(top)
