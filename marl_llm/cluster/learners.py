"""The `LearnerGroup` whose learners are other processes, in groups that each have their own policies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from marl_llm.algorithms import choose_algorithm
from marl_llm.errors import TrainingError
from marl_llm.learning.data_parallel import DataParallelGroup
from marl_llm.model.backbone import PolicyWeights, converted
from marl_llm.model.tensors import local, rows_of
from marl_llm.policies.policy import distinct
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.runs.folder import Adapters
from marl_llm.types import FULL_FILES, Episode, Move, SftBatch, SftExample, TrainBatch

Arrays = Mapping[str, Any]  # as `PolicyWeights`, with an array for each tensor


def to_arrays(weights: PolicyWeights) -> Arrays:
    return converted(weights, lambda tensor: local(tensor).cpu().numpy())


def from_arrays(arrays: Arrays) -> PolicyWeights:
    return converted(arrays, torch.tensor)


class RankCall(NamedTuple):
    """A call of `LearnerRank.answer`."""

    rank: Any  # an actor or a child process
    method: str
    arguments: tuple[Any, ...] = ()


# Makes calls at the same time. It fails with the first that does: the others may be waiting for that one.
Ask = Callable[[Sequence[RankCall]], list[Any]]


class RemoteLearnerGroup:
    """A `LearnerGroup` of `LearnerRank`s.

    Args:
        groups: the ranks of each group. The policies go to the groups in turn, and any critic to the first.
        team_spec: the team.
        ask: reaches the ranks.
    """

    def __init__(self, groups: list[list[Any]], team_spec: TeamSpec, ask: Ask) -> None:
        config, policies = team_spec.config, distinct(team_spec.policies)
        self._groups = groups
        self._ask = ask
        self._all = [rank for group in groups for rank in group]
        self._critic = bool(choose_algorithm(config.algorithm).critic)
        sharded, size = config.train.ranks > 1, len(groups[0])
        # Each rank has some rows of these policies' weights. Of all else a group's ranks hold equal copies.
        self._in_shards = {policy.name for policy in policies if policy.full and sharded}
        trained = [policy.name for policy in policies if policy.trained]
        names = trained + [policy.name for policy in policies if not policy.trained]
        self._group_of = {name: groups[number % len(groups)] for number, name in enumerate(names)}
        hosts = self._call([group[0] for group in groups], "host", size) if size > 1 else [None] * len(groups)
        starts = []
        for number, (group, host) in enumerate(zip(groups, hosts, strict=True)):
            own, with_critic = names[number :: len(groups)], self._critic and number == 0
            for index, rank in enumerate(group):
                place = DataParallelGroup(index, size, sharded)
                starts.append(RankCall(rank, "start", (trained, own, place, host, with_critic)))
        ask(starts)

    def compute_advantages(self, episodes: list[Episode]) -> dict[str, float]:
        ranks = self._groups[0] if self._critic else self._all[:1]
        episodes[:], metrics = self._call(ranks, "compute_advantages", episodes)[0]
        return metrics

    def critic_values(self, moves: Sequence[Move]) -> list[list[float]]:
        return self._call(self._groups[0], "critic_values", moves)[0]

    def fit_critic(self, advantages: Sequence[list[float] | None]) -> dict[str, float]:
        return self._call(self._groups[0], "fit_critic", advantages)[0]

    def update(self, batch: TrainBatch, step: int) -> dict[str, float]:
        parts = self._call(self._all, "update", batch, step)
        gaps = [part["logprob_gap"] for part in parts if "logprob_gap" in part]
        return _merged(parts) | ({"logprob_gap": max(gaps)} if gaps else {})

    def sft_step(self, sft: SftBatch, lr: float | None) -> dict[str, float]:
        return _merged(self._call(self._all, "sft_step", sft, lr))

    def set_mask(self, policy: str, mask: Mapping[str, Tensor]) -> None:
        self._call(self._group_of[policy], "set_mask", policy, dict(mask))

    def logprobs(self, examples: Sequence[SftExample]) -> list[float]:
        return self._of_each("logprobs", examples)

    def embed(self, examples: Sequence[SftExample]) -> np.ndarray:
        return np.stack(self._of_each("embed", examples))

    def adapters(self) -> Mapping[str, PolicyWeights]:
        return {
            policy: _joined(list(map(from_arrays, parts)))
            if policy in self._in_shards
            else from_arrays(parts[0])
            for policy, parts in self._collect("adapters").items()
        }

    def adapter_files(self) -> Adapters:
        files, name = {}, FULL_FILES[1]
        for policy, parts in self._collect("adapter_files").items():
            files[policy] = parts[0]
            if policy in self._in_shards:
                files[policy][name] = save(_joined([load(part[name]) for part in parts]), {"format": "pt"})
        return files

    def state(self) -> dict[str, Tensor]:
        return {
            key: torch.cat(parts) if self._is_in_shards(key, parts[0]) else parts[0]
            for key, parts in self._collect("state", load).items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        size = len(self._groups[0])
        for index in range(size):
            own = {
                key: whole[rows_of(index, size, whole.shape)] if self._is_in_shards(key, whole) else whole
                for key, whole in state.items()
            }
            self._call([group[index] for group in self._groups], "restore", save(own))

    def hardware(self) -> dict[str, Any]:
        return self._call(self._all[:1], "hardware")[0]

    def _call(self, ranks: Sequence[Any], method: str, *arguments: Any) -> list[Any]:
        return self._ask([RankCall(rank, method, arguments) for rank in ranks])

    def _collect(self, method: str, decode: Callable[[Any], Any] = dict) -> dict[str, list[Any]]:
        """Each key of what `method` returns, with its value on every rank that has a part of it."""
        ranks = self._all if self._in_shards else [group[0] for group in self._groups]
        parts: dict[str, list[Any]] = {}
        for answer in self._call(ranks, method):
            for key, value in decode(answer).items():
                parts.setdefault(key, []).append(value)
        return parts

    def _is_in_shards(self, key: str, tensor: Tensor) -> bool:
        kind, owner, *_ = key.split("/")
        return kind in ("policy", "supervised") and owner in self._in_shards and tensor.ndim > 0

    def _of_each(self, method: str, examples: Sequence[SftExample]) -> list[Any]:
        found = {}
        for policy in dict.fromkeys(example.policy for example in examples):
            own = [example for example in examples if example.policy == policy]
            found[policy] = iter(self._call(self._group_of[policy], method, own)[0])
        return [next(found[example.policy]) for example in examples]


def learner_died(reason: str) -> TrainingError:
    """Returns the error for a learner whose process has ended."""
    return TrainingError(f"A learner died, and its optimizer with it. Go on with --resume. {reason}")


def _joined(shards: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    return {name: torch.cat([shard[name] for shard in shards]) for name in shards[0]}


def _merged(parts: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for part in parts for key, value in part.items()}
