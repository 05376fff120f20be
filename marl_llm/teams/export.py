"""Turns a run into a team to publish. It reads files only, and loads no model or environment."""

import glob
import json
import logging
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import psutil
import yaml

from marl_llm.config.loading import dump_config
from marl_llm.config.schema import Config
from marl_llm.errors import WITHHELD, TrainingError
from marl_llm.policies.policy import is_frozen, model_of
from marl_llm.runs.best import REWARD, SCORE, leading_measure, measure_label, reports_success
from marl_llm.runs.folder import FORMAT_VERSION, RunFolder, check_new, read_metrics
from marl_llm.runs.steps import Step, adapters_at, step_name
from marl_llm.runs.team_folder import TeamFolder, for_publishing, is_path, withheld_keys
from marl_llm.teams.shipping import shipped_environment
from marl_llm.teams.stored_team import StoredTeam, open_team
from marl_llm.training.changed_files import changed_problems, refuse_changes
from marl_llm.training.fingerprints import model_key, revisions, weight_digests
from marl_llm.utils.files import sync
from marl_llm.utils.process import if_killed

log = logging.getLogger("marl_llm")

# Any sign but a few plain ones, and an underscore that is not within a word.
_MARKUP = re.compile(r"[^\w ./()-]|(?<![^\W_])_|_(?![^\W_])")
_WHOLE_MODELS = ", except a folder with `model.safetensors`, which is a whole model"
_QUANTIZED = """
The base model was quantised to {} in training, and `load_team` quantises it again.
On the full weights the adapters may reply differently.
"""
_SHIPPED = """
`environment/` holds the task that the team was trained on. Read it first: `trust_code=True` lets
`team.play` run its code, and `marl-llm eval FOLDER_OR_HUB_NAME --trust-code` scores the team on it.
Give as overrides what its `env.yaml` withholds.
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
`team.json` maps roles to adapters. `config.yaml` holds the settings, with each role's system
prompt and stop strings under `roles`.
"""


def export_team(
    run: str | PathLike[str],
    out: str | PathLike[str],
    step: Step = None,
    accept_changed: Sequence[str] = (),
    with_code: bool = False,
    with_problems: bool = False,
) -> Path:
    """Writes a run's adapters, configuration and model card to a folder that `load_team` opens.

    `accept_changed` lists the keys whose files may differ from those in training. `with_code` adds
    the environment's code and prompts, and `with_problems` those and its files of problems.
    """
    folder = RunFolder.open(run)
    target = Path(out).expanduser()
    check_new(target)
    team = open_team(folder, {"accept_changed": list(accept_changed)}, "export")
    config = for_publishing(folder.config())
    chosen_step, adapters = adapters_at(folder, step)
    description = _description(team, chosen_step)
    environment = {}
    if with_code or with_problems:
        changes = changed_problems(folder, team.config, with_code=True)
        refuse_changes(folder, team.config, changes, option="--accept-changed")
        environment = shipped_environment(team.config, with_problems)
        description["environment"] = sorted(environment)
    files = environment | {
        TeamFolder.DESCRIPTION: json.dumps(description, indent=2).encode(),
        "config.yaml": dump_config(config).encode(),
        "README.md": model_card(config, description).encode(),
        folder.trained.name: _trained_hashes(folder, chosen_step),
    }
    for policy in description["adapters"]:
        settings, weights = folder.files_of(policy)
        cleaned = _without_paths(json.loads(adapters[policy][settings]))
        files[f"adapters/{policy}/{settings}"] = json.dumps(cleaned, indent=2).encode()
        files[f"adapters/{policy}/{weights}"] = adapters[policy][weights]
    _write_folder(target, files)
    log.info("Exported %s.", step_name(chosen_step))
    if environment:
        log.info("Read these before you share it: %s.", ", ".join(description["environment"][:20]))
    if withheld := withheld_keys(TeamFolder(target, trusted=bool(environment)).config()):
        log.info("Withheld, for whoever loads the team to supply: %s.", ", ".join(withheld))
    return target


