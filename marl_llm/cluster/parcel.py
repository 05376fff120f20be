"""A run's settings with the local files that they name, for nodes that share no file system with us."""

import importlib.util
import os
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Any

from marl_llm.config import flatten, load_config
from marl_llm.errors import InputError
from marl_llm.importing import code_file
from marl_llm.policies import Policy
from marl_llm.settings import DATA_ARGUMENTS, Config

LIMIT = 2**30
_CODE_KEYS = ("id", "team", "grader", "tools", "advantage", "loss")  # at any depth


@dataclass(frozen=True)
class Parcel:
    config: Config
    policies: Mapping[str, Policy]
    named: Mapping[str, Path]  # the text of a path in the settings, and what it meant where we started
    files: Mapping[Path, bytes]
    import_roots: tuple[Path, ...]

    @classmethod
    def pack(cls, config: Config, policies: Mapping[str, Policy]) -> "Parcel":
        named = {text: Path(text).absolute() for text in _data_paths([config.env.args, config.env.levels])}
        named |= {str(p.start): p.start.absolute() for p in policies.values() if p.start}
        files = {file for path in named.values() for file in (path, *path.rglob("*")) if file.is_file()}
        roots = []
        for key, source in _code_sources(config):
            if source.endswith(".py"):
                named[source] = Path(source).absolute()
                files.update(_with_neighbours(named[source].parent))
            elif root := _import_root(key, source):
                roots.append(root)
                files.update(_with_neighbours(root), (root / source.split(".")[0]).rglob("*.py"))
        if sum(file.stat().st_size for file in files) > LIMIT:
            largest = max(files, key=lambda file: file.stat().st_size)
            raise InputError(
                f"ray: the files that the workers need pass {LIMIT >> 20} MB; the largest is {largest}. "
                "Use fewer problems, or a data set on the Hub."
            )
        return cls(config, policies, named, {file: file.read_bytes() for file in files}, tuple(roots))

    def unpack(self) -> tuple[Config, dict[str, Policy], tempfile.TemporaryDirectory[str]]:
        """Files that this node has as well are used where they are, with whatever lies beside them."""
        scratch = tempfile.TemporaryDirectory(prefix="marl-llm-")
        shared = all(file.is_file() and file.read_bytes() == content for file, content in self.files.items())

        def here(path: Path) -> Path:
            return path if shared else Path(scratch.name, *path.parts[1:])

        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: moved(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(moved, value))
            if not isinstance(value, str):
                return value
            source, colon, name = (value, "", "") if value in self.named else value.rpartition(":")
            return f"{here(self.named[source])}{colon}{name}" if source in self.named else value

        for file, content in ({} if shared else self.files).items():
            here(file).parent.mkdir(parents=True, exist_ok=True)
            here(file).write_bytes(content)
        sys.path += [str(here(root)) for root in self.import_roots]
        values = self.config.model_dump()
        values |= {section: moved(values[section]) for section in ("env", "algorithm")}
        policies = {
            role: replace(policy, start=policy.start and here(self.named[str(policy.start)]))
            for role, policy in self.policies.items()
        }
        return load_config(values), policies, scratch


def _data_paths(value: Any, certain: bool = False) -> Iterator[str]:
    """Any argument that looks like a file and is one; under `problems`, folders too."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _data_paths(item, certain or key in DATA_ARGUMENTS)
    elif isinstance(value, list):
        for item in value:
            yield from _data_paths(item, certain)
    elif isinstance(value, str) and value:
        try:
            path = Path(value)
            found = path.exists() if certain else path.is_file() and bool(path.suffix or "/" in value)
        except (OSError, ValueError):  # a prompt, say
            return
        if found:
            yield value


def _code_sources(config: Config) -> Iterator[tuple[str, str]]:
    """Under `_CODE_KEYS`, and any other argument of the environment that names a function in a file."""
    for key, value in flatten(config.model_dump(include={"env", "algorithm"})).items():
        for text in value if isinstance(value, list) else [value]:
            if (
                isinstance(text, str)
                and ":" in text
                and (key.rpartition(".")[2] in _CODE_KEYS or os.path.isfile(code_file(text)))
            ):
                yield key, text.rpartition(":")[0]


def _import_root(key: str, module: str) -> Path | None:
    """The folder that a module is imported from; None for an installed one, which every node must have."""
    if module == "__main__":
        raise InputError(f"{key}: Ray's workers cannot import __main__. Move that code to a file of its own.")
    top = module.split(".")[0]
    spec = importlib.util.find_spec(top)
    if spec is None or top in packages_distributions():
        return None
    root = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""]))).absolute().parent
    installed = [*site.getsitepackages(), sysconfig.get_path("stdlib")]
    return None if any(root.is_relative_to(folder) for folder in installed) else root


def _with_neighbours(folder: Path) -> Iterator[Path]:
    """The modules and packages that a file in `folder` can import."""
    yield from (file for file in folder.glob("*.py") if file.is_file())
    for package in folder.glob("*/__init__.py"):
        if not package.parent.name.startswith("marl_llm"):
            yield from (file for file in package.parent.rglob("*.py") if file.is_file())
