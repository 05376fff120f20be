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

from marl_llm.config.paths import Reference, references
from marl_llm.config.schema import Config
from marl_llm.env.registry import code_reference
from marl_llm.env.splits import SPLITS
from marl_llm.errors import InputError
from marl_llm.policies.policy import Policy
from marl_llm.problems import Row, decode_cell, hub, load_problems
from marl_llm.problems.images import image_sources
from marl_llm.problems.text import MAX_BYTES
from marl_llm.runs.folder import Fingerprints, RunFolder, files_in

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def code_digest(source: bytes, name: str) -> str:
    """Returns a digest of the statements in `source` that define `name` and whatever it uses.

    Comments, docstrings, layout and the rest of the file make no difference. So a script that holds both an
    environment and the call that trains it may change that call.
    """
    module = ast.parse(source)
    _drop_docstrings(module)
    statements = list(_top_level(module.body))
    imported = {bound for statement in statements if _is_import(statement) for bound in _bound(statement)}
    changes = {statement: _bound(statement) | (_altered(statement) - imported) for statement in statements}
    needed = {name.partition(".")[0], "*"}
    used: set[ast.stmt] = set()
    while found := [one for one in statements if one not in used and changes[one] & needed]:
        used.update(found)
        needed.update(node.id for one in found for node in ast.walk(one) if isinstance(node, ast.Name))
    text = "\n".join(ast.unparse(statement) for statement in statements if statement in used)
    return hashlib.sha256(text.encode()).hexdigest()


def _drop_docstrings(module: ast.Module) -> None:
    for node in ast.walk(module):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            del node.body[0]


def _top_level(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields a module's statements, with those under `if __name__`, and an import for each imported name."""
    for statement in body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test).startswith("__name__ =="):
            yield from _top_level([*statement.body, *statement.orelse])
        elif isinstance(statement, ast.Import):
            yield from (ast.Import([alias]) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield from (ast.ImportFrom(statement.module, [one], statement.level) for one in statement.names)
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
    """The names whose value `statement` may change in place, as `WORDS.append(...)` and `@tool.add` do."""
    parts = statement.decorator_list if isinstance(statement, _DEFINITIONS) else [statement]
    return {
        node.value.id
        for part in parts
        for node in ast.walk(part)
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.value, ast.Name)
    }


_PICTURE = re.compile(r"\.(png|jpe?g|gif|bmp|webp|tiff?)\b", re.IGNORECASE)
_TABLE = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|parquet)(\.gz)?", re.IGNORECASE)
_PROBLEM_FIELDS = ("question", "problem", "answer", "solution")


def is_picture(name: str) -> bool:
    return bool(_PICTURE.fullmatch(os.path.splitext(name.strip())[1]))


def may_name_pictures(name: str) -> bool:
    """A quick look at a file's bytes, which spares most problem files a second reading as rows."""
    if name.lower().endswith((".gz", ".parquet")) or not _is_table(name):
        return _is_table(name)
    text = Path(name).read_bytes().replace(b"\0", b"").lower()  # UTF-16 has a zero in each ASCII character
    return bool(re.search(_PICTURE.pattern.encode(), text))


def table_rows(reference: Reference) -> list[Row]:
    """Returns the rows of the file that `reference` names. Empty if it is no table that we can read."""
    if not _is_table(reference.value):
        return []
    has_options = reference.kind == "data" and reference.slot == "path"
    try:
        # A constant content saves the work of splitting.
        rows = load_problems(reference.holder if has_options else reference.value, content=_same)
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
            for folder in (row.folder, Path.cwd()):  # a program opens a path from the working folder
                with contextlib.suppress(ValueError):  # it is not there
                    paths.update(source for source in image_sources(name, folder) if isinstance(source, Path))
                    break
    return sorted(paths)


def _is_table(name: str) -> bool:
    """Whether `name` is a file that the reader of problems would take."""
    is_readable = os.path.isfile(name) and os.access(name, os.R_OK)
    return bool(_TABLE.fullmatch(name)) and is_readable and os.path.getsize(name) <= MAX_BYTES


