"""An exported team: its layout, what stays out of it, and finding one on the disk or the Hub.

Credentials, problems, local paths and code to import stay out. An export removes them to protect
the author, and loading removes them again to protect the reader. An environment that the author
has shipped lies apart, and is read only with the reader's consent.
"""

import contextlib
import json
import os
import re
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

from marl_llm.config.fields import PRIVATE
from marl_llm.config.loading import Overrides, flatten, load_config, read_yaml
from marl_llm.config.privacy import DATA_ARGUMENTS, is_built_in, is_url, public_settings
from marl_llm.config.schema import Config
from marl_llm.config.tagged import Place, Reference, portable, references, with_values
from marl_llm.errors import WITHHELD, InputError
from marl_llm.runs.folder import RunFolder

SHIPPED_ENV = PurePosixPath("environment/env.yaml")  # its `id` and `args`
IN_TEAM = "team:"  # begins a path there that is within its folder
_ON_HUB = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>\S+))?")
_PATH = re.compile(r"(hf:)?(~[\w.-]*|\.\.?|[A-Za-z]:)?[/\\]+[\w.~]")
_CODE = re.compile(r".+:\w+", re.DOTALL)


@dataclass(frozen=True)
class TeamFolder(RunFolder):
    """A run folder's `config.yaml` and `adapters/`, with `team.json` in place of `run.json`."""

    DESCRIPTION = "team.json"

    trusted: bool = False  # the reader lets its shipped environment run

    @property
    def shipped(self) -> list[str]:
        """The files of the environment that it brings, if any."""
        return self.description().get("environment", [])

    def config(self, overrides: Overrides = ()) -> Config:
        """Returns it redacted, so that only `overrides` can name code or a server."""
        path = self.path / "config.yaml"
        values = read_yaml(path)
        if isinstance(values, dict) and "base" in values:  # it would read a file on this machine
            raise InputError(f"{path} names a `base`, which no export does. Get the team again.")
        config = redact(super().config())
        if self.trusted:
            env = _found_in(read_yaml(self.path / SHIPPED_ENV), (self.path / SHIPPED_ENV).parent.absolute())
            config = with_values(config, {("env", key): value for key, value in env.items()})
        return load_config(config, overrides)

    def saved_adapter(self, policy: str) -> Path | None:
        if policy not in self.description()["adapters"]:
            return None
        path = self.adapter(policy) / self.files_of(policy)[0]
        try:
            names_code = json.loads(path.read_bytes()).get("megatron_config")
        except (OSError, ValueError, AttributeError) as error:
            raise InputError(f"{path} is missing or damaged: {error}. Get the team again.") from None
        if names_code:  # PEFT would import it
            raise InputError(f"{path} sets megatron_config, which names code to import. Use plain LoRA.")
        return path.parent


def _found_in(value: Any, folder: Path) -> Any:
    """Returns the shipped settings `value`, with each of their paths within `folder`."""
    if isinstance(value, dict):
        return {key: _found_in(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_found_in(item, folder) for item in value]
    is_shipped = isinstance(value, str) and value.startswith(IN_TEAM)
    return f"{folder}/{value.removeprefix(IN_TEAM)}" if is_shipped else value


def open_saved(path: str | PathLike[str]) -> RunFolder:
    """Opens the folder of a run or of an exported team."""
    is_team = TeamFolder(Path(path).expanduser()).exists
    return TeamFolder.open(path) if is_team else RunFolder.open(path)


def find_team(source: str | PathLike[str], trust_code: bool = False) -> RunFolder:
    """Opens a run or a team. With `trust_code`, an exported team plays the environment that it brings."""
    folder = _here_or_from_hub(source, trust_code)
    if not trust_code:
        return folder
    if not (isinstance(folder, TeamFolder) and folder.shipped):
        raise InputError(f"--trust-code: {source} is no team that was exported with its code. Leave it out.")
    return replace(folder, trusted=True)


def _here_or_from_hub(source: str | PathLike[str], with_environment: bool) -> RunFolder:
    """Opens a folder, or downloads `owner/name[@revision]` unless `owner` is a folder here."""
    match = _ON_HUB.fullmatch(source) if isinstance(source, str) else None
    if not match or os.path.exists(match["owner"]):
        return open_saved(source)
    snapshot = _download(match["repo"], TeamFolder.DESCRIPTION, match["revision"]).parent
    team = TeamFolder.open(snapshot)
    adapters = [
        f"adapters/{policy}/{name}"
        for policy in team.description()["adapters"]
        for name in team.files_of(policy)
    ]
    for name in ("config.yaml", *adapters, *(team.shipped if with_environment else ())):
        _download(match["repo"], name, snapshot.name)  # a commit, so that all is of one upload
    with contextlib.suppress(InputError):  # its author may have removed it
        _download(match["repo"], team.trained.name, snapshot.name)
    return team


def _download(repo: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, name, revision=revision))
    except Exception as error:  # it raises many kinds, of its own and of its network library
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"'{repo}' is no folder here, and its {name} cannot be had from the Hub. "
            "Name a run, or a team from `marl-llm export`; a private one needs `hf auth login`. "
            f"({reason})"
        ) from error


