"""Reads data sets through the `datasets` library: `hf:NAME[:CONFIG][@SPLIT]`, or a folder."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from marl_llm.env.splits import SPLITS
from marl_llm.errors import InputError, suggest
from marl_llm.problems.origins import Place
from marl_llm.problems.text import MAX_ROWS, too_large, too_many_rows
from marl_llm.utils.importing import require

PREFIX = "hf:"
_REFERENCE = re.compile(r"(?P<name>.*?)(?::(?P<config>[\w.-]+))?(?:@(?P<split>[\w.-]+))?", re.DOTALL)
_OTHER_NAMES = {"validation": ("valid", "val", "dev")}


def is_data_set(reference: str) -> bool:
    return reference.startswith(PREFIX) or Path(reference).is_dir()


def own_splits(reference: str, stamp: object) -> dict[str, str]:
    """Returns a reference to each of the data set's splits, by our names. Empty if it has only one."""
    tables = _tables(reference, stamp)
    if len(tables) == 1:
        return {}
    found: dict[str, str] = {
        split: f"{PREFIX}{reference.removeprefix(PREFIX)}@{name}"
        for split in SPLITS
        for name in (*_OTHER_NAMES.get(split, ()), split)
        if name in tables
    }
    if not found:
        raise _choose_split(reference, tables)
    return found


def data_set_rows(reference: str, stamp: object, max_bytes: int) -> Iterator[tuple[Place, Any]]:
    """Returns the rows of a data set's one split, each with its place."""
    tables = _tables(reference, stamp)
    if len(tables) > 1:
        raise _choose_split(reference, tables)
    (table,) = tables.values()
    if table.data.nbytes > max_bytes:
        raise too_large(reference, max_bytes)
    if len(table) > MAX_ROWS:
        raise too_many_rows(reference)
    if "Image(" in repr(table.features):  # as files, since the pixels of all would not fit in memory
        batches = table.with_format("arrow").iter(batch_size=64)
        table = (row for batch in batches for row in batch.to_pylist())
    return ((Place("row", number), row) for number, row in enumerate(table, 1))


def local_path(reference: str) -> Path:
    """Returns the path that a reference has if it is on this machine."""
    return Path(_parts(reference)[0])


def _choose_split(reference: str, tables: dict[str, Any]) -> InputError:
    example = f"{PREFIX}{reference.removeprefix(PREFIX)}@SPLIT"
    return InputError(f"{reference} has the splits {', '.join(tables)}. Name one, as in {example}.")


def _parts(reference: str) -> tuple[str, str | None, str | None]:
    match = _REFERENCE.fullmatch(reference.removeprefix(PREFIX))
    if not match or not reference.startswith(PREFIX):
        return reference, None, None
    return match["name"], match["config"], match["split"]


def _tables(reference: str, stamp: object) -> dict[str, Any]:
    name, config, split = _parts(reference)
    tables = _load(name, config, stamp)
    if split and split not in tables:
        raise InputError(f"{reference}: no split '{split}'. {suggest(split, tables)}")
    return {split: tables[split]} if split else tables


@lru_cache(maxsize=4)
def _load(name: str, config: str | None, stamp: object) -> dict[str, Any]:
    datasets = require("datasets", "datasets")
    saved = any((Path(name) / mark).is_file() for mark in ("dataset_dict.json", "state.json"))
    try:
        loaded = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, config)
    except Exception as error:  # it raises many kinds, of its own and of its network libraries
        raise InputError(f"Cannot load the data set {name}: {error.__cause__ or error}") from error
    return {str(split): loaded[split] for split in loaded} if isinstance(loaded, dict) else {"train": loaded}
