"""Digests of the files that a configuration names. `changed_files.py` compares them."""

import ast
import contextlib
import hashlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from marl_llm.config.fields import setting_at
from marl_llm.config.schema import Config
from marl_llm.config.tagged import Reference, is_users_file, references
from marl_llm.env.registry import code_reference
from marl_llm.env.splits import SPLITS
from marl_llm.errors import InputError
from marl_llm.policies.policy import Policy
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.problems import Row, decode_cell, load_problems, sources
from marl_llm.problems.fields import image_sources
from marl_llm.problems.text import MAX_BYTES
from marl_llm.runs.folder import Fingerprints, RunFolder, files_in

# A key with one of these endings has further digests for the configuration key before it.
CODE = " (code)"  # of what the named function or class does
PICTURES = " (pictures)"  # of those that the key, or the rows of its file, name
PROBLEMS = " (problems)"  # of a file that holds problems, though its key does not say so
READ = " (read)"  # of another file among the arguments, unless the run writes to it

WHOLE_BYTES = 64 * 2**20  # a larger file is sampled, unless it holds problems
_SAMPLES = 512
_SAMPLE_BYTES = 4096
_WEIGHT_FILE = re.compile(r".*\.safetensors|pytorch_model.*\.bin")
_MODEL_FILE = re.compile(
    r"(generation_)?config\.json"
    r"|(tokenizer|vocab|merges|special_tokens|added_tokens|chat_template).*"
    rf"|.*\.(model|index\.json)|{_WEIGHT_FILE.pattern}"
)
_PICTURE = re.compile(r"\.(png|jpe?g|gif|bmp|webp|tiff?)\b", re.IGNORECASE)
_TABLE = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|parquet)(\.gz)?", re.IGNORECASE)
_PROBLEM_FIELDS = ("question", "problem", "answer", "solution")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def fingerprints(config: Config, team_spec: TeamSpec) -> Fingerprints:
    """Returns, by configuration key, the digest of each file that decides what a run learns.

    Call it once the environment is open and the models' configurations are loaded.
    """
    digests: Fingerprints = {}
    for role, policy in team_spec.policies.items():
        base_key, start_key = _weight_keys(config, role, policy)
        if base_key not in digests:
            digests[base_key] = model_digests(policy.model)
        digests.setdefault(start_key, {}).update(_start_digests(policy))
    for role, teacher in team_spec.teachers.items():
        digests[f"roles.{role}.teacher"] = model_digests(teacher.model) | _start_digests(teacher)
    digests |= file_digests(config, lambda key: not setting_at(config, key).may_change)
    return {key: files for key, files in digests.items() if files}


def file_digests(config: Config, is_wanted: Callable[[str], bool]) -> Fingerprints:
    """Returns the digests of the data and code of the keys that are wanted."""
    digests: Fingerprints = {}
    for reference in references(config):
        if reference.kind not in ("model", "start", "teacher") and is_wanted(reference.key):
            for ending, files in _digests_by_ending(reference).items():
                digests.setdefault(reference.key + ending, {}).update(files)
    return {key: files for key, files in digests.items() if files}


def digests_again(config: Config, recorded: Iterable[str]) -> Fingerprints:
    """Returns today's digests for the `recorded` keys of earlier fingerprints."""
    keys = set(map(config_key, recorded))
    return file_digests(config, lambda key: key in keys)


def config_key(key: str) -> str:
    """Returns the configuration key that a key of `fingerprints` belongs to."""
    for ending in (CODE, PICTURES, PROBLEMS, READ):
        key = key.removesuffix(ending)
    return key


def model_key(config: Config, role: str) -> str:
    """Returns the configuration key that names the base model of `role`."""
    has_model = role in config.roles and config.roles[role].model
    return f"roles.{role}.model" if has_model else "model.name"


def revisions(inputs: Fingerprints) -> dict[str, str]:
    """Returns the revision of each base model in `inputs` that came from the Hub, by name."""
    return {
        name: digest.removeprefix("revision ")
        for files in inputs.values()
        for name, digest in files.items()
        if digest.startswith("revision ") and not os.path.isabs(name)
    }


def weight_digests(files: Mapping[str, str]) -> dict[str, str]:
    """Returns the digests of a model's weights, by file name without any folder."""
    names = {Path(path).name: digest for path, digest in files.items()}
    return {name: digest for name, digest in names.items() if _WEIGHT_FILE.fullmatch(name)}


