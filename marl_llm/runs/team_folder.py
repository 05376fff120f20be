"""The layout of an exported team, and finding one on the disk or the Hub."""

import json
import os
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from marl_llm.config.loading import Overrides, load_config
from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.runs.folder import RunFolder
from marl_llm.runs.redaction import WITHHELD, redact, withheld_keys

_ON_HUB = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>\S+))?")


class TeamFolder(RunFolder):
    """A run folder's `config.yaml` and `adapters/`, with `team.json` in place of `run.json`."""

    DESCRIPTION = "team.json"

    def config(self, overrides: Overrides = ()) -> Config:
        """Returns the redacted configuration, so that only `overrides` can name code or a server."""
        return load_config(redact(super().config()), overrides)

    def saved_adapter(self, policy: str) -> Path | None:
        if policy not in self.description()["adapters"]:
            return None
        path = self.adapter(policy) / self.files_of(policy)[0]
        try:
            imports = json.loads(path.read_bytes()).get("megatron_config")  # PEFT would import megatron_core
        except (OSError, ValueError, AttributeError) as error:
            raise InputError(f"{path} is missing or damaged: {error}. Get the team again.") from None
        if imports:
            raise InputError(f"{path} sets megatron_config, which names code to import. Use plain LoRA.")
        return path.parent


def open_saved(path: str | PathLike[str]) -> RunFolder:
    """Opens the folder of a run or of an exported team."""
    is_team = TeamFolder(Path(path).expanduser()).exists
    return TeamFolder.open(path) if is_team else RunFolder.open(path)


def find_team(source: str | PathLike[str]) -> RunFolder:
    """Opens a folder, or downloads `owner/name[@revision]`. A mistyped `runs/name` is not looked up."""
    match = _ON_HUB.fullmatch(source) if isinstance(source, str) else None
    if not match or os.path.exists(match["owner"]):
        return open_saved(source)
    team = TeamFolder.open(_download(match["repo"], TeamFolder.DESCRIPTION, match["revision"]).parent)
    adapters = [
        f"adapters/{policy}/{name}"
        for policy in team.description()["adapters"]
        for name in team.files_of(policy)
    ]
    for name in ("config.yaml", *adapters):
        _download(match["repo"], name, team.path.name)  # the snapshot's commit, so that all is of one upload
    return team


def _download(repo: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, name, revision=revision))
    except Exception as error:  # it raises many kinds, of its own and of its network library
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"'{repo}' is no folder here, and its {name} cannot be had from the Hub. Name a run, or a team "
            f"from `marl-llm export`; a private one needs `hf auth login`. ({reason})"
        ) from error


_WHOLE_MODELS = ", except a folder with `model.safetensors`, which is a whole model"
_QUANTIZED = """
The base model was quantised to {} in training, and `load_team` quantises it again. On the full weights the
adapters may reply differently.
"""
_CARD = """\
---
{header}---

# A team of language-model agents

LoRA adapters, trained together by marl-llm with {algorithm} on {environment}. {result}

| role | base model | adapter |
|---|---|---|
{rows}
{quantized}
## Use

```python
import marl_llm

team = marl_llm.load_team("FOLDER_OR_HUB_NAME"{overrides})
team.reply(team.roles[0], "Your prompt")
```
{withheld}
Each adapter is plain LoRA, for `PeftModel.from_pretrained` or vLLM's `--lora-modules`{full}.
`team.json` maps roles to adapters. `config.yaml` holds the settings, with each role's system prompt and stop
strings under `roles`.
"""


def model_card(config: Config, models: Mapping[str, str], description: Mapping[str, Any]) -> str:
    """Returns the card's text. `config` is already redacted, and `models` gives each role's base model."""
    public = sorted(set(models.values()) - {WITHHELD})
    header = {"library_name": "peft", "tags": ["lora", "marl-llm", "multi-agent", "reinforcement-learning"]}
    rows = [
        (role, models[role], f"adapters/{policy}" if policy in description["adapters"] else "none")
        for role, policy in description["policies"].items()
    ]
    keys = withheld_keys(config)
    to_load = {key: "MODEL_FOLDER" for key in keys if key.startswith(("model.", "roles."))}
    to_play = ", ".join(_text(key) for key in keys if key.startswith("env."))
    return _CARD.format(
        header=yaml.safe_dump(header | ({"base_model": public} if public else {})),
        algorithm=_text(config.algorithm.name),
        environment="its author's own environment" if config.env.id == WITHHELD else _text(config.env.id),
        result=_result(description),
        quantized=_QUANTIZED.format(config.model.quantize) if config.model.quantize else "",
        rows="\n".join(f"| {' | '.join(map(_text, row))} |" for row in rows),
        overrides=f", {to_load!r}" if to_load else "",
        full=_WHOLE_MODELS if description.get("full") else "",
        withheld=f"\nFor `team.play`, give these keys as overrides too: {to_play}.\n" if to_play else "",
    )


def _result(description: Mapping[str, Any]) -> str:
    step = description["step"]
    if step is None:
        return ""
    figures = []
    if (success := description["validation_success_rate"]) is not None:
        figures.append(f"{success:.1%} success")
    if (reward := description.get("validation_reward")) is not None:
        figures.append(f"a mean reward of {reward:z.3g}")
    if not figures:
        return f"They are those of step {step}."
    return (
        f"They are those of step {step}, with {' and '.join(figures)} on the run's validation problems. "
        "That is no test result: a step may have been chosen by it."
    )


def _text(text: str) -> str:
    """Character references keep a name from being read as Markdown or HTML."""
    return re.sub(r"[^\w ./()-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", text)
