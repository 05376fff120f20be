"""Gives each row of a source an id that no other row of it has."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from marl_llm.types import Origin

_ID_FIELDS = ("id", "_id", "task_id", "unique_id", "problem_id", "question_id", "uid", "uuid", "idx", "index")


class Place(NamedTuple):
    """The position of a row in its file."""

    unit: str  # "line", "row", "item" or "problem"
    number: int
    line: int | None = None  # of an item of a JSON array

    def __str__(self) -> str:
        return f"{self.unit} {self.number}" if self.line is None else f"line {self.line}, item {self.number}"


class Listing(NamedTuple):
    """A file's name, the places of its rows, and their own ids if it has any."""

    name: str
    places: Sequence[Place]
    ids: Sequence[str] = ()


def own_ids(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the first id column that is filled and unique; empty if there is none."""
    extras = [row.get("extra_info") for row in rows]  # verl's layout
    nested = [extra if isinstance(extra, Mapping) else {} for extra in extras]
    for holders in rows, nested:
        for name in _ID_FIELDS:
            if all(isinstance(holder.get(name), str | int) for holder in holders):
                ids = [str(holder[name]).strip() for holder in holders]
                if all(ids) and len(set(ids)) == len(ids):
                    return ids
    return []


def origins_of(files: Sequence[Listing]) -> list[list[Origin]]:
    """Returns the origin of each file's rows. A file keeps its own ids unless another uses one of them."""
    short_names = _short_names([file.name for file in files])
    place_ids = [_place_ids(short_names[file.name], file.places) for file in files]
    files_using: Counter[str] = Counter()
    for file, ids in zip(files, place_ids, strict=True):
        files_using.update({*file.ids, *ids})

    origins = []
    for file, by_place in zip(files, place_ids, strict=True):
        keeps_ids = file.ids and all(files_using[id] == 1 for id in file.ids)
        rows = zip(file.ids if keeps_ids else by_place, file.places, strict=True)
        origins.append([Origin(id, f"{file.name}, {place}") for id, place in rows])
    return origins


def _place_ids(name: str, places: Sequence[Place]) -> list[str]:
    numbers: Sequence[int] = [place.number for place in places]
    if len(set(numbers)) < len(numbers):  # several JSON objects on one line
        numbers = range(1, len(numbers) + 1)
    return [f"{name}:{number}" for number in numbers]


def _short_names(names: Sequence[str]) -> dict[str, str]:
    """Each file's name, after as many of its folders as tell it from the others."""
    paths = {name: Path(os.path.abspath(name)).parts for name in names}

    def short(path: tuple[str, ...]) -> str:
        others = set(paths.values()) - {path}
        length = 1
        while any(other[-length:] == path[-length:] for other in others):
            length += 1
        return Path(*path[-length:]).as_posix()

    return {name: short(path) for name, path in paths.items()}
