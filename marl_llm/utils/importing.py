"""Imports the user's code that a configuration names, and optional dependencies."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from marl_llm.errors import InputError, NotOnThisMachine, suggest
from marl_llm.utils.seeding import derive_seed


def import_callable(reference: str, key: str) -> Callable[..., Any]:
    """Returns what `module:name` or `path/to/file.py:name` names, or refuses the configuration `key`."""
    source, _, name = reference.rpartition(":")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise InputError(f"{key}: cannot import '{source}': {reason}") from error
    function = getattr(module, name, None)
    if not callable(function):
        names = [known for known, value in vars(module).items() if callable(value)]
        hint = suggest(name, [known for known in names if not known.startswith("_")])
        raise InputError(f"{key}: '{source}' has no function or class '{name}'. {hint}")
    return function


def code_file(text: str) -> str:
    """Returns the file of a reference such as `tools.py:lookup`, or "" for any other text."""
    source, _, name = text.rpartition(":")
    return os.path.expanduser(source) if source.endswith(".py") and name.isidentifier() else ""


def _import_module(name: str) -> ModuleType:
    if "" not in sys.path:
        sys.path.append("")  # unlike `python`, a console script skips the working folder
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    # Named by content too, so that a notebook picks up an edited file.
    source = path.read_bytes()
    name = f"{path.stem}_{derive_seed(str(path), source):x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for its neighbours
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional library. If it is missing, raises InputError with how to install it.

    Args:
        module: the name to import.
        extra: the extra of marl-llm that has it.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        extra = extra.replace("_", "-")  # before version 23.3, pip finds it under no other spelling
        raise NotOnThisMachine(
            f"This needs the extra '{extra}' ({error}). marl-llm is not on PyPI: in a clone, run "
            f"`scripts/setup {extra}`, or from a git URL, "
            f"`pip install 'marl-llm[{extra}] @ git+URL'`."
        ) from error
