"""The README.md of an exported team."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from marl_llm.config.schema import Config
from marl_llm.runs.redaction import WITHHELD, withheld_keys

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
