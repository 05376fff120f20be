"""Digests of the files that a configuration names. `changed_files.py` compares them."""

import contextlib
import hashlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from marl_llm.config.paths import Reference, references
from marl_llm.config.schema import Config
from marl_llm.env.registry import code_reference
from marl_llm.policies.policy import Policy
from marl_llm.problems import hub
from marl_llm.runs.folder import Fingerprints, RunFolder, files_in
from marl_llm.training.code_digest import code_digest
from marl_llm.training.named_pictures import (
    has_problems,
    is_picture,
    may_name_pictures,
    pictures_in,
    table_rows,
)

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
