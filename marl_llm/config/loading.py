"""Reads a configuration from a preset, a file or a mapping, and applies overrides."""

import os
import re
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path, PurePath
from types import UnionType
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from marl_llm.config.algorithm import default_clips
from marl_llm.config.privacy import conceal_settings
from marl_llm.config.schema import Config
from marl_llm.errors import InputError, suggest

MOST_DEPTH = 100
MOST_REPEATED = 1_000_000  # characters that aliases may add
_VALUE_SIZE = 10  # what a value counts for, beside its text


class TooLarge(ValueError):
    """The document passes a limit. The message says which."""


def check_size(root: yaml.Node) -> None:
    """Raises TooLarge if `root` is nested too deeply, holds itself, or repeats too much through aliases."""
    seen: set[yaml.Node] = set()
    repeated = 0
    left = [(root, 0)]
    while left:
        node, depth = left.pop()
        if depth > MOST_DEPTH:
            raise TooLarge(f"it holds itself, or is nested deeper than the limit of {MOST_DEPTH} levels")
        if node in seen:
            repeated += _VALUE_SIZE + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if repeated > MOST_REPEATED or len(left) > MOST_REPEATED:
            raise TooLarge("its aliases repeat more than 1 MB, the limit for a configuration")
        seen.add(node)
        left += [(child, depth + 1) for child in _children(node)]


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
Overrides = Mapping[str, Any] | Iterable[str]
_MAX_FILE_BYTES = 1_000_000
_PATTERNS = {"device": "auto, cpu, mps, cuda or cuda:N", "own": "file.py:Class or module:Class"}
_ALIAS_OR_TAG = re.compile("found undefined (alias|tag)|could not determine a constructor")
_UNQUOTED_KEYS = ("url", "server", "endpoint", "mlflow", "args", "levels", "engine_args")
_PRESETS = files("marl_llm") / "presets"


def preset_names() -> list[str]:
    """Returns the names of the built-in presets."""
    return sorted(
        file.name.removesuffix(".yaml") for file in _PRESETS.iterdir() if file.name.endswith(".yaml")
    )


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """Reads and validates a configuration.

    Args:
        source: a preset's name, the path of a YAML file, a nested mapping, or another `Config`.
        overrides: a mapping of dotted keys to values, such as `{"train.steps": 10}`, or strings such as
            `"train.steps=10"`, whose values are read as YAML.

    Returns:
        The configuration, with defaults for the keys that were left out.

    Raises:
        InputError: the source cannot be read, or a key is unknown or has a bad value.
    """
    values = _overridden(_read(source), overrides)
    if isinstance(values.get("roles"), Mapping):  # null takes a role's settings away
        values["roles"] = {role: own for role, own in values["roles"].items() if own is not None}
    try:
        config = Config.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        raise InputError(_explain(error.errors())) from None
    conceal_settings(config)
    return config


def parse_overrides(pairs: Overrides) -> dict[str, Any]:
    """Returns the overrides `pairs` as a nested mapping, without validating them."""
    return _overridden({}, pairs)


def dump_config(config: Config) -> str:
    """Returns `config` as YAML. Values that YAML cannot store raise InputError."""
    return dump_settings(config.model_dump())


def dump_settings(values: Mapping[str, Any]) -> str:
    """Returns the nested `values` of a configuration as YAML."""
    try:
        return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    except yaml.representer.RepresenterError as error:
        raise InputError(
            f"env.args and roles take only what YAML can store, not a {type(error.args[-1]).__name__}."
        ) from None


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the nested `values` by dotted key, each beginning with `prefix`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, where YAML would keep the last, and a document that is too large."""

    def construct_document(self, node: yaml.Node) -> Any:
        check_size(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        """Reads a number as YAML 1.2 does. Version 1.1 takes 010 for 8, and 1:30 for 90."""
        if ":" in node.value:
            return node.value
        if re.fullmatch(r"[-+]?0\d+", node.value):
            return int(node.value)
        return yaml.SafeLoader.yaml_constructors[node.tag](self, node)


class _Dumper(yaml.SafeDumper):
    """Writes paths as strings."""


for _tag in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_number)
_Dumper.add_multi_representer(PurePath, lambda dumper, path: dumper.represent_str(str(path)))
for _kind in (_Loader, _Dumper):  # YAML 1.1 takes 5e-4 for a string
    _kind.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
    )


def _parse(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except TooLarge as error:
        raise InputError(f"{where}: {error}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem)
        if _ALIAS_OR_TAG.match(problem):  # it quotes the value, which may be a password
            problem = "a value begins with * or !, and is no known alias or tag. Put it in quotes"
        raise InputError(f"{where}{line}: not valid YAML: {problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{where}: not readable as UTF-8 YAML: {str(error).splitlines()[0]}.") from None


def _read(source: ConfigSource) -> dict[str, Any]:
    if isinstance(source, Config):
        values = source.model_dump(exclude_unset=True)  # so that it is still known which keys were given
        for key, default in default_clips(source.algorithm.name).items():
            if values.get("algorithm", {}).get(key) == default:
                del values["algorithm"][key]  # so that an override of algorithm.name brings its own
        return values
    if isinstance(source, Mapping):
        return dict(source)
    path = Path(source).expanduser()
    if os.path.isfile(path):
        values = read_yaml(path)
    elif str(source) in preset_names():
        values = _parse((_PRESETS / f"{source}.yaml").read_bytes(), str(source))
    else:
        raise InputError(f"'{source}' is neither a YAML file nor a preset. {suggest(source, preset_names())}")
    if not isinstance(values, dict | None):
        raise InputError(f"{source} must hold keys with values, such as 'train: {{steps: 10}}'.")
    return values or {}


def read_yaml(path: Path) -> Any:
    """Reads the YAML file at `path`. Any fault raises InputError."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than 1 MB, the limit for a configuration file.")
    return _parse(content, str(path))


