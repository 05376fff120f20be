"""Refuses a stored run whose models, data or code are not those that it was trained with.

Another file among the arguments may be one that the run writes, such as a log. If it is still the
same after a training step, it counts as only read, and a later change to it is refused.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping

from marl_llm.config.fields import Names, is_within, setting_at
from marl_llm.config.privacy import DATA_ARGUMENTS
from marl_llm.config.schema import Config
from marl_llm.config.tagged import references
from marl_llm.errors import WITHHELD, InputError, suggest
from marl_llm.policies.policy import model_of
from marl_llm.runs.folder import Fingerprints, RunFolder
from marl_llm.training.fingerprints import (
    CODE,
    PICTURES,
    PROBLEMS,
    READ,
    config_key,
    digests_again,
    model_digests,
    model_key,
    weight_digests,
)

log = logging.getLogger("marl_llm")
Changes = dict[str, str]  # by a key of the fingerprints, what has changed


def holds_problems(key: str) -> bool:
    """Whether a key of the fingerprints is that of problems or their pictures."""
    is_named_so = any(part in DATA_ARGUMENTS for part in key.split("."))
    return is_named_so or key.endswith((PICTURES, PROBLEMS))


def changed_data(config: Config, changes: Changes) -> Changes:
    """Returns the changes of weights, chats, problems and pictures, which no resume accepts."""
    data = {}
    for key, text in changes.items():
        kinds = [names.kind for names in setting_at(config, config_key(key)).tags_of(Names)]
        if holds_problems(key) or kinds not in (["code"], ["text"]):
            data[key] = text
    return data


def changed_rules(changes: Changes) -> Changes:
    """Returns the changes of code, and of other files that are only read."""
    return {key: text for key, text in changes.items() if key.endswith((CODE, READ))}


def not_accepted(config: Config, changes: Changes) -> Changes:
    """Returns the changes that `accept_changed` names neither by their key nor by a section."""
    return {
        key: text
        for key, text in changes.items()
        if not any(is_within(config_key(key), accepted) for accepted in config.accept_changed)
    }


def compare(before: Fingerprints, now: Fingerprints) -> Changes:
    """Returns what differs between two sets of fingerprints. A moved file is the same."""
    changes = {}
    for key, files in before.items():
        if list(files.values()) != list(now.get(key, {}).values()):
            changes[key] = _difference(files, now.get(key, {}))
    # Code has changed only if its file has too: another Python may write the same code otherwise.
    return {key: text for key, text in changes.items() if key.removesuffix(CODE) in changes}


def describe(changes: Changes) -> str:
    sentences = (f"{config_key(key)}: {text}" for key, text in changes.items())
    return "; ".join(dict.fromkeys(sentences))


def changed_models(folder: RunFolder, config: Config) -> Changes:
    """Compares the base models of `config` with those that the team in `folder` was trained on.

    A model that an override chose is not compared, nor one that is not on this machine. So call it
    once models from the Hub are in the cache.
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
    """Compares the environment's files with those that the run in `folder` began with.

    Files that an override chose are not compared, nor those that are gone, which their reader names.
    `with_code` adds code and data sets on the Hub, which may import and download.
    """
    stored, named = _named_files(folder.config()), _named_files(config)
    before = {}
    for key, files in folder.inputs().items():
        is_played = key.startswith(("env.id", "env.args."))
        is_overridden = stored[config_key(key)] != named[config_key(key)]
        is_local_data = _is_input(key) and any(map(os.path.exists, files))
        if is_played and not is_overridden and (with_code or is_local_data):
            before[key] = files
    now = digests_again(config, before)
    return compare({key: files for key, files in before.items() if key in now}, now)


def refuse_changes(folder: RunFolder, config: Config, changes: Changes, option: str = "") -> list[str]:
    """Raises InputError for a changed model or changed data that `config` does not accept.

    Returns the keys of the other changes, after a warning. A command that takes no overrides names
    the `option` with which it accepts changes.
    """
    refused = {
        key: text
        for key, text in not_accepted(config, changes).items()
        if _is_input(key) or not key.startswith("env.")  # an environment's code is only warned of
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


def acceptance(keys: Iterable[str]) -> str:
    """Returns the override that accepts the changed files of `keys`."""
    return f"'accept_changed=[{', '.join(dict.fromkeys(map(config_key, keys)))}]'"


def check_accepted(config: Config) -> None:
    """Refuses an entry of `accept_changed` that is no key with a file."""
    keys = list(_named_files(config))
    for accepted in config.accept_changed:
        if not any(is_within(key, accepted) for key in keys):
            raise InputError(f"accept_changed: '{accepted}' names no file. {suggest(accepted, keys)}")


def _is_input(key: str) -> bool:
    """Whether a key of the fingerprints is that of data that an environment reads."""
    return holds_problems(key) or key.endswith(READ)


def _named_files(config: Config) -> dict[str, list[str]]:
    names = defaultdict(list)
    for reference in references(config):
        names[reference.key].append(reference.value)
    return names


def with_known_reads(folder: RunFolder, inputs: Fingerprints) -> Fingerprints:
    """Returns `inputs` with only those files marked as read that the run has found to be so."""
    known = folder.inputs()
    return {key: files for key, files in inputs.items() if key in known or not key.endswith(READ)}


def note_reads(folder: RunFolder, config: Config, at_start: Fingerprints) -> None:
    """Marks the files as read that are still as they were `at_start`, and no others."""
    candidates = {key: files for key, files in at_start.items() if key.endswith(READ)}
    if not candidates:
        return
    now = digests_again(config, candidates)
    others = {key: files for key, files in folder.inputs().items() if key not in candidates}
    unchanged = {key: files for key, files in candidates.items() if now.get(key) == files}
    folder.write_inputs(others | unchanged)


def _difference(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Names the first five files that differ."""
    parts = [f"{path} is gone" for path in before if path not in now]
    for path, digest in now.items():
        if path not in before:
            parts.append(f"{path} is new")
        elif digest != before[path] and digest.startswith("revision "):
            parts.append(f"{path} was at {before[path]}, now {digest}")
        elif digest != before[path]:
            parts.append(f"{path} has changed")
    more = f" and {len(parts) - 5} more" if len(parts) > 5 else ""
    return ", ".join(parts[:5]) + more