def _weight_keys(config: Config, role: str, policy: Policy) -> tuple[str, str]:
    """Returns the keys of a policy's base model and of its starting adapter."""
    if policy.added_by:
        has_model = policy.model != config.model.name
        base_key = f"{policy.added_by}.model.{policy.model}" if has_model else "model.name"
        return base_key, f"{policy.added_by}.others"
    has_start = role in config.roles and config.roles[role].start_from
    return model_key(config, role), f"roles.{role}.start_from" if has_start else "train.start_from"


def _start_digests(policy: Policy) -> dict[str, str]:
    return _files(policy.start / name for name in files_in(policy.start)) if policy.start else {}


def _digests_by_ending(reference: Reference) -> Fingerprints:
    if reference.kind == "code":
        return _code(reference.key, reference.value)
    if reference.kind == "command" and not is_users_file(reference):
        return {}
    path = Path(reference.value)
    if reference.in_run:
        is_run = RunFolder(path).exists
        return {"": _files(sorted(path.glob(reference.in_run)) if is_run else [path])}
    files = _problems(reference.value) if reference.kind == "data" else _files([path])
    if is_picture(reference.value):
        return {"": files, PICTURES: files}
    if reference.kind == "data" and not may_name_pictures(reference.value):
        return {"": files}
    rows = table_rows(reference)
    digests = {"": files, PICTURES: _files(pictures_in(rows))}
    if reference.kind in ("text", "command"):
        digests[PROBLEMS if has_problems(rows) else READ] = files
    return digests


def model_digests(name: str) -> dict[str, str]:
    """Returns the digests of a model's files or its Hub revision; none if it is not here."""
    from huggingface_hub import try_to_load_from_cache

    folder = Path(name)
    if not folder.is_dir():
        cached = try_to_load_from_cache(name, "config.json")
        if not isinstance(cached, str):
            return {}
        folder = Path(cached).parent
    if folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name):
        return {name: f"revision {folder.name}"}
    return _files(path for path in sorted(folder.iterdir()) if _MODEL_FILE.fullmatch(path.name))


def _problems(name: str) -> dict[str, str]:
    path = sources.local_path(name)
    if name.startswith(sources.PREFIX) and not os.path.exists(path):
        digest = hashlib.sha256()
        for part in sources.own_splits(name, ()).values() or [name]:
            for _, row in sources.data_set_rows(part, (), sys.maxsize):
                digest.update(json.dumps(row, default=lambda _: None).encode())
        return {name: digest.hexdigest()}
    return _files(files_under(path) if os.path.isdir(path) else [path], whole=True)


def files_under(folder: Path) -> Iterator[Path]:
    """Yields the files under `folder`, but no hidden ones, caches of `datasets`, or runs."""
    for path in sorted(folder.iterdir()):
        if not (path.name.startswith((".", "cache-")) or RunFolder(path).exists):
            yield from files_under(path) if path.is_dir() and not path.is_symlink() else [path]


def _code(key: str, reference: str) -> Fingerprints:
    location = code_reference(reference) if key == "env.id" else reference
    source, _, name = location.rpartition(":")
    is_file = source.endswith(".py")
    if not is_file and source.partition(".")[0] in ("marl_llm", "marl_llm_envs"):
        return {}  # a run outlasts an upgrade
    path = Path(source if is_file else _module_file(source))
    label = name if is_file else reference
    digests = {"": {file: f"{label} {digest}" for file, digest in _files([path]).items()}}
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # importing it will name the fault
        digests[CODE] = {str(path): code_digest(path.read_bytes(), name)}
    return digests


def _module_file(module: str) -> str:
    """Returns a module's file, or an empty text, without importing the module."""
    if module in sys.modules:
        return getattr(sys.modules[module], "__file__", None) or ""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):  # text that only looks like `module:name`
        return ""
    return spec.origin if spec and spec.origin else ""


def _files(paths: Iterable[Path], whole: bool = False) -> dict[str, str]:
    """Returns the digest of each file. One that cannot be read is not used, and so left out."""
    digests = {}
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(OSError), path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            sampled = size > WHOLE_BYTES and not whole
            digest = _sample(file, size) if sampled else hashlib.file_digest(file, "sha256")
            digests[str(path)] = digest.hexdigest()
    return digests


