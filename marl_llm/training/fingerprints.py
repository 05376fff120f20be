"""Digests of the files that a configuration names, so that a resume notices a change."""

import contextlib
import hashlib
import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, BinaryIO

from marl_llm.config.paths import DATA_ARGUMENTS, Reference, references
from marl_llm.config.schema import Config
from marl_llm.env.registry import ENTRY_POINT_GROUP
from marl_llm.policies.policy import Policy
from marl_llm.problems import hub
from marl_llm.runs.folder import Fingerprints, RunFolder, files_in

log = logging.getLogger("marl_llm")
WHOLE_BYTES = 64 * 2**20  # a larger file is sampled, unless it holds problems
_SAMPLES, _SAMPLE_BYTES = 512, 4096
_MODEL_FILE = re.compile(
    r"(generation_)?config\.json|(tokenizer|vocab|merges|special_tokens|added_tokens|chat_template).*"
    r"|.*\.(safetensors|model|index\.json)|pytorch_model.*\.bin"
)


def fingerprints(config: Config, policies: Mapping[str, Policy]) -> Fingerprints:
    """Returns, by configuration key, the digest of each file that the key names.

    Call it once the environment is open and the models' configurations are loaded.
    """
    found: Fingerprints = {}
    for role, policy in policies.items():
        own = config.roles.get(role)
        model_key = f"roles.{role}.model" if own and own.model else "model.name"
        model_key = (
            f"recipes.self_play.model.{policy.model}"
            if policy.spare and policy.model != config.model.name
            else model_key
        )
        if model_key not in found:
            found[model_key] = _model(policy.model)
        if policy.start:
            key = f"roles.{role}.start_from" if own and own.start_from else "train.start_from"
            key = "recipes.self_play.others" if policy.spare else key
            found[key] = found.get(key, {}) | _files(policy.start / name for name in files_in(policy.start))
    for reference in references(config.model_dump()):
        if reference.kind != "model" and not reference.key.startswith(("eval.", "trackers.")):
            found[reference.key] = found.get(reference.key, {}) | _contents(reference)
    return {key: files for key, files in found.items() if files}


def decides_learning(key: str) -> bool:
    """Whether a resume refuses a change in the files of `key`.

    Other files may change: people mend an environment and go on, and it may write to its files.
    """
    return key.startswith(("model.", "roles.", "train.", "supervised.", "recipes.")) or _holds_problems(key)


def revisions(inputs: Fingerprints) -> dict[str, str]:
    """Returns the revision of each base model in `inputs` that came from the Hub, by name."""
    return {
        name: digest.removeprefix("revision ")
        for files in inputs.values()
        for name, digest in files.items()
        if digest.startswith("revision ") and not os.path.isabs(name)
    }


def warn_of_moved_models(folder: RunFolder, models: Iterable[str]) -> None:
    """Warns if one of `models` is at another Hub revision than it was in training.

    Call it once the models are in the cache. Adapters fit only the weights that they were trained on.
    """
    trained_on = folder.description().get("revisions") or revisions(folder.inputs())
    for name in trained_on.keys() & set(models) if isinstance(trained_on, dict) else ():
        if (now := revisions({"": _model(name)}).get(name, trained_on[name])) != trained_on[name]:
            log.warning(
                "'%s' was at revision %s in training, and is at %s now. For the same weights, give the "
                "folder of `hf download NAME --revision REVISION` in its place.",
                *(name, trained_on[name], now),
            )


def _contents(reference: Reference) -> dict[str, str]:
    key = reference.key
    path = Path(reference.value)
    if reference.kind == "code":
        return _code(key, reference.value)
    if reference.kind == "data" and key.startswith("env."):
        return _problems(reference.value)
    of_a_run = {"supervised.source": "rollouts/step-*", "recipes.sparse.mask": "adapters/*/*.safetensors"}
    return _files(sorted(path.glob(of_a_run[key])) if key in of_a_run and RunFolder(path).exists else [path])


def _holds_problems(key: str) -> bool:
    return key.startswith("env.") and any(part in DATA_ARGUMENTS for part in key.split("."))


def _model(name: str) -> dict[str, str]:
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


def _code(key: str, reference: str) -> dict[str, str]:
    registered = entry_points(group=ENTRY_POINT_GROUP, name=reference) if key == "env.id" else ()
    source, _, name = next((entry.value for entry in registered), reference).rpartition(":")
    if not source.endswith(".py"):
        source, name = getattr(sys.modules.get(source), "__file__", None) or "", reference
    return {path: f"{name} {digest}" for path, digest in _files([Path(source)]).items()}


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
