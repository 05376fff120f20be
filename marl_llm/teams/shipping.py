"""Packs a run's environment for an export: its code and prompts, and if asked its problems.

Only the files that the settings name go in, with the local modules that those import.
`runs/team_folder.py` opens the result, with the reader's consent.
"""

import ast
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from marl_llm.cluster.file_bundle import import_root, names_data, source_of
from marl_llm.config.privacy import DATA_ARGUMENTS, is_prose, public_arguments
from marl_llm.config.schema import Config
from marl_llm.config.tagged import Reference, is_users_file, references, with_values
from marl_llm.errors import WITHHELD, InputError
from marl_llm.runs.team_folder import IN_TEAM, SHIPPED_ENV, is_path
from marl_llm.training.fingerprints import files_under, has_problems, pictures_in, table_rows


def shipped_environment(config: Config, with_problems: bool) -> dict[str, bytes]:
    """Returns the files to add to an export, by their names in it."""
    config = with_values(config, {("env", "levels"): {}})
    moved: dict[tuple[Any, ...], tuple[Path, str]] = {}  # by place, a file and the name within it
    files: set[Path] = set()
    withheld = []
    for reference in references(config):
        if reference.place[0] != "env":
            continue
        if script := _script(reference):
            files |= _with_imports(*script)
            moved[reference.place] = script[0], reference.value.removeprefix(source_of(reference))
        elif reference.kind not in ("code", "command") and names_data(reference):
            path, rows = Path(reference.value).absolute(), table_rows(reference)
            if with_problems or not (reference.kind == "data" or has_problems(rows)):
                files.update(files_under(path) if path.is_dir() else [path], pictures_in(rows))
                moved[reference.place] = path, ""
            else:
                withheld.append(reference.place)
    root = Path(os.path.commonpath([file.parent for file in files])) if files else Path()
    contents = {f"{SHIPPED_ENV.parent}/files/{file.relative_to(root)}": file.read_bytes() for file in files}
    code = "\n".join(file.read_text(errors="replace") for file in files if file.suffix == ".py")

    changes: dict[tuple[Any, ...], Any] = dict.fromkeys(withheld, WITHHELD)
    for place, (path, name) in moved.items():
        changes[place] = f"{IN_TEAM}{Path('files', os.path.relpath(path, root))}{name}"
    env = with_values(config, changes).env
    public = public_arguments(config.env.id, config.env.args, config.env.public_args)
    args = {
        name: _published(name, value, public[name], code, with_problems) for name, value in env.args.items()
    }
    settings = {"id": env.id, "args": args}
    return contents | {str(SHIPPED_ENV): yaml.safe_dump(settings, sort_keys=False).encode()}


def _published(name: str, value: Any, public: Any, code: str, with_problems: bool) -> Any:
    """Returns an argument as it is shipped. `public` is what any export would show of it."""
    if name in DATA_ARGUMENTS and not with_problems and value is not None:
        return WITHHELD
    if isinstance(value, Mapping):
        shown = public if isinstance(public, Mapping) else {}
        return {
            key: _published(str(key), item, shown.get(key, WITHHELD), code, with_problems)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        listed = public if isinstance(public, list | tuple) else [WITHHELD] * len(value)
        items = [_published(name, *pair, code, with_problems) for pair in zip(value, listed, strict=True)]
        return WITHHELD if WITHHELD in items else items
    if isinstance(value, str):
        is_in_code = f'"{value}"' in code or f"'{value}'" in code  # and so is published anyway
        if value.startswith(IN_TEAM) or value == WITHHELD or is_in_code or is_prose(name, value):
            return value
        if name == "command" and is_path(value):
            return os.path.basename(value)  # an installed program
    return WITHHELD if is_path(public) else public


def _script(reference: Reference) -> tuple[Path, Path] | None:
    """Returns the user's file of code that `reference` names, and the folder that it imports from."""
    source = source_of(reference)
    is_file = reference.kind == "code" and os.path.isfile(source)
    if is_file or (reference.kind == "command" and is_users_file(reference)):
        return Path(source).absolute(), Path(source).absolute().parent
    if reference.kind != "code":
        return None
    if source == "__main__" or source.endswith(".py"):
        raise InputError(f"{reference.key}: its code, in {source}, is in no file here to export.")
    root = import_root(reference.key, source)
    if root is None:
        return None
    module = root.joinpath(*source.split("."))
    if module.parent != root or module.is_dir():
        advice = "Share that as a package of its own, and export without --with-code."
        raise InputError(f"{reference.key}: '{source}' is part of a package. {advice}")
    return module.with_suffix(".py"), root


def _with_imports(script: Path, root: Path) -> set[Path]:
    """Returns `script` with the modules under `root` that it imports, directly or not."""
    found = {script}
    unread = [script] if script.suffix == ".py" else []
    while unread:
        new = {file for file in _imported_by(unread.pop(), root) if file.is_file()} - found
        found |= new
        unread += new
    return found


def _imported_by(file: Path, root: Path) -> Iterator[Path]:
    """Yields every file that an import statement of `file` may mean."""
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        folder, names = root, []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            folder = file.parents[node.level - 1] if node.level else root
            names = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
        for name in names:
            if name.startswith("marl_llm"):  # a clone may lie beside the file
                continue
            place = folder
            for part in name.split("."):
                place /= part
                yield from (place.with_name(f"{part}.py"), place / "__init__.py")
