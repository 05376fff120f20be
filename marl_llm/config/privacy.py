"""Which settings may be shown outside a run's own `config.yaml`.

A key, token or password can be any text under any name. So in a free mapping, such as `env.args`, a value is
shown only if it is known to be safe. Every other key has a declared meaning, and only its URLs are shortened.
"""

import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from importlib.metadata import entry_points
from typing import Any
from urllib.parse import unquote

from marl_llm.config.schema import Config
from marl_llm.errors import WITHHELD, conceal, masked
from marl_llm.utils.importing import code_file

ENTRY_POINT_GROUP = "marl_llm.envs"
DATA_ARGUMENTS = ("problems", "documents")  # of environments, at any depth
# The arguments of built-in environments that take text, and never a credential.
_BUILT_IN_TEXT = (
    *("call_format", "damage", "edges", "embedder", "fields", "game", "graded", "grader", "images"),
    *("observe", "operations", "roles", "run", "script", "solo", "sources", "style", "task", "team", "tools"),
)
_CHECKED_OPTIONS = ("classic", "reasoning_gym")  # whose libraries take no credential among their `options`
_FREE_KEY = re.compile(r"(^|[. ])(env\.args|env\.levels|sampling\.engine_args|algorithm\.args)(\.|$)")
_CREDENTIAL_NAME = re.compile(
    r"(api_?key|(?<![a-z])(key|pin|pass|pwd?|auth|login|otp)|token|secret|passw(or)?d|pass(code|phrase)"
    r"|credentials?|authorization|cookie)(?![a-z])"
)
_CREDENTIAL_VARIABLE = re.compile(r".*_(KEY|TOKEN|SECRET|PASSWORD)")
_URL = re.compile(r"[a-z][\w+.-]{0,30}://\S+", re.IGNORECASE)
_SAFE_PATH = re.compile(r"(/(api|openai|v\d+))*/?")
_PLAIN_NAME = re.compile(r"[A-Z]?[a-z]{1,15}([A-Z_./:-][a-z]{2,15})*([_-]v?\d{1,2})?[.,:;?!]?")
_SHORTEST_SECRET = 4
_SHORTEST_TOKEN = 8


def public_settings(config: Config) -> dict[str, Any]:
    """Returns `config.model_dump()`, with `WITHHELD` for each value that is not known to be safe."""
    values = config.model_dump()
    env = values["env"]
    env["args"] = public_arguments(env["id"], env["args"], env["public_args"])
    for name, level in env["levels"].items():
        env["levels"][name] = public_arguments(env["id"], level, env["public_args"])
    values["sampling"]["engine_args"] = _public_mapping(values["sampling"]["engine_args"])
    return _with_public_urls(values)


def public_arguments(env_id: str, args: Mapping[str, Any], declared: Collection[str] = ()) -> dict[str, Any]:
    """Returns an environment's arguments, with `WITHHELD` for each that is not known to be safe.

    Args:
        env_id: the value of `env.id`.
        args: the value of `env.args`.
        declared: the arguments that the user has declared safe, in `env.public_args`.
    """
    if not is_built_in(env_id):
        return _public_mapping(args, declared)
    safe = [*declared, *_BUILT_IN_TEXT, *DATA_ARGUMENTS]
    if env_id in _CHECKED_OPTIONS:
        safe.append("options")
    public = _public_mapping(args, safe)
    if isinstance(args.get("judge"), Mapping):
        public["judge"] = _public_mapping(args["judge"], ("model", "url"))
    if env_id == "chain_of_agents" and isinstance(args.get("args"), Mapping):
        public["args"] = public_arguments(str(args.get("team", "plan_path")), args["args"], declared)
    return public


def public_url(url: str) -> str:
    """Returns the scheme, host and port of `url`. Its path stays only if it is a usual one, such as `/v1`."""
    scheme, _, rest = url.partition("://")
    if scheme == "hf":  # a name on the Hub, which takes its token from elsewhere
        return url
    authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
    path = rest.removeprefix(authority)
    if "@" in path:  # the password may hold a slash, so nothing is certain to be the host
        return f"{scheme}://{WITHHELD}"
    host = authority.rpartition("@")[2]
    return f"{scheme}://{host}{path if _SAFE_PATH.fullmatch(path) else f'/{WITHHELD}'}"


