"""A job's folder: what it may hold, reading files back from it, and removing it.

The job chose all that is in there, so nothing here follows a link or opens a special file.
"""

import os
import stat

DEVICES = ["/dev/null", "/dev/zero", "/dev/urandom"]  # all else that a job may write to
MOST_FILES = 1024


def remove(top: str) -> None:
    """Removes a folder however deep it is, and whatever its modes. `shutil.rmtree` fails on both."""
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
