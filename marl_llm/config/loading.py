"""Reads a configuration from a preset, a file or a mapping, and applies overrides."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from types import UnionType
from typing import Any, NamedTuple, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from marl_llm.config.privacy import conceal_settings
from marl_llm.config.recipes import RecipeSettings
from marl_llm.config.schema import Config, RoleSettings
from marl_llm.errors import InputError, suggest

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
Overrides = Mapping[str, Any] | Iterable[str]

MOST_DEPTH = 100
MOST_REPEATED = 1_000_000  # characters that aliases may add
_VALUE_SIZE = 10  # what a value counts for, beside its text
_MAX_FILE_BYTES = 1_000_000
_PATTERNS = {"device": "auto, cpu, mps, cuda or cuda:N", "own": "file.py:Class or module:Class"}
_ALIAS_OR_TAG = re.compile("found undefined (alias|tag)|could not determine a constructor")
_UNQUOTED_KEYS = ("url", "server", "endpoint", "mlflow", "args", "levels", "engine_args")
_EXPONENT = re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$")
_PRESETS = Path(__file__).parents[1] / "presets"


class Preset(NamedTuple):
    """What the comments of a built-in preset say of it."""

    description: str  # its first line
    measured: str | None  # where the manual gives its result, if it has one


def preset_names() -> list[str]:
    return sorted(file.stem for file in _PRESETS.glob("*.yaml"))


def describe_preset(name: str) -> Preset:
    text = (_PRESETS / f"{name}.yaml").read_text(encoding="utf-8")
    measured = re.search(r"^# measured: (\S+)", text, re.MULTILINE)
    return Preset(text.splitlines()[0].removeprefix("# "), measured[1] if measured else None)


def load_config(source: ConfigSource, overrides: Overrides = ()) -> Config:
    """Reads and validates a configuration.

    Args:
        source: a preset's name, the path of a YAML file, a nested mapping, or another `Config`.
            A file or a mapping may name another as its `base`, which its other keys then change.
        overrides: a mapping of dotted keys to values, such as `{"train.steps": 10}`, or strings
            such as `"train.steps=10"`, whose values are read as YAML.

    Returns:
        The configuration, with defaults for the keys that were left out.

    Raises:
        InputError: the source cannot be read, or a key is unknown or has a bad value.
    """
    values = _overridden(_read(source), overrides)
    if isinstance(values.get("roles"), Mapping):  # null takes a role's settings away
        values["roles"] = _without_nulls(values["roles"])
    try:
        config = Config.model_validate(_without_nulls(values))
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
    try:
        return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    except yaml.representer.RepresenterError as error:
        kind = type(error.args[-1]).__name__
        raise InputError(f"Arguments take only what YAML can store, not a {kind}.") from None


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the nested `values` by dotted key, each beginning with `prefix`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def dotted(values: Mapping[Any, Any], section: type[BaseModel] = Config) -> dict[str, Any]:
    """Returns nested `values` as overrides, which leave the rest of each section as it was.

    So `train: {steps: 5}` means `train.steps: 5`. Any other mapping, as in `env.args`, is one value.
    """
    overrides: dict[str, Any] = {}
    for key, value in values.items():
        kind: Any = section.model_fields[key].annotation if key in section.model_fields else None
        if isinstance(value, Mapping) and _is_section(kind):
            overrides |= {f"{key}.{inner}": item for inner, item in dotted(value, kind).items()}
        else:
            overrides[str(key)] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return overrides


def base_beside(base: Any, file: Path | None) -> ConfigSource:
    """Returns the `base` that a file names. A file of that name beside it comes first."""
    if not isinstance(base, Config | Mapping | str | os.PathLike):
        raise InputError(f"base: give a preset, a YAML file or the settings themselves, not {base!r:.60}.")
    if file and file.parent == _PRESETS:  # and never a file of that name in the working folder
        return _PRESETS / f"{base}.yaml"
    if file and isinstance(base, str) and os.path.isfile(file.parent / base):
        return file.parent / base
    return base


class TooLarge(ValueError):
    """The document passes a limit. The message says which."""


def check_size(root: yaml.Node) -> None:
    """Raises TooLarge if `root` is too deep, holds itself, or repeats too much by aliases."""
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


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, where YAML keeps the last, and a document that is too large."""

    def construct_document(self, node: yaml.Node) -> Any:
        check_size(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"'{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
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
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789"))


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
        reason = str(error).splitlines()[0]
        raise InputError(f"{where}: not readable as UTF-8 YAML: {reason}.") from None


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
    if isinstance(overrides, str):
        overrides = [overrides]
    for pair in overrides:
        key, equals, text = pair.partition("=")
        if not equals or not all(key.split(".")):
            start = re.sub(r"[^\w.-].*", "...", pair, flags=re.DOTALL)  # the rest may be a secret
            raise InputError(f"'{start}' is not an override. Write key=value, such as train.steps=10.")
        yield key.strip(), _parse(text, f"The value of {key}")


def _read(source: ConfigSource, heirs: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Returns the nested values of `source` on top of its `base`. `heirs` are the files that build on it."""
    if isinstance(source, Config):
        return source.model_dump(exclude_unset=True)  # so it stays known which keys were given
    if isinstance(source, Mapping):
        return _on_base(dict(source), None, heirs)
    path = Path(source).expanduser()
    if not os.path.isfile(path):
        if str(source) not in preset_names():
            raise InputError(
                f"'{source}' is neither a YAML file nor a preset. {suggest(source, preset_names())}"
            )
        path = _PRESETS / f"{source}.yaml"
    if path.resolve() in heirs:
        raise InputError(f"base: {source} builds on itself. Remove a `base`.")
    values = read_yaml(path)
    if not isinstance(values, dict | None):
        raise InputError(f"{source} must hold keys with values, such as 'train: {{steps: 10}}'.")
    return _on_base(values or {}, path, (*heirs, path.resolve()))


def _on_base(values: dict[str, Any], file: Path | None, heirs: tuple[Path, ...]) -> dict[str, Any]:
    if "base" not in values:
        return values
    base = base_beside(values.pop("base"), file)
    return _overridden(_read(base, heirs), dotted(values))


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _overridden(values: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Applies `overrides` to `values`. Sections are copied, so that their source stays as it is."""
    for key, value in override_pairs(overrides):
        *parents, last = key.split(".")
        section = values
        for depth, parent in enumerate(parents):
            inner = section.get(parent)
            copy = dict(inner) if isinstance(inner, Mapping) else {}
            if depth == 0 and parent in ("roles", "policies"):  # `roles.0` means the key 0 too
                copy = {str(role): settings for role, settings in copy.items()}
            section[parent] = copy
            section = copy
        is_switch = parents in (["recipes"], ["trackers"]) or key == "kvcomm"
        if is_switch and section.get(last) and isinstance(value, bool):
            section[last] = section[last] if value else None  # what is on already keeps its keys
        else:
            section[last] = value
    return values


def _explain(errors: list[ErrorDetails]) -> str:
    """Turns pydantic's `errors` into one message that names the dotted keys."""
    problems: dict[str, list[str]] = {}
    for error in errors:
        if error["type"] == "default_factory_not_called":  # since another key is wrong
            continue
        path, section = _locate(error["loc"])
        problems.setdefault(".".join(path), []).append(_problem(error, path, section))
    return " ".join(f"{key}: {' Or it '.join(texts)}" for key, texts in problems.items())


def _problem(error: ErrorDetails, path: list[str], section: type[BaseModel]) -> str:
    name = path[-1] if path else ""
    may_hold_a_credential = isinstance(error["input"], dict) or name in _UNQUOTED_KEYS
    given = "" if may_hold_a_credential else f", not {error['input']!r:.60}"
    if error["type"] == "extra_forbidden":
        return f"unknown key. {_suggest_key(name, section)}"
    if error["type"] == "string_pattern_mismatch":
        return f"should be {_PATTERNS.get(name, 'a URL such as http://host:8000')}{given}."
    if error["type"] == "missing":
        return "is missing."
    if error["type"] == "model_type":
        return f"should hold keys with values{given}."
    wanted = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{wanted}{given}."


def _locate(location: tuple[int | str, ...]) -> tuple[list[str], type[BaseModel]]:
    """Returns an error's key without pydantic's labels for unions, and the section around it."""
    section: type[BaseModel] = Config
    path: list[str] = []
    for part in map(str, location):
        path.append(part)
        if section is RecipeSettings:
            section = RecipeSettings.section_of(part)
        elif path[0] == "roles" and len(path) <= 2:  # the word, and then a role's name
            section = RoleSettings
        elif part in section.model_fields:
            kind: Any = section.model_fields[part].annotation
            if isinstance(kind, UnionType):  # a section that may be left out
                kind = get_args(kind)[0]
            if not _is_section(kind):
                break
            section = kind
        else:
            break
    return path, section


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _suggest_key(name: str, section: type[BaseModel]) -> str:
    elsewhere = [key for key in flatten(Config().model_dump()) if key.split(".")[-1] == name]
    if elsewhere:
        return f"Did you mean '{min(elsewhere, key=len)}'?"
    return suggest(name, section.model_fields)
