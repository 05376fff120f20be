"""The paths that a sandboxed program may read."""

import functools
import os
import site
import sys


@functools.cache
def packages() -> list[str]:
    """Returns the folders of installed packages."""
    own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []  # from `pip install --user`
    return [path for path in (*own, *site.getsitepackages()) if os.path.isdir(path)]


@functools.cache
def visible() -> list[str]:
    """Returns the paths that a job may read. A whole prefix, such as /usr or a venv, may hold data."""
    system = [f"{top}/{name}" for top in ("", "/usr") for name in ("bin", "lib", "lib64")]
    prefixes = {sys.base_prefix, os.path.realpath(sys.base_prefix)}
    python = [f"{prefix}/{name}" for prefix in prefixes for name in ("lib", sys.platlibdir)]
    paths = {*system, *python, *packages(), "/etc/ld.so.cache", os.path.realpath(sys.executable)}
    found = sorted(filter(os.path.exists, paths))
    return [path for path in found if not any(path.startswith(f"{other}/") for other in found)]