def is_url(value: Any) -> bool:
    return isinstance(value, str) and bool(_URL.fullmatch(value))


def grid_label(key: str, value: Any, place: int) -> str:
    """Returns what stands for a sweep's `value` of the dotted `key` in a variant's name.

    That is the value itself, or its `place` in the list if it holds what looks like a credential.
    """
    is_named_so = _FREE_KEY.search(key) and _names_a_credential(key) and isinstance(value, str)
    return str(place) if is_named_so or _secrets_among(key, value) else masked(str(value))


def describe_change(key: str, old: Any, new: Any) -> str:
    """Says that the dotted `key` has changed, with both values if they are safe to show."""
    name = key.rpartition(".")[2]
    is_free = _FREE_KEY.search(key) and not key.endswith("env.levels")  # that key lists the levels' names
    if is_free and not (_is_safe(name, old) and _is_safe(name, new)):
        return f"{key} has changed"
    return f"{key} was {_with_public_urls(old)!r:.200}, now {_with_public_urls(new)!r:.200}"


@functools.cache
def is_built_in(env_id: str) -> bool:
    """Whether `env_id` is the name of an environment that comes with marl-llm."""
    entries = entry_points(group=ENTRY_POINT_GROUP, name=env_id)
    return any(entry.dist and entry.dist.name.replace("_", "-") == "marl-llm" for entry in entries)


def conceal_settings(config: Config) -> None:
    """Masks the likely credentials of `config` in this process's messages."""
    conceal(_secrets_among("", config.model_dump(exclude={"env"})))
    for args in (config.env.args, *config.env.levels.values()):
        conceal_arguments(config.env.id, args, config.env.public_args)


def conceal_arguments(env_id: str, args: Mapping[str, Any], declared: Collection[str] = ()) -> None:
    """Masks the likely credentials among `args`, and among the environment variables, in messages."""
    private = {name: value for name, value in args.items() if name not in DATA_ARGUMENTS}
    shown = set(_leaves("env.args", public_arguments(env_id, private, declared)))
    for key, value in set(_leaves("env.args", private)) - shown:
        conceal(_secrets_in(key, value))
    for name, value in os.environ.items():
        if _CREDENTIAL_VARIABLE.fullmatch(name) and len(value.strip()) >= _SHORTEST_TOKEN:
            conceal({value.strip(): name})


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
    """Yields each value that is no mapping or list, with its dotted key. A list's items share its key."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}".removeprefix("."), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(key, item)
    elif isinstance(value, str | int):
        yield key, value


def _secrets_among(prefix: str, values: Any) -> dict[str, str]:
    secrets: dict[str, str] = {}
    for key, value in _leaves(prefix, values):
        secrets |= _secrets_in(key, value) if _FREE_KEY.search(key) else _secrets_in_urls(key, str(value))
    return secrets


def _secrets_in(key: str, value: str | int) -> dict[str, str]:
    """The parts of a private value to mask. Plain words stay, since messages use them for other things."""
    text = str(value)
    words = [word for word in text.split() if _looks_like_a_token(word)]
    # Short words and numbers, such as the `key` of a table, would be found inside other words.
    is_common = len(text) < _SHORTEST_SECRET or (text.isalpha() and len(text) < _SHORTEST_TOKEN)
    if _names_a_credential(key) and not is_common:
        words.append(text)
    return dict.fromkeys(words, key) | _secrets_in_urls(key, text)


def _secrets_in_urls(key: str, text: str) -> dict[str, str]:
    """The password of each URL in `text`, and whatever in its login, path or query looks like a token."""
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
    """Whether `word` is long, and is no URL, path, reference to code, or name such as `RedTeam_1`."""
    if len(word) < _SHORTEST_TOKEN or "://" in word or word.startswith(("/", "./", "~/")) or code_file(word):
        return False
    return not _PLAIN_NAME.fullmatch(word) and not os.path.exists(word)
