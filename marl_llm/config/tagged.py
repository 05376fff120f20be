"""What follows from the keys' tags: the limits, the defaults elsewhere, and the files named."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from marl_llm.config.fields import CODE_ARGUMENTS, PLACEMENT, UNPUBLISHED, Kind, Limit, Names, Setting, walk
from marl_llm.config.loading import load_config
from marl_llm.config.privacy import DATA_ARGUMENTS, is_built_in
from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.utils.importing import code_file

MOST_PLAYS = 1_000_000  # in one step or one evaluation, which are held in memory together

Place = tuple[Any, ...]  # the keys and list indices that lead to a value in `Config.model_dump()`


def check_limits(config: Config) -> None:
    """Raises InputError for a setting that is above its limit."""
    for setting in walk(config):
        for limit in setting.tags_of(Limit):
            if isinstance(setting.value, int | float) and setting.value > limit.most:
                raise InputError(
                    f"{setting.key}: {setting.value} is above the limit of {limit.most:,}. "
                    "Give a lower value."
                )
    plays = config.train.episodes_per_step * config.algorithm.group_size
    check_plays("train.episodes_per_step times algorithm.group_size", plays)


def check_plays(keys: str, count: int) -> None:
    """Raises InputError, which names `keys`, if a step or an evaluation has too many plays."""
    if count > MOST_PLAYS:
        problem = f"{count:,} plays are above the limit of {MOST_PLAYS:,}"
        raise InputError(f"{keys}: {problem}. Give a lower value.")


def portable(config: Config) -> Config:
    """Returns `config` for a team on any machine, with or without vLLM."""
    local = [setting.path for setting in walk(config) if setting.has(PLACEMENT, UNPUBLISHED)]
    return _with_defaults(config, local)


def standalone(config: Config) -> Config:
    """Returns `config` for the machine that trained it, without the cluster or vLLM's server."""
    places: list[Place] = [("ray",)]
    if config.sampling.server:
        placed = [setting.path for setting in walk(config.sampling) if setting.has(PLACEMENT)]
        places += [("sampling", "backend"), *(("sampling", *path) for path in placed)]
    return _with_defaults(config, places)


class Reference(NamedTuple):
    """A text in a configuration that may name a file."""

    key: str  # the items of a list share the list's
    kind: Kind  # in a free mapping, it follows from the text's name and look
    value: str
    place: Place
    setting: Setting  # the declared key that it is, or stands in
    source: Any  # what a reader of problems takes: the text, or a mapping with it and options

    @property
    def in_run(self) -> str | None:
        """If it may name a run, the glob of the files that it reads there."""
        return self.setting.tags_of(Names)[0].in_run


def references(config: Config) -> Iterator[Reference]:
    """Yields every text that may name a file, without looking at the disk."""
    for setting in walk(config):
        for names in setting.tags_of(Names):
            if setting.value != names.except_for:
                for reference in _references_in(setting, setting.value, setting.path, names.kind):
                    is_word = reference.key.startswith("env.") and "command" in reference.place[-2:-1]
                    is_run_by_us = is_word and is_built_in(config.env.id)
                    yield reference._replace(kind="command") if is_run_by_us else reference


def with_values(config: Config, changes: Mapping[Place, Any]) -> Config:
    """Returns `config` with another value at each place of `changes`."""
    values = config.model_dump()
    for place, value in changes.items():
        _holder(values, place)[place[-1]] = value
    return load_config(values)


def with_absolute_paths(config: Config) -> Config:
    """Returns `config` with absolute paths, so that it means the same from any working folder."""
    absolute = {}
    for reference in references(config):
        path = os.path.expanduser(reference.value)
        if reference.kind == "code":
            file = code_file(path)
            if os.path.isfile(file):
                absolute[reference.place] = os.path.realpath(file) + path.removeprefix(file)
        elif reference.kind in ("start", "teacher"):
            run, step = run_and_step(path)
            if os.path.exists(run):
                absolute[reference.place] = os.path.abspath(run) + (f"@{step}" if step else "")
        elif reference.kind == "command":
            if names_a_file(path):
                absolute[reference.place] = os.path.abspath(path)
        elif reference.kind != "text" and os.path.exists(path):
            absolute[reference.place] = os.path.abspath(path)
    return with_values(config, absolute)


def run_and_step(name: str) -> tuple[str, str | None]:
    """Splits `RUN@STEP`, unless a folder has that whole name."""
    run, _, step = name.rpartition("@")
    if run and "/" not in step and not os.path.exists(os.path.expanduser(name)):
        return run, step
    return name, None


def names_a_file(text: str) -> bool:
    """Whether `text` looks like a file and is one, unlike a word that a file happens to be called."""
    return os.path.isfile(text) and bool(os.path.splitext(text)[1] or "/" in text)


def is_users_file(word: Reference) -> bool:
    """Whether a word of a command names a file, other than an installed program such as Python."""
    folder, name = os.path.split(word.value)
    is_installed = folder == os.path.dirname(sys.executable) or shutil.which(name)
    is_program = word.place[-1] == 0
    return names_a_file(word.value) and not (is_program and is_installed)


def starts(config: Config) -> list[Reference]:
    """Returns the `start_from` keys that are set."""
    return [reference for reference in references(config) if reference.kind == "start"]


def _with_defaults(config: Config, places: list[Place]) -> Config:
    values = config.model_dump()
    for place in reversed(places):  # a key goes before the section that holds it
        del _holder(values, place)[place[-1]]
    return load_config(values)


def _holder(values: Any, place: Place) -> Any:
    for part in place[:-1]:
        values = values[part]
    return values


def _references_in(
    setting: Setting, value: Any, place: Place, kind: Kind, list_key: str = ""
) -> Iterator[Reference]:
    """Yields the texts in `value`, which stands at `place`, within any list called `list_key`."""
    key = list_key or ".".join(map(str, place))
    if isinstance(value, dict) and kind == "data" and "path" in value:  # the rest are options
        for file in _references_in(setting, value["path"], (*place, "path"), kind, list_key):
            yield file._replace(source=value)
    elif isinstance(value, dict):
        for name, item in value.items():
            item_kind = "data" if name in DATA_ARGUMENTS else kind
            yield from _references_in(setting, item, (*place, name), item_kind, list_key)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _references_in(setting, item, (*place, index), kind, key)
    elif isinstance(value, str | os.PathLike) and value != "":
        text = os.fspath(value)
        if kind == "text" and _is_code(key, text):
            kind = "code"
        yield Reference(key, kind, text, place, setting, source=text)


def _is_code(key: str, text: str) -> bool:
    return bool(code_file(text)) or (":" in text and key.rpartition(".")[2] in CODE_ARGUMENTS)
