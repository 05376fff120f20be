"""Which settings may be shown outside a run's own `config.yaml`.

A key, token or password can be any text under any name. So in a free mapping, which has the tag
`PRIVATE`, a value is shown only if it is known to be safe. Every other key has a declared meaning,
and only its URLs are shortened.
"""

import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from importlib.metadata import distribution
from typing import Any
from urllib.parse import unquote

from marl_llm.config.fields import PRIVATE, setting_at, walk
from marl_llm.config.schema import Config
from marl_llm.errors import WITHHELD, conceal, masked
from marl_llm.utils.importing import code_file

DATA_ARGUMENTS = ("problems", "documents")  # of environments, at any depth
# The arguments of built-in environments that take text, and never a credential.
_BUILT_IN_TEXT = (
    *("call_format", "damage", "edges", "embedder", "fields", "game", "graded"),
    *("grader", "images", "observe", "operations", "roles", "run", "script"),
    *("solo", "sources", "style", "task", "taskset", "team", "tools"),
)
_CHECKED_OPTIONS = ("classic", "reasoning_gym")  # whose `options` take no credential
_CREDENTIAL_NAME = re.compile(
    r"(api_?key|(?<![a-z])(key|pin|pass|pwd?|auth|login|otp)|token|secret"
    r"|passw(or)?d|pass(code|phrase)|credentials?|authorization|cookie)(?![a-z])"
)
_CREDENTIAL_VARIABLE = re.compile(r".*_(KEY|TOKEN|SECRET|PASSWORD)")
_URL = re.compile(r"[a-z][\w+.-]{0,30}://\S+", re.IGNORECASE)
_SAFE_PATH = re.compile(r"(/(api|openai|v\d+))*/?")
_PLAIN_NAME = re.compile(r"[A-Z]?[a-z]{1,15}([A-Z_./:-][a-z]{2,15})*([_-]v?\d{1,2})?[.,:;?!]?")
_KEY_LIKE = re.compile(r"(?<![\w-])(?=[\w-]*\d)[\w-]{16}")
_SHORTEST_PROSE = 4  # words
_SHORTEST_SECRET = 4
_SHORTEST_TOKEN = 8


def public_settings(config: Config) -> dict[str, Any]:
    """Returns `config.model_dump()`, with `WITHHELD` for each value not known to be safe."""
    values = config.model_dump()
    env = values["env"]
    env["args"] = public_arguments(env["id"], env["args"], env["public_args"])
    for name, level in env["levels"].items():
        env["levels"][name] = public_arguments(env["id"], level, env["public_args"])
    for setting in walk(config):
        if setting.has(PRIVATE) and setting.path[0] != "env" and isinstance(setting.value, dict):
            section = values
            for name in setting.path[:-1]:
                section = section[name]
            section[setting.path[-1]] = _public_mapping(setting.value)
    return _with_public_urls(values)


def public_arguments(env_id: str, args: Mapping[str, Any], declared: Collection[str] = ()) -> dict[str, Any]:
    """Returns `env.args`, with `WITHHELD` for each that is neither known nor `declared` to be safe."""
    if not is_built_in(env_id):
        return _public_mapping(args, declared)
    safe = [*declared, *_BUILT_IN_TEXT, *DATA_ARGUMENTS]
    if env_id in _CHECKED_OPTIONS:
        safe.append("options")
    public = _public_mapping(args, safe)
    if isinstance(args.get("judge"), Mapping):
        public["judge"] = _public_mapping(args["judge"], ("model", "url"))
    if env_id == "chain_of_agents" and isinstance(args.get("args"), Mapping):
        team = str(args.get("team", "plan_path"))
        public["args"] = public_arguments(team, args["args"], declared)
    return public


def public_url(url: str) -> str:
    """Returns the scheme, host and port of `url`, and its path if that is as usual as `/v1`."""
    scheme, _, rest = url.partition("://")
    if scheme == "hf":  # a name on the Hub, which takes its token from elsewhere
        return url
    authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
    path = rest.removeprefix(authority)
    if "@" in path:  # the password may hold a slash, so nothing is certain to be the host
        return f"{scheme}://{WITHHELD}"
    host = authority.rpartition("@")[2]
    return f"{scheme}://{host}{path if _SAFE_PATH.fullmatch(path) else f'/{WITHHELD}'}"


def is_prose(name: str, text: str) -> bool:
    """Whether the argument `name` holds sentences, such as a prompt, and nothing like a credential."""
    has_secret = _names_a_credential(name) or _KEY_LIKE.search(text) or _secrets_in_urls(name, text)
    return len(text.split()) >= _SHORTEST_PROSE and not has_secret and masked(text) == text


def is_url(value: Any) -> bool:
    return isinstance(value, str) and bool(_URL.fullmatch(value))


def grid_label(key: str, value: Any, place: int) -> str:
    """Returns what stands for a sweep's `value` of the dotted `key` in a variant's name.

    That is the value itself, or its `place` in the list if it holds what looks like a credential.
    """
    is_named_so = _is_private(key) and _names_a_credential(key) and isinstance(value, str)
    has_secret = any(_secrets_at(*leaf, _is_private(leaf[0])) for leaf in _leaves(key, value))
    return str(place) if is_named_so or has_secret else masked(str(value))