def for_publishing(config: Config) -> Config:
    """Returns `config` as an exported team holds it: redacted, with only what is known as safe."""
    return redact(load_config(public_settings(config)))


def redact(config: Config) -> Config:
    """Returns `config` for any machine, with `WITHHELD` for problems, paths, servers and code."""
    config = portable(config)
    changes: dict[Place, Any] = {}
    for reference in references(config):
        if reference.kind == "start":
            changes[reference.place] = None  # it lives on in the adapters
        elif reference.place[0] != "env" and _is_local(reference):
            changes[reference.place] = WITHHELD
    for role, settings in config.roles.items():
        if settings.endpoint:
            changes["roles", role, "endpoint"] = None
            changes["roles", role, "model"] = WITHHELD
    changes["env", "args"] = _harmless_arguments(config.env.id, config.env.args)
    if ":" in config.env.id:
        changes["env", "id"] = WITHHELD
    return with_values(config, changes)


def withheld_keys(config: Config) -> list[str]:
    return [key for key, value in flatten(config.model_dump()).items() if value == WITHHELD]


def is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(_PATH.match(value))


def _is_local(reference: Reference) -> bool:
    """Whether it may name a file of the author's. In a free mapping any text may be a relative path."""
    return reference.kind == "data" or reference.setting.has(PRIVATE) or is_path(reference.value)


def _harmless_arguments(env_id: str, args: dict[str, Any]) -> dict[str, Any]:
    """Returns `env.args` with `WITHHELD` for each argument that is not known to be harmless."""
    built_in = is_built_in(env_id)
    kept = dict.fromkeys(args, WITHHELD)
    kept |= {name: value for name, value in args.items() if _is_harmless(name, value, built_in)}
    if env_id == "program" and "roles" in args:
        kept["roles"] = args["roles"]  # a pattern may look like a path, and `serve` needs it
    if env_id == "verifiers":  # these name modules to import
        kept |= dict.fromkeys(args.keys() & {"taskset", "options"}, WITHHELD)
    if env_id == "chain_of_agents" and kept.get("team") == WITHHELD:
        kept["args"] = WITHHELD  # another environment's, which may be its problems
    return kept


def _is_harmless(name: str, value: Any, built_in: bool) -> bool:
    if value is None or isinstance(value, bool | int | float):
        return True
    if name in (*DATA_ARGUMENTS, "judge", "command", "mcp"):  # the last two would be run
        return False
    if not built_in:  # any list or text might be its problems, so only a word is kept
        return isinstance(value, str) and bool(re.fullmatch(r"[\w-]{1,40}", value))
    if isinstance(value, dict):
        return all(_is_harmless(inner, item, built_in) for inner, item in value.items())
    if isinstance(value, list | tuple):
        return all(_is_harmless(name, item, built_in) for item in value)
    if isinstance(value, str):
        return not (is_path(value) or is_url(value) or _CODE.fullmatch(value))
    return True
