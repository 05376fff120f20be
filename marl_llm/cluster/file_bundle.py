"""A run's settings with the local files that they name, for nodes with another file system."""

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
from typing import NamedTuple

from marl_llm.config.fields import ON_WORKERS
from marl_llm.config.schema import Config
from marl_llm.config.tagged import Reference, is_users_file, names_a_file, references, with_values
from marl_llm.errors import InputError
from marl_llm.policies.policy import Policy

LIMIT = 2**30
_SCRIPTS = (".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".sh", ".go", ".jl", ".lua", ".php", ".R")


class Unpacked(NamedTuple):
    """A bundle's content with this node's paths, and a folder to clean up later."""

    config: Config
    policies: dict[str, Policy]
    teachers: dict[str, Policy]
    scratch: tempfile.TemporaryDirectory[str]


@dataclass(frozen=True)
class FileBundle:
    """A configuration, its policies and their teachers, with the local files that workers need."""

    config: Config
    policies: Mapping[str, Policy]
    teachers: Mapping[str, Policy]
    named: Mapping[str, Path]  # by a path's text in the settings, what it meant in the driver
    files: Mapping[Path, bytes]
    import_roots: tuple[Path, ...]
    executables: frozenset[Path]

    @classmethod
    def pack(
        cls, config: Config, policies: Mapping[str, Policy], teachers: Mapping[str, Policy]
    ) -> "FileBundle":
        starts = [policy.start for policy in [*policies.values(), *teachers.values()] if policy.start]
        named = {str(start): start.absolute() for start in starts}
        files: set[Path] = set()
        import_roots = []
        for reference in _needed_by_workers(config):
            source = source_of(reference)
            if reference.kind == "command":
                if is_users_file(reference):
                    named[source] = Path(source).absolute()
                    files.update(_beside_script(named[source]))
            elif reference.kind != "code":
                if names_data(reference):
                    named[source] = Path(source).absolute()
            elif os.path.isfile(source):
                named[source] = Path(source).absolute()
                files.update(_with_neighbours(named[source].parent))
            elif root := import_root(reference.key, source):
                import_roots.append(root)
                files.update(_with_neighbours(root), (root / source.split(".")[0]).rglob("*.py"))
        for path in named.values():
            files.update(file for file in (path, *path.rglob("*")) if file.is_file())
        _check_size(files)
        contents = {file: file.read_bytes() for file in files}
        executables = frozenset(file for file in files if os.access(file, os.X_OK))
        return cls(config, policies, teachers, named, contents, tuple(import_roots), executables)

    def unpack(self) -> Unpacked:
        """Writes the files to this node.

        If this node has the same files, they are used in place, with whatever lies beside them.
        """
        scratch = tempfile.TemporaryDirectory(prefix="marl-llm-")
        is_shared = all(
            file.is_file() and file.read_bytes() == content for file, content in self.files.items()
        )

        def here(path: Path) -> Path:
            return path if is_shared else Path(scratch.name, *path.parts[1:])

        def starting_here(policies: Mapping[str, Policy]) -> dict[str, Policy]:
            return {
                role: replace(policy, start=policy.start and here(self.named[str(policy.start)]))
                for role, policy in policies.items()
            }

        if not is_shared:
            for file, content in self.files.items():
                here(file).parent.mkdir(parents=True, exist_ok=True)
                here(file).write_bytes(content)
            for file in self.executables:
                here(file).chmod(0o700)
        sys.path += [str(here(root)) for root in self.import_roots]
        moved = {}
        for reference in _needed_by_workers(self.config):
            source = source_of(reference)
            if source in self.named:
                function = reference.value.removeprefix(source)
                moved[reference.place] = f"{here(self.named[source])}{function}"
        config = with_values(self.config, moved)
        return Unpacked(config, starting_here(self.policies), starting_here(self.teachers), scratch)


def _needed_by_workers(config: Config) -> list[Reference]:
    return [reference for reference in references(config) if reference.setting.has(ON_WORKERS)]


def _check_size(files: set[Path]) -> None:
    sizes = {file: file.stat().st_size for file in files}
    if sum(sizes.values()) > LIMIT:
        largest = max(sizes, key=sizes.__getitem__)
        raise InputError(
            f"ray: the files that the workers need pass {LIMIT >> 20} MB; the largest is {largest}. "
            "Use fewer problems, or a data set on the Hub."
        )


def source_of(reference: Reference) -> str:
    """The path or module that a reference names, without the name of a function."""
    return reference.value.rpartition(":")[0] if reference.kind == "code" else reference.value


def names_data(reference: Reference) -> bool:
    """Whether it names problems, or is another argument that looks like a file and is one."""
    text = reference.value
    return os.path.exists(text) if reference.kind == "data" else names_a_file(text)


def import_root(key: str, module: str) -> Path | None:
    """Returns the folder that a module is imported from, unless every node has it installed."""
    if not module or module.endswith(".py"):  # a built-in's name, or a file that is not there
        return None
    if module == "__main__":
        raise InputError(f"{key}: Ray's workers cannot import __main__. Move that code to a file of its own.")
    top = module.split(".")[0]
    spec = importlib.util.find_spec(top)
    if spec is None or top in packages_distributions():
        return None
    locations = list(spec.submodule_search_locations or [spec.origin or ""])
    root = Path(locations[0]).absolute().parent
    installed = [*site.getsitepackages(), sysconfig.get_path("stdlib")]
    return None if any(root.is_relative_to(folder) for folder in installed) else root


def _beside_script(script: Path) -> Iterator[Path]:
    """The files that a command's `script` may import: those beside it in the same language."""
    if script.suffix == ".py":
        yield from _with_neighbours(script.parent)
    elif script.suffix in _SCRIPTS:
        yield from (file for file in script.parent.glob(f"*{script.suffix}") if file.is_file())


def _with_neighbours(folder: Path) -> Iterator[Path]:
    """The modules and packages that a file in `folder` can import."""
    yield from (file for file in folder.glob("*.py") if file.is_file())
    for package in folder.glob("*/__init__.py"):
        if not package.parent.name.startswith("marl_llm"):
            yield from (file for file in package.parent.rglob("*.py") if file.is_file())