def describe_change(key: str, old: Any, new: Any) -> str:
    """Says that the dotted `key` has changed, with both values if they are safe to show."""
    name = key.rpartition(".")[2]
    lists_level_names = key.endswith("env.levels")
    if _is_private(key) and not lists_level_names and not (_is_safe(name, old) and _is_safe(name, new)):
        return f"{key} has changed"
    return f"{key} was {_with_public_urls(old)!r:.200}, now {_with_public_urls(new)!r:.200}"


@functools.cache
def is_built_in(env_id: str) -> bool:
    """Whether `env_id` is the name of an environment that comes with marl-llm."""
    entries = distribution("marl-llm").entry_points.select(name=env_id)
    return any(entry.group != "console_scripts" for entry in entries)


def conceal_settings(config: Config) -> None:
    """Masks the likely credentials of `config` in this process's messages."""
    for setting in walk(config):
        if setting.path[0] != "env":
            for key, value in _leaves(setting.key, setting.value):
                conceal(_secrets_at(key, value, setting.has(PRIVATE)))
    for args in (config.env.args, *config.env.levels.values()):
        conceal_arguments(config.env.id, args, config.env.public_args)


def conceal_arguments(env_id: str, args: Mapping[str, Any], declared: Collection[str] = ()) -> None:
    """Masks the likely credentials among `args` and the environment variables in messages."""
    private = {name: value for name, value in args.items() if name not in DATA_ARGUMENTS}
    shown = set(_leaves("env.args", public_arguments(env_id, private, declared)))
    for key, value in set(_leaves("env.args", private)) - shown:
        conceal(_secrets_in(key, value))
    for name, value in os.environ.items():
        if _CREDENTIAL_VARIABLE.fullmatch(name) and len(value.strip()) >= _SHORTEST_TOKEN:
            conceal({value.strip(): name})


def _is_private(key: str) -> bool:
    """Whether a dotted key, which a sweep may have prefixed, lies in a free mapping."""
    bare = key.rpartition(": ")[2].removeprefix("test.")
    # The default configuration has no section for a user's recipe, whose mapping is called `args`.
    return setting_at(Config(), bare).has(PRIVATE) or "args" in bare.split(".")


def _public_mapping(values: Mapping[str, Any], safe: Collection[str] = ()) -> dict[str, Any]:
    return {
        name: _with_public_urls(value) if name in safe or _is_safe(name, value) else WITHHELD
        for name, value in values.items()
    }


def _is_safe(name: str, value: Any) -> bool:
    """Whether `value` is a switch, a number, the name of a file, or a list of those."""
    if value is None or isinstance(value, bool):
        return True
    if _names_a_credential(name):  # YAML reads a password of digits as a number
        return False
    if isinstance(value, list | tuple):
        return all(_is_safe(name, item) for item in value)
    if isinstance(value, str | os.PathLike):
        path = os.path.expanduser(value)
        is_source = name in DATA_ARGUMENTS and path.startswith("hf:")
        return is_source or os.path.exists(code_file(path) or path)
    return isinstance(value, int | float)


def _names_a_credential(name: object) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()
    return bool(_CREDENTIAL_NAME.search(words))


def _with_public_urls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_public_urls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_with_public_urls, value))
    if is_url(value):
        return public_url(value)
    return value


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields each text and whole number with its dotted key. A list's items share its key."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}", item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(key, item)
    elif isinstance(value, str | int):
        yield key, value


def _secrets_at(key: str, value: str | int, is_private: bool) -> dict[str, str]:
    return _secrets_in(key, value) if is_private else _secrets_in_urls(key, str(value))


def _secrets_in(key: str, value: str | int) -> dict[str, str]:
    """Returns the parts of a private value to mask. Plain words stay, since messages use them."""
    text = str(value)
    words = [word for word in text.split() if _looks_like_a_token(word)]
    # Short words and numbers, such as the `key` of a table, would be found inside other words.
    is_common = len(text) < _SHORTEST_SECRET or (text.isalpha() and len(text) < _SHORTEST_TOKEN)
    if _names_a_credential(key) and not is_common:
        words.append(text)
    return dict.fromkeys(words, key) | _secrets_in_urls(key, text)


def _secrets_in_urls(key: str, text: str) -> dict[str, str]:
    """Returns the password of each URL in `text`, and its other parts that look like tokens."""
    secrets = []
    for url in _URL.findall(text):
        login, _, place = url.partition("://")[2].rpartition("@")
        password = login.partition(":")[2]
        if len(password) >= _SHORTEST_TOKEN:
            secrets.append(password)
        if not url.startswith(("hf:", "file:", "sqlite:")):
            parts = [*login.split(":"), *re.split(r"[/?#&=]", place)[1:]]
            secrets += filter(_looks_like_a_token, parts)
    return dict.fromkeys([*secrets, *map(unquote, secrets)], key)


def _looks_like_a_token(word: str) -> bool:
    """Whether `word` is long, and no URL, path, reference to code or name like `RedTeam_1`."""
    is_location = "://" in word or word.startswith(("/", "./", "~/")) or code_file(word)
    if len(word) < _SHORTEST_TOKEN or is_location:
        return False
    return not _PLAIN_NAME.fullmatch(word) and not os.path.exists(word)
