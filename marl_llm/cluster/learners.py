"""A run's learners: in this process, or in others, in groups that each have their own policies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from marl_llm.errors import TrainingError
from marl_llm.learning.batch import DataParallelGroup
from marl_llm.learning.learner import LocalLearnerGroup
from marl_llm.methods import choose_algorithm
from marl_llm.model.backbone import PolicyWeights, converted
from marl_llm.model.pool import ModelPool
from marl_llm.model.tensors import local, rows_of
from marl_llm.policies.policy import distinct
from marl_llm.policies.team_spec import TeamSpec
from marl_llm.runs.folder import Adapters
from marl_llm.types import FULL_FILES, Move, SftBatch, SftExample, TrainBatch

Arrays = Mapping[str, Any]  # as `PolicyWeights`, with an array for each tensor


def learners_here(pool: ModelPool) -> LocalLearnerGroup:
    """Returns the learners of all the policies of `pool`, in this process."""
    pool.prepare_to_learn()
    trained = [policy.name for policy in pool.policies if policy.trained]
    return LocalLearnerGroup(pool, trained, algorithm=choose_algorithm(pool.team_spec.config.algorithm))


def to_arrays(weights: PolicyWeights) -> Arrays:
    return converted(weights, lambda tensor: local(tensor).cpu().numpy())


def from_arrays(arrays: Arrays) -> PolicyWeights:
    return converted(arrays, torch.tensor)


class RankCall(NamedTuple):
    """A call of `LearnerRank.answer`."""

    rank: Any  # an actor or a child process
    method: str
    arguments: tuple[Any, ...] = ()


# Makes calls at the same time. It fails with the first that does, since others may wait for it.
Ask = Callable[[Sequence[RankCall]], list[Any]]


class RemoteLearnerGroup:
    """A `LearnerGroup` of `LearnerRank`s. The `groups` get the policies in turn, and the first any critic."""

    def __init__(self, groups: list[list[Any]], team_spec: TeamSpec, ask: Ask) -> None:
        config = team_spec.config
        policies = distinct(team_spec.policies)
        sharded = config.train.ranks > 1
        self._groups = groups
        self._ask = ask
        self._all = [rank for group in groups for rank in group]
        # Each rank has some rows of these policies' weights. Of all else it has a whole copy.
        self._in_shards = {policy.name for policy in policies if policy.full and sharded}
        trained = [policy.name for policy in policies if policy.trained]
        names = trained + [policy.name for policy in policies if not policy.trained]
        self._group_of = {name: groups[number % len(groups)] for number, name in enumerate(names)}

        has_critic = bool(choose_algorithm(config.algorithm).critic)
        size = len(groups[0])
        leaders = [group[0] for group in groups]
        hosts = self._call(leaders, "host", size) if size > 1 else [None] * len(groups)
        starts = []
        for number, (group, host) in enumerate(zip(groups, hosts, strict=True)):
            held = names[number :: len(groups)]
            with_critic = has_critic and number == 0
            for index, rank in enumerate(group):
                place = DataParallelGroup(index, size, sharded)
                starts.append(RankCall(rank, "start", (trained, held, place, host, with_critic)))
        ask(starts)

    def critic_values(self, moves: Sequence[Move]) -> list[list[float]]:
        return self._call(self._groups[0], "critic_values", moves)[0]

    def fit_critic(self, advantages: Sequence[list[float] | None]) -> dict[str, float]:
        return self._call(self._groups[0], "fit_critic", advantages)[0]

    def update(self, batch: TrainBatch, step: int, spent: float = 0.0) -> dict[str, float]:
        parts = self._call(self._all, "update", batch, step, spent)
        metrics = _merged(parts)
        if "logprob_gap" in metrics:
            metrics["logprob_gap"] = max(part.get("logprob_gap", 0) for part in parts)
        return metrics

    def sft_step(self, sft: SftBatch, lr: float | None) -> dict[str, float]:
        return _merged(self._call(self._all, "sft_step", sft, lr))

    def set_mask(self, policy: str, mask: Mapping[str, Tensor]) -> None:
        self._call(self._group_of[policy], "set_mask", policy, dict(mask))

    def logprobs(self, examples: Sequence[SftExample]) -> list[float]:
        return self._by_example("logprobs", examples)

    def embed(self, examples: Sequence[SftExample]) -> np.ndarray:
        return np.stack(self._by_example("embed", examples))

    def adapters(self) -> Mapping[str, PolicyWeights]:
        weights: dict[str, PolicyWeights] = {}
        for policy, parts in self._collect("adapters").items():
            if policy in self._in_shards:
                weights[policy] = _joined([from_arrays(part) for part in parts])
            else:
                weights[policy] = from_arrays(parts[0])
        return weights

    def adapter_files(self) -> Adapters:
        _, weights_file = FULL_FILES
        files = {}
        for policy, parts in self._collect("adapter_files").items():
            files[policy] = parts[0]
            if policy in self._in_shards:
                weights = _joined([load(part[weights_file]) for part in parts])
                files[policy][weights_file] = save(weights, {"format": "pt"})
        return files

    def state(self) -> dict[str, Tensor]:
        return {
            key: torch.cat(parts) if self._is_in_shards(key, parts[0]) else parts[0]
            for key, parts in self._collect("state", load).items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        size = len(self._groups[0])
        for index in range(size):
            part = dict(state)
            for key, tensor in state.items():
                if self._is_in_shards(key, tensor):
                    part[key] = tensor[rows_of(index, size, tensor.shape)]
            self._call([group[index] for group in self._groups], "restore", save(part))

    def hardware(self) -> dict[str, Any]:
        return self._call(self._all[:1], "hardware")[0]

    def _call(self, ranks: Sequence[Any], method: str, *arguments: Any) -> list[Any]:
        return self._ask([RankCall(rank, method, arguments) for rank in ranks])

    def _collect(self, method: str, decode: Callable[[Any], Any] = dict) -> dict[str, list[Any]]:
        """Each key of what `method` returns, with its value on each rank that has a part of it."""
        ranks = self._all if self._in_shards else [group[0] for group in self._groups]
        parts: dict[str, list[Any]] = {}
        for answer in self._call(ranks, method):
            for key, value in decode(answer).items():
                parts.setdefault(key, []).append(value)
        return parts

    def _is_in_shards(self, key: str, tensor: Tensor) -> bool:
        kind, owner, *_ = key.split("/")
        return kind in ("policy", "supervised") and owner in self._in_shards and tensor.ndim > 0

    def _by_example(self, method: str, examples: Sequence[SftExample]) -> list[Any]:
        """What `method` returns for each of `examples`, from the group that has its policy."""
        results = {}
        for policy in dict.fromkeys(example.policy for example in examples):
            of_policy = [example for example in examples if example.policy == policy]
            results[policy] = iter(self._call(self._group_of[policy], method, of_policy)[0])
        return [next(results[example.policy]) for example in examples]


def learner_died(reason: str) -> TrainingError:
    """Returns the error for a learner whose process has ended."""
    return TrainingError(f"A learner died, and its optimizer with it. Go on with --resume. {reason}")


def _joined(shards: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    return {name: torch.cat([shard[name] for shard in shards]) for name in shards[0]}


def _merged(parts: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for part in parts for key, value in part.items()}