def override_pairs(overrides: Overrides) -> Iterable[tuple[str, Any]]:
    """Yields the dotted key and the value of each of `overrides`."""
    if isinstance(overrides, Mapping):
        yield from overrides.items()
        return
    for pair in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = pair.partition("=")
        if not equals or not all(key.split(".")):
            start = re.sub(r"[^\w.-].*", "...", pair, flags=re.DOTALL)  # the rest may be a password
            raise InputError(f"'{start}' is not an override. Write key=value, such as train.steps=10.")
        yield key.strip(), _parse(text, f"The value of {key}")


def _overridden(values: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Applies `overrides` to `values`. Nested sections are copied, so that their source stays as it is."""
    for key, value in override_pairs(overrides):
        *parents, last = key.split(".")
        section = values
        for parent in parents:
            inner = section.get(parent)
            section[parent] = dict(inner) if isinstance(inner, Mapping) else {}
            if parents[0] in ("roles", "policies") and section is values:  # `roles.0` means the key 0 too
                section[parent] = {str(role): own for role, own in section[parent].items()}
            section = section[parent]
        # Turning on a section that is on already keeps its keys.
        is_optional = parents in (["recipes"], ["trackers"]) or key == "kvcomm"
        if not (is_optional and value is True and section.get(last)):
            section[last] = value
    return values


def _explain(errors: list[ErrorDetails]) -> str:
    """Turns pydantic's `errors` into one message that names the dotted keys."""
    found: dict[str, list[str]] = {}
    for error in errors:
        path, section = _locate(error["loc"])
        may_hold_a_credential = isinstance(error["input"], dict) or (path and path[-1] in _UNQUOTED_KEYS)
        given = "" if may_hold_a_credential else f", not {error['input']!r:.60}"
        if error["type"] == "extra_forbidden":
            problem = f"unknown key. {_suggest_key(path, section)}"
        elif error["type"] == "string_pattern_mismatch":
            wanted = _PATTERNS.get(path[-1], "a URL such as http://host:8000")
            problem = f"should be {wanted}{given}."
        elif error["type"] == "missing":
            problem = "is missing."
        elif error["type"] == "model_type":
            problem = f"should hold keys with values{given}."
        else:
            wanted = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
            problem = f"{wanted}{given}."
        found.setdefault(".".join(path), []).append(problem)
    return " ".join(f"{key}: {' Or it '.join(problems)}" for key, problems in found.items())


def _locate(location: tuple[int | str, ...]) -> tuple[list[str], type[BaseModel]]:
    """The dotted key of an error without pydantic's labels for unions, and the section that holds it."""
    section: type[BaseModel] = Config
    path: list[str] = []
    parts = iter(location)
    for part in parts:
        path.append(str(part))
        if part not in section.model_fields:
            break
        kind: Any = section.model_fields[str(part)].annotation
        if section is Config and part == "roles" and (role := next(parts, None)) is not None:
            path.append(str(role))
            kind = get_args(kind)[1]
        if isinstance(kind, UnionType):  # a section that may be left out
            kind = get_args(kind)[0]
        if not (isinstance(kind, type) and issubclass(kind, BaseModel)):
            break
        section = kind
    return path, section


def _suggest_key(path: list[str], section: type[BaseModel]) -> str:
    elsewhere = [key for key in flatten(Config().model_dump()) if key.split(".")[-1] == path[-1]]
    return (
        f"Did you mean '{min(elsewhere, key=len)}'?" if elsewhere else suggest(path[-1], section.model_fields)
    )
