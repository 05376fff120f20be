"""What stays out of a published team: credentials, problems, local paths, and code to import.

Export applies `for_publishing` to protect the author, and `load_team` applies `redact` to protect the reader.
"""

import re
from typing import Any

from marl_llm.config.loading import flatten, load_config
from marl_llm.config.paths import references
from marl_llm.config.placement import unplaced
from marl_llm.config.privacy import DATA_ARGUMENTS, is_built_in, is_url, public_settings
from marl_llm.config.schema import Config
from marl_llm.errors import WITHHELD

_PATH = re.compile(r"(hf:)?(~[\w.-]*|\.\.?|[A-Za-z]:)?[/\\]+[\w.~]")
_CODE = re.compile(r".+:\w+", re.DOTALL)


def for_publishing(config: Config) -> Config:
    """Returns `config` as an exported team holds it: redacted, and with only what is known to be safe."""
    return redact(load_config(public_settings(config)))


def redact(config: Config) -> Config:
    """Returns `config` without placement keys, and with `WITHHELD` for problems, paths, servers and code."""
    values = unplaced(config).model_dump()
    values["eval"]["problems"], values["env"]["levels"] = {}, {}
    values["train"]["start_step"] = None
    values["recipes"]["self_play"] = None  # its opponents may be local runs and servers
    for reference in references(values):
        if reference.slot == "start_from" and reference.kind == "model":
            reference.set(None)  # it lives on in the adapters
        elif not reference.key.startswith("env.") and (reference.kind == "data" or is_path(reference.value)):
            reference.set(WITHHELD)
    for role in values["roles"].values():
        if role["endpoint"]:
            role.update(endpoint=None, model=WITHHELD)
    # The environment's arguments are kept only if they are known to be harmless.
    env = values["env"]
    built_in = is_built_in(env["id"])
    env["args"] = {
        name: value if _harmless(name, value, built_in) else WITHHELD for name, value in env["args"].items()
    }
    if env["id"] == "chain_of_agents" and env["args"].get("team") == WITHHELD:
        env["args"]["args"] = WITHHELD  # another environment's, which may be its problems
    if ":" in env["id"]:
        env["id"] = WITHHELD
    return load_config(values)


def withheld_keys(config: Config) -> list[str]:
    return [key for key, value in flatten(config.model_dump()).items() if value == WITHHELD]


def is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(_PATH.match(value))


def _harmless(name: str, value: Any, built_in: bool) -> bool:
    if value is None or isinstance(value, bool | int | float):
        return True
    if name in (*DATA_ARGUMENTS, "judge"):
        return False
    if built_in and isinstance(value, dict):
        return all(_harmless(inner, item, built_in) for inner, item in value.items())
    if built_in and isinstance(value, list | tuple):
        return all(_harmless(name, item, built_in) for item in value)
    if built_in:
        return not (isinstance(value, str) and (is_path(value) or is_url(value) or _CODE.fullmatch(value)))
    # Of another environment's arguments, any list or text might be its problems.
    return isinstance(value, str) and bool(re.fullmatch(r"[\w-]{1,40}", value))