def _sample(file: BinaryIO, size: int) -> Any:
    """Hashes blocks from all over a file, and a safetensors header with each tensor's start."""
    digest = hashlib.sha256(str(size).encode())
    offsets = [index * (size - _SAMPLE_BYTES) // (_SAMPLES - 1) for index in range(_SAMPLES)]
    header_length = int.from_bytes(file.read(8), "little")
    if header_length < WHOLE_BYTES:
        header = file.read(header_length)
        digest.update(header)
        tensor_starts = re.findall(rb'"data_offsets":\s*\[(\d+)', header)
        offsets += [8 + header_length + int(start) for start in tensor_starts]
    for offset in sorted(offsets):
        file.seek(offset)
        digest.update(file.read(_SAMPLE_BYTES))
    return digest


# Problems and their pictures


def is_picture(name: str) -> bool:
    return bool(_PICTURE.fullmatch(os.path.splitext(name.strip())[1]))


def may_name_pictures(name: str) -> bool:
    """Looks for a picture's name in a file's bytes, which spares most files a reading as rows."""
    if not _is_table(name):
        return False
    if name.lower().endswith((".gz", ".parquet")):
        return True
    # UTF-16 has a zero in each ASCII character.
    text = Path(name).read_bytes().replace(b"\0", b"").lower()
    return bool(re.search(_PICTURE.pattern.encode(), text))


def table_rows(reference: Reference) -> list[Row]:
    """Returns the rows of the file that `reference` names; none if it is no readable table."""
    if not _is_table(reference.value):
        return []
    try:
        # A constant content saves the work of splitting.
        rows = load_problems(reference.source, content=lambda row: "")
    except InputError:
        return []
    return [row for split in SPLITS for row in rows.split(split)]


def has_problems(rows: Sequence[Row]) -> bool:
    """Whether `rows` are questions, and not, say, a log that the environment writes."""
    return any(name in row for row in rows[:1] for name in _PROBLEM_FIELDS)


def pictures_in(rows: Sequence[Row]) -> list[Path]:
    """Returns the picture files that `rows` name, in order."""
    paths: set[Path] = set()
    for row in rows:
        for name in _picture_names(row):
            for folder in (row.folder, Path.cwd()):  # a program looks in the working folder
                with contextlib.suppress(ValueError):  # it is not there
                    named = image_sources(name, folder)
                    paths.update(source for source in named if isinstance(source, Path))
                    break
    return sorted(paths)


def _is_table(name: str) -> bool:
    is_readable = os.path.isfile(name) and os.access(name, os.R_OK)
    return bool(_TABLE.fullmatch(name)) and is_readable and os.path.getsize(name) <= MAX_BYTES


def _picture_names(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if not _PICTURE.search(value):
            return
        value = decode_cell(value)
    if isinstance(value, str) and is_picture(value):
        yield value
    elif isinstance(value, Mapping):
        yield from _picture_names(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _picture_names(item)


# What a function or a class does


def code_digest(source: bytes, name: str) -> str:
    """Returns a digest of the statements in `source` that define `name` and whatever it uses.

    Comments, docstrings, layout and the rest of the file make no difference. So a script that
    holds both an environment and the call that trains it may change that call.
    """
    module = ast.parse(source)
    _drop_docstrings(module)
    statements = list(_top_level(module.body))
    imported = set().union(*map(_bound, filter(_is_import, statements)))
    changes = {one: _bound(one) | (_altered(one) - imported) for one in statements}
    needed = {name.partition(".")[0], "*"}
    used: set[ast.stmt] = set()
    while True:
        added = [one for one in statements if one not in used and changes[one] & needed]
        if not added:
            break
        used.update(added)
        nodes = (node for statement in added for node in ast.walk(statement))
        needed.update(node.id for node in nodes if isinstance(node, ast.Name))
    text = "\n".join(ast.unparse(statement) for statement in statements if statement in used)
    return hashlib.sha256(text.encode()).hexdigest()


def _drop_docstrings(module: ast.Module) -> None:
    for node in ast.walk(module):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            del node.body[0]


def _top_level(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields a module's statements, also those under `if __name__`, with one import a name."""
    for statement in body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test).startswith("__name__ =="):
            yield from _top_level([*statement.body, *statement.orelse])
        elif isinstance(statement, ast.Import):
            yield from (ast.Import([alias]) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            for alias in statement.names:
                yield ast.ImportFrom(statement.module, [alias], statement.level)
        else:
            yield statement


def _is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)


def _bound(statement: ast.stmt) -> set[str]:
    """The names that `statement` gives a value."""
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, _DEFINITIONS):
            names.add(node.name)
    return names


def _altered(statement: ast.stmt) -> set[str]:
    """The names that `statement` may change in place, as `WORDS.append(x)` and `@tool.add` do."""
    parts = statement.decorator_list if isinstance(statement, _DEFINITIONS) else [statement]
    return {
        node.value.id
        for part in parts
        for node in ast.walk(part)
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.value, ast.Name)
    }