def _description(team: StoredTeam, step: int | None) -> dict[str, Any]:
    run = team.folder.description()
    inputs = team.folder.inputs()
    model_keys = dict.fromkeys(model_key(team.config, role) for role in run["policies"])
    metrics = read_metrics(team.folder)
    validation = next((row for row in metrics if row["step"] == step), {})
    has_frozen = any(is_frozen(team.config, role) for role in run["policies"])
    # Where trained roles play each other, their mean return says nothing of how well.
    plays_itself = team.plays_a_game() and not has_frozen
    measure = leading_measure(team.config.eval.best_by, reports_success(metrics))
    return {
        "format_version": FORMAT_VERSION,
        "policies": run["policies"],
        "adapters": run["adapters"],
        "full": run["full"],
        "marl_llm": version("marl-llm"),
        "revisions": revisions(inputs),
        "weights": {key: weight_digests(inputs.get(key, {})) for key in model_keys},
        "step": step,
        "validation_success_rate": validation.get(SCORE) if reports_success(metrics) else None,
        "validation_reward": None if plays_itself else validation.get(REWARD),
        "measure": measure,
        "validation_measure": validation.get(f"eval/{measure}"),
    }


def _trained_hashes(folder: RunFolder, step: int | None) -> bytes:
    """Returns what the run trained on, without any text, so that no test of the team counts it."""
    from marl_llm.runs.trained import TrainedProblems  # imports torch

    trained = TrainedProblems()
    trained.add_run(folder, until=step)
    return trained.as_file(with_text=False)


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    return None if is_path(value) else value


def model_card(config: Config, description: Mapping[str, Any]) -> str:
    """Returns the text of the card, for a `config` that is already redacted."""
    models = {role: model_of(config, role) for role in description["policies"]}
    header: dict[str, Any] = {
        "library_name": "peft",
        "tags": ["lora", "marl-llm", "multi-agent", "reinforcement-learning"],
    }
    if public_models := sorted(set(models.values()) - {WITHHELD}):
        header["base_model"] = public_models
    rows = []
    for role, policy in description["policies"].items():
        adapter = f"adapters/{policy}" if policy in description["adapters"] else "none"
        rows.append(f"| {_text(role)} | {_text(models[role])} | {_text(adapter)} |")
    withheld = withheld_keys(config)
    to_load = {key: "MODEL_FOLDER" for key in withheld if key.startswith(("model.", "roles."))}
    to_play = ", ".join(_text(key) for key in withheld if key.startswith("env."))
    advice = f"\nFor `team.play`, give these keys as overrides too: {to_play}.\n" if to_play else ""
    if "environment" in description:
        advice = _SHIPPED
    is_public = config.env.id != WITHHELD
    algorithm = config.algorithm
    is_own_method = algorithm.own_code() or algorithm.loss == WITHHELD
    return _CARD.format(
        header=yaml.safe_dump(header),
        algorithm="its author's own method" if is_own_method else _text(algorithm.name),
        environment=_text(config.env.id) if is_public else "its author's own environment",
        result=_result(description),
        quantized=_QUANTIZED.format(config.model.quantize) if config.model.quantize else "",
        rows="\n".join(rows),
        overrides=f", {to_load!r}" if to_load else "",
        full=_WHOLE_MODELS if description["full"] else "",
        withheld=advice,
    )


def _result(description: Mapping[str, Any]) -> str:
    """Says of which step the adapters are, and how they did on validation."""
    step = description["step"]
    if step is None:
        return ""
    success, reward = description["validation_success_rate"], description["validation_reward"]
    measure, value = description["measure"], description["validation_measure"]
    by_measure = {}
    if success is not None:
        by_measure["success_rate"] = f"{success:.1%} success"
    if reward is not None:
        by_measure["reward"] = f"a mean reward of {reward:z.3g}"
    if measure.startswith("info/") and value is not None:
        by_measure[measure] = f"a mean {_text(measure_label(measure))} of {value:z.3g}"
    figures = [by_measure[name] for name in sorted(by_measure, key=lambda name: name != measure)]
    if not figures:
        return f"They are those of step {step}."
    return (
        f"They are those of step {step}, with {' and '.join(figures)} on the run's validation "
        "problems. That is no test result: a step may have been chosen by it."
    )


def _text(name: str) -> str:
    """Escapes `name`, so that it is not read as Markdown or HTML."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", name)


def _write_folder(target: Path, files: Mapping[str, bytes]) -> None:
    """Writes all of `files` to `target`, or none of them."""
    target = target.resolve()
    stem = f".{target.name[:60]}"
    partial = target.with_name(f"{stem}.{os.getpid()}.exporting")
    for leftover in target.parent.glob(f"{glob.escape(stem)}.*.exporting"):  # of a power cut, say
        owner = leftover.name.split(".")[-2]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(leftover, ignore_errors=True)
    try:
        with if_killed("rm", "-rf", "--", partial):
            for name, content in files.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                (partial / name).write_bytes(content)
                sync(partial / name)
            partial.rename(target)  # which fails unless the target is absent or empty
    except OSError as error:
        reason = error.strerror or error
        raise TrainingError(f"Cannot write {target}: {reason}. Nothing was exported.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
