"""Checkpoints, and the adapters that were best on validation.

Each is one safetensors file, so it is written atomically and opening it executes nothing.
"""

import contextlib
import json
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from marl_llm.errors import InputError, suggest
from marl_llm.runs import migrate
from marl_llm.runs.best import REWARD, SCORE, ranking, reports_success, retire, retire_outdated
from marl_llm.runs.folder import FORMAT_VERSION, Adapters, RunFolder, check_version, read_metrics
from marl_llm.utils.files import replacing, sync, writing

log = logging.getLogger("marl_llm")
_FILES = "files/"
_NOTES = "notes.json"


@dataclass(frozen=True)
class Checkpoint:
    """A run's state after one step. Random streams, problems and schedules follow from it."""

    step: int
    adapters: Adapters
    state: Mapping[str, Tensor] = field(default_factory=dict)  # the learner's and the critic's
    score: float | None = None  # the best adapters' success rate on validation
    notes: Mapping[str, Any] = field(default_factory=dict)  # plain data, such as the recipes' state


def save_checkpoint(folder: RunFolder, checkpoint: Checkpoint, keep: int) -> None:
    """Writes `checkpoint` and the run's `adapters/`, and keeps the last `keep` checkpoints."""
    with writing(folder.metrics):
        folder.metrics.touch()
        sync(folder.metrics)  # after a power cut, no checkpoint may be ahead of the metrics
    _write(folder.checkpoint(checkpoint.step), checkpoint)
    folder.write_adapters(checkpoint.adapters)
    _prune(folder, keep)


def keep_if_best(
    folder: RunFolder,
    step: int,
    metrics: Mapping[str, float],
    adapters: Callable[[], Adapters],
    best_by: str = "success_rate",
) -> None:
    """Saves the adapters of `step` if its validation metric `best_by` is the highest so far.

    A minus before the name asks for the lowest. Of equal values the later wins. Until the run has had
    a success, which some environments never report, the reward decides.
    """
    if SCORE not in metrics:
        return
    tag, sign = ranking(best_by)
    if tag not in metrics:
        _check_ever_reported(folder, tag.removeprefix("eval/"), metrics)
        return
    value = sign * metrics[tag]
    notes: dict[str, Any] = {} if best_by == "success_rate" else {"best": (best_by, value)}
    has_only_reward = tag == SCORE and not value and REWARD in metrics
    if has_only_reward and not reports_success(read_metrics(folder)):
        notes["reward"] = metrics[REWARD]
    retire_outdated(folder)
    if best := newest_sound(folder.best):
        ranked_by, highest = best.notes.get("best", ("success_rate", best.score))
        rank = (value, notes.get("reward", math.inf))
        best_rank = (highest, best.notes.get("reward", -math.inf))
        if ranked_by != best_by:
            retire(folder)
        elif rank < best_rank:
            return
    new_best = Checkpoint(step, adapters(), score=metrics[SCORE], notes=notes)
    _write(folder.checkpoint(step, "best"), new_best)
    _prune_best(folder)


def _check_ever_reported(folder: RunFolder, name: str, metrics: Mapping[str, float]) -> None:
    """Refuses a misspelt `eval.best_by`. A key of `info` may be reported only now and then."""
    tags = {tag for row in read_metrics(folder) for tag in row}
    if not tags & {f"train/{name}", f"eval/{name}"}:
        names = [known.removeprefix("eval/") for known in metrics]
        raise InputError(
            f"eval.best_by: validation gave no metric '{name}'. {suggest(name, names)} "
            "Mend the key and add --resume: no step is lost."
        )


def rewind(folder: RunFolder, done: int, adapters: Adapters, keep: int) -> None:
    """Puts a run's weights back to step `done` and its `adapters`, for a resume.

    Later checkpoints and best adapters, and `adapters/` if it holds others, move to `superseded/`.
    """
    kept = (folder.earlier_best(), folder.best(), folder.checkpoints())
    later = [path for files in kept for step, path in files.items() if step > done]
    for policy, files in adapters.items():
        weights = folder.adapter(policy) / folder.files_of(policy)[1]
        if done and weights.is_file() and weights.read_bytes() != files[weights.name]:
            later.append(weights.parent)
    if later:
        places = (folder.path / "superseded" / str(number) for number in count(1))
        place = next(path for path in places if not path.exists())
        with writing(place):
            for path in later:
                target = place / path.relative_to(folder.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)
        log.warning(
            "The run goes back to step %d. Weights that are not of that step are now in %s.", done, place
        )
    _prune(folder, keep)


