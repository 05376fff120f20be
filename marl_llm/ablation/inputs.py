"""Keeps a sweep from putting runs with different models, problems or code into one table."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from marl_llm.ablation.store import Slot
from marl_llm.config.loading import load_config
from marl_llm.config.schema import Config
from marl_llm.errors import InputError
from marl_llm.runs.folder import Fingerprints, RunFolder
from marl_llm.training.changed_files import (
    acceptance,
    changed_models,
    compare,
    describe,
    holds_problems,
    is_accepted,
)
from marl_llm.training.fingerprints import CODE, READ, config_key, file_digests


def check_same_files(slots: Iterable[Slot], configs: Mapping[str, Config]) -> None:
    """Refuses to go on with a sweep if one of its runs was made with other files than are here now.

    Args:
        slots: the runs that the sweep has listed.
        configs: the variants that its file has now.
    """
    by_variant: dict[str, Fingerprints] = {}  # a variant's seeds name the same files
    for slot in slots:
        run = slot.run
        if not (run.is_set_up and (slot.has_trained or "result" in slot.record())):
            continue
        stored = run.config()
        before = {key: files for key, files in run.inputs().items() if _is_compared(key, stored)}
        if slot.variant not in by_variant:
            by_variant[slot.variant] = file_digests(stored, set(map(config_key, before)).__contains__)
        now = by_variant[slot.variant]
        changes = compare({key: files for key, files in before.items() if key in now}, now)
        config = configs.get(slot.variant) or next(iter(configs.values()))
        rules = {key: text for key, text in changes.items() if key.endswith((CODE, READ))}
        data = {
            key: text for key, text in changes.items() if holds_problems(key) or key == "supervised.source"
        }
        data |= changed_models(run, stored)
        if data:
            raise InputError(
                f"{slot} ran with other files than are here now, and one table must not mix them. "
                f"{describe(data)}. Put them back, or give the sweep a new --out."
            )
        if refused := {key: text for key, text in rules.items() if not is_accepted(config, key)}:
            raise InputError(
                f"{slot} ran with other code or files than are here now. {describe(refused)}. Put them back, "
                f"or give the sweep a new --out. If the results stay comparable, "
                f"add {acceptance(refused)}."
            )


def digests_of_test(config: Config, overrides: Mapping[str, Any]) -> Fingerprints:
    """Returns the digests of the problem files and pictures that only the test plays."""
    try:
        tested = load_config(config, overrides)
    except InputError as error:
        raise InputError(f"for the test, {error}") from None
    named = tuple(f"{key}." for key in ("eval.problems", *overrides))
    digests = file_digests(tested, lambda key: f"{key}.".startswith(named))
    return {key: files for key, files in digests.items() if key.startswith("eval.") or holds_problems(key)}


def _is_compared(key: str, config: Config) -> bool:
    if key == "supervised.source":  # another variant's run may grow, which the sweep's settings follow
        return not RunFolder(Path(config.supervised.source)).exists
    return key.startswith(("env.", "algorithm."))
