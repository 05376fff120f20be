"""Refuses a stored team whose model, problem files or pictures are not those that it was trained with.

Tells the files in `env.args` that an environment only reads from those that it writes, such as a log.

One that is still the same after training steps is only read. A later change to it is then refused.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping

from marl_llm.config.paths import references
from marl_llm.config.privacy import DATA_ARGUMENTS
from marl_llm.config.schema import Config
from marl_llm.errors import WITHHELD, InputError, suggest
from marl_llm.policies.policy import model_of
from marl_llm.runs.folder import Fingerprints, RunFolder
from marl_llm.training.fingerprints import (
    CODE,
    PICTURES,
    PROBLEMS,
    READ,
    config_key,
    file_digests,
    model_digests,
    model_key,
    weight_digests,
)

log = logging.getLogger("marl_llm")
Changes = dict[str, str]  # by a key of the fingerprints, what has changed


def holds_problems(key: str) -> bool:
    """Whether a key of the fingerprints is that of an environment's problems or pictures."""
    is_named_so = any(part in DATA_ARGUMENTS for part in key.split("."))
    return key.startswith("env.") and (is_named_so or key.endswith((PICTURES, PROBLEMS)))


def compare(before: Fingerprints, now: Fingerprints) -> Changes:
    """Returns what differs between two sets of fingerprints. A file that was only moved is the same."""
    changes = {}
    for key, files in before.items():
        if list(files.values()) != list(now.get(key, {}).values()):
            changes[key] = _difference(files, now.get(key, {}))
    # Another release of Python may write the same code otherwise.
    return {key: text for key, text in changes.items() if key.removesuffix(CODE) in changes}


def describe(changes: Changes) -> str:
    return "; ".join(dict.fromkeys(f"{config_key(key)}: {text}" for key, text in changes.items()))


def changed_models(folder: RunFolder, config: Config) -> Changes:
    """Compares the base models that `config` names with those that the team in `folder` was trained on.

    A model that an override chose is not compared, nor one that is not on this machine. So call it once
    models from the Hub are in the cache.
    """
    stored, description = folder.config(), folder.description()
    changes: Changes = {}
    for key, role in {model_key(stored, role): role for role in folder.policies()}.items():
        trained_on, name = model_of(stored, role), model_of(config, role)
        if trained_on not in (name, WITHHELD) or name == WITHHELD:
            continue
        before, now = folder.inputs().get(key), model_digests(name)
        if revision := description.get("revisions", {}).get(name):  # an exported team's
            before = {name: f"revision {revision}"}
        elif weights := description.get("weights", {}).get(key):
            before, now = weights, weight_digests(now)
        if before and now:
            changes |= compare({key: before}, {key: now})
    return changes


def changed_problems(folder: RunFolder, config: Config, with_code: bool) -> Changes:
    """Compares the files of the environment in `config` with those that the run in `folder` began with.

    Files that an override chose are not compared, nor those that are gone: whatever needs them says so.

    Args:
        folder: the run.
        config: its configuration, with any overrides.
        with_code: also compare code and data sets on the Hub, which may import and download.
    """
    stored, named = _named_files(folder.config()), _named_files(config)
    before = {
        key: files
        for key, files in folder.inputs().items()
        if key.startswith(("env.id", "env.args.")) and stored[config_key(key)] == named[config_key(key)]
    }
    if not with_code:
        before = {key: files for key, files in before.items() if _is_input(key) and _any_exists(files)}
    keys = set(map(config_key, before))
    now = file_digests(config, keys.__contains__)
    return compare({key: files for key, files in before.items() if key in now}, now)


def refuse_changes(folder: RunFolder, config: Config, changes: Changes, option: str = "") -> list[str]:
    """Raises InputError for a model or an environment's data among `changes` that `config` does not accept.

    Returns the keys of the other changes, after a warning. A command without overrides names its `option`.
    """
    refused = {
        key: text
        for key, text in changes.items()
        if (_is_input(key) or not key.startswith("env.")) and not is_accepted(config, key)
    }
    if refused:
        on_hub = any("was at revision" in text for text in refused.values())
        restore = "Put them back"
        if on_hub:
            restore = "Give the folder of `hf download NAME --revision REVISION` as the model"
        options = " ".join(f"{option} {key}" for key in dict.fromkeys(map(config_key, refused)))
        raise InputError(
            f"{folder.path} was trained with other files than are here now. {describe(refused)}. "
            f"{restore}, or take what is here with {options if option else acceptance(refused)}."
        )
    if changes:
        log.warning("Going on with files that differ from those in training. %s.", describe(changes))
    return sorted(set(map(config_key, changes)))


def is_accepted(config: Config, key: str) -> bool:
    """Whether `accept_changed` names a key of the fingerprints, or a section that holds it."""
    return any(_is_within(key, accepted) for accepted in config.accept_changed)


def acceptance(keys: Iterable[str]) -> str:
    """Returns the override that accepts the changed files of `keys`."""
    return f"'accept_changed=[{', '.join(dict.fromkeys(map(config_key, keys)))}]'"


def check_accepted(config: Config) -> None:
    """Refuses an entry of `accept_changed` that is no key with a file."""
    keys = list(_named_files(config))
    for accepted in config.accept_changed:
        if not any(_is_within(key, accepted) for key in keys):
            raise InputError(f"accept_changed: '{accepted}' names no file. {suggest(accepted, keys)}")


def _is_input(key: str) -> bool:
    """Whether a key of the fingerprints is that of data that an environment reads."""
    return holds_problems(key) or key.endswith(READ)


def _is_within(key: str, section: str) -> bool:
    return f"{config_key(key)}.".startswith(f"{section}.")


def _named_files(config: Config) -> dict[str, list[str]]:
    names = defaultdict(list)
    for reference in references(config.model_dump()):
        names[reference.key].append(reference.value)
    return names


def _any_exists(files: Mapping[str, str]) -> bool:
    return any(map(os.path.exists, files))


def _difference(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    found = [f"{path} is gone" for path in before if path not in now]
    for path, digest in now.items():
        if path not in before:
            found.append(f"{path} is new")
        elif digest != before[path]:
            on_hub = digest.startswith("revision ")
            found.append(f"{path} was at {before[path]}, now {digest}" if on_hub else f"{path} has changed")
    return ", ".join(found[:5]) + (f" and {len(found) - 5} more" if found[5:] else "")


def with_known_reads(folder: RunFolder, inputs: Fingerprints) -> Fingerprints:
    """Returns `inputs` with only those files marked as read that the run has found to be so."""
    known = folder.inputs()
    return {key: files for key, files in inputs.items() if key in known or not key.endswith(READ)}


def note_reads(folder: RunFolder, config: Config, at_start: Fingerprints) -> None:
    """Marks the files as read that are still as they were `at_start`, and no others."""
    candidates = {key: files for key, files in at_start.items() if key.endswith(READ)}
    if not candidates:
        return
    keys = set(map(config_key, candidates))
    now = file_digests(config, keys.__contains__)
    others = {key: files for key, files in folder.inputs().items() if key not in candidates}
    folder.write_inputs(others | {key: files for key, files in candidates.items() if now.get(key) == files})
