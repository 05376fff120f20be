"""The one walk over the configuration keys that name files.

Absolute paths, fingerprints for a resume, the files sent to a cluster, and redaction on export all use it.
"""

import os
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from marl_llm.config.loading import load_config
from marl_llm.config.privacy import DATA_ARGUMENTS
from marl_llm.config.schema import Config
from marl_llm.utils.importing import code_file

_CODE_ARGUMENTS = ("id", "run", "team", "grader", "tools", "advantage", "loss")
_MODEL_KEYS = ("name", "model", "start_from")

Kind = Literal["model", "data", "code", "text"]


class Reference(NamedTuple):
    """A text in a dumped configuration that may name a file.

    Attributes:
        key: the dotted key. The items of a list share the list's.
        kind: `model` for weights, `data` for problems and other inputs, `code` for `file.py:name` or
            `module:name`, and `text` for any other argument of the environment.
        holder: the dict or list that holds the text.
        slot: the text's key or index in `holder`.
    """

    key: str
    kind: Kind
    holder: Any
    slot: Any

    @property
    def value(self) -> str:
        return os.fspath(self.holder[self.slot])

    def set(self, value: str | None) -> None:
        self.holder[self.slot] = value


def references(values: dict[str, Any]) -> Iterator[Reference]:
    """Yields every text that may name a file, without looking at the disk.

    Args:
        values: the result of `Config.model_dump()`.
    """
    roles = {f"roles.{role}": own for role, own in values["roles"].items()}
    others = (values["recipes"]["self_play"] or {}).get("others", {})
    roles |= {f"recipes.self_play.others.{name}": own for name, own in others.items()}
    for name, section in {"model": values["model"], "train": values["train"], **roles}.items():
        yield from (
            Reference(f"{name}.{key}", "model", section, key) for key in _MODEL_KEYS if section.get(key)
        )
    for key in ("advantage", "loss"):
        yield from _walk(f"algorithm.{key}", values["algorithm"], key, "code")
    for key in ("id", "args", "levels"):
        yield from _walk(f"env.{key}", values["env"], key, "code" if key == "id" else "text")
    yield from _walk("eval.problems", values["eval"], "problems", "data")
    yield from _walk("trackers.own", values["trackers"], "own", "code")
    if values["supervised"]["source"] != "scripted":
        yield Reference("supervised.source", "data", values["supervised"], "source")
    if values["recipes"]["sparse"]:
        yield from _walk("recipes.sparse.mask", values["recipes"]["sparse"], "mask", "data")


def named_problems(config: Config) -> set[str]:
    """Returns the absolute names of the problem files and data sets in `env.args`, without their options."""
    return {
        os.path.abspath(os.path.expanduser(reference.value))
        for reference in references(config.model_dump())
        if reference.key.startswith("env.args.") and "problems" in reference.key.split(".")
    }


def with_absolute_paths(config: Config) -> Config:
    """Returns `config` with absolute paths, so that it means the same from any working folder."""
    values = config.model_dump()
    for reference in references(values):
        path = os.path.expanduser(reference.value)
        if reference.kind == "code" and os.path.isfile(source := code_file(path)):
            reference.set(os.path.realpath(source) + path.removeprefix(source))
        elif reference.kind in ("model", "data") and os.path.exists(path):
            reference.set(os.path.abspath(path))
    return load_config(values)


def _walk(key: str, holder: Any, slot: Any, kind: Kind, in_list: bool = False) -> Iterator[Reference]:
    value = holder[slot]
    if isinstance(value, dict):
        has_options = kind == "data" and "path" in value
        for name in ["path"] if has_options else value:
            inner = "data" if name in DATA_ARGUMENTS else kind
            yield from _walk(key if in_list else f"{key}.{name}", value, name, inner, in_list)
    elif isinstance(value, list):
        for index in range(len(value)):
            yield from _walk(key, value, index, kind, in_list=True)
    elif isinstance(value, str | os.PathLike) and (text := os.fspath(value)):
        is_code = code_file(text) or (":" in text and key.rpartition(".")[2] in _CODE_ARGUMENTS)
        yield Reference(key, "code" if kind == "text" and is_code else kind, holder, slot)
