"""All that today's code knows of the files that releases 0.1.0 and 0.2.0 stored.

Each function takes what a file holds, and returns it as today's code would have written it. What
is up to date passes unchanged, and no stored file is rewritten. To change a format, raise its
version and add a step here.
"""

import functools
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from marl_llm.config.algorithm import AUTO
from marl_llm.config.loading import flatten, load_config
from marl_llm.config.privacy import is_built_in
from marl_llm.config.schema import Config
from marl_llm.env.splits import SPLITS, reading_as
from marl_llm.errors import InputError
from marl_llm.types import ADAPTER_FILES
from marl_llm.utils.seeding import normalized

log = logging.getLogger("marl_llm")
Record = dict[str, Any]

_RENAMED_RATIOS = {"token": "sequence_mean", "sum": "sequence_sum", "word": "sequence_word_mean"}
# Up to 0.2.0, a run stored these as numbers even if its user gave none.
_CLIP_KEYS = ("clip_low", "clip_high")
_CLIP_RANGES = {"dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4), "cispo": (1.0, 4.0)}
_LAYER_KEYS = ("target_modules", "target_parameters", "exclude_modules", "rank_pattern", "alpha_pattern")


def config_values(values: Record) -> Record:
    """Upgrades the content of a `config.yaml`."""
    env, evaluation, algorithm = (values.get(name) for name in ("env", "eval", "algorithm"))
    if isinstance(env, dict) and "read_as" not in env:
        # `problems/earlier.py` then reads the run's files as its release did.
        values = values | {"env": env | {"read_as": "0.2.0"}}
        if isinstance(evaluation, dict) and not evaluation.get("temperature"):
            values["eval"] = evaluation | {"samples": 1}  # all were the same play
    if isinstance(algorithm, dict) and "ratio" in algorithm:
        values = values | {"algorithm": algorithm | {"ratio": _ratio(algorithm["ratio"])}}
    return values


def with_earlier_defaults(config: Config) -> Config:
    """Returns `config` as releases up to 0.2.0 understood it, for the runs that they began."""
    given = config.train.model_fields_set
    earlier = {
        "algorithm.name": "at_grpo" if config.algorithm.name == AUTO else config.algorithm.name,
        "env.read_as": "0.2.0",
        "train.start_step": config.train.start_step or "last",
        "sampling.max_new_tokens": config.sampling.max_new_tokens or 16,
        "train.steps": 100 if config.train.steps is None and "steps" not in given else config.train.steps,
        "eval.every": 25 if config.eval.every == "auto" else config.eval.every,
        "eval.best_by": "success_rate" if config.eval.best_by == AUTO else config.eval.best_by,
        "eval.samples": config.eval.samples if config.eval.temperature else 1,
    }
    return load_config(config, earlier)


def _differs_only_by_frozen_roles(config: Config, stored: Config) -> bool:
    """Whether the stored `policies` may be those of `config`, with what its environment froze."""
    if config.env.id != "verifiers" or not isinstance(stored.policies, dict):
        return False
    return config.policies == ("shared" if "shared" in stored.policies.values() else "per_role")


def config_as_begun(config: Config, stored: Config | None, policies: Mapping[str, str]) -> Config:
    """Adds to the `config` of a resume what the run's release decided, and its user never wrote."""
    if stored and config.algorithm.name == AUTO:  # a run keeps the method that it began with
        config = load_config(config, {"algorithm.name": stored.algorithm.name})
    if stored and _differs_only_by_frozen_roles(config, stored):
        config = config.model_copy(update={"policies": stored.policies})
    if stored:
        config = _with_stored_clips(config, stored)
    # 0.1.0 named a policy after its role in this way, and so gave similar roles one adapter.
    named = {role: re.sub(r"[^\w. -]|^[. ]|^$", "_", role)[:100] for role in policies}
    shares_by_accident = policies == named and len(set(named.values())) < len(named)
    if shares_by_accident and config.policies == "per_role":
        config = load_config(config, {"policies": policies})
    return with_earlier_defaults(config) if stored and stored.env.read_as else config


def _with_stored_clips(config: Config, stored: Config) -> Config:
    filled_in = {
        f"algorithm.{key}": clip
        for key, clip in _default_clips(stored.algorithm.name).items()
        if getattr(config.algorithm, key) is None and getattr(stored.algorithm, key) == clip
    }
    return load_config(config, filled_in)


def _default_clips(algorithm: str) -> dict[str, float]:
    return dict(zip(_CLIP_KEYS, _CLIP_RANGES.get(algorithm, (0.2, 0.2)), strict=True))


def without_new_options(stored: Config, config: Config) -> Config:
    """Drops the options for reading a file from `config`, where the run's release guessed them."""
    if not stored.env.read_as:
        return config
    env = _plain_files(stored.env.model_dump(), config.env.model_dump())
    return load_config(config, {"env": env})


def _plain_files(before: Any, now: Any) -> Any:
    if isinstance(before, str) and isinstance(now, dict) and "path" in now:
        return now["path"]
    if isinstance(before, dict) and isinstance(now, dict):
        return {key: _plain_files(before.get(key), value) for key, value in now.items()}
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        return list(map(_plain_files, before, now))
    return now


def _ratio(name: Any) -> Any:
    return _RENAMED_RATIOS.get(name, name) if isinstance(name, str) else name


def description(stored: Record) -> Record:
    """Upgrades a `run.json` or a `team.json`. 0.1.0 could only train adapters."""
    return {"full": [], "changes": [], **stored}


def was_game(config: Config, metrics: Iterable[Record]) -> bool:
    """Whether a run whose `run.json` does not say so trained as a game."""
    if config.algorithm.game is not None:
        return config.algorithm.game
    tags = (tag for row in metrics for tag in row)
    return any(tag.startswith("train/role/") and tag.endswith("/win_rate") for tag in tags)


def inputs(stored: Record, now: Record, config: Config) -> tuple[Record, Record]:
    """Makes an `inputs.json` and today's fingerprints comparable, and returns both."""
    if is_built_in(config.env.id):  # its code was compared then, and an upgrade changes it
        stored = {key: files for key, files in stored.items() if key != "env.id"}
    # A file may have gained options for reading it, and with them the key `path`.
    return stored, {key.replace(".path", ""): files for key, files in now.items()} | now


def checkpoint_notes(notes: Record, state: Mapping[str, Any]) -> Record:
    """Upgrades the notes of a checkpoint, whose tensors are in `state`."""
    if "tokens" not in notes:  # the best adapters, from which no run resumes
        return notes
    spiral_baselines = {
        name.removeprefix("baseline/"): float(tensor)
        for name, tensor in state.items()
        if name.startswith("baseline/")
    }
    return {"share_before": 0.0, "refilled": 0, "game": False, "estimator": spiral_baselines or None, **notes}


def stored_layers(adapters: Mapping[str, Mapping[str, bytes]]) -> dict[str, Record]:
    """Returns, by policy, the fields of PEFT's `LoraConfig` that put it on its stored layers.

    For 0.1.0, `all-linear` included a model's experts and its vision tower.
    """
    layers = {}
    for policy, files in adapters.items():
        stored = json.loads(files.get(ADAPTER_FILES[0], b"{}"))
        layers[policy] = {
            key: set(value) if isinstance(value, list) else value
            for key, value in stored.items()
            if key in _LAYER_KEYS
        }
    return layers


def validation_row(row: Record, count_problems: Callable[[], int]) -> Record:
    """Adds the number of problems to a validation's metrics, and its rates' standard errors."""
    count = row["eval/problems_scored"] if "eval/problems_scored" in row else count_problems()
    rates = {tag: rate for tag, rate in row.items() if re.fullmatch("eval/(?!stderr/).*_rate", tag)}
    errors = {
        tag.replace("eval/", "eval/stderr/", 1): math.sqrt(rate * (1 - rate) / (count - 1))
        for tag, rate in rates.items()
        if count > 1 and rate is not None and 0 <= rate <= 1
    }
    return {"eval/problems_scored": count, **errors, **row}


def logs_best_of_k(row: Mapping[str, Any]) -> bool:
    """Whether a step's `train/success_rate` is of the time when `at_grpo` logged the best of K."""
    return "train/success_rate" in row and "train/crashes" not in row


def imitated_entry(notes: Record, read_config: Callable[[], Config]) -> Record | None:
    """Returns the line of `trained.jsonl` for the prompts that a checkpoint noted as imitated.

    Its `chats` are the whole file, since the release did not record which it had imitated.
    """
    prompts = notes.get("imitated")
    if not prompts:
        return None
    chats = _chats_in(read_config().supervised.source)
    return {"step": 0, "prompts": prompts, "unnamed": prompts, "chats": chats}


def _chats_in(source: str) -> list[str]:
    from marl_llm.problems import load_problems  # imports pyarrow
    from marl_llm.problems.splitting import row_questions

    if not Path(source).is_file():
        return []
    try:
        with reading_as("0.2.0"):
            chats = load_problems(source)
    except InputError as error:
        log.warning("Imitated chats are recognised only by their first prompts. supervised.source: %s", error)
        return []
    rows = [row for split in SPLITS for row in chats.split(split)]
    return [f" {normalized(text)} " for text in row_questions(rows)]


def step_of_only_copy(record: Record) -> int | None:
    """Returns the step of a saved test that exists only under its name without a step."""
    return None if "copy_of" in record else record.get("settings", {}).get("step")


def sweep_record(stored: Record) -> Record:
    """Upgrades the record of a sweep's run, or the entry of a variant in `sweep.json`."""
    record = dict(stored)
    if "settings" in record:
        record["settings"] = {
            key: _ratio(value) if key.endswith("algorithm.ratio") else value
            for key, value in record["settings"].items()
        }
    if "result" in record:
        record["result"] = _test_result(record["result"])
    return record


def _test_result(stored: Record) -> Record:
    counts = {"trained_problems": 0, "failures": 0, "unscored": 0}
    measure = "reward" if stored.get("reward") and not stored.get("success_rate") else "success_rate"
    result = {"game": False, "roles": {}, "measure": measure, "by_problem": {}, **counts, **stored}
    result["settings"] = {"step": None, "split": "test", **stored.get("settings", {})}
    if "problems" in stored:
        result["problems"] = {name: _test_result(one) for name, one in stored["problems"].items()}
    return result


def sweep_config(config: Config, trained: Iterable[Mapping[str, Any]]) -> Config:
    """Returns `config` as its sweep's release took it, judging by the `trained` runs' settings."""
    if not any(recorded_value(settings, "env.read_as") for settings in trained if settings):
        return config
    # The sweep's problems were accepted when it began, so its new runs do not check them either.
    return load_config(with_earlier_defaults(config), {"env.check_problems": False})


def recorded_value(settings: Mapping[str, Any], key: str) -> Any:
    """Returns a key's value in a sweep's record. A release that lacked the key had its default."""
    section, _, name = key.rpartition(".")
    if section.endswith("algorithm") and name in _CLIP_KEYS and settings.get(key) is None:
        return _default_clips(settings.get(f"{section}.name", ""))[name]
    if key in settings:
        return settings[key]
    if key in implied_values():
        return implied_values()[key]
    # A role's or a recipe's keys have defaults only where that section is there.
    if not any(other.startswith(f"{section}.") for other in settings):
        return None
    return _section_defaults(section.rpartition(": ")[2]).get(name)


@functools.cache
def implied_values() -> Record:
    """Returns what each key is if a sweep's record lacks it."""
    return flatten(with_earlier_defaults(Config()).model_dump())


@functools.cache
def _section_defaults(section: str) -> Record:
    """Returns the defaults of a role's or a recipe's dotted `section`, and none for any other."""
    group, _, name = section.partition(".")
    if group not in ("roles", "recipes"):
        return {}
    try:
        return load_config({group: {name: {}}}).model_dump()[group][name]
    except InputError:  # no recipe of ours
        return {}