def newest_sound(listing: Callable[[], Mapping[int, Path]], with_state: bool = True) -> Checkpoint | None:
    """Reads the newest checkpoint in `listing()` that is not damaged; None if there is none.

    Without its state, which is most of the file, only the adapters are kept in memory.
    """
    for step, path in reversed(list(listing().items())):
        try:
            return _read(step, path, with_state)
        except InputError:
            raise
        except (SafetensorError, ValueError, TypeError, AttributeError) as error:
            log.warning("%s is damaged (%s), and is passed over.", path, error)
        except (OSError, RuntimeError) as error:
            if step not in listing():  # pruned just now by the process that trains
                return newest_sound(listing, with_state)
            raise InputError(f"Cannot read {path}: {error}. Mend that, or remove the file.") from None
    return None


def newest_notes(folder: RunFolder) -> dict[str, Any]:
    """Reads the newest checkpoint's notes, without its weights and so without its checksum."""
    for path in reversed(folder.checkpoints().values()):
        with contextlib.suppress(SafetensorError, ValueError, OSError), safe_open(path, "pt") as file:
            return json.loads(file.get_tensor(_NOTES).numpy().tobytes())
    return {}


def _prune(folder: RunFolder, keep: int) -> None:
    for old in list(folder.checkpoints().values())[:-keep]:
        old.unlink()
    _prune_best(folder)


def _prune_best(folder: RunFolder) -> None:
    """Keeps the adapters that are best now, or were at a checkpoint that a resume may take."""
    best = folder.best()
    ends = (*folder.checkpoints(), math.inf)
    needed = {max((step for step in best if step <= end), default=None) for end in ends}
    for step in best.keys() - needed:
        best[step].unlink()


def _write(path: Path, checkpoint: Checkpoint) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in checkpoint.state.items()}
    for policy, files in checkpoint.adapters.items():
        for name, content in files.items():
            tensors[f"{_FILES}{policy}/{name}"] = _as_tensor(content)
    tensors[_NOTES] = _as_tensor(json.dumps(checkpoint.notes).encode())
    checksum = _checksum(tensors, tensors.__getitem__, checkpoint.score)
    header = {"format_version": FORMAT_VERSION, "score": checkpoint.score, "checksum": checksum}
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # as the umask allows, which safetensors ignores
        try:
            save_file(tensors, partial, {"marl_llm": json.dumps(header)})
        except SafetensorError as error:
            raise OSError(str(error).rpartition("I/O error: ")[2]) from error
        with contextlib.suppress(OSError):  # not every file system can
            partial.chmod(mode)


def _as_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def _read(step: int, path: Path, with_state: bool) -> Checkpoint:
    tensors = {}
    with safe_open(path, "pt") as file:
        header = json.loads((file.metadata() or {}).get("marl_llm", "{}"))
        # A newer file is not damaged, so a resume must not replace it.
        check_version(path, header.get("format_version", 1), FORMAT_VERSION)
        names = file.offset_keys()
        for name in names:
            if with_state or name == _NOTES or name.startswith(_FILES):
                tensors[name] = file.get_tensor(name)

        def read(name: str) -> Tensor:
            return tensors[name] if name in tensors else file.get_tensor(name)

        if header.get("checksum") != _checksum(names, read, header.get("score")):
            raise ValueError("its checksum is wrong")
    adapters: dict[str, dict[str, bytes]] = {}
    for key in [key for key in tensors if key.startswith(_FILES)]:
        _, policy, name = key.split("/")
        adapters.setdefault(policy, {})[name] = tensors.pop(key).numpy().tobytes()
    notes = json.loads(tensors.pop(_NOTES).numpy().tobytes()) if _NOTES in tensors else {}
    notes = migrate.checkpoint_notes(notes, tensors)
    return Checkpoint(step, adapters, tensors, header.get("score"), notes)


def _checksum(names: Iterable[str], read: Callable[[str], Tensor], score: float | None) -> str:
    digest = blake2b(json.dumps(score).encode(), digest_size=16)
    for name in sorted(names):
        tensor = read(name)
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
