"""Tells the files in `env.args` that an environment only reads from those that it writes, such as a log.

One that is still the same after training steps is only read. A later change to it is then refused.
"""

from marl_llm.config.schema import Config
from marl_llm.runs.folder import Fingerprints, RunFolder
from marl_llm.training.fingerprints import READ, config_key, file_digests


def with_known_reads(folder: RunFolder, inputs: Fingerprints) -> Fingerprints:
    """Returns `inputs` with only those files marked as read that the run has found to be so."""
    known = folder.inputs()
    return {key: files for key, files in inputs.items() if key in known or not key.endswith(READ)}


def note_reads(folder: RunFolder, config: Config, at_start: Fingerprints) -> None:
    """Marks the files as read that are still as they were `at_start`, and no others."""
    candidates = {key: files for key, files in at_start.items() if key.endswith(READ)}
    if not candidates:
        return
    keys = set(map(config_key, candidates))
    now = file_digests(config, keys.__contains__)
    others = {key: files for key, files in folder.inputs().items() if key not in candidates}
    folder.write_inputs(others | {key: files for key, files in candidates.items() if now.get(key) == files})