def _same(row: Row) -> str:
    return ""


def _picture_names(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if not _PICTURE.search(value):
            return
        value = decode_cell(value)
    if isinstance(value, str) and is_picture(value):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _picture_names(item)


WHOLE_BYTES = 64 * 2**20  # a larger file is sampled, unless it holds problems
_SAMPLES, _SAMPLE_BYTES = 512, 4096
_WEIGHT_FILE = re.compile(r".*\.safetensors|pytorch_model.*\.bin")
_MODEL_FILE = re.compile(
    r"(generation_)?config\.json|(tokenizer|vocab|merges|special_tokens|added_tokens|chat_template).*"
    rf"|.*\.(model|index\.json)|{_WEIGHT_FILE.pattern}"
)

# A key with one of these endings has further digests for the configuration key before it.
CODE = " (code)"  # of what the named function or class does
PICTURES = " (pictures)"  # of those that the key, or the rows of its file, name
PROBLEMS = " (problems)"  # of a file that holds problems, though its key does not say so
READ = " (read)"  # of another file of the environment, unless it writes to it; see `read_files.py`


def fingerprints(config: Config, policies: Mapping[str, Policy]) -> Fingerprints:
    """Returns, by configuration key, the digest of each file that the key names.

    Call it once the environment is open and the models' configurations are loaded.
    """
    found: Fingerprints = {}
    for role, policy in policies.items():
        own = config.roles.get(role)
        key = model_key(config, role)
        if policy.spare and policy.model != config.model.name:
            key = f"recipes.self_play.model.{policy.model}"
        if key not in found:
            found[key] = model_digests(policy.model)
        if policy.start:
            key = f"roles.{role}.start_from" if own and own.start_from else "train.start_from"
            key = "recipes.self_play.others" if policy.spare else key
            found[key] = found.get(key, {}) | _files(policy.start / name for name in files_in(policy.start))
    found |= file_digests(config, lambda key: not key.startswith(("eval.", "trackers.")))
    return {key: files for key, files in found.items() if files}


def file_digests(config: Config, is_wanted: Callable[[str], bool]) -> Fingerprints:
    """Returns the part of `fingerprints` that is no model or adapter, for the keys that are wanted."""
    found: Fingerprints = {}
    for reference in references(config.model_dump()):
        if reference.kind != "model" and is_wanted(reference.key):
            for ending, files in _digests(reference).items():
                found.setdefault(reference.key + ending, {}).update(files)
    return {key: files for key, files in found.items() if files}


def config_key(key: str) -> str:
    """Returns the configuration key that a key of `fingerprints` belongs to."""
    return key.removesuffix(CODE).removesuffix(PICTURES).removesuffix(PROBLEMS).removesuffix(READ)


def model_key(config: Config, role: str) -> str:
    """Returns the configuration key that names the base model of `role`."""
    own = config.roles.get(role)
    return f"roles.{role}.model" if own and own.model else "model.name"


def revisions(inputs: Fingerprints) -> dict[str, str]:
    """Returns the revision of each base model in `inputs` that came from the Hub, by name."""
    return {
        name: digest.removeprefix("revision ")
        for files in inputs.values()
        for name, digest in files.items()
        if digest.startswith("revision ") and not os.path.isabs(name)
    }


def weight_digests(files: Mapping[str, str]) -> dict[str, str]:
    """Returns those of a model's digests that are of its weights, by file name, without any folder."""
    names = {Path(path).name: digest for path, digest in files.items()}
    return {name: digest for name, digest in names.items() if _WEIGHT_FILE.fullmatch(name)}


def _digests(reference: Reference) -> Fingerprints:
    """By the ending of the key."""
    if reference.kind == "code":
        return _code(reference.key, reference.value)
    files = _contents(reference)
    if not reference.key.startswith(("env.", "eval.")):
        return {"": files}
    if is_picture(reference.value):
        return {"": files, PICTURES: files}
    if reference.kind == "data" and not may_name_pictures(reference.value):
        return {"": files}
    rows = table_rows(reference)
    digests = {"": files, PICTURES: _files(pictures_in(rows))}
    if reference.kind == "text":
        digests[PROBLEMS if has_problems(rows) else READ] = files
    return digests


def _contents(reference: Reference) -> dict[str, str]:
    key = reference.key
    path = Path(reference.value)
    if reference.kind == "data" and key.startswith(("env.", "eval.")):
        return _problems(reference.value)
    of_a_run = {"supervised.source": "rollouts/step-*", "recipes.sparse.mask": "adapters/*/*.safetensors"}
    return _files(sorted(path.glob(of_a_run[key])) if key in of_a_run and RunFolder(path).exists else [path])


def model_digests(name: str) -> dict[str, str]:
    """Returns the digests of a model's files, or its revision on the Hub. Empty if it is not here."""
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
    path = hub.local_path(name)
    if name.startswith(hub.PREFIX) and not os.path.exists(path):
        digest = hashlib.sha256()
        for part in hub.own_splits(name, ()).values() or [name]:
            for _, row in hub.data_set_rows(part, (), sys.maxsize):
                digest.update(json.dumps(row, default=lambda _: None).encode())
        return {name: digest.hexdigest()}
    return _files(_walk(path) if os.path.isdir(path) else [path], whole=True)


def _walk(folder: Path) -> Iterator[Path]:
    """Yields the files under `folder`, except hidden ones, the datasets library's caches, and runs."""
    for path in sorted(folder.iterdir()):
        if not (path.name.startswith((".", "cache-")) or RunFolder(path).exists):
            yield from _walk(path) if path.is_dir() and not path.is_symlink() else [path]


def _code(key: str, reference: str) -> Fingerprints:
    location = code_reference(reference) if key == "env.id" else reference
    source, _, name = location.rpartition(":")
    is_file = source.endswith(".py")
    if not is_file and source.partition(".")[0] in ("marl_llm", "marl_llm_envs"):
        return {}  # a run outlasts an upgrade
    path = Path(source if is_file else _module_file(source))
    label = name if is_file else reference
    found = {"": {file: f"{label} {digest}" for file, digest in _files([path]).items()}}
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # importing it will say what is wrong
        found[CODE] = {str(path): code_digest(path.read_bytes(), name)}
    return found


def _module_file(module: str) -> str:
    """Empty if there is none. The module may be imported only in the environment's own process."""
    if module in sys.modules:
        return getattr(sys.modules[module], "__file__", None) or ""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):  # text that only looks like `module:name`
        return ""
    return spec.origin if spec and spec.origin else ""


def _files(paths: Iterable[Path], whole: bool = False) -> dict[str, str]:
    found = {}
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(OSError), path.open("rb") as file:  # what cannot be read is not used
            size = os.fstat(file.fileno()).st_size
            sampled = size > WHOLE_BYTES and not whole
            digest = _sample(file, size) if sampled else hashlib.file_digest(file, "sha256")
            found[str(path)] = digest.hexdigest()
    return found


def _sample(file: BinaryIO, size: int) -> Any:
    """Blocks from all over the file, and of a safetensors file also the header and each tensor's start."""
    digest = hashlib.sha256(str(size).encode())
    offsets = [index * (size - _SAMPLE_BYTES) // (_SAMPLES - 1) for index in range(_SAMPLES)]
    length = int.from_bytes(file.read(8), "little")
    if length < WHOLE_BYTES:
        digest.update(header := file.read(length))
        offsets += [8 + length + int(start) for start in re.findall(rb'"data_offsets":\s*\[(\d+)', header)]
    for offset in sorted(offsets):
        file.seek(offset)
        digest.update(file.read(_SAMPLE_BYTES))
    return digest
